"""Writing to a terminal that may be gone, and keeping the user's text from acting on it."""

import os
import re
import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import mslex

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters, such as the escape that starts a terminal's commands."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def command_line(*words: object) -> str:
    """Quote the words for a shell. Windows' own takes a single quote for part of a name."""
    return (mslex if os.name == "nt" else shlex).join(list(map(str, words)))


class StandardError:
    """Standard error as it is now. If that is closed, full or no longer read, text is dropped."""

    def __init__(self) -> None:
        self._stream: Any = sys.stderr
        self.encoding = getattr(self._stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError, AttributeError):
            self._stream.flush()

    def isatty(self) -> bool:
        with suppress(OSError, ValueError, AttributeError):
            return self._stream.isatty()
        return False


def say(text: str) -> None:
    """Print a line on standard error."""
    print(printable(text), file=StandardError(), flush=True)


def progress_console() -> "Console":
    """Make a console on standard error, in which no text is markup."""
    from rich.console import Console  # `--help` does without it

    stream: Any = StandardError()
    return Console(file=stream, highlight=False, markup=False, emoji=False, soft_wrap=True)
