"""How a published language model is fine-tuned."""

from seqloom.pretrained.tuning import tuning_for
from seqloom.settings.schema import Flat
from seqloom.tasks.language.text_lm.published.architecture import Architecture

CONTEXT = 1024

_WINDOW = 512  # of raw text. Attention costs a third of the products there
_GAIN = 5  # over the rate of an encoder
_LARGE = 500_000_000


def is_large(architecture: Architecture) -> bool:
    """Tell whether it needs sparing use of the memory."""
    return architecture.shape.body + architecture.shape.words > _LARGE


def implied_by_published(
    architecture: Architecture, chosen: Flat, has_chats: bool, data_bytes: int
) -> Flat:
    implied = tuning_for(architecture.shape, chosen, data_bytes=data_bytes, gain=_GAIN) | {
        "model.context": min(CONTEXT if has_chats else _WINDOW, architecture.positions),
        "model.dropout": 0,
        "batch.tokens": 1024,
        "batch.eval_size": 16,
        "train.epochs": 3 if has_chats else 1,
        "train.log_every": 10,
        "checkpoint.every": 100,
    }
    if is_large(architecture):
        implied |= {"batch.tokens": _WINDOW, "batch.eval_size": 4, "decode.precision": "bfloat16"}
    return implied
