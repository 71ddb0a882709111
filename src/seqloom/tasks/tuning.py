"""Fine-tuning: a new run that takes over a model's shape and assets."""

from pathlib import Path
from tempfile import TemporaryDirectory

from seqloom.errors import InputError, refuse
from seqloom.settings import Flat
from seqloom.tasks.base import Task
from seqloom.tasks.resolve import resolve
from seqloom.tasks.store import with_assets

_INHERITED = ("model.", "vocab.", "features.")


def adopt(source: Task, recipe: Flat, overrides: Flat) -> Task:
    """The task of the recipe, with the source's shape and assets but no weights yet."""
    theirs = source.settings.flat()
    if theirs["task"] != recipe["task"]:
        raise InputError(
            f"train.init_from is a {theirs['task']} model, but the recipe is for {recipe['task']}"
        )

    def inherited(key: str) -> bool:
        return key.startswith(_INHERITED) and key != "model.dropout"

    shape = {key: value for key, value in theirs.items() if inherited(key)}
    settings = resolve({k: v for k, v in recipe.items() if not inherited(k)} | shape, overrides)
    refuse(
        f"{key} is {shape.get(key)} in the model of train.init_from, and cannot become {value}"
        for key, value in settings.flat().items()
        if inherited(key) and value != shape.get(key)
    )
    with TemporaryDirectory() as folder:
        source.save_assets(Path(folder))
        return with_assets(settings, Path(folder))
