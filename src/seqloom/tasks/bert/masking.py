"""Choosing the tokens that BERT is to predict, and hiding them."""

import numpy as np

from seqloom.data.arrays import Ids, Indices
from seqloom.tasks.bert.settings import MaskSettings
from seqloom.tasks.bert.wordpiece import WordPieces


class Masker:
    """Of the tokens that it chooses, 80% become `[MASK]`, 10% stay, and 10% become another."""

    def __init__(self, tokenizer: WordPieces, settings: MaskSettings) -> None:
        self.settings = settings
        self.mask_id = tokenizer.mask_id
        self.is_ordinary = np.ones(len(tokenizer), dtype=bool)
        self.is_ordinary[tokenizer.special_ids] = False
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
