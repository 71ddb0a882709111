"""How seqloom tells users what is wrong."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

log = logging.getLogger("seqloom")

_SHOWN = 20


class InputError(ValueError):
    """A fault in the user's data or settings. Its message names the cause and the remedy."""


class Interrupted(KeyboardInterrupt):
    """Training saved a checkpoint and stopped because of a signal."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal


def refuse(found: Iterable[str]) -> None:
    """Raise the problems, if there are any, as one error."""
    if problems := list(dict.fromkeys(found)):
        more = [f"... and {len(problems) - _SHOWN} more"] if len(problems) > _SHOWN else []
        raise InputError("\n".join([*problems[:_SHOWN], *more]))


def some(items: Sequence[object]) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, items[:5])) + (", ..." if len(items) > 5 else "")


def suggestion(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def require_within(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise InputError(f"{name} must be from {lowest:,} to {highest:,}, not {value}")


def optional(module: str, extra: str) -> Any:
    """Import a library that one of the package's extras brings."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f'this needs {module}: run  pip install ".[{extra}]"  in a clone of seqloom ({error})'
        ) from error
