"""A pre-trained BERT: filling in masks."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from seqloom.data.arrays import Indices
from seqloom.data.layout import RowMajor
from seqloom.errors import log, require_within
from seqloom.nn.indexing import take
from seqloom.tasks.bert.assets import BertAssets
from seqloom.tasks.bert.corpus import SequenceBatch
from seqloom.tasks.bert.model import Bert
from seqloom.tasks.bert.settings import BertSettings
from seqloom.tasks.builder import Bundle
from seqloom.tasks.inference import inference, map_batched, normalise_lines, truncate
from seqloom.tasks.loaded import LoadedModel


class Candidate(NamedTuple):
    token: str
    probability: float


Guesses = list[list[Candidate]]
"""The candidates for each mask of one line."""


class MaskedLanguageModel(LoadedModel[BertSettings, BertAssets, Bert]):
    """Guesses the tokens that are hidden in a text."""

    def fill_mask(
        self, lines: Iterable[str], *, top: int = 5, first_line: int = 1
    ) -> list[Guesses]:
        """For each line, for each `[MASK]` in it, list the likeliest tokens and how likely."""
        tokenizer = self._assets.tokenizer
        require_within("the number of candidates", top, 1, len(tokenizer))
        longest = self._settings.model.positions - 2
        encoded = truncate(tokenizer.encode(normalise_lines(lines)), longest, first_line)
        for number, ids in enumerate(encoded, first_line):
            if ids and tokenizer.mask_id not in ids:
                log.warning("line %d has no [MASK]", number)
        return guess_masked(self._bundle, encoded, top)


def guess_masked(bundle: Bundle, encoded: Sequence[list[int]], top: int) -> list[Guesses]:
    """Find the `top` candidates for each mask among ids that have no markers yet."""
    model = bundle.model
    tokenizer = bundle.assets.tokenizer
    sequences = [[tokenizer.start_id, *ids, tokenizer.end_id] for ids in encoded]

    def candidates(vector: Tensor) -> list[Candidate]:
        probabilities, tokens = model.masked_lm.output(vector).softmax(0).topk(top)
        best = zip(tokens.tolist(), probabilities.tolist(), strict=True)
        return [Candidate(tokenizer.symbols[token], probability) for token, probability in best]

    def run(items: Indices) -> list[Guesses]:
        layout = RowMajor([len(sequences[item]) for item in items])
        ids = np.concatenate([sequences[item] for item in items])
        output = model(SequenceBatch({}, len(ids), layout, ids, np.zeros_like(ids)))
        masks = np.flatnonzero(ids == tokenizer.mask_id)
        masks_by_line = np.bincount(layout.rows[masks], minlength=len(items)).tolist()
        vectors_by_line = model.masked_lm(take(output, masks)).split(masks_by_line)
        return [[candidates(vector) for vector in vectors] for vectors in vectors_by_line]

    with inference(model) as lanes:
        return map_batched(run, list(map(len, sequences)), bundle.settings.batch.eval_size, lanes)
