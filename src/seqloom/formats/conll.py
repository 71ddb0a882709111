"""CoNLL and its relatives, which have a word on each line, and the BIO tags of entities."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise

from seqloom.errors import InputError, first_few, log, quoted, refuse
from seqloom.formats.kinds import DELIMITERS, commonest_width, split_cells
from seqloom.formats.names import is_usual
from seqloom.formats.tables import note_left_out
from seqloom.formats.tables.header import Chosen, TwoReadings
from seqloom.formats.text import plain_name, read_lines, suffix_of

_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_OFTEN_NONE = ("feats", "misc")  # there `_` is a value, and not the lack of one
_DECLARATION = re.compile(r"#\s*global\.columns\s*=(.*)")  # of CoNLL-U Plus
_WORD_NAMES = ("form", "word", "words", "token", "tokens", "text")
_ENTITY_NAMES = ("ner", "ner tag", "ner tags", "ne", "entity", "entities", "bio", "iob")
_LABEL_NAMES = ("label", "labels", "tag", "tags", *_ENTITY_NAMES)
_POS_NAMES = ("upos", "pos")
_SENTENCE_NAME = re.compile(r"(sent|sentence|doc|document|utterance)[ .-]?(#|id|idx|index|n\w*)?")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes
_ENTITY_SUFFIXES = (".bio", ".iob", ".iob2")
_SEPARATORS = (*DELIMITERS, " ")  # the space is last, since it may follow any of the others
_SAMPLE_LINES = 2000
_HEADER_LINES = 10
_MOST_PROBLEMS = 1000
_MOST = 0.9
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?|O", re.IGNORECASE)

Column = Sequence[str]
Sentence = tuple[list[str], list[str]]
"""Its words, and their labels. A word without one has the empty string."""


@dataclass(frozen=True)
class _Shape:
    """How a file lays out its words."""

    separator: str
    width: int
    word: int
    label: int
    is_conll_u: bool
    has_ranges: bool
    header_line: int
    header: list[str]
    sentence_ids: list[int]
    """The columns in which another value begins a sentence."""
    word_numbers: list[int]
    """The columns in which a count that starts again does."""
    read_as: dict[str, str]
    """The labels that stand for another, or for none."""


@dataclass(frozen=True)
class ConllFile:
    name: str
    encoding: str
    columns: Chosen = None
    unlabelled: str = "auto"

    def read(self) -> Iterator[tuple[int, Sentence]]:
        """Yield each sentence that has a label, after the line of its first word."""
        lines = read_lines(self.name, self.encoding)
        sample = list(islice(lines, _SAMPLE_LINES))
        shape = self._shape_of(sample)
        left_out = []
        for rows in self._sentences(chain(sample, lines), shape):
            labels = [shape.read_as.get(x[shape.label], x[shape.label]) for _, x in rows]
            left_out += [line for (line, _), x in zip(rows, labels, strict=True) if not x]
            if any(labels):
                yield rows[0][0], ([cells[shape.word] for _, cells in rows], labels)
        note_left_out(self.name, left_out, "words without a label")

    def _sentences(
        self, lines: Iterator[str], shape: _Shape
    ) -> Iterator[list[tuple[int, list[str]]]]:
        problems: list[str] = []
        rows: list[tuple[int, list[str]]] = []
        for number, line in enumerate(chain(lines, [""]), 1):
            cells = split_cells(line, shape.separator)
            if number <= shape.header_line or _is_skipped(line, cells, shape):
                continue
            is_word = bool(cells) and "-DOCSTART-" not in map(str.upper, cells[: shape.word + 1])
            if is_word and shape.header:
                cells += [""] * (shape.width - len(cells))
            if is_word and (problem := _problem_with(cells, shape)):
                problems.append(f"{self.name}, line {number}: {problem}")
                if len(problems) == _MOST_PROBLEMS:
                    break
                continue
            if rows and (not is_word or _begins_sentence(cells, rows[0][1], rows[-1][1], shape)):
                yield rows
                rows = []
            if is_word:
                rows.append((number, cells))
        refuse(problems)

    def _shape_of(self, sample: list[str]) -> _Shape:
        filled = [line for line in sample if line.strip() and not line.startswith("#")]
        if not filled:
            raise InputError(f"{self.name} has no words in its first {_SAMPLE_LINES:,} lines")
        separator, width, rows = commonest_width(filled, _SEPARATORS)
        if 2 * len(rows) <= sum(bool(split_cells(line, separator)) for line in filled):
            raise InputError(
                f"{self.name} is not in CoNLL's form: a word and its label on each line, in "
                f"columns, and an empty line after each sentence. It begins with {filled[0][:80]!r}"
            )
        header_line, header = _find_header(sample, separator, rows)
        if title := sum(map(bool, sample[: max(header_line - 1, 0)])):
            log.info("%s: rows skipped as a title: %d", self.name, title)
        has_ranges = width > 2 and 2 * sum(row[0].isdecimal() for row in rows) > len(rows)
        rows = [x for x in rows if x != header and not (has_ranges and _NOT_A_WORD.fullmatch(x[0]))]
        columns: list[Column] = list(zip(*rows, strict=True))
        columns = columns or [()] * width
        declared = next((x[1].split() for x in map(_DECLARATION.match, sample) if x), [])
        numbering = next((x for x in range(width - 2) if not _is_numbering(columns[x])), width - 2)
        is_conll_u = bool(declared) or suffix_of(self.name) == ".conllu"
        is_conll_u |= not header and columns[0][0][:1].isdecimal() and numbering > 0 and width == 10
        names = [plain_name(x) for x in declared or header or (_CONLL_U if is_conll_u else ())]
        if names:
            width = len(names)
            columns = (columns + [()] * width)[:width]

        chosen = [self._place_of(column, names, width) for column in self.columns or ()]
        if len(chosen) > 2:
            raise InputError("data.columns must name the labels, or the words and the labels")
        word = next((names.index(x) for x in _WORD_NAMES if x in names), numbering)
        word = chosen[0] if len(chosen) == 2 else word
        label = chosen[-1] if chosen else self._labels_among(columns, names, word)
        if width > 2:
            said = "%s: reading column %d as the words, and column %d as the labels (%s)"
            log.info(said, self.name, word + 1, label + 1, quoted([*dict.fromkeys(columns[label])]))

        body = "".join("w" if split_cells(x, separator) else " " for x in sample[header_line:])
        ids, counts = _sentence_columns(names, columns[:word], is_conll_u or " " in body.strip())
        return _Shape(
            separator,
            width,
            word,
            label,
            is_conll_u,
            word > 0 and (has_ranges or is_conll_u),
            header_line,
            header,
            [x for x in ids if x not in (word, label)],
            counts,
            self._read_as(columns[label], is_conll_u and names[label] not in _OFTEN_NONE),
        )

    def _read_as(self, labels: Column, has_nulls: bool) -> dict[str, str]:
        if self.unlabelled != "auto":
            return dict.fromkeys(map(str.strip, self.unlabelled.split(",")), "")
        if "O" not in labels and _has_entities(labels):
            return {"_": "O"}
        return {"_": ""} if has_nulls else {}

    def _labels_among(self, columns: list[Column], names: list[str], word: int) -> int:
        """Go by the names, or else take the entities where there should be some, or the last."""
        if named := [names.index(x) for x in _LABEL_NAMES if x in names]:
            return named[0]
        last = len(columns) - 1
        pos = [names.index(x) for x in _POS_NAMES if x in names]
        ends_in_tags = set(columns[last]) <= {"O", "_"} or _has_entities(columns[last])
        if names or ends_in_tags or suffix_of(self.name) in _ENTITY_SUFFIXES:
            layers = {
                place: {row for row, tag in enumerate(column) if tag.upper() not in ("O", "_")}
                for place, column in enumerate(columns)
                if place != word and _has_entities(column) and not _has_phrases(column)
            }
            if layers:
                return self._outermost(layers, columns)
        if not pos and last == word:
            raise InputError(
                f"{self.name} has no labels after its words; name them with data.columns"
            )
        return pos[0] if pos else last

    def _outermost(self, layers: dict[int, set[int]], columns: list[Column]) -> int:
        """Choose, by the rows that each column tags, the one within which the others are nested."""
        outer, *others = sorted(layers, key=lambda place: -len(layers[place]))
        for other in others:
            inside = len(layers[other] & layers[outer])
            if not _MOST * len(layers[other]) <= inside < _MOST * len(layers[outer]):
                earlier, later = sorted([outer, other])
                first, second = (quoted(sorted(set(columns[x]))) for x in (later, earlier))
                raise TwoReadings(
                    f"{self.name} has two columns of entities. For the labels {first}",
                    [later + 1],
                    f"for {second}",
                    [earlier + 1],
                )
        return outer

    def _place_of(self, column: str | int, names: Sequence[str], width: int) -> int:
        if isinstance(column, int) and column <= width:
            return column - 1
        if isinstance(column, str) and plain_name(column) in names:
            return names.index(plain_name(column))
        known = ", ".join(names) or f"1 to {width}"
        raise InputError(f"{self.name} has no column {column} for data.columns, but only {known}")


def is_entity_tag(label: str) -> bool:
    return bool(_TAG.fullmatch(label))


def mark_entities(labels: Sequence[str]) -> bool:
    """Tell whether these are the tags of BIO, or of a relative such as IOB1, BIOES or BILOU."""
    matches = [_TAG.fullmatch(label) for label in labels]
    return all(matches) and any(match and match[1] in tuple("BIbi") for match in matches)


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """List each entity's first word, last word and type.

    As in CoNLL's own scorer, an `I` that goes on with nothing begins an entity.
    """
    found: list[tuple[int, int, str]] = []
    open_type = None
    for place, tag in enumerate(tags):
        match = _TAG.fullmatch(tag)
        if not match or not match[1]:
            open_type = None
            continue
        prefix, kind = match[1].upper(), match[2] or ""
        goes_on = prefix in "IEL" and kind == open_type
        found.append((found.pop()[0] if goes_on else place, place, kind))
        open_type = kind if prefix in "BI" else None
    return found


def _find_header(sample: list[str], separator: str, rows: list[list[str]]) -> tuple[int, list[str]]:
    """Find a line that names the words and the labels. What is above it is a title."""
    for number, line in enumerate(sample[:_HEADER_LINES], 1):
        cells = split_cells(line, separator)
        names = set(map(plain_name, cells))
        if names.isdisjoint(_WORD_NAMES):
            continue
        heads_tags = (
            x[0] not in x[1:] and not is_entity_tag(x[0]) and _has_entities(x[1:])
            for x in zip(*rows, strict=True)
        )
        is_other_header = rows[:1] == [cells] and (all(map(is_usual, cells)) or any(heads_tags))
        if is_other_header or names.intersection(_LABEL_NAMES + _POS_NAMES):
            return (0, []) if line.startswith("#") else (number, cells)
    return 0, []


def _has_entities(column: Column) -> bool:
    """Allow for a few stray tags, and for schemes without prefixes, in which most words are `O`."""
    tags = [tag for tag in column if tag != "_"]
    usual = sum(tag in ("B", "I", "O") or (len(tag) > 2 and is_entity_tag(tag)) for tag in tags)
    return 2 * usual > len(tags) and set(tags) != {"O"}


def _has_phrases(column: Column) -> bool:
    """Tell a chunker's tags, which CoNLL-2003 has before the entities."""
    return any(tag[2:] == "NP" for tag in column)


