"""The `translate` command."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from seqloom.cli.common import (
    BatchSize,
    Device,
    Encoding,
    Model,
    Overrides,
    Overwrite,
    answer_lines,
    as_place,
    input_encoding,
    parsed,
    verb,
)
from seqloom.errors import InputError, log, refuse
from seqloom.outputs import writing


def translate(
    model: Model,
    overrides: Overrides = None,
    path: Annotated[
        Path | None,
        Option("--input", help="A text file in place of standard input, or a PO or XLIFF file."),
    ] = None,
    output: Annotated[
        Path | None, Option(help="A file to write, in place of standard output.")
    ] = None,
    to: Annotated[str | None, Option(help="The language, for a model that has several.")] = None,
    glossary: Annotated[
        Path | None, Option(help="A table of terms, each with the translation that it must get.")
    ] = None,
    beam: Annotated[int | None, Option(help="The beam size; 1 is greedy.")] = None,
    nbest: Annotated[
        int,
        Option(
            help="Above 1, a line has this many translations, "
            "each followed by its score, with tabs between."
        ),
    ] = 1,
    sample: Annotated[
        bool, Option("--sample", help="Draw a translation, as back-translation wants.")
    ] = False,
    seed: Annotated[int | None, Option(help="The same seed gives the same samples.")] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print an object a line, with text and score.")
    ] = False,
    batch_size: BatchSize = None,
    encoding: Encoding = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
) -> None:
    """Translate raw text, a line for each line, or fill in a PO or XLIFF file."""
    from seqloom.api.runs import saying_things_once
    from seqloom.data.text import suffix_of
    from seqloom.runs.folder import files_of_model
    from seqloom.tasks.translation.structured import refuse_by_content, refuse_by_name
    from seqloom.tasks.translation.suffixes import CATALOGUE_SUFFIXES

    settings = parsed(overrides)
    options = {"to": to, "glossary": glossary, "beam": beam, "batch_size": batch_size}
    if seed is not None and not sample:
        raise InputError("--seed has no effect without --sample")
    if path and suffix_of(path) in CATALOGUE_SUFFIXES:
        for_text = {
            "--nbest": nbest > 1,
            "--sample": sample,
            "--json": as_json,
            "--encoding": encoding,
        }
        refuse(f"{flag} is for text, and not for {path}" for flag in for_text if for_text[flag])
        if not output or str(output) == "-":
            raise InputError(f"name the file to write with --output, which may be {path} itself")
        fill = verb(model, "translate_file", device, settings, command="translate")
        with saying_things_once():
            count = fill(path, output, **options, overwrite=overwrite)
        log.info(
            "%s: filled in %s, marked for review",
            output,
            f"{count:,} entries" if count != 1 else "1 entry",
        )
        return

    if path:
        refuse_by_name(path)
    show = _as_json if as_json else _as_text
    inputs = [as_place(path), glossary, *files_of_model(model)]
    with writing(as_place(output), inputs, overwrite=overwrite) as stream, saying_things_once():
        run = verb(model, "nbest", device, settings, command="translate")

        def answer(lines: list[str], first: int) -> Iterator[str]:
            if first == 1:
                refuse_by_content(lines, path or "standard input")
            rankings = run(lines, nbest, sample=sample, seed=seed or 0, first_line=first, **options)
            return (show(ranked, nbest) for ranked in rankings)

        answer_lines(path, input_encoding(encoding, settings), answer, stream)


def _as_text(ranked: list[Any], nbest: int) -> str:
    best = ranked[0]
    is_blank = not best.text and not best.score
    if nbest == 1 or is_blank:
        return best.text
    return "\t".join(f"{each.text}\t{each.score:.6f}" for each in ranked)


def _as_json(ranked: list[Any], nbest: int) -> str:
    records = list(map(asdict, ranked))
    return json.dumps(
        records[0] | {"nbest": records} if nbest > 1 else records[0], ensure_ascii=False
    )
