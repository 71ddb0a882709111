"""Commands that make runs and look at them."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from seqloom import recipes as built_in
from seqloom.cli.common import Overrides, Overwrite, parsed, paths_and_settings, print_figures
from seqloom.errors import InputError, Interrupted
from seqloom.formats.outputs import is_stream
from seqloom.terminal import printable

if TYPE_CHECKING:
    from seqloom.api.runs import Run

Recipe = Annotated[str, Argument(help="A built-in recipe's name, or a file.")]
RunPath = Annotated[Path, Argument(help="A run folder.")]


def demo(
    out: Annotated[Path | None, Option(help="The run folder; runs/demo by default.")] = None,
) -> None:
    """Train a small language model on Python's own reference text, offline."""
    from seqloom.api import demo
    from seqloom.api.loading import load

    run = _trained(lambda: demo.demo(out))
    print(f"\nA sample:\n{load(run).generate('The', length=60, temperature=0.7)}")
    print(f"\nReport: {run.path / 'report.html'}")


def recipes(name: Annotated[str | None, Argument(help="The recipe to print.")] = None) -> None:
    """List the recipes, or print one as TOML to start from."""
    if name:
        from seqloom.api.configuring import recipe_to_edit

        print(recipe_to_edit(name), end="")
    else:
        print_figures(built_in.summaries())


def check(
    recipe: Recipe,
    overrides: Overrides = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Read the data without training, and say what was found."""
    from seqloom.api import training

    description = training.check(recipe, parsed(overrides))
    if as_json:
        print(json.dumps(description))
        return
    findings = description.pop("findings")
    size = description.pop("size", None)
    for split, figures in description.items():
        shown = {
            name.replace("_", " "): f"{value:.2%}" if name.endswith("_share") else value
            for name, value in figures.items()
            if name != "histogram"
        }
        print(split)
        print_figures(shown, indent="  ")
    if size:
        print("size")
        print_figures(size, indent="  ")
    for finding in findings:
        print(printable(f"{finding['kind']}: {finding['message']}"))


def train(
    recipe: Recipe,
    out: Annotated[Path, Option(help="The run folder to make.")],
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a run that is there, and nothing else.")
    ] = False,
) -> None:
    """Train a model."""
    from seqloom.api import training

    _trained(lambda: training.train(recipe, out, parsed(overrides), overwrite=overwrite))


def resume(run: RunPath, overrides: Overrides = None) -> None:
    """Go on from a run's newest whole checkpoint."""
    from seqloom.api import training

    _trained(lambda: training.resume(run, parsed(overrides)))


def average(
    run: RunPath,
    last: Annotated[int, Option(help="How many to average.")],
    out: Annotated[Path, Option(help="The model folder to make.")],
    overrides: Overrides = None,
) -> None:
    """Write the mean of a run's last checkpoints as a model folder."""
    from seqloom.api import training

    training.average(run, last, out, parsed(overrides))
    print(out)


def report(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="RUNS... [KEY=VALUE]...",
            help="One run folder or several to compare, and settings for their samples.",
        ),
    ],
    out: Annotated[
        Path | None, Option(help="The page to write; the first run's report.html by default.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about a run."""
    from seqloom.report import write_report

    runs, settings = paths_and_settings(arguments)
    if not runs:
        raise InputError("name at least one run folder")
    page = write_report(runs, out, overrides=settings, overwrite=overwrite)
    if not is_stream(page):
        print(page)


def download(
    name: Annotated[str, Argument(help="ptb, shakespeare, wikitext2, multi30k or fsdd.")],
    to: Annotated[Path, Option(help="It gets a folder of its name in here.")] = Path("data"),
    overwrite: Overwrite = False,
) -> None:
    """Fetch a public data set against its checksums, and show its terms."""
    from seqloom.data.downloads import fetch, find_public

    public = find_public(name)
    print(f"Credit: {public.credit}\nTerms: {public.terms}", flush=True)
    folder = fetch(public, to, overwrite)
    print(f"Saved in {folder}. Next:\n\n{public.command(folder)}")


def _trained(action: Callable[[], "Run"]) -> "Run":
    """Train, and print the final figures from the main rank."""
    try:
        run = action()
    except Interrupted as stop:
        raise Exit(128 + stop.signal) from stop
    if os.environ.get("RANK", "0") == "0":
        split = "test" if run.test else "validation"
        print(printable(f"{run.path / 'model'}, on the {split} data:"))
        print_figures(run.test or run.valid, indent="  ")
        print(printable(run.summary))
    return run
