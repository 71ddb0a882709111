"""From a recipe and overrides to checked settings."""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

import tomli_w
from pydantic import ValidationError

from seqloom import recipes
from seqloom.data.text import kind_of, read_lines
from seqloom.errors import InputError, refuse, suggestion
from seqloom.files import PathLike
from seqloom.settings import Flat, flatten, nest
from seqloom.tasks import find_task
from seqloom.tasks.settings import Settings

_RIVALS = (
    {"train.steps", "train.epochs", "train.minutes"},
    {"batch.size", "batch.tokens"},
    {"batch.window", "batch.buckets"},
    {"schedule.from_epoch", "schedule.from_share"},
)
_NAMED_SECTIONS = ("optimizer", "schedule")
_RECIPE_BYTES = 1 << 20


def read_recipe(recipe: PathLike) -> Flat:
    """A built-in recipe by name, a TOML file, or the `.cfg` file of MXNet's speech example."""
    names = recipes.built_in()
    path = names.get(recipe.lower(), Path(recipe)) if isinstance(recipe, str) else Path(recipe)
    if not path.is_file():
        raise InputError(
            f"{recipe} is neither a file nor one of "
            f"`seqloom recipes`{suggestion(str(recipe), names)}"
        )
    if path.stat().st_size > _RECIPE_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, so it is not a recipe")
    if kind_of(path) in (".cfg", ".ini"):
        from seqloom.tasks.speech.acoustic.cfg import read_cfg

        return read_cfg(path)
    try:
        flat = _normalised(tomllib.loads("\n".join(read_lines(path, compose=False))))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if "task" not in flat:
        raise InputError(f'{path} names no task; start it with a line such as  task = "word-lm"')
    if "data.allow_commands" in flat:
        raise InputError(f"{path}: data.allow_commands is taken from the command line only")
    return flat


def resolve(recipe: Flat, overrides: Mapping[str, Any] | None = None) -> Settings:
    given = _normalised(overrides or {})
    if "task" in given:
        raise InputError("the task comes with the recipe; choose another from `seqloom recipes`")
    kind = find_task(recipe.get("task")).settings_class
    fields = dict(kind.fields())
    refuse(
        f"{key} is not a setting of {recipe['task']}{suggestion(key, fields)}"
        for key in recipe | given
        if key not in fields
    )
    given = {key: _parsed(value, fields[key].annotation) for key, value in given.items()}
    merged = _without_replaced(recipe, given) | given | {"task": recipe["task"].strip().lower()}
    try:
        settings = kind.model_validate({"train": {}, "batch": {}} | nest(merged))
    except ValidationError as error:
        problems = dict(_explained(problem, merged) for problem in reversed(error.errors()))
        raise InputError("\n".join(reversed(problems.values()))) from error
    # A recipe's key that an override has made pointless is dropped; any other is a mistake.
    idle = settings.idle()
    refuse(
        f"{key} has no effect unless {mark}"
        for key, mark in idle.items()
        if key in given or (key in merged and merged.get(mark.key) == recipe.get(mark.key))
    )
    active = {key: value for key, value in merged.items() if key not in idle}
    return kind.model_validate(nest(active)) if active != merged else settings


def as_toml(settings: Settings) -> str:
    flat = settings.flat()
    flat.pop("data.allow_commands", None)
    return tomli_w.dumps(nest(flat))


def _normalised(settings: Mapping[str, Any]) -> Flat:
    return {key.strip().lower(): value for key, value in flatten(settings).items()}


def _without_replaced(recipe: Flat, given: Flat) -> Flat:
    replaced = {key for rivals in _RIVALS if any(given.get(k) for k in rivals) for key in rivals}
    if isinstance(given.get("batch.buckets"), list):
        replaced |= {"batch.scheme", "batch.growth"}
    for section in _NAMED_SECTIONS:
        name = f"{section}.name"
        if name in given and str(given[name]).lower() != recipe.get(name):
            replaced |= {key for key in recipe if key.startswith(f"{section}.")}
    ends_streams = "batch.window" in replaced | given.keys() and not given.get("batch.window")
    if ends_streams and recipe.get("train.divisor") == "window":
        replaced.add("train.divisor")
    return {key: value for key, value in recipe.items() if key not in replaced}


def _parsed(value: Any, annotation: Any) -> Any:
    """Lists as people type them on a command line. Pydantic converts every other string."""
    if not isinstance(value, str):
        return value
    if value == "0":
        return value if annotation in (str, str | None) else 0
    if any(get_origin(kind) in (list, tuple) for kind in (annotation, *get_args(annotation))):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return re.findall(r"[^\s,\[\]()\"']+", value)
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] in "\"'" else value


def _explained(problem: Any, values: Flat) -> tuple[str, str]:
    key = ".".join(map(str, problem["loc"][:2]))
    message = problem["msg"].removeprefix("Value error, ")
    if key not in values:
        return message, f"{key}: {message}" if problem["type"] == "missing" else message
    return key, f"{key}={str(values[key])[:80]}: {message[0].lower()}{message[1:]}"
