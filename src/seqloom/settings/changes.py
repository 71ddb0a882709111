"""Holding new settings to those that a run or a model was stored with."""

from typing import TypeVar

from seqloom.errors import InputError, first_few, log, refuse
from seqloom.settings.resolve import resolve
from seqloom.settings.schema import (
    AT_INFERENCE,
    ON_RESUME,
    TRAINING_ONLY,
    WHEN_FINE_TUNING,
    Flat,
    Overrides,
    Section,
    normalise_keys,
)

S = TypeVar("S", bound=Section)


def changed_keys(stored: Section, new: Section) -> list[str]:
    before = stored.flat()
    after = new.flat()
    return [key for key in before | after if before.get(key) != after.get(key)]


def check_for_resume(stored: S, new: S) -> None:
    """Refuse the changes that would make it another run."""
    schema = new.by_key()
    if fixed := [key for key in changed_keys(stored, new) if ON_RESUME not in schema[key].changes]:
        raise InputError(
            f"{first_few(fixed)} cannot change in a resume; start a run in another folder, "
            "from this one's weights with train.init_from"
        )


def resolve_for_inference(schema: type[S], stored: Flat, overrides: Overrides) -> S:
    """Apply overrides to a stored model's settings.

    One that would make the weights compute something else is refused, and one that only training
    reads is named in a warning.
    """
    settings = resolve(schema, stored, overrides)
    if not overrides:
        return settings
    original = resolve(schema, stored)
    given = normalise_keys(overrides)
    described = schema.by_key()
    changed = changed_keys(original, settings)
    problems = []
    for key, value in given.items():
        setting = described[key]
        if key == "train.precision" and str(value).endswith("16"):
            log.warning("%s=%s has no effect outside training; this runs in float32", key, value)
        elif AT_INFERENCE in setting.changes:
            continue
        elif WHEN_FINE_TUNING in setting.changes or setting.has(TRAINING_ONLY):
            log.warning("%s has no effect outside training", key)
        elif key in changed:
            before = original.flat().get(key)
            problems.append(f"{key} is {before} in this model, and cannot become {value}")
    refuse(problems)
    return settings


def resolve_for_fine_tuning(
    kind: type[S], source: Section, recipe: Flat, overrides: Flat, implied: Flat
) -> S:
    """Resolve a recipe in which the source model's fixed settings replace the recipe's own.

    The source may be of another task, and then brings only the settings that both have.
    """
    schema = kind.by_key()
    shared = (schema.keys() & source.by_key().keys()) - {"task"}
    fixed = {key for key in shared if WHEN_FINE_TUNING not in schema[key].changes}
    inherited = {key: value for key, value in source.flat().items() if key in fixed}
    pointless = {
        key
        for key, setting in schema.items()
        if any(x.key in fixed and not x.holds(inherited) for x in setting.conditions)
    }
    free = {key: value for key, value in recipe.items() if key not in fixed | pointless}
    settings = resolve(kind, free | inherited, overrides, implied)
    refuse(
        f"{key} is {inherited.get(key)} in the model of train.init_from, and cannot become {value}"
        for key, value in settings.flat().items()
        if key in fixed and value != inherited.get(key)
    )
    return settings
