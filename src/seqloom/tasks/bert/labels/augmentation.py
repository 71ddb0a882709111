"""How training varies a labelled sequence from one epoch to the next.

A model that starts from nothing would otherwise learn its few words by heart, and learn nothing
from their endings or their neighbours.
"""

import numpy as np

from seqloom.data.arrays import Ids
from seqloom.tasks.bert.labels.settings import LabelSettings
from seqloom.tasks.bert.sequences import ID
from seqloom.tasks.bert.wordpiece import WordPieces

TARGET = 2
"""The column of a labelled sequence that follows those of a marked one."""
NO_TARGET = -1
_WHOLE = -1


class Augmenter:
    def __init__(self, tokenizer: WordPieces, settings: LabelSettings) -> None:
        self._settings = settings.train
        self._longest = settings.longest
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = ~np.isin(np.arange(len(tokenizer)), tokenizer.special_ids)
        self._halves = _halves_of(tokenizer) if settings.train.subword_dropout else None

    def __call__(self, sequence: Ids, item: int, epoch: int) -> Ids:
        """What is drawn depends on the seed, the epoch and the item, and not on its batch."""
        random = np.random.default_rng([self._settings.seed, epoch, item])
        sequence = self._taken_apart(sequence, random)
        is_hidden = random.random(len(sequence)) < self._settings.token_dropout
        sequence[is_hidden & self._is_ordinary[sequence[:, ID]], ID] = self._mask_id
        return sequence

    def _taken_apart(self, sequence: Ids, random: np.random.Generator) -> Ids:
        """Return a copy in which some pieces are cut in two. The first half keeps any label."""
        if self._halves is None:
            return sequence.copy()
        halves = self._halves[sequence[:, ID]]
        is_cut = (halves[:, 0] != _WHOLE) & (
            random.random(len(halves)) < self._settings.subword_dropout
        )
        is_cut &= is_cut.cumsum() <= self._longest - len(sequence)
        longer = sequence.repeat(1 + is_cut, axis=0)
        firsts = np.flatnonzero(is_cut) + np.arange(is_cut.sum())
        longer[firsts, ID], longer[firsts + 1, ID] = halves[is_cut].T
        longer[firsts + 1, TARGET] = NO_TARGET
        return longer


def _halves_of(tokenizer: WordPieces) -> Ids:
    """Tabulate, as (tokens, 2), each piece's longest beginning and its rest, if both are pieces."""
    numbers = {piece: number for number, piece in enumerate(tokenizer.symbols)}
    halves = np.full((len(tokenizer), 2), _WHOLE)
    for piece, number in numbers.items():
        for cut in range(3 if piece.startswith("##") else 1, len(piece)):
            if piece[:cut] in numbers and f"##{piece[cut:]}" in numbers:
                halves[number] = numbers[piece[:cut]], numbers[f"##{piece[cut:]}"]
    halves[tokenizer.special_ids] = _WHOLE
    return halves
