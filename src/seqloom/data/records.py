"""Assets that are stored as JSON, and the regular expressions that some of them hold."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import regex
from pydantic import AfterValidator, TypeAdapter, ValidationError

from seqloom.errors import InputError
from seqloom.files import read_json, write_json

_LONGEST_PATTERN = 10_000
_MOST_REPEATS = 100_000
_SECONDS = 10
_SECONDS_A_CHARACTER = 2e-5


class Record:
    """The base of a dataclass that is one file of a model. Its types are checked on reading."""

    file_name: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / cls.file_name
        try:
            return TypeAdapter(cls).validate_python(read_json(path))
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            raise InputError(f"{path} is damaged: {where}: {first['msg']}") from error

    def save(self, folder: Path) -> None:
        write_json(folder / self.file_name, asdict(self))


def require_small(pattern: str) -> str:
    """A stranger's pattern must not fill the memory, as its least repeats are written out."""
    repeats = math.prod(max(int(x), 1) for x in regex.findall(r"\{\s*(\d{1,18})", pattern))
    if len(pattern) > _LONGEST_PATTERN or repeats > _MOST_REPEATS:
        raise ValueError("the pattern is too large")
    return pattern


Pattern = Annotated[str, AfterValidator(require_small)]


@contextmanager
def running_patterns(file_name: str, text: str = "") -> Iterator[float]:
    """Yield the seconds that a stored pattern may take over the text, and name a faulty one."""
    try:
        yield _SECONDS + _SECONDS_A_CHARACTER * len(text)
    except (TimeoutError, regex.error, RecursionError, ValueError) as error:
        raise InputError(f"a pattern in the model's {file_name} is faulty: {error}") from error
