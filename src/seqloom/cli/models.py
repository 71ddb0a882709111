"""Commands that use a model."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from seqloom.cli.common import (
    BatchSize,
    Device,
    Encoding,
    Input,
    Model,
    Overrides,
    Overwrite,
    answer_lines,
    as_place,
    input_encoding,
    parsed,
    print_figures,
    verb,
)
from seqloom.cli.encoders import classify, embed, fill_mask, tag
from seqloom.cli.speech import align, transcribe
from seqloom.cli.translate import translate
from seqloom.errors import log
from seqloom.files import json_line
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.outputs import check_output

_PLOTTED_LINES = 8


def evaluate(
    model: Model,
    overrides: Overrides = None,
    data: Annotated[str | None, Option(help="What to score, in the form of data.test.")] = None,
    batch_size: BatchSize = None,
    json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    encoding: Annotated[str | None, Option(help="The data's encoding, if not the run's.")] = None,
    device: Device = "auto",
) -> None:
    """Print the task's metrics."""
    from seqloom.api.runs import saying_things_once

    settings = {"data.encoding": encoding} | parsed(overrides)
    with saying_things_once():
        metrics = verb(model, "evaluate", device, settings, may_download=True)(data, batch_size)
    if json:
        print(json_line(metrics))
    else:
        print_figures(metrics)


def score(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    batch_size: BatchSize = None,
    json: Annotated[
        bool, Option("--json", help="Print an object a line, with its counts and bits a byte.")
    ] = False,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Print each line's log-probability. For translation a line is source, tab, target."""
    settings = parsed(overrides)
    changes = {"batch.eval_size": batch_size} | settings
    run = verb(model, "score_with_counts", device, changes, command="score")
    if path and kind_of(path) == Kind.JSON_LINES:
        log.warning("each line of %s is scored as it stands, with its JSON; see jq -r .text", path)

    def answer(lines: list[str], first: int) -> list[str]:
        scores = run(lines, first_line=first)
        return [json_line(x) if json else f"{x['log_probability']:.6f}" for x in scores]

    answer_lines(path, input_encoding(encoding, settings), answer)


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[str, Option(help="The text to go on from.")] = "",
    length: Annotated[
        int | None, Option(help="Tokens to draw: 100 words, 200 pieces or 400 characters.")
    ] = None,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int, Option(help="Above 0, draw among only this many.")] = 0,
    top_p: Annotated[
        float, Option(help="Draw among the likeliest that together have this probability.")
    ] = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    device: Device = "auto",
) -> None:
    """Sample text from a language model."""
    run = verb(model, "generate", device, parsed(overrides))
    options = {"length": length, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    run(prompt, **options, seed=seed, on_text=partial(print, end="", flush=True))
    print()


def segment(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    plot: Annotated[
        Path | None, Option(help="Also draw the first lines, as .png, .svg or .pdf.")
    ] = None,
    encoding: Encoding = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Print a text with the boundaries that each HM-LSTM layer finds in it."""
    from seqloom.runs.folder import files_of_model

    settings = parsed(overrides)
    if plot:
        check_output(plot, [as_place(path), *files_of_model(model)])
    run = verb(model, "segment", device, settings)
    pictures: list[Any] = []

    def answer(lines: list[str], first: int) -> list[object]:
        segmentations = run(lines, first_line=first)
        for segmentation in segmentations:
            if segmentation.text and len(pictures) < _PLOTTED_LINES:
                pictures.append(segmentation.picture())
        return segmentations

    answer_lines(path, input_encoding(encoding, settings), answer)
    if plot:
        from seqloom.report.drawings import save_pictures

        save_pictures(pictures, plot, overwrite)


def forward(
    model: Model,
    features: Annotated[
        str, Option(help="A Kaldi rspecifier, such as scp:feats.scp.", show_default=False)
    ],
    output: Annotated[
        str,
        Option(
            help="A Kaldi wspecifier, such as ark:- or ark,scp:out.ark,out.scp.", show_default=False
        ),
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


def export(
    model: Model,
    to: Annotated[str, Option(help="ctranslate2, transformers or onnx.", show_default=False)],
    out: Annotated[Path, Option(help="The folder to make.", show_default=False)],
    overrides: Overrides = None,
    int8: Annotated[bool, Option("--int8", help="For ctranslate2: store 8-bit weights.")] = False,
) -> None:
    """Convert a model for the runtime that it will be deployed on."""
    from seqloom.api.loading import export_model

    export_model(model, to, out, parsed(overrides), int8=int8)
    print(out)


COMMANDS = (
    evaluate,
    translate,
    score,
    generate,
    segment,
    forward,
    transcribe,
    align,
    fill_mask,
    classify,
    tag,
    embed,
    export,
)
