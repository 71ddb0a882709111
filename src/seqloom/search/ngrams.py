"""Back-off n-gram language models: estimating, pruning and querying them."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from seqloom.formats.arpa import NEVER, NGram, Words

START, END, UNKNOWN = "<s>", "</s>", "<unk>"
_ENTRY = np.dtype([("key", np.int64), ("probability", np.float32), ("backoff", np.float32)])


class NGramModel:
    """Holds each n-gram in 16 bytes, under a hash of its words. Its logarithms are natural."""

    def __init__(self, ngrams: Iterable[NGram]) -> None:
        self.order = 1
        self.vocabulary: set[str] = set()

        def entries() -> Iterator[tuple[int, float, float]]:
            for words, probability, backoff in ngrams:
                self.order = max(self.order, len(words))
                if len(words) == 1:
                    self.vocabulary.add(words[0])
                yield hash(words), probability, backoff

        table = np.fromiter(entries(), _ENTRY)
        # Of repeats, the best comes first and wins.
        table = table[np.lexsort([-table["probability"], table["key"]])]
        self._keys = np.ascontiguousarray(table["key"])
        self._probabilities = table["probability"] * math.log(10)
        self._backoffs = table["backoff"] * math.log(10)
        # A model without <unk> gives an unknown word what its rarest n-gram has.
        self._least = float(self._probabilities[table["probability"] > NEVER].min(initial=0))
        self.vocabulary -= {START, END, UNKNOWN}

    def log_probability(self, context: Words, word: str) -> float:
        """Score a word after the longest end of its context that it is listed with."""
        backoff = 0.0
        for start in range(len(context) + 1):
            if (place := self._find((*context[start:], word))) is not None:
                return backoff + float(self._probabilities[place])
            if (place := self._find(context[start:])) is not None:
                backoff += float(self._backoffs[place])
        return backoff + self._least

    def after(self, context: Words, word: str) -> Words:
        """Return the context of the next word."""
        return (*context, word)[max(len(context) + 2 - self.order, 0) :]

    def known(self, word: str) -> str:
        """Return the word as the model knows it, which may be as `UNKNOWN`."""
        return word if word in self.vocabulary else UNKNOWN

    def _find(self, words: Words) -> int | None:
        key = hash(words)
        place = int(self._keys.searchsorted(key))
        return place if place < len(self._keys) and self._keys[place] == key else None


def estimate(
    sentences: Iterable[Sequence[str]], order: int, kept: Container[Words] | None = None
) -> list[NGram]:
    """Estimate a model by interpolated Kneser-Ney smoothing (Chen and Goodman, 1998).

    All that is discounted from the single words goes to `UNKNOWN`. With `kept`, every other n-gram
    of two words or more is pruned, and its share goes to its context's back-off weight. The result
    is sorted, since the order in which the n-grams came would spell out the sentences.
    """
    probabilities: dict[Words, float] = {(UNKNOWN,): 1.0, (START,): 0.0}
    backoffs: dict[Words, float] = {}
    for counts in _adjusted_counts(sentences, order):
        discount = _discount(counts)
        listed = [x for x in counts if kept is None or len(x) == 1 or x in kept]
        totals: Counter[Words] = Counter()
        for words, count in counts.items():
            totals[words[:-1]] += count
        shares = {x: (counts[x] - discount) / totals[x[:-1]] for x in listed}
        for words, share in shares.items():
            backoffs[words[:-1]] = backoffs.get(words[:-1], 1) - share
        for words, share in shares.items():
            context = words[:-1]
            shorter = backoffs[context] * probabilities[words[1:]] if context else 0
            probabilities[words] = share + shorter
    probabilities[UNKNOWN,] = backoffs.get((), 1.0)
    return [
        NGram(words, math.log10(p) if p else NEVER, math.log10(backoffs.get(words, 1)))
        for words, p in sorted(probabilities.items())
    ]


def shared_ngrams(sentences: Iterable[Sequence[str]], order: int) -> set[Words]:
    """Find the n-grams that two sentences or more have.

    Copies of a sentence count as one, except towards a single word at its start or its end.
    """
    counts: Counter[Words] = Counter()
    for words, copies in Counter(map(_with_markers, sentences)).items():
        spans = ((start, start + n) for n in range(2, order + 1) for start in range(len(words)))
        for ngram in {words[start:end] for start, end in spans if end <= len(words)}:
            is_one_word = len(ngram) - (ngram[0] == START) - (ngram[-1] == END) < 2
            counts[ngram] += copies if is_one_word else 1
    return {ngram for ngram, count in counts.items() if count > 1}


def _with_markers(sentence: Sequence[str]) -> Words:
    return START, *(word for word in sentence if word not in (START, END, UNKNOWN)), END


def _adjusted_counts(sentences: Iterable[Sequence[str]], order: int) -> list[Counter[Words]]:
    """Count by order. A shorter n-gram counts once for each word that it comes after."""
    counts: list[Counter[Words]] = [Counter() for _ in range(order)]
    for words in map(_with_markers, sentences):
        for end in range(2, len(words) + 1):
            ngram = words[max(end - order, 0) : end]
            counts[len(ngram) - 1][ngram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(words[1:] for words in counts[length])
    return counts


def _discount(counts: Counter[Words]) -> float:
    """Ney's estimate, which the added ones keep between 0 and 1 on little text."""
    frequencies = Counter(counts.values())
    return (frequencies[1] + 1) / (frequencies[1] + 2 * frequencies[2] + 2)
