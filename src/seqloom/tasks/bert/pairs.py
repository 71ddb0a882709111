"""Drawing BERT's sequences from documents."""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from seqloom.data.arrays import Ints

A_START, A_END, B_START, B_END, LABEL = range(5)
SINGLE = -1
"""The label of a sequence with no second part."""

Row = tuple[int, int, int, int, int]


def draw_sequences(
    sentences: Ints, documents: Ints, *, longest: int, short_share: float, paired: bool, seed: str
) -> Ints:
    """A row for each sequence: the token offsets of its two parts, and its label.

    `sentences` holds token offsets and `documents` sentence offsets, each with its end.
    """
    chance, found = random.Random(seed), array("q")
    room = longest - (3 if paired else 2)
    for document in range(len(documents) - 1):
        target = chance.randint(2, room) if chance.random() < short_share else room
        cuts = _cuts(sentences, documents, document)
        if paired:
            drawn = _pairs(cuts, sentences, documents, document, target, chance)
            rows = (_trimmed(row, room, chance) for row in drawn)
        else:
            starts = range(cuts[0], cuts[-1], target)
            rows = ((start, min(start + target, cuts[-1]), 0, 0, SINGLE) for start in starts)
        for row in rows:
            found.extend(row)
    return np.frombuffer(found, np.int64).reshape(-1, 5)


def _cuts(sentences: Ints, documents: Ints, document: int) -> list[int]:
    return sentences[documents[document] : documents[document + 1] + 1].tolist()


def _pairs(
    cuts: list[int],
    sentences: Ints,
    documents: Ints,
    document: int,
    target: int,
    chance: random.Random,
) -> Iterator[Row]:
    first, others = 0, len(documents) - 2
    while first < len(cuts) - 1:
        end = min(bisect_left(cuts, cuts[first] + target), len(cuts) - 1)
        middle = first + chance.randint(1, max(end - first - 1, 1))
        a = cuts[first], cuts[middle]
        if others and (middle == end or chance.random() < 0.5):
            other = chance.randrange(others)
            other += other >= document
            low, high = int(documents[other]), int(documents[other + 1])
            start = chance.randrange(low, high)
            wanted = sentences[start] + target - (a[1] - a[0])
            stop = bisect_left(sentences, wanted, start + 1, high)
            yield *a, int(sentences[start]), int(sentences[stop]), 1
            first = middle
        else:
            yield *a, cuts[middle], cuts[end], 0 if middle < end else SINGLE
            first = end


def _trimmed(row: Row, room: int, chance: random.Random) -> Row:
    """Drop tokens from the longer part, the second on a tie, each from either end at random."""
    a, b = row[A_END] - row[A_START], row[B_END] - row[B_START]
    if a + b <= room:
        return row
    kept_a = min(a, max(room - b, (room + 1) // 2))
    kept_b = room - kept_a
    start_a = row[A_START] + chance.getrandbits(a - kept_a).bit_count()
    start_b = row[B_START] + chance.getrandbits(b - kept_b).bit_count()
    return start_a, start_a + kept_a, start_b, start_b + kept_b, row[LABEL]
