"""One self-contained page about a run, or about several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from seqloom.data.cache import using_cache
from seqloom.data.dataset import Dataset
from seqloom.errors import InputError
from seqloom.files import PathLike, write_text
from seqloom.recipes.toml import read_toml
from seqloom.report.charts import curves, histogram
from seqloom.report.pictures import as_data_url, draw_pictures
from seqloom.runs.events import last_figures, read_events
from seqloom.runs.folder import RunFolder
from seqloom.runs.model_folder import check_folder
from seqloom.runs.outcome import KINDS, outcome_of
from seqloom.tasks import FIT, find_builder
from seqloom.tasks.store import Overrides, open_stored


def write_report(
    paths: Sequence[PathLike],
    out: Path | None = None,
    valid: Dataset | None = None,
    overrides: Overrides = None,
) -> Path:
    """Write the page, by default into the first run. `valid` spares reading that run's data.

    `overrides` changes the settings with which the models are opened for their samples.
    """
    folders = [RunFolder(path) for path in paths]
    for folder in folders:
        folder.require_run()
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = [
        _describe(name, folder, valid if folder is folders[0] else None, overrides)
        for name, folder in zip(names, folders, strict=True)
    ]
    keys = dict.fromkeys(key for run in runs for key in run["settings"])
    results = [result for run in runs for result in run["results"].values()]
    signatures = [result["bleu_signature"] for result in results if "bleu_signature" in result]
    headlines = {metric: words for run in runs for metric, words in _headlines(run).items()}

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"figure": _format_figure, "address": as_data_url}
    page = templates.get_template("page.html").render(
        runs=runs,
        metrics=dict.fromkeys(key for result in results for key in result),
        signatures=dict.fromkeys(signatures),
        curves=curves({run["name"]: run["events"] for run in runs}, headlines),
        differing=[key for key in keys if len({str(run["settings"].get(key)) for run in runs}) > 1],
    )
    out = out or folders[0].report
    write_text(out, page)
    return out


def _describe(
    name: str, folder: RunFolder, valid: Dataset | None, overrides: Overrides
) -> dict[str, Any]:
    """Gather what the page shows of one run."""
    check_folder(folder.assets)
    events = read_events(folder)
    data = folder.described_data()
    settings = read_toml(folder.config)
    last = last_figures(events)
    results = {"validation": last.get("final", last.get("valid")), "test": last.get("test")}
    baselines = () if settings["task"] == FIT else find_builder(settings["task"]).baselines
    outcome = outcome_of(folder, baselines)
    run = {
        "name": name,
        "events": events,
        "settings": settings,
        "data": data,
        "histogram": histogram(data["train"]),
        "trained": last.get("train"),
        "summary": outcome.sentences,
        "is_worrying": any(finding["kind"] in KINDS for finding in outcome.findings),
        "findings": [finding for finding in outcome.findings if finding["kind"] not in KINDS],
        "finished": "end" in last,
        "results": {split: figures for split, figures in results.items() if figures},
    }
    return run if settings["task"] == FIT else run | _samples(folder, valid, overrides)


def _samples(folder: RunFolder, valid: Dataset | None, overrides: Overrides) -> dict[str, Any]:
    """Run the model on some validation data, or say why that cannot be done."""
    try:
        with using_cache():
            bundle = open_stored(folder.path, overrides)
            showcase = bundle.builder.showcase(bundle, valid or bundle.read_validation())
    except InputError as error:
        if overrides:  # the user has asked for these very samples
            raise
        return {"missing": str(error)}
    return {"showcase": showcase, "picture": showcase.picture and draw_pictures([showcase.picture])}


def _headlines(run: dict[str, Any]) -> dict[str, str]:
    """Name the metrics that are worth a chart, the most telling first."""
    settings = run["settings"]
    if settings["task"] != FIT:
        return dict(find_builder(settings["task"]).headlines)
    metrics = [settings["train.metric"], *run["results"].get("validation", ())]
    return {name: name.replace("_", " ") for name in metrics if name not in ("loss", "tokens")}


def _format_figure(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else value or ""
