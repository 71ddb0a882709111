"""The built-in recipes: one for each task, and in `published/` those that reproduce a paper.

Each is headed by a line that sums it up.
"""

from pathlib import Path

from seqloom.errors import InputError, suggestion
from seqloom.files import PathLike


def built_in() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in Path(__file__).parent.rglob("*.toml")))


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


def text_of(name: str) -> str:
    recipes = built_in()
    if name not in recipes:
        raise InputError(f"there is no built-in recipe {name!r}{suggestion(name, recipes)}")
    return recipes[name].read_text(encoding="utf-8")


def summaries() -> dict[str, str]:
    return {name: text_of(name).partition("\n")[0].removeprefix("# ") for name in built_in()}
