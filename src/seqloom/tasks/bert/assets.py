"""What BERT learns from its data before training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqloom.errors import first_few, log
from seqloom.runs.weights import read_weights, to_bytes
from seqloom.tasks.bert.documents import Documents
from seqloom.tasks.bert.wordpiece import WordPieces

_UNIGRAM = "unigram.safetensors"


@dataclass
class Imported:
    """Where a model of Hugging Face is from, and what it lacks."""

    name: str
    folder: Path
    untrained: list[str]
    """The weights of its pre-training heads that it came without, until that has been said."""


@dataclass(frozen=True)
class BertAssets:
    tokenizer: WordPieces
    surprisals: NDArray[np.float64] | None = None
    """Each token's loss under the training text's frequencies. An imported model has none."""
    imported: Imported | None = None

    def warn_of_untrained_heads(self) -> None:
        """Call this before the heads are used. To embed or to classify, nobody needs them."""
        if self.imported and self.imported.untrained:
            log.warning(
                "%s lacks some pre-training heads, which start untrained: %s",
                self.imported.name,
                first_few(self.imported.untrained),
            )
            self.imported.untrained = []

    @classmethod
    def counted_on(cls, text: Documents, tokenizer: WordPieces) -> Self:
        counts = text.counts(len(tokenizer)) + 0.5
        counts[tokenizer.special_ids] = 0.5  # they are never targets, so they get no real share
        return cls(tokenizer, np.log(counts.sum() / counts))

    @classmethod
    def load(cls, folder: Path) -> Self:
        tokenizer = WordPieces.read(folder / "tokenizer.json")
        if not (folder / _UNIGRAM).exists():
            return cls(tokenizer)
        return cls(tokenizer, read_weights(folder / _UNIGRAM)["surprisals"].numpy().copy())

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        if self.surprisals is not None:
            tensors = {"surprisals": torch.from_numpy(self.surprisals)}
            (folder / _UNIGRAM).write_bytes(to_bytes(tensors))
