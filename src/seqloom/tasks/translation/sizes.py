"""The sizes of the Transformer. Its tokens are those of the target side."""

from seqloom.settings.schema import Flat
from seqloom.tasks.sizing import Rung, Sizes, transformer_shape

BYTES_PER_TOKEN = 8  # of both sides together

_TRAINED_FOR_EACH_VALIDATED = 5

_LARGE = {"vocab.size": 8000, "batch.tokens": 4096}

SIZES = Sizes(
    standard={
        "vocab.size": 4000,
        **transformer_shape(3, 128),
        "model.dropout": 0.1,
        "batch.tokens": 2048,
        "data.max_length": 250,
        "train.guided_epochs": 2,
        "train.validate_epochs": 1,
    },
    ladder=(
        Rung({"model.layers": 2, "batch.tokens": 1024}),
        Rung({}, corpus=150e3, work=2e6),
        Rung(transformer_shape(3, 192), corpus=1e6, work=12e6, cost=2),
        Rung(transformer_shape(3, 256) | _LARGE, corpus=4e6, work=50e6, cost=4),
        Rung(transformer_shape(6, 256) | _LARGE, corpus=16e6, work=200e6, cost=7),
    ),
    dropouts={0: 0.0, 4: 0.1, 40: 0.2},
    rate=200e3,
)


def for_few_pairs(pairs: int) -> Flat:
    """Shrink the vocabulary of a small corpus, which then makes more tokens of the same pairs."""
    if pairs < 1500:
        return {"vocab.size": 500, "data.max_length": 600, "train.guided_epochs": 0}
    if pairs < 2500:
        return {"vocab.size": 1000, "data.max_length": 450, "train.guided_epochs": 0}
    if pairs < 5000:
        return {"vocab.size": 2000, "data.max_length": 350}
    return {}


def epochs_between_validations(share: float) -> int:
    """Keep a validation set that is that share of the corpus from taking much of the budget.

    Translating a pair takes about as long as training on it.
    """
    return max(int(_TRAINED_FOR_EACH_VALIDATED * min(share, 1)), 1)
