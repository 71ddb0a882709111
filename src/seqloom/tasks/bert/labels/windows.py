"""A sentence's words as sequences that fit the encoder. A word is labelled at its first piece."""

from collections.abc import Iterator

import numpy as np

from seqloom.data.arrays import Ids, Indices
from seqloom.data.layout import offsets_of
from seqloom.tasks.bert.sequences import marked
from seqloom.tasks.bert.wordpiece import WordPieces


def windows_of(
    words: list[list[int]], tokenizer: WordPieces, longest: int
) -> Iterator[tuple[Ids, Indices]]:
    """Yield marked sequences, each with the places of the words that it is to label.

    Those are all the words, once each and in order. In a sentence that does not fit, each has a
    quarter of a window as context on either side.
    """
    words = [ids or [tokenizer.unknown_id] for ids in words]  # such as a zero-width space
    ids = [token for word in words for token in word]
    firsts = offsets_of(list(map(len, words)))[:-1]
    room = longest - 2
    margin = 0 if len(ids) <= room else room // 4
    stride = room - 2 * margin
    for first in range(0, len(ids), stride):
        own = firsts[slice(*np.searchsorted(firsts, [first, first + stride]))]
        if len(own):
            start = max(first - margin, 0)
            yield marked([ids[start : first + stride + margin]], tokenizer), own - start + 1
