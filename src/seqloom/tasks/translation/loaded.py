"""A trained translation model: translating, scoring, and the samples for its report."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from seqloom.data.layout import Ids, Indices
from seqloom.errors import InputError, log, require_within
from seqloom.files import PathLike
from seqloom.formats.text import single_spaced
from seqloom.tasks.builder import Bundle
from seqloom.tasks.loaded import (
    LoadedModel,
    Score,
    inference,
    map_batched,
    normalise_lines,
    score_of,
    sequence_log_probabilities,
    truncate,
)
from seqloom.tasks.samples import Picture, Samples
from seqloom.tasks.translation.corpus.pairs import Pairs, batch_of_pairs
from seqloom.tasks.translation.models.base import EncoderDecoder
from seqloom.tasks.translation.search import Search, Translation
from seqloom.tasks.translation.settings import BEAM_LIMIT, PAIR_LIMIT, TranslationSettings
from seqloom.tasks.translation.text.glossary import Glossary, GlossaryLike
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

if TYPE_CHECKING:
    from seqloom.formats.messages.memory import Memory
    from seqloom.tasks.translation.filling import Memories

_SAMPLES = 6
_SHOWN_TOKENS = 40
_SHOWN_CHARACTERS = 300


class Translator(LoadedModel[TranslationSettings, PairTokenizer, EncoderDecoder]):
    """Translates raw text, catalogues and documents, and scores given translations.

    `to` is the target language, for a model that has several. A `glossary` is a table's path, or a
    mapping from terms to their translations. A `memory` is a file of finished translations, or a
    list of such.
    """

    _memory: tuple[object, "Memory"] | None = None

    def translate(
        self,
        lines: Iterable[str],
        *,
        to: str | None = None,
        glossary: GlossaryLike | None = None,
        memory: "Memories" = None,
        beam: int | None = None,
        sample: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> list[str]:
        """Return the best translation of each line, or a `sample`. A blank line stays blank."""
        ranked = self.nbest(
            lines,
            1,
            to=to,
            glossary=glossary,
            memory=memory,
            beam=beam,
            sample=sample,
            seed=seed,
            batch_size=batch_size,
        )
        return [best.text for (best,) in ranked]

    def nbest(
        self,
        lines: Iterable[str],
        n: int,
        *,
        to: str | None = None,
        glossary: GlossaryLike | None = None,
        memory: "Memories" = None,
        beam: int | None = None,
        sample: bool = False,
        seed: int = 0,
        batch_size: int | None = None,
        first_line: int = 1,
    ) -> list[list[Translation]]:
        """Return up to `n` translations of each line, best first. A match has one, scored 0."""
        settings = self._settings
        require_within("nbest", n, 1, BEAM_LIMIT)
        require_within("the seed", seed, 0, 2**63 - 1)
        if sample and (n > 1 or beam not in (None, 1)):
            raise InputError("a sample is one translation, drawn without a beam; leave out one")
        if beam is None:
            beam = 1 if sample else max(settings.decode.beam, n)
        batch_size = settings.batch.eval_size if batch_size is None else batch_size
        require_within("the beam (at least nbest)" if n > 1 else "the beam", beam, n, BEAM_LIMIT)
        require_within("the batch size", batch_size, 1, 10**6)
        language = self._language(to)
        terms = None
        if glossary is not None:
            self._assets.require_sentinels("a glossary")
            terms = Glossary.open(glossary, settings.data.source, language, settings.data.encoding)
        lines = normalise_lines(lines)
        matches = self._recall(lines, memory, language) if memory else {}
        unknown = ["" if number in matches else line for number, line in enumerate(lines)]
        with self._decoding(settings.decode) as lanes:
            search = Search(
                self._model,
                self._assets,
                settings.decode.model_copy(update={"beam": beam}),
                settings.data.source,
                batch_size,
                lanes,
                terms,
                seed if sample else None,
            )
            ranked = search.translate(unknown, language, n, first_line)
        return [matches.get(number, own) for number, own in enumerate(ranked)]

    def translate_file(
        self,
        path: PathLike,
        output: PathLike,
        *,
        to: str | None = None,
        glossary: GlossaryLike | None = None,
        memory: "Memories" = None,
        beam: int | None = None,
        batch_size: int | None = None,
        overwrite: bool = False,
    ) -> int:
        """Fill in a catalogue or a table, or translate a document. Return the count of entries.

        An output that is there gets a backup, and a catalogue keeps its own translations, unless it
        is to be overwritten.
        """
        from seqloom.formats.filling import fill_file
        from seqloom.tasks.translation.filling import FileTranslation, files_of

        memories = files_of(memory)
        nbest = partial(self.nbest, glossary=glossary, beam=beam, batch_size=batch_size)
        model = FileTranslation(
            self._settings.data, self._assets.statistics, to, memories, self._language, nbest
        )
        terms = None if isinstance(glossary, Mapping) else glossary
        fillings = fill_file(
            path, output, model, [terms, *memories, *self._bundle.files], overwrite
        )
        if recalled := sum(filling.is_recalled for filling in fillings):
            log.info("%s: translations from the memory: %s", output, f"{recalled:,}")
        return len(fillings)

    def score(self, pairs: Iterable[str | tuple[str, str]]) -> list[float]:
        """Return the log-probability in nats of each target given its source.

        A pair is a tuple, or a line with a tab between the two.
        """
        return [x["log_probability"] for x in self.score_with_counts(pairs)]

    def score_with_counts(
        self, pairs: Iterable[str | tuple[str, str]], *, first_line: int = 1
    ) -> list[Score]:
        """Score each pair, and count its target's tokens and how many of them are unknown."""
        if isinstance(pairs, str):
            raise InputError("expected a list of pairs, not one string")
        rows = [_split_pair(pair, number) for number, pair in enumerate(pairs, first_line)]
        sides = self._assets.encode_pairs(rows, self._language(None))
        sources, targets = (truncate(side, PAIR_LIMIT, first_line) for side in sides)
        model = self._model

        def run(items: Indices) -> list[float]:
            batch = batch_of_pairs(
                model.layout, [sources[i] for i in items], [targets[i] for i in items], self._assets
            )
            losses = model.output.cross_entropy(model(batch), batch.targets).per_row
            if self._assets.moves_language:  # its token is given, and not predicted
                losses[batch.target_layout.offsets[:-1].tolist()] = 0
            return sequence_log_probabilities(losses, batch.target_layout)

        lengths = list(zip(map(len, sources), map(len, targets), strict=True))
        with self._decoding(self._settings.decode) as lanes:
            values = map_batched(run, lengths, self._settings.batch.eval_size, lanes)
        unknown_id = self._assets.unknown_id
        return [score_of(x, ids, unknown_id) for x, ids in zip(values, targets, strict=True)]

    def _language(self, to: str | None) -> str | None:
        """Settle the target language, by the name that the model knows it under."""
        targets = self._settings.data.targets
        stated = self._assets.statistics.target_language
        known = list(self._assets.language_ids) or targets or ([stated] if stated else [])
        wanted = to or (targets[0] if len(targets) == 1 else None)
        if not wanted or not known or wanted in known:
            self._assets.source_prefix(wanted)  # a model of several languages refuses to guess
            return wanted
        from seqloom.formats.languages import best_matches  # it loads Babel's tables

        if len(places := best_matches(known, wanted)) != 1:
            raise InputError(f"this model translates into {' and '.join(known)}, not into {wanted}")
        return known[places[0]]

    def _recall(
        self, lines: Sequence[str], memory: "Memories", language: str | None
    ) -> dict[int, list[Translation]]:
        """Find the lines' exact matches. The memory is read again only if it has changed."""
        from seqloom.formats.messages.memory import Memory
        from seqloom.formats.messages.message import Message
        from seqloom.tasks.translation.filling import entries_of, files_of, open_memories

        data, stated = self._settings.data, self._assets.statistics
        languages = data.source or stated.source_language, language or stated.target_language
        parts = open_memories(files_of(memory), data, *languages)
        origin = [part.origin for part in parts]
        if not self._memory or self._memory[0] != origin:
            self._memory = origin, Memory(entries_of(parts))
        matches = enumerate(self._memory[1].recall(Message(line.strip())) for line in lines)
        return {n: [Translation(" ".join(x.text.splitlines()), 0.0)] for n, x in matches if x}


