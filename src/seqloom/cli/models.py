"""The commands of language models and encoders, and those that any model has."""

from collections.abc import Iterator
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
    answer_windows,
    as_place,
    files_read,
    input_encoding,
    parsed,
    print_figures,
    verb,
    verb_and_bundle,
)
from seqloom.cli.records import field_windows, prompt_windows, text_windows
from seqloom.errors import InputError
from seqloom.files import json_line
from seqloom.formats.outputs import check_output, writing
from seqloom.formats.text import normalise_text, words_line
from seqloom.terminal import printable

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
    """Print each line's or record's log-probability. For translation: source, tab, target."""
    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    run, bundle = verb_and_bundle(
        model, "score_with_counts", device, settings, command="score", may_download=True
    )
    field = getattr(bundle.settings.data, "field", "")

    def answer(lines: list[str], first: int) -> list[str]:
        scores = run(lines, first_line=first)
        return [json_line(x) if json else f"{x['log_probability']:.6f}" for x in scores]

    answer_windows(path, field_windows(path, input_encoding(encoding, settings), field), answer)


def generate(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[str, Option(help="The text to go on from, or to answer.")] = "",
    path: Annotated[
        Path | None, Option("--input", help="Records or lines to answer, or - for standard input.")
    ] = None,
    length: Annotated[
        int | None,
        Option(help="The most tokens: 100 words, 200 pieces, 400 characters, or an answer's 512."),
    ] = None,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest.")] = 1.0,
    top_k: Annotated[int, Option(help="Above 0, draw among only this many.")] = 0,
    top_p: Annotated[
        float, Option(help="Draw among the likeliest that together have this probability.")
    ] = 1.0,
    seed: Annotated[int, Option(help="The same seed gives the same text.")] = 0,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Sample text from a language model. With --input, print a JSON object for each record."""
    if prompt and path:
        raise InputError("give only one of --prompt and --input")
    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    name = "complete" if path else "generate"
    run = verb(model, name, device, settings, command="generate", may_download=True)
    run = partial(run, length=length, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    if not path:
        run(prompt, on_text=partial(print, end="", flush=True))
        print()
        return

    def answer(window: list[tuple[str, Any]], _: int) -> list[str]:
        names, records = zip(*window, strict=True)
        return [json_line({"completion": text}) for text in run(records, names=names)]

    answer_windows(path, prompt_windows(path, input_encoding(encoding, settings)), answer)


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
    settings = parsed(overrides)
    if plot:
        check_output(plot, files_read(model, path))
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


def fill_mask(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    top: Annotated[int, Option(help="Candidates for each mask.")] = 5,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Print BERT's best guesses for each [MASK], with their probabilities. Tabs separate masks."""
    settings = parsed(overrides)
    run = verb(model, "fill_mask", device, settings, command="fill-mask", may_download=True)

    def answer(lines: list[str], first: int) -> Iterator[str]:
        for masks in run(lines, top=top, first_line=first):
            cells = ["  ".join(f"{token} {p:.4f}" for token, p in guesses) for guesses in masks]
            yield "\t".join(cells)

    answer_lines(path, input_encoding(encoding, settings), answer)


def tag(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    json: Annotated[
        bool, Option("--json", help="Print an object a line, with probabilities and entities.")
    ] = False,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Split each line at white space, and print the labels of its words."""
    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    chosen = settings.pop("data.columns", None)
    run = verb(
        model,
        "tag_with_probabilities" if json else "tag",
        device,
        settings,
        command="tag",
        may_download=True,
    )

    def answer(lines: list[str], _: int) -> list[str]:
        if not json:
            return [printable(words_line(x)) for x in run(lines)]
        return [json_line(x | {"words": [*map(normalise_text, x["words"])]}) for x in run(lines)]

    encoding = input_encoding(encoding, settings)
    answer_windows(path, text_windows(path, encoding, chosen, compose=not json), answer)


def embed(
    model: Model,
    output: Annotated[Path, Option(help="The .npy file to write.")],
    overrides: Overrides = None,
    path: Input = None,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write a vector of length 1 for each line or table row, as a NumPy matrix of float32."""
    from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    chosen = settings.pop("data.columns", None)
    inputs = files_read(model, path)
    with writing(as_place(output), inputs, overwrite=overwrite, seekable=True) as stream:
        run = verb(model, "embed", device, settings, may_download=True)
        header = header_data_from_array_1_0(run([]))
        count, width = header["shape"]
        write_array_header_1_0(stream, header)  # NumPy leaves room in it for any count of rows
        for first, lines in text_windows(path, input_encoding(encoding, settings), chosen):
            stream.write(run(lines, first_line=first).tobytes())
            count += len(lines)
        stream.seek(0)
        write_array_header_1_0(stream, header | {"shape": (count, width)})


def export(
    model: Model,
    to: Annotated[str, Option(help="ctranslate2, gguf, transformers or onnx.")],
    out: Annotated[Path, Option(help="The folder to make.")],
    overrides: Overrides = None,
    int8: Annotated[
        bool, Option("--int8", help="For ctranslate2 and gguf: store 8-bit weights.")
    ] = False,
) -> None:
    """Convert a model for the runtime that it will be deployed on."""
    from seqloom.api.loading import export_model

    export_model(model, to, out, parsed(overrides), int8=int8)
    print(out)
