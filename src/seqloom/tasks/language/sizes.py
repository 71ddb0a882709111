"""The sizes of `text-lm` and `word-lm`."""

from seqloom.tasks.sizing import Rung, Sizes, transformer_shape

BYTES_PER_PIECE = 4
BYTES_PER_WORD = 5.5

_LARGE = {"vocab.size": 7936, "batch.tokens": 8192}

TEXT_SIZES = Sizes(
    standard={
        "vocab.size": 3840,
        **transformer_shape(4, 128),
        "model.dropout": 0.05,
        "batch.tokens": 4096,
    },
    ladder=(
        Rung({"model.layers": 2, "batch.tokens": 2048}),
        Rung({}, corpus=500e3, work=3e6),
        Rung(transformer_shape(4, 192), corpus=4e6, work=25e6, cost=2),
        Rung(transformer_shape(4, 256) | _LARGE, corpus=16e6, work=100e6, cost=4),
        Rung(transformer_shape(8, 256) | _LARGE, corpus=64e6, work=400e6, cost=7),
    ),
    dropouts={0: 0.0, 2: 0.05, 6: 0.15, 20: 0.3},
    small_corpora={150e3: {"vocab.size": 768}, 400e3: {"vocab.size": 1792}},
    rate=400e3,
)


def _lstm_shape(layers: int, width: int, embedding: int) -> dict[str, int]:
    return {"model.layers": layers, "model.width": width, "model.embedding": embedding}


WORD_SIZES = Sizes(
    standard={
        "vocab.size": 30_000,
        **_lstm_shape(1, 256, 160),
        "model.dropout": 0.25,
        "batch.size": 64,
    },
    ladder=(
        Rung({"batch.size": 32}),
        Rung({}, corpus=200e3, work=3e6),
        Rung(_lstm_shape(1, 384, 256), corpus=2e6, work=25e6, cost=2),
        Rung(_lstm_shape(1, 640, 320), corpus=8e6, work=100e6, cost=4),
        Rung(_lstm_shape(2, 640, 400), corpus=32e6, work=400e6, cost=8),
    ),
    dropouts={0: 0.1, 3: 0.25, 20: 0.35},
    small_corpora={200e3: {"model.dropout": 0.5}},
    rate=480e3,
)
