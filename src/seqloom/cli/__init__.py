"""The command line: parse, call the API, print. Each command imports what it needs when it runs."""

import gc
import logging
import sys

import typer

from seqloom.cli import models, runs
from seqloom.errors import InputError, log

app = typer.Typer(
    help="Train sequence models from scratch on your own data.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (*runs.COMMANDS, *models.COMMANDS):
    app.command()(_command)


class _ToStandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "note"
        print(f"{kind}: {record.getMessage()}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    # Importing PyTorch and Numba would set off many full collections, which find nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    handler = _ToStandardError()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        app(arguments, prog_name="seqloom")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        log.removeHandler(handler)
