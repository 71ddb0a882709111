"""The pages about a run: a report that can be shared, and examples that quote its data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from seqloom.data.cache import using_cache
from seqloom.data.dataset import Dataset
from seqloom.errors import InputError, log
from seqloom.files import PathLike, write_text
from seqloom.formats.outputs import check_output, keep_backup, writing
from seqloom.report.drawings import as_data_url, curves, draw_pictures, histogram
from seqloom.report.privacy import by_name, redacted
from seqloom.runs.events import last_figures, read_events
from seqloom.runs.folder import RunFolder, files_of_model
from seqloom.runs.model_folder import check_folder
from seqloom.runs.outcome import KINDS, outcome_of
from seqloom.settings.schema import Overrides
from seqloom.stored import StoredRun, open_stored
from seqloom.tasks import FIT, find_builder


def write_report(
    paths: Sequence[PathLike],
    out: Path | None = None,
    valid: Dataset | None = None,
    overrides: Overrides = None,
    overwrite: bool = False,
) -> Path:
    """Write the report, by default into the first run, and each run's page of examples.

    `valid` spares reading the first run's data. `overrides` changes the settings with which the
    models are opened for their examples.
    """
    folders = [RunFolder(path) for path in paths]
    for folder in folders:
        folder.require_run()
    if out:
        check_output(out, [file for folder in folders for file in _files_read(folder)])
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    runs = [
        _describe(name, folder, valid if folder is folders[0] else None, overrides)
        for name, folder in zip(names, folders, strict=True)
    ]
    for folder, run in zip(folders, runs, strict=True):
        if run["settings"]["task"] != FIT:
            _write_examples(folder, run)
    if out is None or out.absolute() == folders[0].report.absolute():
        write_text(folders[0].report, _report_of(runs))
    else:
        with writing(out, overwrite=overwrite) as stream:
            stream.write(_report_of(runs).encode())
    return out or folders[0].report


def _report_of(runs: list[dict[str, Any]]) -> str:
    keys = dict.fromkeys(key for run in runs for key in run["settings"])
    results = [result for run in runs for result in run["results"].values()]
    signatures = [result["bleu_signature"] for result in results if "bleu_signature" in result]
    headlines = {metric: words for run in runs for metric, words in _headlines(run).items()}
    return _render(
        "report.html",
        runs=runs,
        metrics=dict.fromkeys(key for result in results for key in result),
        signatures=dict.fromkeys(signatures),
        curves=curves({run["name"]: run["events"] for run in runs}, headlines),
        differing=[key for key in keys if len({str(run["settings"].get(key)) for run in runs}) > 1],
    )


def _write_examples(folder: RunFolder, run: dict[str, Any]) -> None:
    page = _render("examples.html", run=run)
    try:
        if not folder.owns_examples:
            keep_backup(folder.examples)
        write_text(folder.examples, page)
    except (InputError, OSError) as error:  # a run that is read-only can still be reported on
        log.warning("%s has no new page of examples: %s", folder.path, error)


def _render(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "templates"), autoescape=True, trim_blocks=True
    )
    templates.filters |= {"figure": _format_figure, "address": as_data_url, "by_name": by_name}
    return templates.get_template(template).render(values)


def _files_read(folder: RunFolder) -> list[PathLike]:
    sources = [file for split in folder.described_data().values() for file in split["sources"]]
    return [*files_of_model(folder.path), *sources]


def _describe(
    name: str, folder: RunFolder, valid: Dataset | None, overrides: Overrides
) -> dict[str, Any]:
    """Gather what the pages show of one run."""
    check_folder(folder.assets)
    events = read_events(folder)
    data = folder.described_data()
    settings = StoredRun(folder.path).settings
    last = last_figures(events)
    results = {
        "validation, at the start": last.get("start"),
        "validation": last.get("final", last.get("valid")),
        "test": last.get("test"),
    }
    baselines = () if settings["task"] == FIT else find_builder(settings["task"]).baselines
    outcome = outcome_of(folder, baselines, by_name=True)
    findings = [finding for finding in outcome.findings if finding["kind"] not in KINDS]
    paths = [*settings.values(), *(file for split in data.values() for file in split["sources"])]
    run = {
        "name": name,
        "events": events,
        "settings": settings,
        "data": data,
        "histogram": histogram(data["train"]),
        "trained": last.get("train"),
        "summary": outcome.sentences,
        "is_worrying": any(finding["kind"] in KINDS for finding in outcome.findings),
        "findings": findings,
        "redacted_findings": [x | {"message": redacted(x["message"], paths)} for x in findings],
        "finished": "end" in last,
        "results": {split: figures for split, figures in results.items() if figures},
    }
    return run if settings["task"] == FIT else run | _samples(folder, valid, overrides)


def _samples(folder: RunFolder, valid: Dataset | None, overrides: Overrides) -> dict[str, Any]:
    """Run the model on some validation data, or say why that cannot be done."""
    try:
        with using_cache():
            bundle = open_stored(folder.path, overrides)
            samples = bundle.builder.samples(bundle, valid or bundle.read_validation())
    except InputError as error:
        if overrides:  # the user has asked for these very samples
            raise
        return {"missing": str(error)}
    return {"samples": samples, "picture": samples.picture and draw_pictures([samples.picture])}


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
