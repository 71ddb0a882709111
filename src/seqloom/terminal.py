"""The terminal: its signals, writing to one that may be gone, and keeping text from acting."""

import io
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import IO, TYPE_CHECKING, Any

import mslex

if TYPE_CHECKING:
    from rich.console import Console

_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out the control characters, such as the escape that starts a terminal's commands."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Printable(io.BufferedIOBase):
    """Passes UTF-8 on to a terminal as text that can only be shown."""

    def __init__(self, terminal: IO[bytes]) -> None:
        self._terminal = terminal

    def write(self, content: Any) -> int:
        self._terminal.write(printable(str(content, "utf-8", "backslashreplace")).encode())
        self._terminal.flush()
        return len(content)

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._terminal.fileno()


def guarded(stream: IO[bytes]) -> Any:
    """Make all that is written to a terminal printable. A file or a pipe gets it unchanged."""
    return _Printable(stream) if stream.isatty() else stream


@contextmanager
def guarding_standard_output() -> Iterator[None]:
    if not sys.stdout.isatty():
        yield
        return
    buffer = guarded(sys.stdout.buffer)
    stream = io.TextIOWrapper(buffer, "utf-8", "surrogateescape", "\n", write_through=True)
    # It is closed, as Numba's colorama would otherwise reset the colours through it at the exit.
    with stream, redirect_stdout(stream):
        yield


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


@contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yield a list that the signals received are added to. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)  # Windows has none, and `nohup` ignores it
    if hasattr(signal, "SIGBREAK"):
        numbers.append(signal.SIGBREAK)  # Ctrl-Break, as Windows cannot send SIGTERM
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
