"""The one rule for fine-tuning: what is trained, at which rate, and in which batches."""

from dataclasses import dataclass

from seqloom.settings.schema import Flat

_RATE_TIMES_SIZE = 0.4
"""A fine-tuning rate times the model's layers and width. It gives BERT base 0.000043."""
_LORA_GAIN = 10
HIGHEST_RATE = 0.004
"""It suits weights that start from nothing, such as a new output layer."""

_LARGE_EMBEDDING = 4_000_000
_LARGE_BODY = 30_000_000
_BYTES_TO_TUNE = 32
"""For each weight: itself, a gradient in each lane, two moments, and the best so far."""


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    ffn: int
    tokens: int

    @property
    def body(self) -> int:
        """About how many weights the layers have."""
        return self.layers * self.width * (4 * self.width + 2 * self.ffn)

    @property
    def words(self) -> int:
        return self.tokens * self.width


def tuning_for(shape: Shape, tune: str, memory: int) -> Flat:
    """A trained model wants a gentle rate, and the gentler the larger it is."""
    if tune == "auto":
        tune = "all" if 4 * shape.words + _BYTES_TO_TUNE * shape.body < 0.6 * memory else "lora"
    lr = _RATE_TIMES_SIZE / (shape.layers * shape.width) * (_LORA_GAIN if tune == "lora" else 1)
    lr = float(f"{min(lr, HIGHEST_RATE):.2g}")
    # An update of a large model costs as much as some hundred tokens, however short its texts are.
    batch: Flat = {"batch.tokens": 768} if shape.body > _LARGE_BODY else {}
    return batch | {
        "train.tune": tune,
        "train.freeze_words": shape.words > _LARGE_EMBEDDING,
        "optimizer.name": "adamw",
        "optimizer.lr": lr,
        "optimizer.weight_decay": 0.01,
    }
