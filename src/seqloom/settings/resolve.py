"""From a recipe and overrides to checked settings.

A value has four sources, from the lowest: the schema's default, what the data, the start and the
budget imply, the recipe, and the overrides.
"""

import json
import re
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from pydantic import ValidationError

from seqloom.errors import InputError, refuse, suggestion
from seqloom.settings.schema import Flat, Overrides, Section, nest, normalise_keys

S = TypeVar("S", bound=Section)


def resolve(
    schema: type[S],
    recipe: Flat,
    overrides: Overrides = None,
    implied: Flat | None = None,
) -> S:
    """Lay the sources over each other, and check that every key is known, valid and acts."""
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
    chosen = _laid_under(given, recipe, schema)
    merged = _laid_under(chosen, implied or {}, schema)
    merged = _laid_under(merged, schema.defaults_beside(merged), schema)
    merged["task"] = str(recipe["task"]).strip().lower()
    settings = _validate(schema, merged)

    # A key that a higher source has made pointless is dropped; any other is a mistake.
    idle = settings.idle()
    refuse(
        f"{key} has no effect unless {condition}"
        for key, condition in idle.items()
        if key in given
        or (key in chosen and chosen.get(condition.key) == recipe.get(condition.key))
    )
    active = {key: value for key, value in merged.items() if key not in idle}
    return settings if active == merged else _validate(schema, active)


def _laid_under(higher: Flat, lower: Flat, schema: type[Section]) -> Flat:
    """Add what a lower source says, but for that which the higher one's changes replace."""
    known = schema.by_key()
    changed = {
        key: value
        for key, value in higher.items()
        if str(value).lower() != str(lower.get(key, known[key].field.default)).lower()
    }
    replaced = schema.replaced_by(changed, lower)
    return {key: value for key, value in lower.items() if key not in replaced} | higher


def _validate(schema: type[S], values: Flat) -> S:
    try:
        return schema.model_validate({"train": {}, "batch": {}} | nest(values))
    except ValidationError as error:
        messages: dict[str, str] = {}
        for problem in error.errors():  # a key that fits no member of a union has one for each
            messages.setdefault(*_explain(problem, values))
        raise InputError("\n".join(messages.values())) from error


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
