"""The one rule for fine-tuning: what is trained, at which rate, and in which batches."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from torch import nn

from seqloom.errors import InputError
from seqloom.formats.folders import find_files
from seqloom.nn.layers import Embedding
from seqloom.parallel.machine import memory_of
from seqloom.pretrained.adapters import LoRA
from seqloom.settings.data import as_paths
from seqloom.settings.schema import Flat

_RATE_TIMES_SIZE = 0.4
"""A fine-tuning rate times the model's layers and width. It gives BERT base 0.000043."""
_LORA_GAIN = 10
HIGHEST_RATE = 0.004
"""It suits weights that start from nothing, such as a new output layer."""

_MANY_WEIGHTS = 4_000_000
_LARGE_BODY = 30_000_000
_BYTES_TO_TUNE = 32
"""For each weight: itself, a gradient in each lane, two moments, and the best so far."""

_ENGLISH = re.compile(r"\b(?:the|and|of|to|is|it|my|you|was|with|for|this|that|not|have)\b", re.I)
_ENGLISH_SHARE = 0.08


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


def tuning_for(
    shape: Shape,
    chosen: Flat,
    large_batch: int = 768,
    data_bytes: float = math.inf,
    gain: float = 1,
) -> Flat:
    """A trained model wants a gentle rate, and the gentler the larger it is.

    `large_batch` is the task's tokens for an update of a large model, which costs as much as some
    hundred positions, however few it has. A task whose adapters learn as well as its weights do
    from little data gives the `data_bytes`.
    """
    tune = str(chosen.get("train.tune", "auto")).strip().lower()
    if tune == "auto":
        memory = memory_of(torch.device("cpu"))
        fits = 4 * shape.words + _BYTES_TO_TUNE * shape.body < 0.6 * memory
        tune = "all" if fits and shape.body <= max(data_bytes, _LARGE_BODY) else "lora"
    lr = _RATE_TIMES_SIZE / (shape.layers * shape.width) * (_LORA_GAIN if tune == "lora" else 1)
    lr = float(f"{min(lr * gain, HIGHEST_RATE):.2g}")
    batch: Flat = {"batch.tokens": large_batch} if shape.body > _LARGE_BODY else {}
    return batch | {
        "train.tune": tune,
        "train.freeze_words": shape.words > _MANY_WEIGHTS,
        "optimizer.name": "adamw",
        "optimizer.lr": lr,
        "optimizer.weight_decay": 0.01,
    }


def training_files(chosen: Flat) -> list[str]:
    try:
        return [file for path in as_paths(chosen.get("data.train")) for file in find_files(path)]
    except ValueError:  # its fault is named where the data is read
        return []


def bytes_of_data(chosen: Flat) -> int:
    return sum(Path(file).stat().st_size for file in training_files(chosen))


def narrow_frozen(model: nn.Module) -> None:
    """Round to 16 bits the frozen weights of our own layers, if they are many."""
    layers = [x for x in model.modules() if isinstance(x, Embedding | LoRA)]
    frozen = [layer.weight for layer in layers if not layer.weight.requires_grad]
    for weight in frozen if sum(x.numel() for x in frozen) > _MANY_WEIGHTS else ():
        weight.data = weight.data.half()


def require_room_to_tune(model: nn.Module) -> None:
    trained = sum(x.nbytes for x in model.parameters() if x.requires_grad)
    needed = sum(x.nbytes for x in model.parameters()) + 3 * trained
    if needed > (available := memory_of(torch.device("cpu"))):
        raise InputError(
            f"tuning this model needs {needed / 2**30:,.1f} GiB, but there are "
            f"{available / 2**30:,.1f} GiB of memory; set train.tune=lora, or choose a smaller "
            "train.init_from"
        )


def is_english(lines: Iterable[str]) -> bool:
    """Tell, by its first lines, whether a start that knows only English would suit a corpus."""
    text = " ".join(islice(lines, 1000))
    return len(_ENGLISH.findall(text)) > _ENGLISH_SHARE * len(text.split())
