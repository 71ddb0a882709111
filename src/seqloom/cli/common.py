"""Arguments, input and output that several commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Annotated, Any

from typer import Argument, Option

from seqloom.errors import InputError, log
from seqloom.files import PathLike
from seqloom.formats.outputs import STANDARD_STREAM, Inputs, writing
from seqloom.terminal import command_line

Model = Annotated[str, Argument(help="A run folder, a model folder, or a published model.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings to change.")
]
Input = Annotated[Path | None, Option("--input", help="A text file, in place of standard input.")]
Encoding = Annotated[
    str | None, Option(help="The input's encoding, if it has no byte-order mark and is not UTF-8.")
]
Device = Annotated[str, Option(help="cpu, cuda, cuda:1, mps, or auto for cuda if it is there.")]
BatchSize = Annotated[int | None, Option(help="Examples at a time. It does not change the result.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace an output without keeping it as NAME.bak.")
]

_LISTS_OF_CORPORA = ("data.train", "data.valid", "data.test")
_WINDOW_LINES = 2000


def parsed(overrides: list[str] | None) -> dict[str, str]:
    """Read `KEY=VALUE` arguments. Of two with the same key the last wins, with a warning."""
    settings: dict[str, str] = {}
    for item in overrides or ():
        if "=" not in item[1:]:
            raise InputError(f"expected KEY=VALUE with no spaces round the sign, not {item!r}")
        key, value = item.split("=", 1)
        key = key.strip().lower()
        if settings.get(key, value) != value:
            both = command_line(f"{key}={settings[key]},{value}")
            hint = f"; for both, write {both}" if key in _LISTS_OF_CORPORA else ""
            log.warning("%s is given twice, and only the last, %s, counts%s", key, value, hint)
        settings[key] = value
    return settings


def paths_and_settings(arguments: list[str]) -> tuple[list[Path], dict[str, str]]:
    """Tell the paths among some arguments from those that are `KEY=VALUE`."""
    overrides = [item for item in arguments if "=" in item and not os.path.exists(item)]  # noqa: PTH110
    return [Path(item) for item in arguments if item not in overrides], parsed(overrides)


def verb(
    model: str,
    name: str,
    device: str,
    overrides: Mapping[str, Any],
    command: str = "",
    may_download: bool = False,
) -> Any:
    """Load a model and return its method of that name. Overrides that are None are left out."""
    return verb_and_bundle(model, name, device, overrides, command, may_download)[0]


def verb_and_bundle(
    model: str,
    name: str,
    device: str,
    overrides: Mapping[str, Any],
    command: str = "",
    may_download: bool = False,
) -> tuple[Any, Any]:
    from seqloom.api.loading import open_model, ready_for_use

    given = {key: value for key, value in overrides.items() if value is not None}
    bundle = open_model(model, given, may_download)
    loaded = ready_for_use(bundle, device)
    if not hasattr(loaded, name):
        task = bundle.settings.task
        raise InputError(f"{model} is a {task} model, which `{command or name}` is not for")
    return getattr(loaded, name), bundle


def input_encoding(option: str | None, settings: Mapping[str, Any]) -> str:
    """Take the encoding of a command's input from `--encoding`, or else from `data.encoding=`."""
    return option or settings.get("data.encoding", "utf-8")


def answer_lines(
    path: Path | None,
    encoding: str,
    answer: Callable[[list[str], int], Iterable[object]],
    stream: IO[bytes] | None = None,
) -> None:
    """Write the answers to the input as they come, by default to standard output."""
    answer_windows(path, input_windows(path, encoding), answer, stream)


def answer_windows(
    path: Path | None,
    windows: Iterable[tuple[int, list[Any]]],
    answer: Callable[[list[Any], int], Iterable[object]],
    stream: IO[bytes] | None = None,
) -> None:
    with nullcontext(stream) if stream else writing(STANDARD_STREAM, [as_place(path)]) as stream:
        for first, window in windows:
            for line in answer(window, first):
                stream.write(f"{line}\n".encode(errors="surrogateescape"))
            stream.flush()


def as_place(path: Path | None) -> PathLike:
    """Without a path, a command reads standard input or writes standard output."""
    return STANDARD_STREAM if path is None or str(path) == STANDARD_STREAM else path


def files_read(model: str, path: Path | None, *others: Path | None) -> Inputs:
    """List what a command reads, and so must not write to: its input, any others and its model."""
    from seqloom.runs.folder import files_of_model

    return [as_place(path), *others, *files_of_model(model)]


def input_windows(
    path: Path | None, encoding: str, compose: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Yield the input a window at a time, or for a person a line, after its first line's number."""
    from seqloom.formats.text import decode_lines, read_lines

    piped = as_place(path) == STANDARD_STREAM
    if piped:
        lines = decode_lines(
            sys.stdin.buffer, "standard input", encoding, cut=True, compose=compose
        )
    else:
        lines = read_lines(str(path), encoding, cut=True, compose=compose)
    yield from windows_of(lines, 1 if piped and sys.stdin.isatty() else _WINDOW_LINES)


def windows_of(
    items: Iterable[Any], size: int = _WINDOW_LINES, characters: Callable[[Any], int] = len
) -> Iterator[tuple[int, list[Any]]]:
    from seqloom.data.sequences import chunks

    first = 1
    for window in chunks(items, size, characters):
        yield first, window
        first += len(window)


def print_figures(figures: Mapping[str, Any], indent: str = "") -> None:
    width = max(map(len, figures))
    for name, value in figures.items():
        style = ""
        if isinstance(value, float):
            style = ".5g"
        elif type(value) is int:
            style = ","
        print(f"{indent}{name:<{width}}  {value:{style}}")
