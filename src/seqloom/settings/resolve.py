"""From a recipe and overrides to checked settings."""

import json
import re
from collections.abc import Mapping
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from seqloom.errors import InputError, refuse, suggestion
from seqloom.settings.schema import Flat, Section, nest, normalise_keys

S = TypeVar("S", bound=Section)

_RIVALS = (
    {"train.steps", "train.epochs", "train.minutes"},
    {"batch.size", "batch.tokens"},
    {"batch.window", "batch.buckets"},
    {"schedule.from_epoch", "schedule.from_share"},
)
"""An override of one key in such a set drops the recipe's others."""

_NAMED_SECTIONS = ("optimizer", "schedule")
"""An override of the `name` in such a section drops the rest of the recipe's section."""


def resolve(schema: type[S], recipe: Flat, overrides: Mapping[str, Any] | None = None) -> S:
    """Apply the overrides to the recipe, and check that every key is known, valid and acts."""
    given = normalise_keys(overrides)
    if "task" in given:
        raise InputError("the task comes with the recipe; choose another from `seqloom recipes`")
    known = schema.by_key()
    refuse(
        f"{key} is not a setting of {recipe['task']}{suggestion(key, known)}"
        for key in recipe | given
        if key not in known
    )
    given = {key: _parse(value, known[key].field.annotation) for key, value in given.items()}
    merged = _without_replaced(recipe, given) | selected_by(schema, given) | given
    merged["task"] = recipe["task"].strip().lower()
    settings = _validate(schema, merged)

    # A recipe's key that an override has made pointless is dropped; any other is a mistake.
    idle = settings.idle()
    refuse(
        f"{key} has no effect unless {condition}"
        for key, condition in idle.items()
        if key in given
        or (key in merged and merged.get(condition.key) == recipe.get(condition.key))
    )
    active = {key: value for key, value in merged.items() if key not in idle}
    return settings if active == merged else _validate(schema, active)


def selected_by(schema: type[Section], given: Flat) -> Flat:
    """Return the settings that follow from giving keys which only one choice has."""
    conditions = (x for key, own in schema.by_key().items() if key in given for x in own.conditions)
    return {x.key: x.values[0] for x in conditions if x.selects}


def with_defaults(recipe: Flat, defaults: Flat) -> Flat:
    """Fill in what a recipe leaves out. If it names another optimiser, ours brings nothing."""
    return _without_replaced(defaults, recipe) | recipe


def _validate(schema: type[S], values: Flat) -> S:
    try:
        return schema.model_validate({"train": {}, "batch": {}} | nest(values))
    except ValidationError as error:
        messages: dict[str, str] = {}
        for problem in error.errors():  # a key that fits no member of a union has one for each
            messages.setdefault(*_explain(problem, values))
        raise InputError("\n".join(messages.values())) from error


def _without_replaced(recipe: Flat, given: Flat) -> Flat:
    replaced: set[str] = set()
    for rivals in _RIVALS:
        if any(given.get(key) for key in rivals):
            replaced |= rivals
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


def _parse(value: Any, annotation: Any) -> Any:
    """Read lists as people type them on a command line. Pydantic converts every other string."""
    if not isinstance(value, str):
        return value
    kinds = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if value == "0":
        return value if str in kinds else 0
    is_list = any(get_origin(kind) in (list, tuple) for kind in (annotation, *get_args(annotation)))
    if is_list and str not in kinds:  # a key that takes text too tells the two apart itself
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return re.findall(r"[^\s,\[\]()\"']+", value)
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'"
    return value[1:-1] if is_quoted else value


def _explain(problem: Any, values: Flat) -> tuple[str, str]:
    """Return what one of Pydantic's problems is about, and a message for it."""
    key = ".".join(map(str, problem["loc"][:2]))
    message = problem["msg"].removeprefix("Value error, ")
    if key in values:
        return key, f"{key}={str(values[key])[:80]}: {message[0].lower()}{message[1:]}"
    if problem["type"] == "missing":
        return message, f"{key}: {message}"
    return message, message
