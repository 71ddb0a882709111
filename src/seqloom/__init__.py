"""Train and fine-tune sequence models on your own variable-length data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqloom.errors import InputError

if TYPE_CHECKING:
    from seqloom import nn
    from seqloom.api.fitting import fit
    from seqloom.api.loading import load
    from seqloom.api.training import resume, train
    from seqloom.data.buckets import BucketSampler
    from seqloom.tasks.encoder.labels.classifier import Classifier
    from seqloom.tasks.encoder.labels.tagger import Tagger
    from seqloom.tasks.encoder.pretraining.loaded import MaskedLanguageModel
    from seqloom.tasks.encoder.vectors.builder import Embedder
    from seqloom.tasks.language.loaded import CharacterLanguageModel, LanguageModel
    from seqloom.tasks.language.text_lm.loaded import TextLanguageModel
    from seqloom.tasks.speech.acoustic.loaded import AcousticModel
    from seqloom.tasks.speech.recognition.loaded import Recognizer
    from seqloom.tasks.translation.bleu import bleu
    from seqloom.tasks.translation.loaded import Translator

__all__ = [
    "AcousticModel",
    "BucketSampler",
    "CharacterLanguageModel",
    "Classifier",
    "Embedder",
    "InputError",
    "LanguageModel",
    "MaskedLanguageModel",
    "Recognizer",
    "Tagger",
    "TextLanguageModel",
    "Translator",
    "bleu",
    "fit",
    "load",
    "nn",
    "resume",
    "train",
]

# These are imported on first use, so that the command line starts without PyTorch.
_MODULES = {
    "AcousticModel": "tasks.speech.acoustic.loaded",
    "BucketSampler": "data.buckets",
    "CharacterLanguageModel": "tasks.language.loaded",
    "Classifier": "tasks.encoder.labels.classifier",
    "Embedder": "tasks.encoder.vectors.builder",
    "LanguageModel": "tasks.language.loaded",
    "MaskedLanguageModel": "tasks.encoder.pretraining.loaded",
    "Recognizer": "tasks.speech.recognition.loaded",
    "Tagger": "tasks.encoder.labels.tagger",
    "TextLanguageModel": "tasks.language.text_lm.loaded",
    "Translator": "tasks.translation.loaded",
    "bleu": "tasks.translation.bleu",
    "fit": "api.fitting",
    "load": "api.loading",
    "resume": "api.training",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("seqloom.nn")
    if name in _MODULES:
        return getattr(import_module(f"seqloom.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'seqloom' has no attribute {name!r}")
