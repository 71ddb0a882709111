"""Opening a trained model, wherever it is stored: to use it, or to export it."""

import re
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from typing import Any

from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.formats.outputs import writing_folder
from seqloom.parallel.machine import find_device
from seqloom.pretrained.published import Published
from seqloom.settings.schema import Overrides
from seqloom.stored import is_stored_model, open_stored
from seqloom.tasks import PUBLISHED, TASKS, find_builder
from seqloom.tasks.builder import Bundle


def load(model: PathLike, device: str = "auto", overrides: Overrides = None) -> Any:
    """Open a run folder, a model folder, or a published model by name or folder.

    The class of the result depends on the model's task: it is a `Translator`, a `LanguageModel`, a
    `Recognizer` and so on. `overrides` changes settings, such as `decode.beam` or `data.encoding`.
    """
    return ready_for_use(open_model(model, overrides), device)


def ready_for_use(bundle: Bundle, device: str) -> Any:
    """Put the model on a device, and wrap it in the class that has its task's verbs."""
    bundle.model.to(find_device(device, "device")).eval()
    return bundle.builder.loaded_class(bundle)


def open_model(model: PathLike, overrides: Overrides = None, may_download: bool = True) -> Bundle:
    """Open a model. Only a caller that could use a published one asks the hub for it."""
    path = Path(model)
    if is_stored_model(path):
        return open_stored(path, overrides)
    if (path / "config.json").is_file() or (may_download and _is_hub_name(str(model))):
        published = Published(str(model))
        published.require_architecture(PUBLISHED)
        opener = import_module(f"seqloom.tasks.{PUBLISHED[published.architecture]}")
        return opener.open_pretrained(published, overrides)
    is_bare = may_download and len(path.parts) == 1 and not path.exists()
    hint = "; a model on Hugging Face is named OWNER/NAME" if is_bare else ""
    raise InputError(f"{path} is not a run folder or a model folder{hint}")


def _is_hub_name(name: str) -> bool:
    """Tell whether it has the form `owner/name`, with no such folder in sight."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).parent.exists()


def export_model(
    model: PathLike, to: str, out: PathLike, overrides: Overrides = None, *, int8: bool = False
) -> None:
    runtime = to.lower()
    tasks_by_runtime = defaultdict(list)
    for task in TASKS:
        for name in find_builder(task).exports:
            tasks_by_runtime[name].append(task)
    if runtime not in tasks_by_runtime:
        raise InputError(f"--to must be one of {', '.join(tasks_by_runtime)}, not {to!r}")
    if int8 and runtime not in ("ctranslate2", "gguf"):
        raise InputError("--int8 is for --to ctranslate2 and gguf only")
    may_download = any(find_builder(task).is_on_hub for task in tasks_by_runtime[runtime])
    bundle = open_model(model, overrides, may_download)
    if runtime not in bundle.builder.exports:
        raise InputError(
            f"{model} is a {bundle.settings.task} model; "
            f"the {runtime} export is for {' and '.join(tasks_by_runtime[runtime])} models"
        )
    bundle.model.float().requires_grad_(False)
    exporter = import_module(bundle.builder.exports[runtime])
    options = {"int8": True} if int8 else {}
    with writing_folder(out) as folder:
        exporter.write(bundle.shareable(), folder, **options)
