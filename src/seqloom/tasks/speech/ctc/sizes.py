"""The sizes of the encoder of convolutions. Its tokens are frames of 10 ms."""

from seqloom.tasks.sizing import Rung, Sizes

SIZES = Sizes(
    standard={"model.layers": 6, "model.width": 80, "model.dropout": 0.05, "batch.tokens": 6400},
    ladder=(
        Rung({}),
        Rung({"model.width": 112}, corpus=1e6, work=60e6, cost=1.5),
        Rung({"model.layers": 8, "model.width": 144}, corpus=4e6, work=240e6, cost=3),
        Rung({"model.layers": 10, "model.width": 176}, corpus=16e6, work=960e6, cost=5),
    ),
    dropouts={0: 0.05},
    rate=1.6e6,
)
