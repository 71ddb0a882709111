"""Drawing BERT's sequences from documents, and masking them."""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from seqloom.data.layout import Ids, Indices, Ints, Offsets
from seqloom.tasks.encoder.settings import MaskSettings
from seqloom.tasks.encoder.wordpiece import WordPieces

A_START, A_END, B_START, B_END, LABEL = range(5)
SINGLE = -1
"""The label of a sequence with no second part."""
_IS_NEXT = 0
_NOT_NEXT = 1

Row = tuple[int, int, int, int, int]


def draw_sequences(
    sentences: Offsets,
    documents: Offsets,
    *,
    longest: int,
    short_share: float,
    paired: bool,
    seed: str,
) -> Ints:
    """Return a (sequences, 5) table: the token offsets of each one's two parts, and its label.

    `sentences` holds token offsets and `documents` sentence offsets, each with its end.
    """
    rng = random.Random(seed)
    table = array("q")
    special_tokens = 3 if paired else 2
    max_tokens = longest - special_tokens
    for document in range(len(documents) - 1):
        target_length = rng.randint(2, max_tokens) if rng.random() < short_share else max_tokens
        cuts = sentences[documents[document] : documents[document + 1] + 1].tolist()
        if paired:
            for row in _pairs(cuts, sentences, documents, document, target_length, rng):
                table.extend(_trimmed(row, max_tokens, rng))
        else:
            for start in range(cuts[0], cuts[-1], target_length):
                end = min(start + target_length, cuts[-1])
                table.extend((start, end, 0, 0, SINGLE))
    return np.frombuffer(table, np.int64).reshape(-1, 5)


def _pairs(
    cuts: list[int],
    sentences: Offsets,
    documents: Offsets,
    document: int,
    target_length: int,
    rng: random.Random,
) -> Iterator[Row]:
    """Cut a document into pairs. About half take their second part from another document.

    `cuts` holds the token offsets of its sentences, followed by that of its end.
    """
    sentence_count = len(cuts) - 1
    other_documents = len(documents) - 2
    first = 0
    while first < sentence_count:
        end = min(bisect_left(cuts, cuts[first] + target_length), sentence_count)
        middle = first + rng.randint(1, max(end - first - 1, 1))
        a_start = cuts[first]
        a_end = cuts[middle]
        if other_documents and (middle == end or rng.random() < 0.5):
            other = rng.randrange(other_documents)
            if other >= document:
                other += 1
            b_length = target_length - (a_end - a_start)
            b_start, b_end = _random_span(sentences, documents, other, b_length, rng)
            yield a_start, a_end, b_start, b_end, _NOT_NEXT
            first = middle
        else:
            label = _IS_NEXT if middle < end else SINGLE
            yield a_start, a_end, cuts[middle], cuts[end], label
            first = end


def _random_span(
    sentences: Offsets, documents: Offsets, document: int, length: int, rng: random.Random
) -> tuple[int, int]:
    """Return the token offsets of a run of sentences, from a random one until it has `length`.

    The run has at least one sentence, and stops at the document's end.
    """
    document_end = int(documents[document + 1])
    first = rng.randrange(int(documents[document]), document_end)
    end = bisect_left(sentences, sentences[first] + length, first + 1, document_end)
    return int(sentences[first]), int(sentences[end])


def _trimmed(row: Row, max_tokens: int, rng: random.Random) -> Row:
    """Drop tokens from the longer part, the second on a tie, each from either end at random."""
    a_length = row[A_END] - row[A_START]
    b_length = row[B_END] - row[B_START]
    if a_length + b_length <= max_tokens:
        return row
    new_a_length = min(a_length, max(max_tokens - b_length, (max_tokens + 1) // 2))
    new_b_length = max_tokens - new_a_length
    # A random bit for each dropped token says whether it goes from the front.
    a_start = row[A_START] + rng.getrandbits(a_length - new_a_length).bit_count()
    b_start = row[B_START] + rng.getrandbits(b_length - new_b_length).bit_count()
    return a_start, a_start + new_a_length, b_start, b_start + new_b_length, row[LABEL]


class Masker:
    """Of the tokens that it chooses, 80% become `[MASK]`, 10% stay, and 10% become another."""

    def __init__(self, tokenizer: WordPieces, settings: MaskSettings) -> None:
        self.settings = settings
        self.mask_id = tokenizer.mask_id
        self.is_ordinary = tokenizer.is_ordinary
        self.ordinary_ids = np.flatnonzero(self.is_ordinary)
        self.continues_word = np.array([symbol.startswith("##") for symbol in tokenizer.symbols])

    def __call__(self, ids: Ids, random: np.random.Generator) -> tuple[Indices, Ids]:
        """Return the positions to predict, in ascending order, and what the input has there."""
        eligible = np.flatnonzero(self.is_ordinary[ids])
        count = min(self.settings.most, max(1, round(len(ids) * self.settings.share)))
        if self.settings.whole_words:
            chosen = self._whole_words(ids, eligible, count, random)
        else:
            chosen = np.sort(random.permutation(eligible)[:count])
        draws = random.random(len(chosen))
        others = random.choice(self.ordinary_ids, len(chosen))
        unmasked = np.where(draws < 0.9, ids[chosen], others)
        return chosen, np.where(draws < 0.8, self.mask_id, unmasked)

    def _whole_words(
        self, ids: Ids, eligible: Indices, count: int, random: np.random.Generator
    ) -> Indices:
        starts_word = ~self.continues_word[ids[eligible]] | (np.diff(eligible, prepend=-2) > 1)
        words = np.split(eligible, np.flatnonzero(starts_word)[1:])
        chosen: list[int] = []
        for index in random.permutation(len(words)):
            if not chosen or len(chosen) + len(words[index]) <= count:
                chosen.extend(words[index])
        return np.sort(np.array(chosen, dtype=np.int64))
