"""A job's model in stock PyTorch, an update at a time."""

from jobs import JOBS
from stock import attention, recurrent, updating

from sides import brief, take_turns
from sides.bfloat16 import lowered

MODELS = {
    "lstm": recurrent.LSTMModel,
    "hmlstm": recurrent.HierarchicalModel,
    "bert": attention.Bert,
}

if __name__ == "__main__":
    told = brief()
    builder, assets, splits = JOBS[told.job].build()
    update = updating(MODELS[told.model](builder, assets), builder.settings, "cpu")
    batches = ((splits.train.collate(rows, 0), rows) for rows in splits.train.plan())
    arithmetic = lowered()

    def step() -> int:
        with arithmetic:
            return update(*next(batches))

    take_turns(step)
