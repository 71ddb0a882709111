"""The command `classify`."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Option

from seqloom.cli.common import (
    BatchSize,
    Device,
    Encoding,
    Model,
    Overrides,
    Overwrite,
    answer_windows,
    as_place,
    files_read,
    input_encoding,
    input_windows,
    parsed,
    verb_and_bundle,
    windows_of,
)
from seqloom.cli.records import Texts, as_file, characters_in
from seqloom.errors import InputError, log, saying_things_once
from seqloom.files import PathLike, json_line
from seqloom.formats.kinds import Kind, kind_of
from seqloom.formats.outputs import Inputs, compressing, writing
from seqloom.formats.tables.header import Layout
from seqloom.formats.tables.writers import Value, fill_table, joined, names_table, write_table
from seqloom.formats.text import plain_name, text_line
from seqloom.terminal import printable

K = TypeVar("K")
Answer = Callable[[list[Any], int], Iterable[Any]]

_PROBABILITIES_AT_ONCE = 200_000


def classify(
    model: Model,
    overrides: Overrides = None,
    path: Annotated[
        Path | None, Option("--input", help="A text file or a table, in place of standard input.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(help="A file to write. A table gains the columns prediction and confidence."),
    ] = None,
    json: Annotated[
        bool, Option("--json", help="Print an object a line, with every label's probability.")
    ] = False,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Print the label of each line or table row. A line of a pair has a tab between its texts."""
    settings = {"batch.eval_size": batch_size} | parsed(overrides)
    chosen = settings.pop("data.columns", None)
    encoding = input_encoding(encoding, settings)
    if json and output and names_table(output) and kind_of(output) != Kind.JSON_LINES:
        raise InputError(f"--json writes JSON Lines; leave it out, or end {output} in .jsonl")
    method = "classify_with_probabilities" if json or output else "classify"
    run, bundle = verb_and_bundle(
        model, method, device, settings, command="classify", may_download=True
    )
    texts = Texts(encoding, chosen, bundle.assets.has_pairs, bundle.settings.data.columns)
    step = max(_PROBABILITIES_AT_ONCE // max(len(bundle.assets.labels), 1), 1)

    def in_full(window: list[Any], first: int) -> Iterator[Any]:
        for start in range(0, len(window), step):
            yield from run(window[start : start + step], first_line=first + start)

    def printed(window: list[Any], first: int) -> Iterator[str]:
        if json:
            return map(json_line, in_full(window, first))
        if output:
            return (_line(_prediction(answer)) for answer in in_full(window, first))
        return map(_line, run(window, first_line=first))

    if not output:
        answer_windows(path, texts.windows(path), printed)
        return
    place, inputs = as_place(output), files_read(model, path)
    with as_file(path) as file:
        if not json and texts.are_in_table(file):
            others = [given for given in inputs if given != file]
            _add_columns(texts, file, in_full, place, others, overwrite)
        elif not json and names_table(place):
            types = _types(in_full)
            lines = ((line, line) for _, own in input_windows(file, encoding) for line in own)
            rows = ({"text": x or None} | cells for x, cells in _cells(lines, in_full, types))
            write_table(place, {"text": str} | types, rows, inputs, overwrite)
        else:
            with writing(place, inputs, overwrite=overwrite) as out, compressing(out, place) as to:
                answer_windows(file, texts.windows(file), printed, to)


def _add_columns(
    texts: Texts, file: Path, answer: Answer, output: PathLike, inputs: Inputs, overwrite: bool
) -> None:
    """Names that the table has already are numbered, so no earlier answer is lost or mixed in."""
    layout = Layout()
    with saying_things_once():
        deque(texts.rows(file, layout), 0)  # this also finds the faults before any work is done
        taken = set(map(plain_name, layout.names))
        types = _types(answer)
        endings = chain([""], (f"_{number}" for number in count(2)))
        ending = next(x for x in endings if taken.isdisjoint(plain_name(y + x) for y in types))
        types = {name + ending: kind for name, kind in types.items()}
        rows = _cells(texts.rows(file), answer, types)
        fill_table(layout, output, types, rows, inputs, overwrite)
    if ending:
        log.info(
            "the table has such columns already, so the answers are in %s", " and ".join(types)
        )


def _types(answer: Answer) -> dict[str, type]:
    (example,) = answer([""], 1)
    if "value" in example:
        return {"prediction": float}
    return {"prediction": list if "labels" in example else str, "confidence": float}


def _cells(
    rows: Iterable[tuple[K, Any]], answer: Answer, names: Iterable[str]
) -> Iterator[tuple[K, dict[str, Value]]]:
    """Replace each row's text or pair with its prediction and any confidence, under those names."""
    for first, window in windows_of(rows, characters=lambda row: characters_in(row[1])):
        answers = answer([text for _, text in window], first)
        for (key, text), own in zip(window, answers, strict=True):
            values = (_prediction(own), _confidence(own)) if "".join(text).strip() else (None, None)
            yield key, dict(zip(names, map(_rounded, values), strict=False))


def _prediction(answer: Mapping[str, Any]) -> Any:
    return next(answer[key] for key in ("label", "labels", "value") if key in answer)


def _confidence(answer: Mapping[str, Any]) -> float | None:
    """For several labels, take the least certain decision to give or to withhold one."""
    if "labels" in answer:
        given = set(answer["labels"])
        return min(p if x in given else 1 - p for x, p in answer["probabilities"].items())
    return answer["probabilities"][answer["label"]] if "label" in answer else None


def _rounded(value: Value) -> Value:
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _line(prediction: str | list[str] | float) -> str:
    if isinstance(prediction, str | list):
        return printable(text_line([joined(prediction)]))
    return f"{prediction:.6g}"
