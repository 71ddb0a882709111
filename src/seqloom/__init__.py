"""Train sequence models from scratch on your own variable-length data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqloom.errors import InputError

if TYPE_CHECKING:
    from seqloom import nn
    from seqloom.api.runs import resume, train
    from seqloom.data.buckets import BucketSampler
    from seqloom.tasks.store import load
    from seqloom.tasks.translation.bleu import bleu

__all__ = ["BucketSampler", "InputError", "bleu", "load", "nn", "resume", "train"]

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "BucketSampler": "data.buckets",
    "bleu": "tasks.translation.bleu",
    "load": "tasks.store",
    "resume": "api.runs",
    "train": "api.runs",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("seqloom.nn")
    if name in _HOMES:
        return getattr(import_module(f"seqloom.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'seqloom' has no attribute {name!r}")
