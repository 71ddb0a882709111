"""How seqloom tells users what is wrong."""

import difflib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

log = logging.getLogger("seqloom")

_MAX_PROBLEMS_SHOWN = 20
_OUT_OF_MEMORY = (
    "allocate memory",  # the CPU, on x86-64 Linux and macOS
    "not enough memory",  # the CPU, on Windows and aarch64 Linux
    "out of memory",  # MPS and CUDA's runtime
    "Invalid buffer size",  # MPS, for one tensor that is too large
    "ALLOC_FAILED",  # cuBLAS and cuDNN
    "bad_alloc",
)


class InputError(ValueError):
    """The user's data or settings are at fault. The message names the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped because of a signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal


def refuse(messages: Iterable[str]) -> None:
    """Raise the problems, if there are any, as one error."""
    problems = list(dict.fromkeys(messages))
    if not problems:
        return
    lines = problems[:_MAX_PROBLEMS_SHOWN]
    if len(problems) > len(lines):
        lines.append(f"... and {len(problems) - len(lines)} more")
    raise InputError("\n".join(lines))


def first_few(items: Sequence[object]) -> str:
    """List the first few items, for a message."""
    listing = ", ".join(map(str, items[:5]))
    return f"{listing}, ..." if len(items) > 5 else listing


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return an ending for a message that offers the nearest known word, if any is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def require_within(name: str, value: float, lowest: float, highest: float) -> None:
    """Raise an `InputError` unless the value lies in the range, which includes both ends."""
    if not lowest <= value <= highest:
        raise InputError(f"{name} must be from {lowest:,} to {highest:,}, not {value}")


def import_extra(module: str, extra: str) -> Any:
    """Import a library that one of the package's extras brings."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'this needs {module}: run  pip install ".[{extra}]"  in a clone of seqloom ({error})'
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that. PyTorch has a class for it only on some devices."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def quoted(texts: Sequence[str]) -> str:
    """List the first few texts in quotation marks, for a message."""
    return first_few([repr(text[:40]) for text in texts[:6]])


@contextmanager
def saying_things_once(silent: bool = False) -> Iterator[None]:
    """Drop repeated notes and warnings, which every epoch and every rank would give."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if silent or message in said:
            return False
        said.add(message)
        return True

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
