"""How a published language model is fine-tuned."""

from seqloom.kernels.cpu.products import LARGE
from seqloom.pretrained.tuning import bytes_of_data, tuning_for
from seqloom.settings.schema import Flat
from seqloom.tasks.language.text_lm.published.architecture import Architecture

CONTEXT = 1024

_WINDOW = 512  # of raw text. Attention costs a third of the products there
_GAIN = 5  # over the rate of an encoder


def is_large(architecture: Architecture) -> bool:
    return architecture.shape.body + architecture.shape.words > LARGE


def implied_by_published(architecture: Architecture, chosen: Flat, has_chats: bool) -> Flat:
    data_bytes = bytes_of_data(chosen)
    implied = tuning_for(architecture.shape, chosen, data_bytes=data_bytes, gain=_GAIN) | {
        "model.context": min(CONTEXT if has_chats else _WINDOW, architecture.positions),
        "model.dropout": 0,
        "batch.tokens": 1024,
        "train.epochs": 3 if has_chats else 1,
        "train.log_every": 10,
        "checkpoint.every": 100,
    }
    if has_chats:  # the loss rises as a model grows sure, while its answers still get better
        implied["train.metric"] = "token_accuracy"
    if is_large(architecture):
        implied |= {"batch.tokens": _WINDOW, "decode.precision": "bfloat16"}
    return implied
