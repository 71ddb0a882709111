"""Opening a trained model, wherever it is stored."""

import re
from pathlib import Path
from typing import Any

from seqloom.api.runs import Overrides
from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.parallel.machine import find_device
from seqloom.tasks.builder import Bundle
from seqloom.tasks.store import is_stored_model, open_stored


def load(model: PathLike, device: str = "auto", overrides: Overrides = None) -> Any:
    """Open a run folder, a model folder, or a Hugging Face BERT by name or folder.

    The class of the result depends on the model's task: it is a `Translator`, a `LanguageModel`, a
    `Recognizer` and so on. `overrides` changes settings, such as `decode.beam` or `data.encoding`.
    """
    return ready_for_use(open_model(model, overrides), device)


def ready_for_use(bundle: Bundle, device: str) -> Any:
    """Put the model on a device, and wrap it in the class that has its task's verbs."""
    bundle.model.to(find_device(device, "device")).eval()
    return bundle.builder.loaded_class(bundle)


def open_model(model: PathLike, overrides: Overrides = None, may_download: bool = True) -> Bundle:
    """Open a model. Only a caller that could use a BERT lets a name be looked up on the hub."""
    path = Path(model)
    if is_stored_model(path):
        return open_stored(path, overrides)
    if (path / "config.json").is_file() or (may_download and _is_hub_name(str(model))):
        from seqloom.tasks.bert.from_transformers import open_pretrained

        return open_pretrained(str(model), overrides)
    raise InputError(f"{path} is not a run folder or a model folder")


def _is_hub_name(name: str) -> bool:
    """Tell whether it has the form `owner/name`, with no such folder in sight."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()
