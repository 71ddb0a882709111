"""One self-contained page about a run, or about several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from seqloom.data.dataset import Dataset
from seqloom.errors import InputError
from seqloom.files import PathLike, read_json, write_text
from seqloom.report.charts import curves, histogram
from seqloom.report.pictures import as_data_address, draw_pictures
from seqloom.tasks.resolve import read_recipe
from seqloom.tasks.store import open_model
from seqloom.training.folder import RunFolder
from seqloom.training.journal import last_figures, read_events


def write_report(
    paths: Sequence[PathLike], out: Path | None = None, showing: Dataset | None = None
) -> Path:
    """`showing` is the first run's validation data, if that is at hand."""
    folders = [RunFolder(path) for path in paths]
    for folder in folders:
        folder.require_run()
    names = [folder.path.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder.path) for folder in folders]
    runs = [
        _described(name, folder, None if index else showing)
        for index, (name, folder) in enumerate(zip(names, folders, strict=True))
    ]
    keys = dict.fromkeys(key for run in runs for key in run["settings"])
    results = [result for run in runs for result in run["results"].values()]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"figure": _figure, "address": as_data_address}
    page = templates.get_template("page.html").render(
        runs=runs,
        metrics=dict.fromkeys(key for result in results for key in result),
        signatures=dict.fromkeys(r["bleu_signature"] for r in results if "bleu_signature" in r),
        curves=curves({run["name"]: run["events"] for run in runs}),
        differing=[key for key in keys if len({str(run["settings"].get(key)) for run in runs}) > 1],
    )
    write_text(out := out or folders[0].report, page)
    return out


def _described(name: str, folder: RunFolder, showing: Dataset | None) -> dict[str, Any]:
    events, data = read_events(folder), read_json(folder.data)
    last = last_figures(events)
    results = {"validation": last.get("final", last.get("valid")), "test": last.get("test")}
    run = {
        "name": name,
        "events": events,
        "settings": read_recipe(folder.config),
        "data": data,
        "histogram": histogram(data["train"]),
        "trained": last.get("train"),
        "finished": "end" in last,
        "results": {split: figures for split, figures in results.items() if figures},
    }
    try:
        task = open_model(folder.path)
        showcase = task.showcase(showing or task.own_data(prefer_test=False))
    except InputError as error:
        return run | {"missing": str(error)}
    picture = showcase.picture and draw_pictures([showcase.picture])
    return run | {"showcase": showcase, "picture": picture}


def _figure(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else value or ""
