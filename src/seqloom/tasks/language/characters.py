"""The character-level language model."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from seqloom.data.settings import DataSettings
from seqloom.data.text import read_lines
from seqloom.data.vocabulary import END
from seqloom.errors import InputError, log
from seqloom.models.characters import BaselineModel, CharacterModel, HierarchicalModel
from seqloom.settings import Amount, Count, when
from seqloom.tasks.base import Picture, Showcase
from seqloom.tasks.language.corpus import TokenStream, reading
from seqloom.tasks.language.task import LanguageSettings, LanguageTask
from seqloom.tasks.lines import tidied
from seqloom.tasks.settings import ModelSettings, Width
from seqloom.training.job import Metrics

_HIERARCHICAL = when("model.cell", "hmlstm")
_SHOWN = 90


class CharacterData(DataSettings):
    strip: bool = False
    """Remove white space from both ends of each line."""


class CharacterShape(ModelSettings):
    cell: Literal["hmlstm", "lstm"] = "hmlstm"
    """The hierarchical multiscale LSTM, or an ordinary stack as its baseline."""
    embedding: Width = 128
    """The width of the character vectors."""
    readout: Width = 512
    """The width of the gated output module."""
    layer_norm: Annotated[bool, _HIERARCHICAL] = False
    """Normalise each matrix product in the cell."""
    slope: Annotated[float, Field(ge=1), _HIERARCHICAL] = 1
    """The slope of the boundary's gradient grows from 1 to this."""
    slope_epochs: Annotated[Count, _HIERARCHICAL] = 100
    """The epochs that it takes to get there."""
    boundary_norm: Annotated[Amount, _HIERARCHICAL] = 0
    """Above 0, the largest norm of the weights that decide each boundary."""


class CharacterSettings(LanguageSettings):
    data: CharacterData = CharacterData()
    model: CharacterShape = CharacterShape()


@dataclass(frozen=True)
class Segmentation:
    text: str
    boundaries: list[list[bool]]
    """For each layer but the top, whether it ended a segment on reading each character."""

    def __str__(self) -> str:
        """The text with its boundaries marked: `|` for layer 1, `‖` for 2, then `|3|` on."""
        marks = ["|", "‖", *(f"|{layer}|" for layer in range(3, len(self.boundaries) + 1))]
        text = list(self.text)
        for mark, fired in zip(marks, self.boundaries, strict=False):
            for place in np.flatnonzero(fired):
                text[place] += mark
        return "".join(text)

    def picture(self) -> Picture:
        layers = [f"layer {layer}" for layer in range(len(self.boundaries), 0, -1)]
        values = np.array(self.boundaries[::-1], dtype=float).reshape(len(layers), -1)
        title = "Where each layer ends a segment"
        return Picture(title, values[:, :_SHOWN], list(self.text[:_SHOWN]), layers)


class CharacterTask(LanguageTask[CharacterSettings]):
    settings_class = CharacterSettings
    unit = "characters"

    def lines(self, path: str) -> Iterator[str]:
        lines = read_lines(path, self.settings.data.encoding)
        return map(str.strip, lines) if self.settings.data.strip else lines

    def encode(self, lines: Iterable[str], first_line: int) -> list[list[int]]:
        return super().encode(self._stripped(lines), first_line)

    def make_model(self) -> CharacterModel:
        shape, symbols = self.settings.model, len(self.vocabulary)
        if shape.cell == "lstm":
            common = {"layers", "width", "embedding", "readout", "dropout"}
            return BaselineModel(symbols, **shape.model_dump(include=common))
        sizes = shape.model_dump(exclude={"cell", "init", "init_scale"})
        return HierarchicalModel(symbols, **sizes)

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        found, tokens = super().metrics(sums), sums["tokens"]
        found["bits_per_character"] = sums["loss"] / tokens / math.log(2)
        for name in (name for name in sums if name.startswith("boundaries")):
            found[name.replace("boundaries", "boundary_rate")] = sums[name] / tokens
        return found

    def cost(self, metrics: Metrics) -> float:
        for name, rate in metrics.items():
            if name.startswith("boundary_rate") and not 0.001 < float(rate) < 0.999:
                habit = "always" if float(rate) > 0.5 else "never"
                fault = f"layer {name.rpartition('_')[2]} {habit} fires on the validation data"
                log.warning("%s, so it finds no segments", fault)
        return super().cost(metrics)

    def continued(self, prompt: str, tokens: list[int]) -> str:
        return prompt + self.vocabulary.decode(tokens)

    def segment(self, lines: Iterable[str], *, first_line: int = 1) -> list[Segmentation]:
        """The boundaries in each line, read from a fresh state."""
        if not self._has_boundaries:
            raise InputError(
                "only model.cell=hmlstm with two or more layers has boundaries to show"
            )
        lines, found = self._stripped(lines), []
        with self.inference():
            for line, ids in zip(lines, self.encode(lines, first_line), strict=True):
                (_, fired), _ = self.model.features(reading([END, *ids]))
                found.append(Segmentation(line[: len(ids)], fired[1:].T.bool().tolist()))
        return found

    def showcase(self, dataset: TokenStream) -> Showcase:
        samples = super().showcase(dataset)
        if not self._has_boundaries:
            return samples
        lines = self.vocabulary.decode(dataset.ids[:2000].tolist()).split("\n")
        (segmented,) = self.segment([max(lines, key=len)[:_SHOWN] or " "])
        return Showcase(samples.headings, samples.samples, segmented.picture())

    @property
    def _has_boundaries(self) -> bool:
        return self.settings.model.cell == "hmlstm" and self.settings.model.layers > 1

    def _stripped(self, lines: Iterable[str]) -> list[str]:
        return [line.strip() if self.settings.data.strip else line for line in tidied(lines)]
