"""Turning a finished model into what another runtime loads."""

from collections import defaultdict
from importlib import import_module

from seqloom.api.loading import open_model
from seqloom.api.runs import Overrides
from seqloom.errors import InputError
from seqloom.files import PathLike
from seqloom.outputs import writing_folder
from seqloom.tasks import TASKS, find_builder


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
    if int8 and runtime != "ctranslate2":
        raise InputError("--int8 is for --to ctranslate2 only")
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
