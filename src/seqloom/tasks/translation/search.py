"""From lines to their ranked translations: by passages, in batches of similar length."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from seqloom.data.layout import Indices
from seqloom.errors import log
from seqloom.parallel.lanes import Lanes
from seqloom.search.beam import Hypothesis, beam_search
from seqloom.search.constraints import Constraints
from seqloom.search.sampling import sample_sentences
from seqloom.tasks.loaded import map_batched, truncate_line
from seqloom.tasks.translation.corpus.pairs import batch_of_pairs
from seqloom.tasks.translation.models.base import EncoderDecoder
from seqloom.tasks.translation.settings import PARAGRAPH_LIMIT, SOURCE_LIMIT, BeamSettings
from seqloom.tasks.translation.text.glossary import Glossary
from seqloom.tasks.translation.text.masks import Masked
from seqloom.tasks.translation.text.paragraphs import Splitter, gap_after
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

_SAMPLED_AMONG = 10  # beyond the likeliest few tokens, a smoothed model's tail is noise
_HYPOTHESIS_POSITIONS = 200_000  # source tokens x beam in one batch, which bounds the caches
_CANDIDATES = 1 << 25  # hypotheses x their possible extensions in one step


@dataclass(frozen=True)
class Translation:
    text: str
    score: float
    """The log-probability over the length penalty, summed over a line's passages."""


@dataclass(frozen=True)
class Passage:
    """What the model translates at once: a line, or a part of one."""

    source: Masked
    ids: list[int]
    """It has none if there is nothing in it to translate."""
    line: int
    """The number of its line."""
    part: int
    """Its place in that line."""


