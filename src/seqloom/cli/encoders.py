"""The commands of the models that have BERT's encoder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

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
    input_windows,
    parsed,
    verb,
)
from seqloom.files import json_line
from seqloom.formats.outputs import writing
from seqloom.formats.text import text_line, words_line
from seqloom.terminal import printable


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
            cells = [
                "  ".join(f"{token} {p:.4f}" for token, p in candidates) for candidates in masks
            ]
            yield "\t".join(cells)

    answer_lines(path, input_encoding(encoding, settings), answer)


def classify(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    json: Annotated[
        bool, Option("--json", help="Print an object a line, with every label's probability.")
    ] = False,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Print each line's label. For a model of pairs a line is a text, a tab, and a text."""
    settings = parsed(overrides)
    changes = {"batch.eval_size": batch_size} | settings
    run = verb(
        model,
        "classify_with_probabilities" if json else "classify",
        device,
        changes,
        command="classify",
    )

    def answer(lines: list[str], first: int) -> list[str]:
        answers = run(lines, first_line=first)
        return [json_line(x) if json else printable(text_line([x])) for x in answers]

    answer_lines(path, input_encoding(encoding, settings), answer)


def tag(
    model: Model,
    overrides: Overrides = None,
    path: Input = None,
    json: Annotated[
        bool, Option("--json", help="Print an object a line, with words and probabilities.")
    ] = False,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
) -> None:
    """Split each line at white space, and print the labels of its words."""
    settings = parsed(overrides)
    changes = {"batch.eval_size": batch_size} | settings
    run = verb(model, "tag_with_probabilities", device, changes, command="tag")

    def answer(lines: list[str], _: int) -> list[str]:
        return [json_line(x) if json else printable(words_line(x["labels"])) for x in run(lines)]

    answer_lines(path, input_encoding(encoding, settings), answer)


def embed(
    model: Model,
    output: Annotated[Path, Option(help="The .npy file to write.", show_default=False)],
    overrides: Overrides = None,
    path: Input = None,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Write a vector of length 1 for each line, as a NumPy matrix of float32."""
    from numpy.lib.format import header_data_from_array_1_0, write_array_header_1_0

    from seqloom.runs.folder import files_of_model

    settings = parsed(overrides)
    changes = {"batch.eval_size": batch_size} | settings
    inputs = [as_place(path), *files_of_model(model)]
    with writing(as_place(output), inputs, overwrite=overwrite, seekable=True) as stream:
        run = verb(model, "embed", device, changes, may_download=True)
        header = header_data_from_array_1_0(run([]))
        count, width = header["shape"]
        write_array_header_1_0(stream, header)  # NumPy leaves room in it for any count of rows
        for first, lines in input_windows(path, input_encoding(encoding, settings)):
            stream.write(run(lines, first_line=first).tobytes())
            count += len(lines)
        stream.seek(0)
        write_array_header_1_0(stream, header | {"shape": (count, width)})
