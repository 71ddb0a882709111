"""CoNLL and CoNLL-U, which have a word on each line, and the BIO tags that mark entities."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from seqloom.errors import InputError, first_few, log, quoted, refuse
from seqloom.formats.tables.header import Chosen
from seqloom.formats.text import plain_name, read_lines, suffix_of

_CONLL_U = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_WORD_NAMES = ("form", "word", "words", "token", "tokens", "text")
_ENTITY_NAMES = ("ner", "ner tag", "ner tags", "entity", "entities", "bio", "iob")
_LABEL_NAMES = ("label", "labels", "tag", "tags", *_ENTITY_NAMES, "upos", "pos")
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # CoNLL-U's ranges and empty nodes
_ENTITY_SUFFIXES = (".bio", ".iob", ".iob2")
_SEPARATORS = "\t,;| "  # the space is last, since it may follow any of the others
_SAMPLE_LINES = 2000
_HEADER_LINES = 10
_MOST_PROBLEMS = 1000
_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?|O", re.IGNORECASE)


@dataclass(frozen=True)
class _Shape:
    """How a file lays out its words."""

    separator: str
    width: int
    word: int
    label: int
    is_conll_u: bool
    header_line: int
    header: list[str]


Sentence = tuple[list[str], list[str]]
"""Its words, and their labels."""


@dataclass(frozen=True)
class ConllFile:
    name: str
    encoding: str
    columns: Chosen = None

    def read(self) -> Iterator[tuple[int, Sentence]]:
        """Yield each sentence after the line of its first word."""
        lines = read_lines(self.name, self.encoding)
        sample = list(islice(lines, _SAMPLE_LINES))
        shape = self._shape_of(sample)
        problems: list[str] = []
        first = 0
        sentence: Sentence = [], []
        for number, line in enumerate(chain(sample, lines, [""]), 1):
            cells = _cells(line, shape.separator)
            if number <= shape.header_line or _is_skipped(line, cells, shape):
                continue
            if not cells or cells[0].upper() == "-DOCSTART-":
                if sentence[0]:
                    yield first, sentence
                sentence = [], []
            elif problem := _problem_with(cells, shape):
                problems.append(f"{self.name}, line {number}: {problem}")
                if len(problems) == _MOST_PROBLEMS:
                    break
            else:
                first = first if sentence[0] else number
                sentence[0].append(cells[shape.word])
                sentence[1].append(cells[shape.label])
        refuse(problems)

    def _shape_of(self, sample: list[str]) -> _Shape:
        """Take the separator that gives the most lines one number of columns."""
        filled = [line for line in sample if line.strip() and not line.startswith("#")]
        if not filled:
            raise InputError(f"{self.name} has no words in its first {_SAMPLE_LINES:,} lines")
        fits = []
        for separator in _SEPARATORS:
            widths = Counter(len(_cells(line, separator)) for line in filled)
            fits += [(count, separator, width) for width, count in widths.items() if width > 1]
        count, separator, width = max(fits, key=lambda fit: fit[0], default=(0, "", 0))
        rows = [cells for line in filled if (cells := _cells(line, separator or "\t"))]
        if 2 * count <= len(rows):
            raise InputError(
                f"{self.name} is not in CoNLL's form: a word and its label on each line, in "
                f"columns, and an empty line after each sentence. It begins with {filled[0][:80]!r}"
            )

        header_line, header = _find_header(sample, separator)
        names = header
        rows = [cells for cells in rows if cells != header and len(cells) == width]
        is_numbered = width > 2 and all(cells[0][:1].isdigit() for cells in rows)
        is_conll_u = suffix_of(self.name) == ".conllu" or (is_numbered and width == len(_CONLL_U))
        if is_conll_u:
            names = names or list(_CONLL_U)
            width = len(_CONLL_U)
        plain = list(map(plain_name, names))
        word = next((plain.index(x) for x in _WORD_NAMES if x in plain), int(is_numbered))
        last = _last_of_entities(rows, width) if suffix_of(self.name) in _ENTITY_SUFFIXES else None
        label = next((plain.index(x) for x in _LABEL_NAMES if x in plain), last or width - 1)
        chosen = [self._place_of(column, plain, width) for column in self.columns or ()]
        if len(chosen) > 2:
            raise InputError("data.columns must name the labels, or the words and the labels")
        word, label = [word, label][: 2 - len(chosen)] + chosen
        if width > 2:
            labels = list(dict.fromkeys(x for cells in rows for x in cells[label : label + 1]))
            said = "%s: reading column %d as the words, and column %d as the labels (%s)"
            log.info(said, self.name, word + 1, label + 1, quoted(labels))
        return _Shape(separator, width, word, label, is_conll_u, header_line, header)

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


def _cells(line: str, separator: str) -> list[str]:
    """Split a line, and drop the empty cells at its end. Only spreadsheets quote."""
    if separator == " ":
        return line.split()
    is_quoted = separator in ",;" and '"' in line
    split = next(csv.reader([line.replace("\r", " ")], delimiter=separator)) if is_quoted else None
    cells = [cell.strip() for cell in split or line.split(separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(sample: list[str], separator: str) -> tuple[int, list[str]]:
    """Find a line that names the words and the labels. What is above it is a title."""
    for number, line in enumerate(sample[:_HEADER_LINES], 1):
        cells = _cells(line, separator)
        names = set(map(plain_name, cells))
        if names.intersection(_WORD_NAMES) and names.intersection(_LABEL_NAMES):
            return (0, []) if line.startswith("#") else (number, cells)
    return 0, []


def _last_of_entities(rows: Sequence[list[str]], width: int) -> int | None:
    """Find the last column of BIO tags, which notes such as an annotator's name may follow."""
    places = (place for place in range(width) if mark_entities([cells[place] for cells in rows]))
    return max(places, default=None)


def _is_skipped(line: str, cells: list[str], shape: _Shape) -> bool:
    """Outside CoNLL-U a `#` may be a word, or begin one."""
    if shape.is_conll_u:
        return line.startswith("#") or bool(cells and _NOT_A_WORD.fullmatch(cells[0]))
    if cells and cells == shape.header:  # joined files repeat it
        return True
    is_remark = line.startswith("# id ") or (line.startswith("# ") and "=" in cells[1:-1])
    return is_remark or (line.startswith("#") and len(cells) != shape.width)


def _problem_with(cells: list[str], shape: _Shape) -> str:
    if len(cells) != shape.width or max(shape.word, shape.label) >= len(cells):
        shown = first_few([repr(cell[:30]) for cell in cells[:6]])
        return f"expected {shape.width} columns, found {len(cells)} ({shown})"
    return "" if cells[shape.label] else "the word has no label"
