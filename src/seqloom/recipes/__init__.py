"""The built-in recipes: the TOML files in this folder, each headed by a line that sums it up."""

from pathlib import Path

from seqloom.errors import InputError, suggestion


def built_in() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in Path(__file__).parent.glob("*.toml")))


def text_of(name: str) -> str:
    recipes = built_in()
    if name not in recipes:
        raise InputError(f"there is no built-in recipe {name!r}{suggestion(name, recipes)}")
    return recipes[name].read_text(encoding="utf-8")


def summaries() -> dict[str, str]:
    return {name: text_of(name).partition("\n")[0].removeprefix("# ") for name in built_in()}
