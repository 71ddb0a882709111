"""Back-off n-gram language models as ARPA text."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from seqloom.errors import InputError

NGRAM_LIMIT = 50_000_000

Words = tuple[str, ...]

NEVER = -99.0  # ARPA's logarithm for what has no probability
_SPACES = " \t\r\n"  # other white space may be a word, or inside one
_COUNT = re.compile(r"ngram\s+(\d{1,2})\s*=\s*(\d{1,18})", re.IGNORECASE)
_SECTION = re.compile(r"\\(\d{1,2})-grams:", re.IGNORECASE)


class NGram(NamedTuple):
    """A line of an ARPA file. Both figures are logarithms to base 10."""

    words: Words
    probability: float
    """That of the last word after the others."""
    backoff: float
    """What it costs to forget the first of these words, when they are the context."""


def arpa_lines(ngrams: Sequence[NGram]) -> Iterator[str]:
    counts = sorted(Counter(len(ngram.words) for ngram in ngrams).items())
    yield "\\data\\"
    yield from (f"ngram {length}={count}" for length, count in counts)
    for length, _ in counts:
        yield from ("", f"\\{length}-grams:")
        for words, probability, backoff in ngrams:
            if len(words) == length:
                line = f"{probability:.5f}\t{' '.join(words)}"
                yield f"{line}\t{backoff:.5f}" if backoff else line
    yield from ("", "\\end\\")


def read_arpa(lines: Iterable[str], name: str) -> Iterator[NGram]:
    """Yield the n-grams. Whatever stands before the first section of them is the header."""
    declared = 0
    length = 0
    for number, line in enumerate((line.strip(_SPACES) for line in lines), 1):
        if line.lower() == "\\end\\" and length:
            return
        if section := _SECTION.fullmatch(line):
            length = int(section[1])
        elif length and line:
            yield _parse_ngram(line, length, f"{name}, line {number}")
        elif count := _COUNT.fullmatch(line):
            declared += int(count[2])
            if declared > NGRAM_LIMIT:
                raise InputError(f"{name} has more than {NGRAM_LIMIT:,} n-grams; prune it")
    raise InputError(f"{name} is not a whole ARPA file: it must have n-grams, and then \\end\\")


def _parse_ngram(line: str, length: int, where: str) -> NGram:
    first, *fields = re.split(f"[{_SPACES}]+", line)
    try:
        probability, backoff = map(float, [first, *(fields[length:] or ["0"])])
        if len(fields) < length or not (probability < math.inf and backoff < math.inf):
            raise ValueError(line)
    except ValueError as error:
        raise InputError(
            f"{where}: expected a log-probability, a {length}-gram and perhaps a back-off weight"
        ) from error
    return NGram(tuple(fields[:length]), max(probability, NEVER), max(backoff, NEVER))