@dataclass(frozen=True)
class Search:
    """A way to translate with a model. With a `seed` it samples, and otherwise it takes a beam."""

    model: EncoderDecoder
    tokenizer: PairTokenizer
    settings: BeamSettings
    source_language: str | None
    batch_size: int
    lanes: Lanes
    glossary: Glossary | None = None
    seed: int | None = None

    def translate(
        self, lines: Sequence[str], language: str | None, n: int = 1, first_line: int = 1
    ) -> list[list[Translation]]:
        """Return up to `n` translations of each line, best first. A blank line has a blank one."""
        for number, line in enumerate(lines, first_line):
            if len(line) > PARAGRAPH_LIMIT:
                log.warning(
                    "line %d has %d characters; cut to %d", number, len(line), PARAGRAPH_LIMIT
                )
        numbered = dict(enumerate((line[:PARAGRAPH_LIMIT] for line in lines), first_line))
        ranked, faulty = self._translate(numbered, language, n, with_numbers=False)
        if faulty:
            again = {number: numbered[number] for number in faulty}
            ranked |= self._translate(again, language, n, with_numbers=True)[0]
        pairs = [(numbered[number], x.text) for number, own in ranked.items() for x in own]
        texts = iter(
            self.tokenizer.finder.without_copies(
                pairs, lambda words: (best.text for (best,) in self.translate(words, language))
            )
        )
        return [[Translation(next(texts), x.score) for x in own] for own in ranked.values()]

    def _translate(
        self, lines: Mapping[int, str], language: str | None, n: int, with_numbers: bool
    ) -> tuple[dict[int, list[Translation]], list[int]]:
        """Return the translations by the lines' numbers, and those that have lost some digits."""
        finder = self.tokenizer.finder
        terms = self.glossary.find if self.glossary else None
        masked = {
            x: finder.mask(line, terms, with_numbers).unwrapped() for x, line in lines.items()
        }
        passages = self.passages({x: line for x, (_, line, _) in masked.items()}, language)
        results = zip(passages, self.hypotheses(passages), strict=True)
        ranked, faulty = {}, []
        for number, own in groupby(results, key=lambda result: result[0].line):
            before, line, after = masked[number]
            joined = self._joined([*own], n)
            if any(finder.has_lost_digits(line, text) for text, _ in joined):
                faulty.append(number)
            ranked[number] = [
                Translation(before + finder.restore(text, line) + after, score)
                for text, score in joined
            ]
        return ranked, faulty

    def passages(self, lines: Mapping[int, Masked], language: str | None) -> list[Passage]:
        """Cut each line into one passage or more, and encode them."""
        tokenizer = self.tokenizer
        most_spans = len(tokenizer.sentinel_ids)
        splitter = Splitter(
            tokenizer.statistics, self.source_language, most_spans, self.settings.split
        )
        parts = [
            (source, number, part)
            for number, line in lines.items()
            for part, source in enumerate(splitter.split(line))
        ]
        encoded = tokenizer.encode_sources([source for source, _, _ in parts], language)
        passages = []
        for (source, number, part), ids in zip(parts, encoded, strict=True):
            is_needed = tokenizer.finder.needs_translating(source)
            kept = truncate_line(ids, SOURCE_LIMIT, number) if is_needed else []
            passages.append(Passage(source, kept, number, part))
        return passages

    def hypotheses(self, passages: Sequence[Passage]) -> list[list[Hypothesis]]:
        """Find each passage's hypotheses, best first. One without ids has none."""
        items = [item for item, passage in enumerate(passages) if passage.ids]
        lengths = np.array([len(passages[item].ids) for item in items], dtype=np.int64)

        def run(places: Indices) -> list[list[Hypothesis]]:
            return self._search_batch([passages[items[place]] for place in places])

        beam = self.settings.beam
        extensions = max(len(self.tokenizer), 8 * beam)  # it keeps several numbers for the best
        share = min(self.batch_size, max(_CANDIDATES // (beam * extensions), 1))
        # Longer sentences come fewer at a time, so that no batch needs more than the usual memory.
        mean_length = int(lengths.sum()) // max(len(items), 1) + 1
        positions = min(share * mean_length, _HYPOTHESIS_POSITIONS // beam)
        results = map_batched(run, lengths, share, self.lanes, positions)
        by_item = dict(zip(items, results, strict=True))
        return [by_item.get(item, []) for item in range(len(passages))]

    def _search_batch(self, passages: Sequence[Passage]) -> list[list[Hypothesis]]:
        model = self.model
        tokenizer = self.tokenizer
        settings = self.settings
        sources = [passage.ids for passage in passages]
        limits = [settings.limit_for(len(ids)) for ids in sources]
        predecessors = [passage.source.predecessors() for passage in passages]
        constraints = Constraints(
            tokenizer.end_id,
            np.maximum(limits, list(map(len, predecessors))),
            tokenizer.unwritable_ids,
            tokenizer.sentinel_ids,
            predecessors,
        )
        batch = batch_of_pairs(model.layout, sources, [[] for _ in sources], tokenizer)
        step = model.start_decoding(batch)
        penalty = settings.alpha_or_default, settings.k
        if self.seed is None:
            return beam_search(step, model.output, constraints, settings.beam, *penalty)
        seeds = [(self.seed, passage.line, passage.part) for passage in passages]
        drawn = sample_sentences(step, model.output, constraints, seeds, _SAMPLED_AMONG, *penalty)
        return [[hypothesis] for hypothesis in drawn]

    def _joined(
        self, results: Sequence[tuple[Passage, list[Hypothesis]]], n: int
    ) -> list[tuple[Masked, float]]:
        """Join the passages' hypotheses into the `n` translations with the best sums."""
        choices = [self._choices(passage.source, found[:n]) for passage, found in results]
        translations = []
        for score, picks in _best_sums([[score for _, score in own] for own in choices], n):
            parts = []
            for (passage, _), own, pick in zip(results, choices, picks, strict=True):
                text, _ = own[pick]
                parts += [text, gap_after(passage.source, text)]
            translations.append((Masked.joined(parts), score))
        return translations

    def _choices(self, source: Masked, found: Sequence[Hypothesis]) -> list[tuple[Masked, float]]:
        """Decode a passage's hypotheses. One that was not translated stays as it is."""
        decoded = [(self.tokenizer.decode(x.ids, source), x.score) for x in found]
        return decoded or [(source, 0.0)]


def _best_sums(scores: Sequence[Sequence[float]], n: int) -> list[tuple[float, list[int]]]:
    """Find the `n` best ways to take one score from each list, which is in falling order.

    A way is kept as its departures from the best one, so a long line costs little.
    """
    best: list[tuple[float, dict[int, int]]] = [(0.0, {})]
    for place, own in enumerate(scores):
        extended = (
            (total + score, departures | {place: pick} if pick else departures)
            for total, departures in best
            for pick, score in enumerate(own)
        )
        best = heapq.nlargest(n, extended, key=lambda way: way[0])
    places = range(len(scores))
    return [(total, [departures.get(place, 0) for place in places]) for total, departures in best]
