"""What a run records of its data, and holding later readings of that data to it."""

import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path

from seqloom.checksums import write_listing
from seqloom.data.dataset import Dataset, Splits
from seqloom.data.findings import Finding
from seqloom.errors import InputError
from seqloom.files import FORMAT, read_json, replacing, replacing_folder, write_json
from seqloom.runs.folder import RunFolder


def write_assets(run: RunFolder, splits: Splits, save_assets: Callable[[Path], None]) -> None:
    """Store the run's assets, and with them the description and the digests of its data."""
    described = {
        name: dataset.describe()
        | {"format": FORMAT, "sources": dataset.sources, "selection": _selection(dataset)}
        for name, dataset in splits.named().items()
    }
    with replacing_folder(run.assets, run.asset_files()) as folder:
        save_assets(folder)
        write_json(folder / run.data.name, described)
        write_listing(folder)


def refuse_changed_data(run: RunFolder, name: str, dataset: Dataset, remedy: str) -> None:
    """Check that one of the run's data sets has just the examples that it began with."""
    recorded = run.described_data()[name]
    before = recorded["sources"]
    if list(before.values()) != list(dataset.sources.values()):
        changed = [
            file for file, digest in dataset.sources.items() if digest not in before.values()
        ]
        gone = [file for file, digest in before.items() if digest not in dataset.sources.values()]
        culprit = (changed or gone or list(before))[0]
        raise InputError(f"{culprit} is not what this run started with; restore it, or {remedy}")
    if recorded.get("selection") not in (None, _selection(dataset)):
        raise InputError(
            f"the settings now choose other examples of {next(iter(before))} than this run started "
            f"with; leave those of data as they were, or {remedy}"
        )


def find_overlap_with_source(origin: str | None, valid: Dataset) -> Iterator[Finding]:
    """Report validation examples that come from a file on which `train.init_from` was trained."""
    runs = [RunFolder(origin), RunFolder(Path(origin).parent)] if origin else []
    source = next((run for run in runs if run.holds_run), None)
    if source is None:
        return
    described = source.described_data()
    trained_on = described["train"]["sources"].values()
    shared = [file for file, digest in valid.sources.items() if digest in trained_on]
    its_own = list(described["valid"]["sources"].values()), described["valid"].get("selection")
    if shared and its_own != (list(valid.sources.values()), _selection(valid)):
        yield Finding(
            kind="overlap",
            message=f"validation examples are taken from {shared[0]}, which {source.path} was "
            "trained on, so scores on them will flatter the model. Name others with data.valid",
        )


def write_findings(run: RunFolder, findings: list[Finding]) -> None:
    with replacing(run.findings) as partial:
        write_json(partial, findings)


def read_findings(run: RunFolder) -> list[Finding]:
    """A run of format 1 has none."""
    findings = read_json(run.findings) if run.findings.exists() else []
    try:
        return [Finding(kind=entry["kind"], message=entry["message"]) for entry in findings]
    except (KeyError, TypeError) as error:
        raise InputError(f"{run.findings} is damaged: it is not a list of findings") from error


def _selection(dataset: Dataset) -> str | None:
    """Take a digest of which examples of its files a data set has."""
    if dataset.examples is None:
        return None
    return hashlib.sha256(dataset.examples.items.astype("<i8").tobytes()).hexdigest()
