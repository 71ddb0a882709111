"""What the two translation models do alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from seqloom.data import dataset
from seqloom.data.arrays import Ints
from seqloom.data.layout import Layout
from seqloom.data.vocabulary import END, KINDS, MarkedPieces, Vocabulary, learn_vocabulary
from seqloom.errors import InputError, log, require_within, some
from seqloom.models.translation import PairBatch, TranslationModel
from seqloom.tasks.base import Picture, Showcase, Task, exp
from seqloom.tasks.lines import log_probabilities, tidied, within_limit
from seqloom.tasks.translation.corpus import Encoded, Pairs, ParallelText, batch_of
from seqloom.tasks.translation.search import search
from seqloom.tasks.translation.settings import BEAM_LIMIT, PAIR_LIMIT, SOURCE_LIMIT, PairSettings
from seqloom.training.job import Metrics
from seqloom.training.lanes import Lanes

S = TypeVar("S", bound=PairSettings)

_SHOWN_TOKENS = 40


@dataclass(frozen=True)
class Translation:
    text: str
    score: float


class TranslationTask(Task[S, TranslationModel]):
    rising = ("bleu",)
    layout: ClassVar[type[Layout]]
    vocabulary: Vocabulary

    def learn_assets(self) -> None:
        text, vocab = ParallelText(self.training_path, self.settings.data), self.settings.vocab

        def lines() -> Iterable[str]:
            empty = True
            for _, source, target in text.pairs():
                empty &= not source.strip()
                # A large corpus is sampled at an even stride, which must not meet one side only.
                yield from (source, target) if len(source) % 2 else (target, source)
            if empty:
                raise InputError(f"{text.files[0]} holds no text")

        self.vocabulary = learn_vocabulary(vocab.kind, vocab.size, text.origin, lines)

    def load_assets(self, folder: Path) -> None:
        self.vocabulary = KINDS[self.settings.vocab.kind].load(folder)

    def save_assets(self, folder: Path) -> None:
        self.vocabulary.save(folder)

    def read(self, path: str) -> Pairs:
        encoded = ParallelText(path, self.settings.data).encode(self.vocabulary)
        long = encoded.line_numbers[encoded.lengths.max(1) > PAIR_LIMIT + 1]
        if len(long):
            raise InputError(
                f"{path}, line {some(long.tolist())}: "
                f"longer than {PAIR_LIMIT:,} tokens; split it up"
            )
        pairs = self._pairs(encoded, np.arange(len(encoded.source)), None)
        _ = pairs.references  # read now, so that a faulty further one is named before training
        return pairs

    def read_training(self, path: str, hold_out: bool) -> tuple[Pairs, Pairs | None]:
        encoded = ParallelText(path, self.settings.data).encode(self.vocabulary)
        lengths, limit = encoded.lengths - 1, self.settings.data.max_length
        blank, long = lengths.min(1) == 0, lengths.max(1) > limit
        for faulty, fault in (
            (blank, "a blank side"),
            (long, f"more than data.max_length={limit} tokens"),
        ):
            if faulty.any():
                lines = some(encoded.line_numbers[faulty].tolist())
                log.warning(
                    "%s: left out %d pairs with %s (lines %s)", path, faulty.sum(), fault, lines
                )
        items, valid = np.flatnonzero(~blank & ~long), None
        if not len(items):
            raise InputError(f"{path}: every pair is blank or longer than data.max_length={limit}")
        if hold_out:
            kept, held = dataset.hold_out(len(items), "pairs", most=1000)
            items, valid = items[kept], self._pairs(encoded, items[held], None)
        return self._pairs(encoded, items, self.settings.train.seed), valid

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        tokens, smoothed = sums["tokens"], self.settings.train.label_smoothing > 0
        return (
            super().metrics(sums)
            | {"perplexity": exp(sums["loss"] / tokens)}
            | ({"smoothed_loss": sums["smoothed_loss"] / tokens} if smoothed else {})
            | {"unknown_share": sums["unknown"] / (tokens + sums["sources"])}
        )

    def decode_all(self, dataset: Pairs, lanes: Lanes, final: bool) -> tuple[Metrics, list[str]]:
        from seqloom.tasks.translation.bleu import bleu

        decode = self.settings.decode
        if not (beam := decode.beam if final else decode.valid_beam):
            return {}, []
        sources = within_limit(dataset.source_ids(), SOURCE_LIMIT, 1, dataset.encoded.text.files[0])
        best = search(self.model, sources, decode, beam, dataset.batch.eval_size, lanes)
        found = [self.vocabulary.decode(hypotheses[0].ids) for hypotheses in best]
        references = dataset.references
        if self.settings.vocab.kind == "marked":
            references = [list(map(MarkedPieces.join, lines)) for lines in references]
        result = bleu(found, references, decode.bleu, decode.lower_case)
        chrf = {"chrf": result.chrf} if final else {}
        return {"bleu": result.score, **chrf, "bleu_signature": result.signature}, found

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int | None = None,
        batch_size: int | None = None,
        first_line: int = 1,
    ) -> list[str]:
        """The best translation of each line. A blank line gives a blank line."""
        found = self.nbest(lines, 1, beam=beam, batch_size=batch_size, first_line=first_line)
        return [best.text for (best,) in found]

    def nbest(
        self,
        lines: Iterable[str],
        n: int,
        *,
        beam: int | None = None,
        batch_size: int | None = None,
        first_line: int = 1,
    ) -> list[list[Translation]]:
        """Up to `n` translations of each line, best first, each with `text` and `score`."""
        require_within("nbest", n, 1, BEAM_LIMIT)
        beam = max(self.settings.decode.beam, n) if beam is None else beam
        batch_size = self.settings.batch.eval_size if batch_size is None else batch_size
        require_within("the beam (at least nbest)" if n > 1 else "the beam", beam, n, BEAM_LIMIT)
        require_within("the batch size", batch_size, 1, 10**6)
        sources = within_limit(self.vocabulary.encode(tidied(lines)), SOURCE_LIMIT, first_line)
        with self.inference() as lanes:
            found = search(self.model, sources, self.settings.decode, beam, batch_size, lanes)
        return [
            [Translation(self.vocabulary.decode(h.ids), h.score) for h in own[:n]] for own in found
        ]

    def score(self, pairs: Iterable[str | tuple[str, str]], *, first_line: int = 1) -> list[float]:
        """The log-probability in nats of each target given its source. A pair is a tuple, or a
        line with a tab."""
        if isinstance(pairs, str):
            raise InputError("expected a list of pairs, not one string")
        rows = [_as_pair(pair, number) for number, pair in enumerate(pairs, first_line)]
        sides = (self.vocabulary.encode(tidied(row[side] for row in rows)) for side in range(2))
        sources, targets = (within_limit(ids, PAIR_LIMIT, first_line) for ids in sides)

        def batch(items: Ints) -> PairBatch:
            return batch_of(self.layout, [sources[i] for i in items], [targets[i] for i in items])

        lengths = [(len(s), len(t)) for s, t in zip(sources, targets, strict=True)]
        return log_probabilities(self, lengths, batch)

    def showcase(self, dataset: Pairs) -> Showcase:
        every, text, decode = dataset.source_ids(), self.vocabulary.decode, self.settings.decode
        shown = sorted(range(len(every)), key=lambda i: not 0 < len(every[i]) <= _SHOWN_TOKENS)[:6]
        sources = [every[item][:_SHOWN_TOKENS] for item in shown]
        with self.inference() as lanes:
            ranked = search(self.model, sources, decode, decode.beam, len(sources), lanes)
            found = [own[0].ids for own in ranked]
            weights = self.model.alignment(batch_of(self.layout, sources[:1], found[:1])).cpu()
        references = (dataset.references[0][item] for item in shown)
        samples = list(zip(map(text, sources), map(text, found), references, strict=True))
        labels = [[self.vocabulary.symbols[t] for t in (*ids[0], END)] for ids in (sources, found)]
        picture = Picture("Attention to the source", weights.numpy(), labels[0], labels[1])
        return Showcase(("Source", "Translation", "Reference"), samples, picture)

    def _pairs(self, encoded: Encoded, items: Ints, seed: int | None) -> Pairs:
        return Pairs(encoded, items, self.layout, self.settings.batch, seed)


def _as_pair(pair: str | tuple[str, str], number: int) -> Sequence[str]:
    sides = (pair.split("\t") if pair.strip() else ("", "")) if isinstance(pair, str) else pair
    if len(sides) != 2:
        raise InputError(f"line {number}: expected a source, a tab and a target")
    return sides
