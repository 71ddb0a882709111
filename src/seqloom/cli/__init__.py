"""The command line: parse, call the API, print. Each command imports what it needs when it runs."""

import atexit
import errno
import gc
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn, TextIO

import typer

from seqloom.cli import classify, models, runs, speech, translate
from seqloom.errors import InputError, is_out_of_memory, log
from seqloom.terminal import guarding_standard_output, say

app = typer.Typer(
    help="Train and fine-tune sequence models on your own data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (
    runs.demo,
    runs.recipes,
    runs.download,
    runs.check,
    runs.train,
    runs.resume,
    runs.average,
    runs.report,
    models.evaluate,
    translate.translate,
    models.score,
    models.generate,
    models.segment,
    speech.forward,
    speech.transcribe,
    speech.align,
    models.fill_mask,
    classify.classify,
    models.tag,
    models.embed,
    models.export,
):
    app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version  # it is slow to import

        print(f"seqloom {version('seqloom')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        say(f"{kind}: {record.getMessage()}")


def main(arguments: list[str] | None = None) -> None:
    # Importing PyTorch and Numba would set off many full collections, which find nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)  # and so would leaving, for half a second
    _open_closed_streams()
    handler = _ToStandardError()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="\n")
    try:
        try:
            with guarding_standard_output():
                app(arguments, prog_name="seqloom")
        finally:
            sys.stdout.flush()  # so that a failure to write is told here
    except BrokenPipeError:  # whatever read the output has had enough, as `head` does
        sys.exit(1)
    except InputError as error:
        _fail(str(error))
    except OSError as error:
        if os.name == "nt" and error.errno == errno.EINVAL and not error.filename:
            sys.exit(1)  # this is how Windows reports a broken pipe
        _fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        _fail("out of memory; try a lower batch.eval_size, or shorter inputs")
    finally:
        log.removeHandler(handler)
        _discard_unwritable(sys.stdout)
        _discard_unwritable(sys.stderr)


def _fail(message: str) -> NoReturn:
    say(f"error: {message}")
    sys.exit(2)


def _open_closed_streams() -> None:
    """Fill the place of a closed stream, which the next file to be opened would otherwise take."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115


def _discard_unwritable(stream: TextIO) -> None:
    """Drop what cannot be written, or Python would try again as it exits, and change the status."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
