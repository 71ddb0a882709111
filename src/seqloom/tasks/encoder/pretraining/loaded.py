"""A pre-trained BERT: filling in masks, for the user and for the report."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError, log, require_within
from seqloom.files import PathLike
from seqloom.kernels.cpu.products import Arithmetic
from seqloom.kernels.devices import take
from seqloom.tasks.builder import Bundle
from seqloom.tasks.encoder.loaded import LoadedEncoder, run_encoder
from seqloom.tasks.encoder.model import SequenceBatch, marked
from seqloom.tasks.encoder.pretraining.corpus import MaskedText
from seqloom.tasks.encoder.pretraining.documents import BertAssets
from seqloom.tasks.encoder.pretraining.task import Bert
from seqloom.tasks.encoder.settings import BertSettings
from seqloom.tasks.loaded import normalise_lines, truncate
from seqloom.tasks.samples import Picture, Samples

_SAMPLES = 6
_SENTENCES_TRIED = 200
_SHOWN_TOKENS = 40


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
        self._require_head()
        tokenizer = self._assets.tokenizer
        require_within("the number of candidates", top, 1, len(tokenizer))
        longest = self._settings.model.positions - 2
        encoded = truncate(tokenizer.encode(normalise_lines(lines)), longest, first_line)
        for number, ids in enumerate(encoded, first_line):
            if ids and tokenizer.mask_id not in ids:
                log.warning("line %d has no [MASK]", number)
        return guess_masked(self._bundle, encoded, top, self._answering())

    def _read(self, data: PathLike | Sequence[PathLike] | None) -> Dataset:
        self._require_head()
        return super()._read(data)

    def _require_head(self) -> None:
        if (imported := self._assets.imported) and not imported.fills_masks:
            raise InputError(
                f"{imported.name} has no head for masked words, so its guesses would be noise; "
                "choose a model that has one, such as google-bert/bert-base-uncased, or train "
                f"one with `seqloom train bert train.init_from={imported.name}`"
            )


def guess_masked(
    bundle: Bundle, encoded: Sequence[list[int]], top: int, arithmetic: Arithmetic | None = None
) -> list[Guesses]:
    """Find the `top` candidates for each mask among ids that have no markers yet."""
    head = bundle.model.masked_lm
    tokenizer = bundle.assets.tokenizer

    def candidates(vector: Tensor) -> list[Candidate]:
        probabilities, tokens = head.output(vector).softmax(0).topk(top)
        best = zip(tokens.tolist(), probabilities.tolist(), strict=True)
        return [Candidate(tokenizer.symbols[token], probability) for token, probability in best]

    def read(batch: SequenceBatch) -> list[Guesses]:
        masks = np.flatnonzero(batch.ids == tokenizer.mask_id)
        counts = np.bincount(batch.layout.rows[masks], minlength=len(batch.layout.lengths))
        vectors_by_line = head(take(bundle.model(batch), masks)).split(counts.tolist())
        return [[candidates(vector) for vector in vectors] for vectors in vectors_by_line]

    return run_encoder(bundle, [marked([ids], tokenizer) for ids in encoded], read, arithmetic)


def show_guesses(bundle: Bundle, dataset: MaskedText) -> Samples:
    tokenizer = dataset.tokenizer
    text = dataset.text
    longest = min(_SHOWN_TOKENS, bundle.settings.model.positions - 2)
    originals: list[str] = []
    inputs: list[list[int]] = []
    for start, end in pairwise(text.sentences[:_SENTENCES_TRIED]):
        ids = text.ids[start:end][:longest].tolist()
        middle = len(ids) // 2
        if len(inputs) < _SAMPLES and ids[middle] not in tokenizer.special_ids:
            originals.append(tokenizer.symbols[ids[middle]])
            inputs.append([*ids[:middle], tokenizer.mask_id, *ids[middle + 1 :]])

    guesses = [masks[0] for masks in guess_masked(bundle, inputs, top=5)]
    samples = []
    for ids, original, candidates in zip(inputs, originals, guesses, strict=True):
        listed = "  ".join(f"{token} {probability:.2f}" for token, probability in candidates)
        samples.append((tokenizer.decode(ids), original, listed))
    picture = Picture(
        "The five best guesses for each hidden token",
        values=np.array([[probability for _, probability in row] for row in guesses]),
        columns=list("12345"),
        rows=originals,
        cells=[[token for token, _ in row] for row in guesses],
    )
    return Samples(("Input", "Hidden", "Guesses"), samples, picture if inputs else None)
