"""Tables of texts or pairs of texts, with their labels or without."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from seqloom.errors import InputError, quoted, saying_things_once
from seqloom.formats.names import LABELS, NUMBERING, TEXTS, is_among, words_of
from seqloom.formats.tables import note_left_out, read_every_row, read_table
from seqloom.formats.tables.header import Chosen, Columns, Layout, Row, TwoReadings
from seqloom.formats.tables.labels import number_in, plain_label
from seqloom.formats.text import plain_name

_FIRST = ("text", "sentence1", "sentence 1", "text1", "text 1", "text a", "premise", "question1")
_ALONE = ("sentence", "utterance", "review", "message", "tweet", "comment", "content", "question")
_SECOND = (
    "text pair",
    "sentence2",
    "sentence 2",
    "text2",
    "text 2",
    "text b",
    "hypothesis",
    "question2",
)
_LABEL = ("label", "labels", "gold label", "class", "category", "intent", "sentiment", "target")
_LESSER_LABEL = ("tags", "categories", "score", "rating", "similarity")
_QUERY = ("anchor", "query", "question")
_MATCH = ("positive", "answer", "passage", "document")
_NEVER_DATA = {"text", "label", "labels", "class", "category"}
_NOTES = "comment note remark prediction"
_PROSE_BYTES = 15
_PROSE_LETTERS = 0.8

_NULLS = {"", "nan", "<na>", "#n/a", "null", "\\n"}
_MAYBE_NULLS = {"na", "n/a", "?", "-", "unlabelled", "unlabeled"}
_SAMPLE_ROWS = 1000


class TextColumns(Columns):
    optional = takes_lists = ("label",)

    def are_names(self, cells: Sequence[str]) -> bool:
        return super().are_names(cells) or not _NEVER_DATA.isdisjoint(map(plain_name, cells))

    def may_be(self, role: str, name: str) -> bool:
        return super().may_be(role, name) and not is_among(
            name, TEXTS if role == "label" else LABELS
        )

    def confirm(
        self, where: str, names: Sequence[str], places: list[int], rows: list[list[str]]
    ) -> None:
        """Refuse another column of texts, which may be the other half of a pair."""
        if "second text" in self.roles or any(x is not None for x in self.locate_further(names)):
            return
        text, *label = (names[place] for place in places)
        for place, name in enumerate(names):
            cells = [row[place] for row in rows if place < len(row) and row[place]]
            is_aside = is_among(name, _NOTES) or "label" in words_of(name)
            if place in places or is_aside or 2 * len(cells) <= len(rows):
                continue
            if is_among(name, TEXTS) or (plain_name(text) != "text" and _are_prose(cells)):
                pair = [names[x] for x in sorted([places[0], place])]
                other = [*pair, *label] if label else [name]
                raise TwoReadings(
                    f"{where}: both {pair[0]!r} and {pair[1]!r} have texts. To read {text!r} alone",
                    [text, *label],
                    "for pairs" if label else "for the other",
                    other,
                )


class MatchColumns(TextColumns):
    def confirm(
        self, where: str, names: Sequence[str], places: list[int], rows: list[list[str]]
    ) -> None:
        """Refuse another column of numbers, which may say that a pair is no match."""
        pair = [names[place] for place in places]
        for place, name in enumerate(names):
            cells = {plain_label(row[place]) for row in rows if place < len(row)} - _NULLS
            is_id = not name or is_among(name, NUMBERING) or re.search(r"(?i)id\d*$", name)
            are_scores = all(x in ("true", "false") or number_in(x) is not None for x in cells)
            if place not in places and len(cells) > 1 and are_scores and not is_id:
                first = f"{where}: {name!r} may be a score. If every pair is a match"
                raise TwoReadings(first, pair, "to learn the scores", [*pair, name])


def label_columns(chosen: Chosen) -> TextColumns:
    if len(chosen or ()) > 2:
        return TextColumns(
            {"text": _FIRST, "second text": _SECOND, "label": _LABEL + _LESSER_LABEL}
        )
    return TextColumns(
        {"text": _FIRST + _ALONE, "label": _LABEL + _LESSER_LABEL}, [] if chosen else [_SECOND]
    )


def read_labelled(path: str, encoding: str, chosen: Chosen, unlabelled: str) -> Iterator[Row]:
    """Yield each row's text, any second text, and label. `unlabelled` is `data.unlabelled`."""
    columns = label_columns(chosen)
    place = len(columns.roles) - 1
    rows = read_table(path, encoding, columns, chosen)
    sample = list(islice(rows, _SAMPLE_ROWS))
    nulls = {"", *map(plain_label, unlabelled.split(","))}
    if unlabelled == "auto":
        markers = _NULLS | _MAYBE_NULLS | {"none"}
        others = {plain_label(row.cells[place]) for row in sample} - markers
        nulls = markers if others and None not in map(number_in, others) else _NULLS
    left_out = []
    for line, cells in chain(sample, rows):
        label = cells.pop(place)
        if plain_label(label) in nulls:
            left_out.append(line)
        else:
            yield Row(line, [cells[0], *filter(None, cells[1:]), label])
    note_left_out(path, left_out, "rows without a label")


