"""The command `classify`."""

from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from seqloom.cli.common import (
    BatchSize,
    Device,
    Encoding,
    Input,
    Model,
    Overrides,
    answer_windows,
    input_encoding,
    parsed,
    verb_and_bundle,
)
from seqloom.cli.records import text_windows
from seqloom.files import json_line
from seqloom.formats.text import text_line
from seqloom.terminal import printable

_PROBABILITIES_AT_ONCE = 200_000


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
    """Print the label of each line or table row. A line of a pair has a tab between its texts."""
    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    method = "classify_with_probabilities" if json else "classify"
    chosen = settings.pop("data.columns", None)
    run, bundle = verb_and_bundle(
        model, method, device, settings, command="classify", may_download=True
    )
    step = max(_PROBABILITIES_AT_ONCE // len(bundle.assets.labels), 1)

    def answer(texts: list[Any], first: int) -> Iterator[str]:
        if not json:
            yield from (printable(text_line([x])) for x in run(texts, first_line=first))
            return
        for start in range(0, len(texts), step):
            yield from map(json_line, run(texts[start : start + step], first_line=first + start))

    columns = chosen, bundle.assets.has_pairs, bundle.settings.data.columns
    answer_windows(path, text_windows(path, input_encoding(encoding, settings), *columns), answer)
