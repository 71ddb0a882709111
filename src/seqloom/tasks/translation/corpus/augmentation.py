"""How training varies a pair from one epoch to the next.

What is drawn for a pair depends on the seed, the epoch and the pair alone, and not on its batch.
"""

from collections.abc import Callable

import numpy as np
import regex
from numpy.typing import NDArray

from seqloom.data.layout import Floats, Ids, Indices, offsets_of
from seqloom.data.tokenizers.subwords import SPACE, Subwords
from seqloom.formats.text import UNSPACED
from seqloom.tasks.translation.corpus.lexicon import Lexicon
from seqloom.tasks.translation.corpus.parallel_text import Sentences
from seqloom.tasks.translation.settings import TranslationTrainSettings
from seqloom.tasks.translation.text.tokenizer import PairTokenizer

_NONE = -1
_TERM_SHARE = 0.08  # of the pairs, in each epoch
_MOST_TERMS = 3
_FEWEST_LINKS = 2
_LEAST_DICE = 0.4
_TERM = regex.compile(rf"{SPACE}[^\P{{L}}{UNSPACED}]{{4,}}|{SPACE}?[{UNSPACED}]+")
_INSIDE_WORD = regex.compile(rf"[^\W{UNSPACED}]|<0x")


class Augmenter:
    def __init__(
        self,
        tokenizer: PairTokenizer,
        lexicon: Callable[[], Lexicon],
        settings: TranslationTrainSettings,
    ) -> None:
        """The `lexicon` takes time to learn, and is asked for only if there are sentinels."""
        vocabulary = tokenizer.vocabulary
        assert isinstance(vocabulary, Subwords)
        self._settings = settings
        self._terms = TermMasker(tokenizer, lexicon()) if tokenizer.sentinel_ids else None
        self._halves = _halves_of(vocabulary) if settings.subword_dropout else None

    def __call__(
        self, source: Sentences, target: Sentences, items: Indices, epoch: int
    ) -> tuple[Sentences, Sentences]:
        settings = self._settings
        epoch_key = np.random.default_rng([settings.seed, epoch]).integers(2**63, dtype=np.uint64)
        keys = _mixed(items.astype(np.uint64) + epoch_key)
        if self._terms:
            source, target = self._terms(source, target, keys)
        if self._halves is not None:
            delay = settings.subword_delay
            rate = settings.subword_dropout * (np.clip(epoch / delay - 1, 0, 1) if delay else 1)
            source = _taken_apart(source, self._halves, keys, rate)
            target = _taken_apart(target, self._halves, keys, rate)
        return source, target


class TermMasker:
    """Sometimes puts a sentinel for a word and its translation, as a glossary will."""

    def __init__(self, tokenizer: PairTokenizer, lexicon: Lexicon) -> None:
        symbols = tokenizer.symbols
        self._sentinels = np.array(tokenizer.sentinel_ids)
        self._space = symbols.index(SPACE)
        self._is_term = np.array([bool(_TERM.fullmatch(symbol)) for symbol in symbols])
        self._is_spaced = np.array([symbol.startswith(SPACE) for symbol in symbols])
        self._is_inside_word = np.array([bool(_INSIDE_WORD.match(symbol)) for symbol in symbols])
        self._translations = lexicon.translations(_FEWEST_LINKS, _LEAST_DICE)

    def __call__(
        self, source: Sentences, target: Sentences, keys: NDArray[np.uint64]
    ) -> tuple[Sentences, Sentences]:
        source_offsets = offsets_of(source.lengths)
        target_offsets = offsets_of(target.lengths)
        chosen = []
        for row in np.flatnonzero(_uniform(keys) < _TERM_SHARE):
            source_ids = source.ids[source_offsets[row] : source_offsets[row + 1]]
            target_ids = target.ids[target_offsets[row] : target_offsets[row + 1]]
            if self._sentinels[0] in source_ids:
                continue
            terms = self._terms_of(source_ids, target_ids)
            random = np.random.default_rng(keys[row])
            drawn = np.sort(random.permutation(len(terms))[: random.integers(_MOST_TERMS) + 1])
            for sentinel, number in zip(self._sentinels, drawn, strict=False):
                in_source, in_target = terms[number]
                places = source_offsets[row] + in_source, target_offsets[row] + in_target
                chosen.append((*places, sentinel))
        in_source, in_target, sentinels = np.array(chosen, np.int64).reshape(-1, 3).T
        source = self._masked(source, in_source, sentinels)
        target = self._masked(target, in_target, sentinels)
        return source, target

    def _words(self, ids: Ids) -> dict[int, int]:
        """Find the tokens that are whole words and occur once, each with its place."""
        places = np.flatnonzero(self._is_term[ids[:-1]] & ~self._is_inside_word[ids[1:]])
        tokens = ids.tolist()
        return {tokens[x]: x for x in places.tolist() if tokens.count(tokens[x]) == 1}

    def _terms_of(self, source: Ids, target: Ids) -> list[tuple[int, int]]:
        """Find the places of each word and its translation, in the order of the source."""
        in_target = self._words(target)
        return [
            (place, in_target.pop(translation))
            for word, place in self._words(source).items()
            if (translation := self._translations.get(word, _NONE)) in in_target
        ]

    def _masked(self, sentences: Sentences, places: Indices, sentinels: Ids) -> Sentences:
        """Put the sentinels in those places. A word's space stays, as a token of its own."""
        is_spaced = self._is_spaced[sentences.ids[places]]
        ids = sentences.ids.copy()
        ids[places] = sentinels
        pairs = np.column_stack([np.full(len(places), self._space), sentinels])
        return Sentences(ids, sentences.lengths).replaced(places[is_spaced], pairs[is_spaced])


def _halves_of(vocabulary: Subwords) -> Ids:
    """Tabulate, as (tokens, 2), the two earliest pieces that each piece can be merged from."""
    pieces = vocabulary.pieces
    halves = np.full((len(vocabulary), 2), _NONE)
    for piece, index in pieces.items():
        cuts = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        if known := [cut for cut in cuts if cut[0] in pieces and cut[1] in pieces]:
            # Single characters are listed last, but are there from the start.
            best = min(known, key=lambda cut: max(pieces[x] if len(x) > 1 else 0 for x in cut))
            halves[index] = pieces[best[0]], pieces[best[1]]
    return halves


def _taken_apart(
    sentences: Sentences, halves: Ids, keys: NDArray[np.uint64], rate: float
) -> Sentences:
    """Undo each merge with that chance, like BPE-dropout (Provilkov et al., 2020).

    A piece fares alike wherever it stands in a pair, so what is copied is spelled the same.
    """
    while True:
        draws = _uniform(_mixed(keys[sentences.rows] + sentences.ids.astype(np.uint64)))
        places = np.flatnonzero((draws < rate) & (halves[sentences.ids, 0] != _NONE))
        if not len(places):
            return sentences
        sentences = sentences.replaced(places, halves[sentences.ids[places]])


def _mixed(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash each number, by the finaliser of SplitMix64."""
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> np.uint64(31)


def _uniform(hashes: NDArray[np.uint64]) -> Floats:
    return hashes / 2.0**64
