"""A pre-trained BERT: filling in masks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from seqloom.errors import log, require_within
from seqloom.nn.indexing import take
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.embedding import LoadedEncoder, encode
from seqloom.tasks.bert.model import Bert
from seqloom.tasks.bert.pooling import Pooling
from seqloom.tasks.bert.sequences import SequenceBatch, marked
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import normalise_lines, truncate


class Candidate(NamedTuple):
    token: str
    probability: float


Guesses = list[list[Candidate]]
"""The candidates for each mask of one line."""


class MaskedLanguageModel(LoadedEncoder[BertSettings, BertAssets, Bert]):
    """Guesses the tokens that are hidden in a text."""

    def fill_mask(
        self, lines: Iterable[str], *, top: int = 5, first_line: int = 1
    ) -> list[Guesses]:
        """For each line, for each `[MASK]` in it, list the likeliest tokens and how likely."""
        self._assets.warn_of_untrained_heads()
        tokenizer = self._assets.tokenizer
        require_within("the number of candidates", top, 1, len(tokenizer))
        longest = self._settings.model.positions - 2
        encoded = truncate(tokenizer.encode(normalise_lines(lines)), longest, first_line)
        for number, ids in enumerate(encoded, first_line):
            if ids and tokenizer.mask_id not in ids:
                log.warning("line %d has no [MASK]", number)
        return guess_masked(self._bundle, encoded, top)

    def _pooling(self) -> Pooling:
        imported = self._assets.imported
        return Pooling.read(imported.folder) if imported else Pooling()


def guess_masked(bundle: Bundle, encoded: Sequence[list[int]], top: int) -> list[Guesses]:
    """Find the `top` candidates for each mask among ids that have no markers yet."""
    head = bundle.model.masked_lm
    tokenizer = bundle.assets.tokenizer

    def candidates(vector: Tensor) -> list[Candidate]:
        probabilities, tokens = head.output(vector).softmax(0).topk(top)
        best = zip(tokens.tolist(), probabilities.tolist(), strict=True)
        return [Candidate(tokenizer.symbols[token], probability) for token, probability in best]

    def read(output: Tensor, batch: SequenceBatch) -> list[Guesses]:
        masks = np.flatnonzero(batch.ids == tokenizer.mask_id)
        counts = np.bincount(batch.layout.rows[masks], minlength=len(batch.layout.lengths))
        vectors_by_line = head(take(output, masks)).split(counts.tolist())
        return [[candidates(vector) for vector in vectors] for vectors in vectors_by_line]

    return encode(bundle, [marked([ids], tokenizer) for ids in encoded], read)
