"""Reading and writing recipes as TOML."""

import re
import tomllib
from pathlib import Path

import tomli_w

from seqloom.errors import InputError
from seqloom.formats.text import read_lines
from seqloom.settings.schema import Flat, Section, nest, normalise_keys

_RECIPE_SIZE = 1 << 20  # in characters, since the file may be compressed
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}""")


def recipe_lines(path: Path) -> list[str]:
    """Read a recipe of any form, but no further than a recipe can be long."""
    lines = []
    size = 0
    for line in read_lines(path, compose=False):
        size += len(line) + 1
        if size > _RECIPE_SIZE:
            raise InputError(f"{path} is larger than 1 MiB, so it is not a recipe")
        lines.append(line)
    return lines


def read_toml(path: Path) -> Flat:
    text = "\n".join(recipe_lines(path))
    if deep := _DEEP_KEY.search(text):  # the parser's memory grows as the square of a key's depth
        line = text.count("\n", 0, deep.start()) + 1
        raise InputError(f"{path}, line {line}: a key has over 50 parts, so it is not a setting")
    try:
        flat = normalise_keys(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    if "task" not in flat:
        raise InputError(f'{path} names no task; start it with a line such as  task = "word-lm"')
    if "data.allow_commands" in flat:
        raise InputError(f"{path}: data.allow_commands is taken from the command line only")
    return flat


def as_toml(settings: Section) -> str:
    """Write the settings that act as a recipe."""
    flat = settings.flat()
    flat.pop("data.allow_commands", None)
    return tomli_w.dumps(nest(flat))
