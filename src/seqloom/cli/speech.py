"""The commands of the speech models."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from seqloom.cli.common import (
    Device,
    Model,
    Overrides,
    Overwrite,
    as_place,
    parsed,
    paths_and_settings,
    verb,
)
from seqloom.errors import InputError
from seqloom.formats.outputs import check_output
from seqloom.terminal import say

_FOR_TRANSCRIBE = ("text", "tsv", "json", "srt", "vtt", "eaf", "textgrid")
_FOR_ALIGN = ("json", "ctm", "textgrid")

Output = Annotated[
    Path | None,
    Option(help="A file to write or, for formats with a file for each recording, a folder."),
]


def forward(
    model: Model,
    features: Annotated[str, Option(help="A Kaldi rspecifier, such as scp:feats.scp.")],
    output: Annotated[
        str, Option(help="A Kaldi wspecifier, such as ark:- or ark,scp:out.ark,out.scp.")
    ],
    overrides: Overrides = None,
    cmvn: Annotated[
        str | None, Option(help="For a model normalised by speaker: the statistics.")
    ] = None,
    utt2spk: Annotated[
        str | None, Option(help="For such a model: each utterance's speaker.")
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write an acoustic model's log-likelihoods for Kaldi's decoders."""
    run = verb(model, "forward", device, parsed(overrides))
    run(features, output, cmvn, utt2spk, overwrite=overwrite)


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
        str | None,
        Option(help="For CTC: a language model, as plain text, a corpus or an ARPA file; or none."),
    ] = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write down what is said in each recording, with Whisper or a CTC model."""
    paths, settings = paths_and_settings(arguments)
    if not paths:
        raise InputError("name at least one audio file")
    form = _checked(form, _FOR_TRANSCRIBE)
    overrides = {"decode.beam": beam, "decode.lm": lm} | settings
    check_output(as_place(output), paths)
    run = verb(
        model, "transcribe_with_times", device, overrides, command="transcribe", may_download=True
    )
    from seqloom.formats.audio.transcripts import FORMATS

    _write(partial(run, paths), FORMATS[form], output, overwrite)


def align(
    model: Model,
    data: Annotated[str, Option(help="Recordings with transcripts, as in data.test.")],
    overrides: Overrides = None,
    form: Annotated[str, Option("--format", help=f"{', '.join(_FOR_ALIGN)}.")] = "json",
    output: Output = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Find when each word of a known transcript is said, with a CTC model."""
    form = _checked(form, _FOR_ALIGN)
    check_output(as_place(output), [data])
    run = verb(model, "align", device, parsed(overrides), may_download=True)
    from seqloom.formats.audio.transcripts import FORMATS_OF_ALIGNMENTS

    _write(partial(run, data), FORMATS_OF_ALIGNMENTS[form], output, overwrite)


def _checked(form: str, known: Sequence[str]) -> str:
    if form.lower() not in known:
        raise InputError(f"--format must be one of {', '.join(known)}, not {form}")
    return form.lower()


def _write(run: Callable[..., list[Any]], form: Any, output: Path | None, overwrite: bool) -> None:
    """Write each result as it comes, name each that fails, and at the end fail if any did."""
    from seqloom.formats.audio.transcripts import open_output

    place = as_place(output)
    with open_output(form, place, overwrite) as write:

        def on_each(transcript: Any) -> None:
            write(transcript)
            if transcript.error:
                say(f"error: {transcript.error}")

        transcripts = run(on_inputs=partial(check_output, place), on_each=on_each)
        failures = sum(bool(transcript.error) for transcript in transcripts)
        failed = InputError(f"{failures:,} of {len(transcripts):,} recordings failed")
        if not transcripts:
            raise InputError("no recording is listed")
        if failures == len(transcripts):  # there is no result, so the output stays as it was
            raise failed
    if failures:
        raise failed
