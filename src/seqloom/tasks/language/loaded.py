"""Trained language models: scoring, sampling and segmenting."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.data.arrays import Indices
from seqloom.data.text import normalise_text
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, require_within
from seqloom.nn.stages import State
from seqloom.search.sampling import sample
from seqloom.tasks.inference import (
    inference,
    map_batched,
    normalise_lines,
    sequence_log_probabilities,
    truncate,
)
from seqloom.tasks.language.corpus import batch_predicting, batch_reading
from seqloom.tasks.language.settings import CharacterSettings, LanguageSettings
from seqloom.tasks.loaded import LoadedModel
from seqloom.tasks.showcase import Picture

LINE_TOKENS = 20_000
"""The longest line that `score` and `segment` take whole."""

PICTURED_CHARACTERS = 90


class LanguageModel(LoadedModel[LanguageSettings, Tokenizer, Any]):
    """Scores text and samples more of it."""

    _default_length = 100

    def score(self, lines: Iterable[str], *, first_line: int = 1) -> list[float]:
        """Return each line's log-probability in nats, its end included, from a fresh state."""
        encoded = self._encode(self._tidy(lines), first_line)

        def run(items: Indices) -> list[float]:
            batch = batch_predicting([encoded[item] for item in items], self._assets)
            hidden, _ = self._model(batch)
            losses = self._model.output.cross_entropy(hidden, batch.targets).per_row
            return sequence_log_probabilities(losses, batch.layout)

        with inference(self._model) as lanes:
            return map_batched(run, list(map(len, encoded)), self._settings.batch.eval_size, lanes)

    def generate(
        self,
        prompt: str = "",
        *,
        length: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> str:
        """Return the prompt and `length` sampled tokens. A temperature of 0 takes the likeliest."""
        length = self._default_length if length is None else length
        require_within("the length", length, 0, 10**7)
        require_within("the temperature", temperature, 0, 1000)
        require_within("top-k", top_k, 0, 10**9)
        require_within("the seed", seed, 0, 2**63 - 1)
        prompt = normalise_text(prompt)
        context = []
        for ids in self._assets.encode(prompt.split("\n")):
            context += [self._assets.end_id, *ids]
        with self._decoding(self._settings.decode):
            tokens = sample(
                self._next_logits, context, State(), temperature=temperature, top_k=top_k, seed=seed
            )
            return self._join(prompt, list(islice(tokens, length)))

    def _next_logits(self, tokens: Sequence[int], state: State) -> tuple[Tensor, State]:
        tokenizer = self._assets
        line_starts = [place for place, token in enumerate(tokens) if token == tokenizer.end_id]
        if line_starts and not self._settings.batch.window:  # it learned each line from zero
            tokens = tokens[line_starts[-1] :]
            state = {}
        hidden, state = self._model(batch_reading(tokens, tokenizer), state)
        logits = self._model.output(hidden[-1:])[0]
        logits[tokenizer.unknown_id] = -torch.inf
        return logits, state

    def _tidy(self, lines: Iterable[str]) -> list[str]:
        return normalise_lines(lines)

    def _encode(self, lines: list[str], first_line: int) -> list[list[int]]:
        return truncate(self._assets.encode(lines), LINE_TOKENS, first_line)

    def _join(self, prompt: str, tokens: list[int]) -> str:
        tokenizer = self._assets
        words = [
            "\n" if token == tokenizer.end_id else tokenizer.symbols[token] for token in tokens
        ]
        return "\n".join(line.strip() for line in " ".join([prompt, *words]).split("\n"))


@dataclass(frozen=True)
class Segmentation:
    """A line with the boundaries that an HM-LSTM found in it."""

    text: str
    boundaries: list[list[bool]]
    """For each layer but the top, whether it ended a segment on reading each character."""

    def __str__(self) -> str:
        """Mark the boundaries in the text: `|` for layer 1, `‖` for 2, then `|3|` and so on."""
        characters = list(self.text)
        for layer, fired in enumerate(self.boundaries, 1):
            mark = {1: "|", 2: "‖"}.get(layer, f"|{layer}|")
            for place in np.flatnonzero(fired):
                characters[place] += mark
        return "".join(characters)

    def picture(self) -> Picture:
        """Lay out the start of the line for drawing, with the top layer first."""
        layers = [f"layer {layer}" for layer in range(len(self.boundaries), 0, -1)]
        values = np.array(self.boundaries[::-1], dtype=float).reshape(len(layers), -1)
        return Picture(
            "Where each layer ends a segment",
            values[:, :PICTURED_CHARACTERS],
            list(self.text[:PICTURED_CHARACTERS]),
            layers,
        )


class CharacterLanguageModel(LanguageModel):
    """A language model over characters. An HM-LSTM can also show how it segments a text."""

    _settings: CharacterSettings
    _default_length = 400

    def segment(self, lines: Iterable[str], *, first_line: int = 1) -> list[Segmentation]:
        """Find the boundaries in each line, read from a fresh state."""
        if not self._settings.model.has_boundaries:
            raise InputError(
                "only model.cell=hmlstm with two or more layers has boundaries to show"
            )
        lines = self._tidy(lines)
        segmentations = []
        with inference(self._model):
            for line, ids in zip(lines, self._encode(lines, first_line), strict=True):
                batch = batch_reading([self._assets.end_id, *ids], self._assets)
                _, boundaries, _ = self._model.with_boundaries(batch)
                by_layer = boundaries[1:].T.bool().tolist()  # the first step reads no character
                segmentations.append(Segmentation(line[: len(ids)], by_layer))
        return segmentations

    def _tidy(self, lines: Iterable[str]) -> list[str]:
        lines = normalise_lines(lines)
        return [line.strip() for line in lines] if self._settings.data.strip else lines

    def _join(self, prompt: str, tokens: list[int]) -> str:
        return prompt + self._assets.decode(tokens)
