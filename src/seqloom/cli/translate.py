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
    files_read,
    input_encoding,
    parsed,
    verb,
)
from seqloom.errors import InputError, log, refuse
from seqloom.formats.kinds import CATALOGUES, SUFFIXES, TABLES, Kind, kind_of, kind_of_lines
from seqloom.formats.outputs import writing


def translate(
    model: Model,
    overrides: Overrides = None,
    path: Annotated[
        Path | None,
        Option(
            "--input",
            help="A text file in place of standard input, or a catalogue, a document or a table.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option(help="A file to write, in place of standard output.")
    ] = None,
    to: Annotated[str | None, Option(help="The language, for a model that has several.")] = None,
    glossary: Annotated[
        Path | None, Option(help="A table of terms, each with the translation that it must get.")
    ] = None,
    memory: Annotated[
        list[Path] | None,
        Option(help="Finished translations, whose exact matches are reused. It may be repeated."),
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
    """Translate raw text, a line for each line, or a catalogue, a document or a table."""
    from seqloom.api.runs import saying_things_once

    settings = parsed(overrides)
    options = {
        "to": to,
        "glossary": glossary,
        "memory": memory,
        "beam": beam,
        "batch_size": batch_size,
    }
    if seed is not None and not sample:
        raise InputError("--seed has no effect without --sample")
    if path and kind_of(path) != Kind.OTHER and _can_fill(path):
        is_catalogue = kind_of(path) in CATALOGUES
        for_text = {
            "--nbest": nbest > 1,
            "--sample": sample,
            "--json": as_json,
            "--encoding": is_catalogue and encoding,
        }
        refuse(f"{flag} is for text, and not for {path}" for flag in for_text if for_text[flag])
        if not output or str(output) == "-":
            in_place = f", which may be {path} itself" * (is_catalogue or kind_of(path) in TABLES)
            raise InputError(f"name the file to write with --output{in_place}")
        settings |= {"data.encoding": encoding} if encoding else {}
        fill = verb(
            model, "translate_file", device, settings, command="translate", may_download=True
        )
        with saying_things_once():
            count = fill(path, output, **options, overwrite=overwrite)
        entries = "1 entry" if count == 1 else f"{count:,} entries"
        log.info("%s: %s %s", output, "filled in" if is_catalogue else "translated", entries)
        return

    if path:
        _refuse_structured(path, kind_of(path), ". If it is plain text, give it on standard input")
    show = _as_json if as_json else _as_text
    inputs = files_read(model, path, glossary, *memory or ())
    with writing(as_place(output), inputs, overwrite=overwrite) as stream, saying_things_once():
        run = verb(model, "nbest", device, settings, command="translate", may_download=True)

        def answer(lines: list[str], first: int) -> Iterator[str]:
            if first == 1:
                _refuse_structured(path or "standard input", kind_of_lines(lines))
            rankings = run(lines, nbest, sample=sample, seed=seed or 0, first_line=first, **options)
            return (show(ranked, nbest) for ranked in rankings)

        answer_lines(path, input_encoding(encoding, settings), answer, stream)


def _can_fill(path: Path) -> bool:
    from seqloom.formats.filling import can_fill  # plain text needs none of its libraries

    return can_fill(path)


def _refuse_structured(name: object, kind: Kind, advice: str = "") -> None:
    suffix = SUFFIXES.get(kind, ".txt").split()[0]
    if kind != Kind.OTHER and kind_of(str(name)) != kind and _can_fill(Path(f"file{suffix}")):
        raise InputError(
            f"{name} is {kind}; to translate it, give --input a file whose name ends in {suffix}"
        )
    if kind != Kind.OTHER:
        raise InputError(
            f"{name} is {kind}, which translate cannot read: as lines, its structure would be "
            "translated too. Give it the text alone, a line each, or convert the file to PO or "
            f"XLIFF{advice}"
        )


def _as_text(ranked: list[Any], nbest: int) -> str:
    best = ranked[0]
    is_blank = not best.text and not best.score
    if nbest == 1 or is_blank:
        return best.text
    return "\t".join(f"{each.text}\t{each.score:.6f}" for each in ranked)


def _as_json(ranked: list[Any], nbest: int) -> str:
    records = list(map(asdict, ranked))
    others = {"nbest": records} if nbest > 1 else {}
    return json.dumps(records[0] | others, ensure_ascii=False)
