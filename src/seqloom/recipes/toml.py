"""Reading and writing recipes as TOML."""

import tomllib
from pathlib import Path

import tomli_w

from seqloom.data.text import read_lines
from seqloom.errors import InputError, suggestion
from seqloom.files import PathLike
from seqloom.recipes import built_in
from seqloom.settings.schema import Flat, Section, nest, normalise_keys

_RECIPE_SIZE = 1 << 20  # in characters, since the file may be compressed


def find_recipe(recipe: PathLike) -> Path:
    """Find the file of a built-in recipe by its name, or of any other by its path."""
    names = built_in()
    path = names.get(recipe.lower(), Path(recipe)) if isinstance(recipe, str) else Path(recipe)
    if not path.is_file():
        raise InputError(
            f"{recipe} is neither a file nor one of "
            f"`seqloom recipes`{suggestion(str(recipe), names)}"
        )
    return path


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


def read_toml(recipe: PathLike) -> Flat:
    """Read a built-in recipe, or one in a TOML file."""
    path = find_recipe(recipe)
    try:
        flat = normalise_keys(tomllib.loads("\n".join(recipe_lines(path))))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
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
