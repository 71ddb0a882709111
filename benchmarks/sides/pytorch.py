"""A job's model in stock PyTorch, an update at a time."""

from common.jobs import JOBS
from stock import attention, convolutional, recurrent, updating

from sides import brief, take_turns
from sides.bfloat16 import lowered

MODELS = {
    "lstm": recurrent.LSTMModel,
    "characters": recurrent.CharacterModel,
    "hmlstm": recurrent.HierarchicalModel,
    "gnmt": recurrent.GNMT,
    "gpt": attention.TextModel,
    "transformer": attention.Transformer,
    "bert": attention.Bert,
    "ctc": convolutional.Recogniser,
    "whisper": attention.Whisper,
}

if __name__ == "__main__":
    told = brief()
    setup = JOBS[told.job].setup(told.overrides)
    model = MODELS[told.model](setup.builder, setup.assets)
    if getattr(told, "compiles", False):
        model.gpt.compile()
    update, batches = updating(model, setup.builder.settings, "cpu"), setup.batches()
    arithmetic = lowered()

    def step() -> int:
        with arithmetic:
            return update(*next(batches))

    take_turns(step)
