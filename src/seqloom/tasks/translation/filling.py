"""What a file needs of a translation model: its languages, its memories, and its checks."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import get_args

from seqloom.errors import InputError, log
from seqloom.files import PathLike
from seqloom.formats.languages import are_different, best_matches, code_of
from seqloom.formats.messages.accelerators import Accelerators
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.memory import Memory
from seqloom.formats.messages.message import Finished, Message
from seqloom.formats.tables.header import Chosen
from seqloom.tasks.translation.corpus.files import BilingualFile, PairPart, find_parts
from seqloom.tasks.translation.search import Translation
from seqloom.tasks.translation.settings import PairDataSettings, SpanKind
from seqloom.tasks.translation.text.checks import failed_checks
from seqloom.tasks.translation.text.span_rules import current_span_rules
from seqloom.tasks.translation.text.statistics import CorpusStatistics

Memories = PathLike | Iterable[PathLike] | None


def files_of(memories: Memories) -> list[str]:
    paths = [memories] if isinstance(memories, str | os.PathLike) else memories or ()
    return [os.fspath(path) for path in paths]


def open_memories(
    paths: Sequence[str], data: PairDataSettings, source: str, target: str
) -> list[PairPart]:
    """Find their parts. A name such as `src` is that of a suffix, and of no file's language."""
    parts = []
    for path in paths:
        names = (x if code_of(x) or not Path(path).is_file() else "" for x in (source, target))
        own = dict(zip(("source", "target"), (name or None for name in names), strict=True))
        parts += find_parts(path, data.model_copy(update=own | {"protect": [], "columns": None}))
    return parts


def entries_of(parts: Iterable[PairPart]) -> Iterator[Finished]:
    for part in parts:
        if isinstance(part, BilingualFile) and (finished := part.finished()):
            yield from finished
        else:
            yield from (Finished(Message(source), target) for _, (source, target) in part.read())


@dataclass
class FileTranslation:
    """One call of `translate_file`."""

    data: PairDataSettings
    statistics: CorpusStatistics
    to: str | None
    memories: Sequence[str]
    settle: Callable[[str | None], str | None]
    """Gives the model's own name for a target language, or refuses it."""
    nbest: Callable[..., Sequence[Sequence[Translation]]]

    def __post_init__(self) -> None:
        self.encoding = self.data.encoding
        self.columns: Chosen = self.data.columns
        self._source = self.data.source or self.statistics.source_language

    def languages(self, path: str, source: str, target: str) -> tuple[str, str]:
        to = self.to
        if not to and target and len(known := self.data.targets) != 1:
            is_open = not known and not self.statistics.target_language
            to = next(
                (known[x] for x in best_matches(known, target)),
                target if known or is_open else None,
            )
        self.to = self.settle(to)
        ours = self._source, self.to or self.statistics.target_language
        for word, key, theirs, own in zip(
            ("from", "into"), ("source", "target"), (source, target), ours, strict=True
        ):
            if are_different(theirs, own):
                raise InputError(
                    f"{path} is to be translated {word} {theirs}, but the model "
                    f"translates {word} {own}; if those are one language, add data.{key}={theirs}"
                )
        return ours[0], ours[1] if code_of(ours[1]) or not target else target

    def filler(
        self, target: str, finished: Iterable[Finished], labels: Iterable[str] | None = None
    ) -> Filler:
        if not {"placeholders", "tags"} <= set(self.data.protect):
            log.warning("without data.protect, placeholders and tags may be damaged; check them")
        parts = open_memories(self.memories, self.data, self._source, self.to or target)
        kinds = set(get_args(SpanKind)) - {"numbers", "scripts"}
        finder = current_span_rules().finder(kinds, CorpusStatistics(), self.data.patterns or ())
        has_accelerators = labels is not None and "accelerators" in self.data.protect
        return Filler(
            lambda lines: [(best.text, best.score) for (best,) in self.nbest(lines, 1, to=self.to)],
            code_of(target) or target,
            Memory(chain(finished, entries_of(parts))),
            finder.places,
            partial(failed_checks, finder),
            Accelerators.among(labels or ()) if has_accelerators else None,
        )
