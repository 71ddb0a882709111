"""The words of a sentence as pieces and windows, and the piece at which each is labelled."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import regex

from seqloom.data.layout import Ids, Indices
from seqloom.data.sequences import chunks
from seqloom.tasks.encoder.model import marked
from seqloom.tasks.encoder.wordpiece import MARKERS, WordPieces

_OPENING = regex.compile(
    r"""(?:(?!\u2019)[\p{Ps}\p{Pe}\p{Pi}\p{Pf}"`*_¿¡•…\u2013\u2014]|--|\.\.\.|<(?=\pL)"""
    r"|['\u2019](?!\w\w?$)){1,20}+(?=[@#$]?\w)"
)
"""The brackets, quotes and the like before a word. Corpora have `@x`, `#x` and `'s` as words."""

_OPENS, _WORD, _END = range(3)


def encode_words(
    sentences: Iterable[Iterable[str]], tokenizer: WordPieces
) -> Iterator[tuple[Ids, Indices]]:
    """Yield each sentence's ids, and the place of each word's first piece after any opening."""
    ids, places = array("i"), array("q")
    parts = chain.from_iterable(map(_parts_of, sentences))
    for chunk in chunks(parts, characters=lambda part: len(part[1])):
        encoded = tokenizer.encode_words([text for _, text in chunk])
        for (kind, _), pieces in zip(chunk, encoded, strict=True):
            if kind == _WORD:
                places.append(len(ids))
                pieces = pieces or [tokenizer.unknown_id]  # such as a zero-width space
            ids.extend(pieces)
            if kind == _END:
                yield np.asarray(ids), np.asarray(places)
                ids, places = array("i"), array("q")


def _parts_of(words: Iterable[str]) -> Iterator[tuple[int, str]]:
    for word in words:
        opening = None if word[:1].isalnum() else _OPENING.match(word)
        if opening and word not in MARKERS:
            yield _OPENS, opening[0]
            word = word[opening.end() :]
        yield _WORD, word
    yield _END, ""


def windows_of(
    ids: Ids, places: Indices, tokenizer: WordPieces, longest: int
) -> Iterator[tuple[Ids, Indices]]:
    """Yield marked sequences, each with the places in it that it is to label.

    Those are all the places, once each and in order. In a sentence that does not fit, each has a
    quarter of a window as context on either side.
    """
    room = longest - 2
    margin = 0 if len(ids) <= room else room // 4
    stride = room - 2 * margin
    for first in range(0, len(ids), stride):
        own = places[slice(*np.searchsorted(places, [first, first + stride]))]
        if len(own):
            start = max(first - margin, 0)
            window = ids[start : first + stride + margin].tolist()
            yield marked([window], tokenizer), own - start + 1
