"""What the two translation models do alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np

from seqloom.data import dataset
from seqloom.data.layout import Ints, Layout
from seqloom.data.plans import similar_lengths
from seqloom.data.vocabulary import END, KINDS, MarkedPieces, Vocabulary, learn_vocabulary
from seqloom.decoding.beam import Hypothesis, beam_search
from seqloom.errors import InputError, log, refuse, require_within, some
from seqloom.models.translation import TranslationModel
from seqloom.tasks.base import Picture, Showcase, Task, exp
from seqloom.tasks.lines import log_probabilities, tidied, within_limit
from seqloom.tasks.translation.corpus import Encoded, Pairs, ParallelText, batch_of
from seqloom.tasks.translation.settings import BEAM_LIMIT, PAIR_LIMIT, SOURCE_LIMIT, PairSettings
from seqloom.training.job import Metrics
from seqloom.training.lanes import Lanes

S = TypeVar("S", bound=PairSettings)

_HYPOTHESIS_POSITIONS = 200_000  # source tokens x beam in one batch, which bounds the caches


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
                # Sampling takes every other line, so the sides take turns at being first.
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
        refuse(
            [
                f"{path}, line {n}: longer than {PAIR_LIMIT:,} tokens; split it into sentences"
                for n in long
            ]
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
            kept, held = dataset.hold_out(len(items), "pairs", most=1000, scattered=True)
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
        found = [
            best[0].text for best in self._search(sources, beam, dataset.batch.eval_size, lanes)
        ]
        references = dataset.references
        if self.settings.vocab.kind == "marked":
            references = [
                [MarkedPieces.join(" ".join(line.split())) for line in lines]
                for lines in references
            ]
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
            return [found[:n] for found in self._search(sources, beam, batch_size, lanes)]

    def score(self, pairs: Iterable[str | tuple[str, str]], *, first_line: int = 1) -> list[float]:
        """The log-probability in nats of each target given its source. A pair is a tuple, or a
        line with a tab."""
        if isinstance(pairs, str):
            raise InputError("expected a list of pairs, not one string")
        rows = [
            (p.split("\t") if p.strip() else ("", "")) if isinstance(p, str) else p for p in pairs
        ]
        refuse(
            [
                f"line {n}: expected a source, a tab and a target"
                for n, row in enumerate(rows, first_line)
                if len(row) != 2
            ]
        )
        sources, targets = (
            within_limit(
                self.vocabulary.encode(tidied(row[side] for row in rows)), PAIR_LIMIT, first_line
            )
            for side in range(2)
        )
        lengths = [
            (len(source), len(target)) for source, target in zip(sources, targets, strict=True)
        ]
        return log_probabilities(
            self,
            lengths,
            lambda items: batch_of(
                self.layout, [sources[i] for i in items], [targets[i] for i in items]
            ),
        )

    def showcase(self, dataset: Pairs) -> Showcase:
        every = dataset.source_ids()
        shown = sorted(range(len(every)), key=lambda item: not 0 < len(every[item]) <= 40)[:6]
        sources, references = [every[item][:40] or [0] for item in shown], dataset.references[0]
        with self.inference():
            found = [best[0].ids for best in self._search_batch(sources, self.settings.decode.beam)]
            weights = self.model.alignment(batch_of(self.layout, sources[:1], found[:1]))
        columns, rows = (
            [self.vocabulary.symbols[t] for t in (*side[0], END)] for side in (sources, found)
        )
        decode = self.vocabulary.decode
        samples = [
            (decode(s), decode(t), references[i])
            for s, t, i in zip(sources, found, shown, strict=True)
        ]
        picture = Picture(
            "Attention of the translation to its source", weights.cpu().numpy(), columns, rows
        )
        return Showcase(("Source", "Translation", "Reference"), samples, picture)

    def _pairs(self, encoded: Encoded, items: Ints, seed: int | None) -> Pairs:
        return Pairs(encoded, items, self.layout, self.settings.batch, seed)

    def _search(
        self, sources: list[list[int]], beam: int, batch_size: int, lanes: Lanes
    ) -> list[list[Translation]]:
        worded = np.flatnonzero([len(ids) for ids in sources])
        size = min(batch_size, -(-len(worded) // lanes.count))
        groups = [
            worded[g]
            for g in similar_lengths(
                [len(sources[i]) for i in worded], size, _HYPOTHESIS_POSITIONS // beam
            )
        ]
        found = [[Translation("", 0.0)] for _ in sources]
        results = lanes.map(
            lambda items: self._search_batch([sources[i] for i in items], beam), groups
        )
        for items, result in zip(groups, results, strict=True):
            for item, hypotheses in zip(items, result, strict=True):
                found[item] = [
                    Translation(self.vocabulary.decode(h.ids), h.score) for h in hypotheses
                ] or found[item]
        return found

    def _search_batch(self, sources: list[list[int]], beam: int) -> list[list[Hypothesis]]:
        decode, lengths = self.settings.decode, np.array([len(ids) for ids in sources])
        limits = np.full(len(sources), decode.max_length)
        if decode.max_ratio:
            limits = np.minimum(limits, (lengths * decode.max_ratio).astype(int) + 10)
        step = self.model.decoder(batch_of(self.layout, sources, [[]] * len(sources)))
        return beam_search(step, limits, beam, decode.alpha, decode.k)
