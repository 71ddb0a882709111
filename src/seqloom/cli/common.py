"""Arguments, input and output that several commands share."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seqloom.errors import InputError

Model = Annotated[str, Argument(help="A run folder or a model folder.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings to change.", show_default=False),
]
Input = Annotated[Path | None, Option("--input", help="A text file, in place of standard input.")]
Encoding = Annotated[str, Option(help="The input's encoding, if it has no byte-order mark.")]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, mps, or auto for the best one present.")]
BatchSize = Annotated[int | None, Option(help="Examples at a time. It does not change the result.")]

_WINDOW_LINES = 2000
_WINDOW_CHARACTERS = 1_000_000


def parsed(overrides: list[str] | None) -> dict[str, str]:
    """Read `KEY=VALUE` arguments."""
    for item in overrides or ():
        if "=" not in item[1:]:
            raise InputError(f"expected KEY=VALUE with no spaces round the sign, not {item!r}")
    return dict(item.split("=", 1) for item in overrides or ())


def verb(
    model: str, name: str, device: str, overrides: dict[str, Any] | None = None, command: str = ""
) -> Any:
    """Load a model and return its method of that name. Overrides that are None are left out."""
    from seqloom.api.loading import open_model, ready_for_use

    given = {key: value for key, value in (overrides or {}).items() if value is not None}
    bundle = open_model(model, given)
    loaded = ready_for_use(bundle, device)
    if not hasattr(loaded, name):
        task = bundle.settings.task
        raise InputError(f"{model} is a {task} model, which `{command or name}` is not for")
    return getattr(loaded, name)


def answer_lines(
    path: Path | None, encoding: str, answer: Callable[[list[str], int], Iterable[object]]
) -> None:
    """Print the answers to the input: a window at a time, or for a person a line at a time."""
    from seqloom.data.text import decode_lines, read_lines

    piped = path is None or str(path) == "-"
    if piped:
        lines = decode_lines(sys.stdin.buffer, "standard input", encoding, cut=True)
    else:
        lines = read_lines(str(path), encoding, cut=True)
    first = 1
    for window in _windows(lines, 1 if piped and sys.stdin.isatty() else _WINDOW_LINES):
        print("".join(f"{line}\n" for line in answer(window, first)), end="", flush=True)
        first += len(window)


def _windows(lines: Iterable[str], most: int) -> Iterator[list[str]]:
    window = []
    size = 0
    for line in lines:
        window.append(line)
        size += len(line)
        if len(window) == most or size > _WINDOW_CHARACTERS:
            yield window
            window = []
            size = 0
    if window:
        yield window


def print_figures(figures: Mapping[str, Any], indent: str = "") -> None:
    width = max(map(len, figures))
    for name, value in figures.items():
        style = ""
        if isinstance(value, float):
            style = ".5g"
        elif type(value) is int:
            style = ","
        print(f"{indent}{name:<{width}}  {value:{style}}")
