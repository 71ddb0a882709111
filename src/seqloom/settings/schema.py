"""Sections of typed settings, each of which says when it acts and when it may change."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, Flag, auto
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

Flat = dict[str, Any]
"""Settings by dotted key."""

Overrides = Mapping[str, Any] | None
"""Settings as a user gives them: by dotted key, or in tables."""


class Change(Flag):
    """When a setting may differ from the value that a stored run or model has.

    A section gives the rule for its keys in `changes`, and a key's annotation may give its own.
    """

    WHEN_FINE_TUNING = auto()
    ON_RESUME = auto()
    AT_INFERENCE = auto()


NEVER = Change(0)
WHEN_FINE_TUNING = Change.WHEN_FINE_TUNING
ON_RESUME = Change.ON_RESUME
AT_INFERENCE = Change.AT_INFERENCE
ANY_TIME = WHEN_FINE_TUNING | ON_RESUME | AT_INFERENCE


class Mark(Enum):
    """What else a key's annotation can say about it."""

    LOCAL = auto()
    """It points outside a model folder, so it is never stored in one or read from one."""
    TRAINING_ONLY = auto()
    """It stays with the model, but only training reads it, so inference ignores another value."""


LOCAL = Mark.LOCAL
TRAINING_ONLY = Mark.TRAINING_ONLY


@dataclass(frozen=True)
class When:
    """Marks a key that acts only while another has one of some values or, without any, is set."""

    key: str
    values: tuple[Any, ...] = ()

    def holds(self, settings: Flat) -> bool:
        value = settings.get(self.key)
        return value in self.values if self.values else bool(value)

    def __str__(self) -> str:
        names = ["not set" if value is None else str(value).lower() for value in self.values]
        return f"{self.key} is {' or '.join(names) or 'set'}"


def when(key: str, *values: Any) -> When:
    return When(key, values)


def _absolute(value: Any) -> Any:
    if value == "":
        return None
    if isinstance(value, str | Path):
        return str(Path(value).expanduser().absolute())
    return value


Location = Annotated[str | None, BeforeValidator(_absolute), LOCAL]
Count = Annotated[int, Field(ge=1, le=10**12)]
Whole = Annotated[int, Field(ge=0, le=10**12)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Setting:
    """What the schema says about one key."""

    field: FieldInfo
    changes: Change

    @property
    def conditions(self) -> list[When]:
        return [mark for mark in self.field.metadata if isinstance(mark, When)]

    def has(self, mark: Mark) -> bool:
        return mark in self.field.metadata


def _has_choices(annotation: Any) -> bool:
    """Tell whether a key takes one of some names, perhaps beside a number or nothing."""
    kinds = get_args(annotation) if get_origin(annotation) is Union else (annotation,)
    return any(get_origin(kind) is Literal for kind in kinds)


class Section(BaseModel):
    """A table of a recipe. The docstring under each key is its entry in the reference."""

    changes: ClassVar[Change] = NEVER

    defaults: ClassVar[Flat] = {}
    """A task's own defaults, by dotted key: for the keys that it shares with other tasks, and for
    those that act only under a condition, whose field has the value for when they do not."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _ignore_case_of_choices(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key, field in cls.model_fields.items():
            if _has_choices(field.annotation) and isinstance(values.get(key), str):
                values[key] = values[key].strip().lower()
        return values

    @classmethod
    def defaults_beside(cls, chosen: Flat) -> Flat:
        """Return the defaults that suit what has been chosen."""
        return cls.defaults

    @classmethod
    def replaced_by(cls, changed: Flat, lower: Flat) -> set[str]:
        """Name the keys of a source that give way when a higher one has changed those."""
        return set()

    @classmethod
    def by_key(cls) -> dict[str, Setting]:
        """Describe every setting, those of inner sections included, under its dotted key."""
        settings = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                for key, setting in field.annotation.by_key().items():
                    settings[f"{name}.{key}"] = setting
            else:
                rules = (mark for mark in field.metadata if isinstance(mark, Change))
                settings[name] = Setting(field, next(rules, cls.changes))
        return settings

    @classmethod
    def without_local(cls, flat: Flat) -> Flat:
        """Drop the keys that point outside a model folder."""
        local = {key for key, setting in cls.by_key().items() if setting.has(LOCAL)}
        return {key: value for key, value in flat.items() if key not in local}

    def idle(self) -> dict[str, When]:
        """Find the keys that would have no effect, each with the condition that it lacks."""
        values = flatten(self.model_dump())
        return {
            key: condition
            for key, setting in self.by_key().items()
            for condition in setting.conditions
            if not condition.holds(values)
        }

    def flat(self) -> Flat:
        """Return the keys that are set and act, with their values."""
        idle = self.idle()
        values = flatten(self.model_dump(mode="json"))
        return {
            key: value for key, value in values.items() if value is not None and key not in idle
        }


def flatten(tables: Mapping[str, Any]) -> Flat:
    """Turn `{"model": {"width": 8}}` into `{"model.width": 8}`."""
    flat: Flat = {}
    for name, value in tables.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    """Undo `flatten`."""
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        table = tables.setdefault(section, {}) if section else tables
        table[name] = value
    return tables


def normalise_keys(settings: Overrides) -> Flat:
    """Flatten settings as a person wrote them, ignoring the case of their keys."""
    return {key.strip().lower(): value for key, value in flatten(settings or {}).items()}
