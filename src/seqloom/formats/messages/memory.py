"""A translation memory: exact matches to reuse, and near ones to show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from seqloom.formats.messages.message import Filling, Finished, Message, with_edges_of
from seqloom.formats.text import normalise_text, single_spaced

_NEAR = 70
"""The least similarity of a near match, in percent."""
_LONGEST_COMPARED = 2000
_COMPARED_AT_ONCE = 1 << 26


class Memory:
    def __init__(self, entries: Iterable[Finished] = ()) -> None:
        """Of two entries that fit equally well, the earlier wins."""
        self._by_source: defaultdict[str, list[Finished]] = defaultdict(list)
        for entry in entries:
            if entry.message.text.strip() and entry.translation.strip():
                self._by_source[_plain(entry.message.text)].append(entry)

    def recall(self, message: Message) -> Filling | None:
        if not (entries := self._by_source.get(_plain(message.text))):
            return None

        def fit(entry: Finished) -> tuple[bool, ...]:
            own = entry.message
            are_same = (
                own.context == message.context,
                own.text == message.text,
                own.written == message.written,
            )
            return (
                not entry.is_obsolete,
                own.form == message.form,
                *are_same,
                own.key == message.key,
            )

        best = max(entries, key=fit)
        source, text = best.message.text, best.translation
        doubts = {
            "obsolete": best.is_obsolete,
            "another context": best.message.context != message.context,
            "another plural form": best.message.form != message.form,
            "other line breaks": source.strip().count("\n") != message.text.strip().count("\n"),
            "one of several": any(x.translation != text for x in entries if fit(x) == fit(best)),
        }
        reasons = [name for name, applies in doubts.items() if applies]
        return Filling(
            text if source == message.text else with_edges_of(message.text, text),
            is_recalled=True,
            needs_review=bool(reasons),
            notes=[", ".join(["from the memory", *(reasons or ["exact match"])])],
            written=best.written if best.message.written == message.written else "",
        )

    def nearest(self, texts: Sequence[str]) -> Iterator[tuple[int, Finished] | None]:
        """Yield for each text the most similar entry, if one is near, after its similarity."""
        from rapidfuzz import process

        sources = [source for source in self._by_source if len(source) <= _LONGEST_COMPARED]
        if not sources:
            yield from (None for _ in texts)
            return
        step = _COMPARED_AT_ONCE // len(sources) + 1
        for start in range(0, len(texts), step):
            wanted = list(map(_plain, texts[start : start + step]))
            for row in process.cdist(
                wanted, sources, score_cutoff=_NEAR, dtype=np.uint8, workers=-1
            ):
                best = int(row.argmax())
                entry = self._by_source[sources[best]][0]
                yield (min(int(row[best]), 99), entry) if row[best] else None


def _plain(text: str) -> str:
    return single_spaced(normalise_text(text))
