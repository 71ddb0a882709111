"""What all settings share: sections of typed keys, each of which acts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

Flat = dict[str, Any]
"""Settings by dotted key."""


def _absolute(value: Any) -> Any:
    if value == "":
        return None
    return str(Path(value).expanduser().absolute()) if isinstance(value, str | Path) else value


Location = Annotated[str | None, BeforeValidator(_absolute)]
Count = Annotated[int, Field(ge=1, le=10**12)]
Whole = Annotated[int, Field(ge=0, le=10**12)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class When:
    """Marks a key that acts only while another has one of some values (if none: is set)."""

    key: str
    values: tuple[Any, ...] = ()

    def holds(self, settings: Flat) -> bool:
        value = settings.get(self.key)
        return value in self.values if self.values else bool(value)

    def __str__(self) -> str:
        values = " or ".join("not set" if v is None else str(v).lower() for v in self.values)
        return f"{self.key} is {values or 'set'}"


def when(key: str, *values: Any) -> When:
    return When(key, values)


class Section(BaseModel):
    """A table of a recipe. The docstring under each key is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _ignore_case_of_choices(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        choices = {k for k, f in cls.model_fields.items() if get_origin(f.annotation) is Literal}
        return {
            key: value.strip().lower() if key in choices and isinstance(value, str) else value
            for key, value in values.items()
        }

    @classmethod
    def fields(cls) -> Iterator[tuple[str, FieldInfo]]:
        """Every key, dotted."""
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
                yield from ((f"{name}.{key}", inner) for key, inner in field.annotation.fields())
            else:
                yield name, field

    def idle(self) -> dict[str, When]:
        """The keys that would have no effect, each with the condition that it lacks."""
        values = flatten(self.model_dump())
        return {
            key: mark
            for key, field in self.fields()
            for mark in field.metadata
            if isinstance(mark, When) and not mark.holds(values)
        }

    def flat(self) -> Flat:
        """The keys that are set and act."""
        idle, values = self.idle(), flatten(self.model_dump(mode="json"))
        return {
            key: value for key, value in values.items() if value is not None and key not in idle
        }


def flatten(tables: Mapping[str, Any]) -> Flat:
    flat: Flat = {}
    for name, value in tables.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return flat


def nest(flat: Flat) -> dict[str, Any]:
    tables: dict[str, Any] = {}
    for key, value in flat.items():
        section, _, name = key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    return tables
