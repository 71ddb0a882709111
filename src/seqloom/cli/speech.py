"""The commands of a CTC model: `transcribe` and `align`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seqloom.cli.common import Device, Model, Overrides, parsed, paths_and_settings, verb
from seqloom.errors import InputError
from seqloom.terminal import say

_FOR_TRANSCRIBE = ("text", "tsv", "json", "srt", "vtt")
_FOR_ALIGN = ("json", "ctm", "textgrid")

Output = Annotated[
    Path | None,
    Option(help="A file to write or, for formats with a file for each recording, a folder."),
]


def transcribe(
    model: Model,
    arguments: Annotated[
        list[str],
        Argument(
            metavar="PATH... [KEY=VALUE]...",
            help="Audio files, folders or tables of them, and settings to change.",
        ),
    ],
    form: Annotated[str, Option("--format", help=f"{', '.join(_FOR_TRANSCRIBE)}.")] = "text",
    output: Output = None,
    beam: Annotated[int | None, Option(help="The beam size; 1 is greedy.")] = None,
    lm: Annotated[
        str | None, Option(help="A language model, as plain text or an ARPA file; or none.")
    ] = None,
    device: Device = "auto",
) -> None:
    """Write down what is said in each recording, with a CTC model."""
    paths, settings = paths_and_settings(arguments)
    if not paths:
        raise InputError("name at least one audio file")
    form = _checked(form, _FOR_TRANSCRIBE)
    overrides = {"decode.beam": beam, "decode.lm": lm} | settings
    run = verb(model, "transcribe_with_times", device, overrides, command="transcribe")
    _write(run, paths, form, output)


def align(
    model: Model,
    data: Annotated[
        str, Option(help="Recordings with transcripts, as in data.test.", show_default=False)
    ],
    overrides: Overrides = None,
    form: Annotated[str, Option("--format", help=f"{', '.join(_FOR_ALIGN)}.")] = "json",
    output: Output = None,
    device: Device = "auto",
) -> None:
    """Find when each word of a known transcript is said, with a CTC model."""
    form = _checked(form, _FOR_ALIGN)
    _write(verb(model, "align", device, parsed(overrides)), data, form, output)


def _checked(form: str, known: Sequence[str]) -> str:
    if form.lower() not in known:
        raise InputError(f"--format must be one of {', '.join(known)}, not {form}")
    return form.lower()


def _write(run: Callable[..., list[Any]], inputs: Any, form: str, output: Path | None) -> None:
    """Write each result as it comes, name each that fails, and at the end fail if any did."""
    from seqloom.tasks.speech.ctc.formats import FORMATS
    from seqloom.tasks.speech.ctc.outputs import open_output

    with open_output(FORMATS[form], None if str(output) == "-" else output) as write:

        def on_each(transcript: Any) -> None:
            write(transcript)
            if transcript.error:
                say(f"error: {transcript.error}")

        transcripts = run(inputs, on_each=on_each)
    if failures := sum(bool(transcript.error) for transcript in transcripts):
        raise InputError(f"{failures:,} of {len(transcripts):,} recordings failed")
