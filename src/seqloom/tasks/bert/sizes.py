"""The sizes of BERT. Its vocabulary has no bytes to fall back on, so it is never shrunk."""

from seqloom.tasks.sizing import Rung, Sizes, transformer_shape

BYTES_PER_TOKEN = 4

_LARGE = {"vocab.size": 16_000, "batch.tokens": 4096}

SIZES = Sizes(
    standard={
        "vocab.size": 8000,
        **transformer_shape(3, 128),
        "model.dropout": 0.05,
        "batch.tokens": 2048,
    },
    ladder=(
        Rung({"batch.tokens": 1024}),
        Rung({}, work=800e3),
        Rung(transformer_shape(3, 192), corpus=2e6, work=40e6, cost=2),
        Rung(transformer_shape(4, 256) | _LARGE, corpus=8e6, work=160e6, cost=4),
        Rung(transformer_shape(8, 256) | _LARGE, corpus=32e6, work=640e6, cost=8),
    ),
    dropouts={0: 0.0, 4: 0.05},
    rate=430e3,
)
