"""Trained language models: scoring, sampling and segmenting."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np

from seqloom.data.findings import MUCH_UNKNOWN
from seqloom.data.layout import Floats, Indices
from seqloom.data.tokenizers import Tokenizer
from seqloom.errors import InputError, log, require_within
from seqloom.files import PathLike
from seqloom.formats.chats import Chat, as_prompt
from seqloom.formats.text import normalise_text
from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.devices import pad
from seqloom.nn.stages import State
from seqloom.search.sampling import Sampling
from seqloom.settings.data import StreamSettings
from seqloom.tasks.language.corpus import batch_predicting, batch_reading
from seqloom.tasks.language.neural_cache import with_cache
from seqloom.tasks.language.settings import CharacterSettings, LanguageSettings, WordDecodeSettings
from seqloom.tasks.language.text import size_in_bytes
from seqloom.tasks.language.word_model import WordModel, WordReader
from seqloom.tasks.loaded import (
    LoadedModel,
    Score,
    map_batched,
    normalise_lines,
    score_of,
    sequence_log_probabilities,
    truncate,
)
from seqloom.tasks.samples import Picture
from seqloom.training.task import Metrics, bits

PICTURED_CHARACTERS = 90

Draw = Callable[..., Iterator[int]]
"""`Sampling.tokens` with the user's options and length: it takes a step, a prompt and a state."""