def _split_pair(pair: str | tuple[str, str], number: int) -> tuple[str, str]:
    sides: Sequence[str] = pair
    if isinstance(pair, str):
        sides = pair.split("\t") if pair.strip() else ("", "")
    if len(sides) != 2:
        raise InputError(f"line {number}: expected a source, a tab and a target")
    source, target = normalise_lines(sides)
    return source, target


def show_translations(bundle: Bundle, dataset: Pairs) -> Samples:
    model = bundle.model
    tokenizer = bundle.assets
    settings = bundle.settings
    language, places = next(iter(dataset.places_by_language.items()))
    source_lengths = dataset.lengths(0)[:, 0] - 1

    def is_unsuitable(place: int) -> bool:
        return not 0 < source_lengths[place] <= _SHOWN_TOKENS

    shown = sorted(places, key=is_unsuitable)[:_SAMPLES]
    sources = [single_spaced(dataset.source_lines[x])[:_SHOWN_CHARACTERS] for x in shown]
    with inference(model) as lanes:
        search = Search(model, tokenizer, settings.decode, settings.data.source, _SAMPLES, lanes)
        translations = [best.text for (best,) in search.translate(sources, language)]
        passage = search.passages({1: tokenizer.finder.mask(sources[0])}, language)[0]
        (hypotheses,) = search.hypotheses([passage])
        target = hypotheses[0].ids if hypotheses else []
        pair = batch_of_pairs(model.layout, [passage.ids], [target], tokenizer)
        attention = model.alignment(pair).cpu().numpy()

    def labels(ids: Ids) -> list[str]:
        return [tokenizer.symbols[token] for token in ids]

    references = [dataset.references[0][place] for place in shown]
    samples = list(zip(sources, translations, references, strict=True))
    picture = Picture(
        "Attention to the source", attention, labels(pair.source), labels(pair.targets)
    )
    return Samples(("Source", "Translation", "Reference"), samples, picture)
