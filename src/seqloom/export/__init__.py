"""Turning a finished model into what another runtime loads."""

from functools import partial
from importlib import import_module

from seqloom.errors import InputError
from seqloom.files import PathLike, new_folder
from seqloom.tasks.store import open_model

_TARGETS = {
    "ctranslate2": ("transformer",),
    "transformers": ("bert",),
    "onnx": ("word-lm", "acoustic"),
}


def export_model(model: PathLike, to: str, out: PathLike, *, int8: bool = False) -> None:
    target = to.lower()
    if target not in _TARGETS:
        raise InputError(f"--to must be one of {', '.join(_TARGETS)}, not {to!r}")
    if int8 and target != "ctranslate2":
        raise InputError("--int8 is for --to ctranslate2 only")
    task = open_model(model)
    if task.settings.task not in _TARGETS[target]:
        raise InputError(
            f"{model} is a {task.settings.task} model; "
            f"the {target} export is for {' and '.join(_TARGETS[target])} models"
        )
    task.model.float().requires_grad_(False)
    exporter = import_module(f"seqloom.export.to_{target}")
    write = partial(exporter.write, int8=True) if int8 else exporter.write
    with new_folder(out) as folder:
        write(task, folder)