class LanguageModel(LoadedModel[LanguageSettings, Tokenizer, Any]):
    """Scores text and samples more of it."""

    _default_length = 100
    _counts_bytes = False
    _longest_line = 20_000
    """The most tokens of a line that are scored or segmented."""
    _has_warned = False

    def evaluate(
        self, data: PathLike | Sequence[PathLike] | None = None, batch_size: int | None = None
    ) -> Metrics:
        """Take the metrics on `data`. A run's default is its test data, or else its validation."""
        metrics = super().evaluate(data, batch_size)
        self._warn_if_much_is_unknown(float(metrics.get("unknown_share", 0)))
        return metrics

    def score(self, lines: Iterable[str]) -> list[float]:
        """Return each line's log-probability in nats, its end included, from a fresh state."""
        return [x["log_probability"] for x in self.score_with_counts(lines)]

    def score_with_counts(self, lines: Iterable[str], *, first_line: int = 1) -> list[Score]:
        """Score each line, and count its tokens and how many of them are unknown."""
        lines = self._tidy(lines)
        encoded = self._encode(lines, first_line)
        scores = []
        for line, ids, value in zip(lines, encoded, self._log_probabilities(encoded), strict=True):
            score = score_of(value, ids, self._assets.unknown_id)
            if self._counts_bytes:
                score["bits_per_byte"] = bits(-value / size_in_bytes(line[: self._longest_line]))
            scores.append(score)
        unknown = sum(score["unknown"] for score in scores)
        self._warn_if_much_is_unknown(unknown / max(sum(score["tokens"] for score in scores), 1))
        return scores

    def generate(
        self,
        prompt: str = "",
        *,
        length: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
    ) -> str:
        """Return the prompt and `length` sampled tokens. A temperature of 0 takes the likeliest.

        A model of chats returns its answer alone, and stops where that ends.
        `on_text` is given the text part by part, as it is made.
        """
        parts = []

        def add(part: str) -> None:
            parts.append(part)
            if on_text and part:
                on_text(part)

        self._generate(prompt, self._length(length), Sampling(temperature, top_k, top_p, seed), add)
        return "".join(parts)

    def complete(
        self,
        records: Iterable[Any],
        *,
        length: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        names: Sequence[str] = (),
    ) -> list[str]:
        """Return what `generate` adds to each record: a text, a list of messages, or an object.

        No answer depends on the other records. `names` are what messages call the records.
        """
        if isinstance(records, str | Mapping):
            raise InputError("expected a list of records, not one")
        records = list(records)
        names = names or [f"record {number}" for number in range(1, len(records) + 1)]
        chats = [as_prompt(record, name) for record, name in zip(records, names, strict=True)]
        sampling = Sampling(temperature, top_k, top_p, seed)
        return self._complete(chats, names, self._length(length), sampling)

    def _length(self, given: int | None) -> int:
        length = self._default_length if given is None else given
        require_within("the length", length, 0, 10**7)
        return length

    def _generate(
        self, prompt: str, length: int, sampling: Sampling, add: Callable[[str], None]
    ) -> None:
        def draw(*model: Any) -> Iterator[int]:
            return islice(sampling.tokens(*model), length)

        with self._decoding(self._settings.decode, divide=False):
            for part in chain([prompt], self._continue(normalise_text(prompt), draw)):
                add(part)

    def _complete(
        self, chats: list[Chat], names: Sequence[str], length: int, sampling: Sampling
    ) -> list[str]:
        completions = []
        for chat, name in zip(chats, names, strict=True):
            if len(chat) > 1:
                raise InputError(f"{name} is a chat, and this model has learned only text")
            parts: list[str] = []
            self._generate(chat[0].content, length, sampling, parts.append)
            completions.append("".join(parts[1:]))
        return completions

    def _log_probabilities(self, encoded: list[list[int]]) -> list[float]:
        decoding = self._settings.decode
        cache = decoding.fitted_cache if isinstance(decoding, WordDecodeSettings) else []

        def run(items: Indices) -> list[float]:
            batch = batch_predicting([encoded[item] for item in items], self._assets)
            hidden, _ = self._model(batch)
            losses = self._model.output.cross_entropy(hidden, batch.targets).per_row
            losses = with_cache(batch, hidden, losses, cache) if cache else losses
            return sequence_log_probabilities(losses, batch.layout)

        with self._decoding(decoding) as lanes:
            return map_batched(run, list(map(len, encoded)), self._settings.batch.eval_size, lanes)

    def _continue(self, prompt: str, draw: Draw) -> Iterator[str]:
        """Yield the text of each token that is drawn after the prompt."""
        needs_space = bool(prompt[-1:].strip())
        for token in draw(self._next_logits, self._context(prompt), State()):
            is_word = token != self._assets.end_id
            yield " " * needs_space + self._assets.symbols[token] if is_word else "\n"
            needs_space = is_word

    def _context(self, prompt: str) -> list[int]:
        lines = self._assets.encode(prompt.replace("\r\n", "\n").split("\n"))
        return [token for ids in lines for token in (self._assets.end_id, *ids)]

    def _next_logits(self, tokens: Sequence[int], state: State) -> tuple[Floats, State]:
        tokenizer = self._assets
        batch = self._settings.batch
        line_starts = [place for place, token in enumerate(tokens) if token == tokenizer.end_id]
        learned_lines = isinstance(batch, StreamSettings) and not batch.window
        if line_starts and learned_lines:  # each from a fresh state
            tokens = tokens[line_starts[-1] :]
            state = {}
        if state and len(tokens) == 1 and self._reader:
            logits = self._reader.read(tokens[0], state)
        else:
            hidden, state = self._model(batch_reading(tokens, tokenizer), state)
            logits = self._model.output(hidden[-1:])[0].numpy(force=True)
        logits[tokenizer.unknown_id] = -np.inf
        return logits, state

    @cached_property
    def _reader(self) -> WordReader | None:
        suits = isinstance(self._model, WordModel) and compiles(self._model.output.weight)
        return WordReader(self._model) if suits else None

    def _tidy(self, lines: Iterable[str]) -> list[str]:
        return normalise_lines(lines)

    def _encode(self, lines: list[str], first_line: int) -> list[list[int]]:
        """A text of several lines, as a JSON record may be, has an end after each."""
        encoded = self._assets.encode(lines)
        for place, line in enumerate(lines):
            if "\n" in line:
                encoded[place] = self._context(line)[1:]
        return truncate(encoded, self._longest_line, first_line)

    def _warn_if_much_is_unknown(self, share: float) -> None:
        if share > MUCH_UNKNOWN and not self._has_warned:
            self._has_warned = True
            log.warning(
                "%.0f%% of the tokens are unknown to this model. Each is scored as <unk>, which is "
                "common, so nonsense can score above good text; a text-lm model has no unknowns",
                100 * share,
            )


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
    _counts_bytes = True

    def segment(self, lines: Iterable[str], *, first_line: int = 1) -> list[Segmentation]:
        """Find the boundaries in each line, read from a fresh state."""
        if not self._settings.model.has_boundaries:
            raise InputError(
                "only model.cell=hmlstm with two or more layers has boundaries to show"
            )
        lines = self._tidy(lines)
        encoded = self._encode(lines, first_line)

        def run(items: Indices) -> Iterable[Segmentation]:
            batch = batch_predicting([encoded[item] for item in items], self._assets)
            _, boundaries, _ = self._model.with_boundaries(batch)
            grid = pad(boundaries, batch.layout).bool().cpu()[:, 1:]  # the first reads no character
            sizes = [len(encoded[item]) for item in items]
            found = zip(items, sizes, grid, strict=True)
            return [Segmentation(lines[x][:size], own[:size].T.tolist()) for x, size, own in found]

        with self._decoding(self._settings.decode) as lanes:
            return map_batched(run, list(map(len, encoded)), self._settings.batch.eval_size, lanes)

    def _tidy(self, lines: Iterable[str]) -> list[str]:
        lines = normalise_lines(lines)
        return [line.strip() for line in lines] if self._settings.data.strip else lines

    def _continue(self, prompt: str, draw: Draw) -> Iterator[str]:
        for token in draw(self._next_logits, self._context(prompt), State()):
            yield self._assets.decode([token])