def _sentence_columns(
    names: list[str], before_words: list[Column], has_gaps: bool
) -> tuple[list[int], list[int]]:
    """Find the sentences' ids and the words' numbers: by name or, without empty lines, by sight."""
    ids = [place for place, name in enumerate(names) if _SENTENCE_NAME.fullmatch(name)]
    if has_gaps or any(names[place].startswith("sent") for place in ids):
        return ids, []
    numbers = {place: x for place, x in enumerate(before_words) if _is_numbering(x)}
    ids += [place for place, x in numbers.items() if _comes_in_runs(x)]
    return ids, [place for place, x in numbers.items() if place not in ids and _counts_up(x)]


def _is_numbering(column: Column) -> bool:
    return sum(bool(re.search(r"\d|^$", cell)) for cell in column) > _MOST * len(column)


def _counts_up(column: Column) -> bool:
    numbers = [int(cell) for cell in column if _are_numbers(cell)]
    return all(later in (earlier + 1, numbers[0]) for earlier, later in pairwise(numbers))


def _comes_in_runs(column: Column) -> bool:
    """An id may be given only with a sentence's first word."""
    changes = sum(bool(b) and a != b for a, b in pairwise(column))
    return 2 * changes < len(column)


def _are_numbers(*cells: str) -> bool:
    return all(cell.isdecimal() and len(cell) < 20 for cell in cells)