def read_unlabelled(
    path: str,
    encoding: str,
    chosen: Chosen,
    are_pairs: bool | None,
    learned: Chosen = None,
    layout: Layout | None = None,
) -> Iterator[Row]:
    """Yield the text or the pair of every row. The columns that a model `learned` come first.

    If `are_pairs` is None, a second text is read if there is one, and may be empty.
    """
    further = [_SECOND] if are_pairs is None and not chosen else []
    roles: dict[str, Sequence[str]] = {"text": _FIRST + _ALONE}
    if are_pairs or (are_pairs is None and len(chosen or ()) > 1):
        roles["second text"] = _SECOND
    for role, column in zip(roles, learned or (), strict=False):
        roles[role] = (plain_name(str(column)), *roles[role])
    if chosen and len(chosen) == len(roles) + 1:  # as for training
        chosen = chosen[:-1]
    return read_every_row(path, encoding, TextColumns(roles, further), chosen, layout)


def is_header(line: str) -> bool:
    """Tell whether a line has several short cells, of which one names a column of texts."""
    cells = re.split(r"[\t;|]|,(?! )", line[:1000].replace('"', ""))
    are_short = len(cells) > 1 and all(len(cell.split()) <= 3 for cell in cells)
    return are_short and not {*_FIRST, *_ALONE}.isdisjoint(map(plain_name, cells))


def doubtful_labels(labels: Sequence[str]) -> list[str]:
    """List those that may mean no label. -1 is a class on a scale that is centred on 0."""
    plain = set(map(plain_label, labels))
    is_centred = plain - {"0"} == {"-1", "1"} or "-2" in plain
    doubtful = _MAYBE_NULLS if is_centred else {*_MAYBE_NULLS, "-1"}
    return [label for label in labels if plain_label(label) in doubtful]


def _are_prose(cells: list[str]) -> bool:
    """Names, dates, addresses and categories are not."""
    text = "".join(cells)
    letters = sum(x.isalpha() or x == " " for x in text)
    has_words = " " in text or not text.isascii()
    is_long = len(text.encode(errors="replace")) >= _PROSE_BYTES * len(cells)
    is_varied = 2 * len(set(cells)) > len(cells)
    return has_words and is_long and is_varied and letters >= _PROSE_LETTERS * len(text)


def read_pairs_of_texts(path: str, encoding: str, chosen: Chosen) -> Iterator[Row]:
    """Yield each row's two texts and, if the table has scores, its score."""
    roles = {"text": _QUERY + _FIRST, "second text": _MATCH + _SECOND}
    scored = TextColumns(roles | {"label": _LESSER_LABEL + _LABEL})
    has_scores = len(chosen or ()) > 2
    if not chosen:
        with suppress(InputError), saying_things_once(silent=True):
            sample = islice(read_table(path, encoding, scored), _SAMPLE_ROWS)
            has_scores = any(row.cells[2] for row in sample)
    left_out = []
    for row in read_table(path, encoding, scored if has_scores else MatchColumns(roles), chosen):
        if not all(row.cells) or (has_scores and plain_label(row.cells[2]) in _NULLS):
            left_out.append(row.line)
        elif has_scores and number_in(row.cells[2]) is None:
            raise InputError(
                f"{path}, line {row.line}: the score {quoted(row.cells[2:])} is not a number; "
                "name the two texts, and any score, with data.columns"
            )
        else:
            yield row
    note_left_out(path, left_out, "rows that lack a text or their score")