def _begins_sentence(cells: list[str], first: list[str], last: list[str], shape: _Shape) -> bool:
    """Compare a row with the first and the last of the sentence so far."""
    return any(cells[x] not in ("", first[x]) for x in shape.sentence_ids) or any(
        _are_numbers(cells[x], last[x]) and int(cells[x]) <= min(int(last[x]), 1)
        for x in shape.word_numbers
    )


def _is_skipped(line: str, cells: list[str], shape: _Shape) -> bool:
    """Outside CoNLL-U a `#` may be a word, or begin one."""
    if shape.has_ranges and cells and _NOT_A_WORD.fullmatch(cells[0]):
        return True
    if shape.is_conll_u:
        return line.startswith("#")
    if cells and cells == shape.header:  # joined files repeat it
        return True
    is_remark = line.startswith("# id ") or (line.startswith("# ") and "=" in cells[1:-1])
    fewest = max(shape.word, shape.label) + 1 if shape.header else shape.width
    return is_remark or (line.startswith("#") and not fewest <= len(cells) <= shape.width)


def _problem_with(cells: list[str], shape: _Shape) -> str:
    if len(cells) != shape.width or max(shape.word, shape.label) >= len(cells):
        shown = first_few([repr(cell[:30]) for cell in cells[:6]])
        return f"expected {shape.width} columns, found {len(cells)} ({shown})"
    return "" if cells[shape.label] else "the word has no label"
