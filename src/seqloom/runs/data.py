"""What a run records of its data, and holding later readings of that data to it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seqloom.data.corpora import digest_of_numbers
from seqloom.data.dataset import Dataset, Splits
from seqloom.data.findings import Finding
from seqloom.errors import InputError, log
from seqloom.files import FORMAT, read_json, replacing, replacing_folder, write_json, write_listing
from seqloom.runs.folder import RunFolder


def write_assets(run: RunFolder, splits: Splits, save_assets: Callable[[Path], None]) -> None:
    """Store the run's assets, and with them the description and the digests of its data."""
    described = {
        name: dataset.describe() | _fingerprint(dataset) | {"sources": dataset.sources}
        for name, dataset in splits.named().items()
    }
    described["train"]["format"] = FORMAT
    with replacing_folder(run.assets, run.asset_files()) as folder:
        save_assets(folder)
        write_json(folder / run.data.name, described)
        write_listing(folder)


def compare_data(recorded: dict[str, Any], dataset: Dataset, remedy: str) -> bool:
    """Refuse other files than a run began with, and tell whether they give the same examples."""
    before = recorded["sources"]
    if list(before.values()) != list(dataset.sources.values()):
        changed = [
            file for file, digest in dataset.sources.items() if digest not in before.values()
        ]
        gone = [file for file, digest in before.items() if digest not in dataset.sources.values()]
        culprit = (changed or gone or list(before))[0]
        raise InputError(f"{culprit} is not what this run started with; restore it, or {remedy}")
    now = _fingerprint(dataset)
    is_same = all(recorded.get(key) in (None, value) for key, value in now.items())
    if not is_same:
        log.warning(
            "%s is unchanged, but is now read as other examples than when the run began (%s now, "
            "and %s before); what was held out stays out",
            next(iter(dataset.sources)),
            f"{now['examples']:,} with {now['tokens']:,} tokens",
            f"{recorded.get('examples')} with {recorded.get('tokens')}",
        )
    return is_same


def find_overlap_with_source(origin: str | None, valid: Dataset) -> Iterator[Finding]:
    """Report validation examples that come from a file on which `train.init_from` was trained."""
    runs = [RunFolder(origin), RunFolder(Path(origin).parent)] if origin else []
    source = next((run for run in runs if run.holds_run), None)
    if source is None:
        return
    described = source.described_data()
    trained_on = described["train"]["sources"]  # a file of the same name may have grown since
    shared = [
        file for file, x in valid.sources.items() if file in trained_on or x in trained_on.values()
    ]
    its_own = list(described["valid"]["sources"].values()), described["valid"].get("selection")
    ours = list(valid.sources.values()), digest_of_numbers(valid.examples.items)
    if shared and its_own != ours:
        yield Finding(
            kind="overlap",
            message=f"validation examples are taken from {shared[0]}, which {source.path} was "
            "trained on, so scores on them will flatter the model. Name others with data.valid",
        )


def write_findings(run: RunFolder, findings: list[Finding]) -> None:
    with replacing(run.findings) as partial:
        write_json(partial, findings)


def read_findings(run: RunFolder) -> list[Finding]:
    findings = read_json(run.findings) if run.findings.exists() else []
    try:
        return [Finding(kind=entry["kind"], message=entry["message"]) for entry in findings]
    except (KeyError, TypeError) as error:
        raise InputError(f"{run.findings} is damaged: it is not a list of findings") from error


def _fingerprint(dataset: Dataset) -> dict[str, Any]:
    lengths = dataset.example_lengths()
    return {
        "examples": len(lengths),
        "tokens": int(lengths.sum()),
        "selection": digest_of_numbers(dataset.examples.items),
        "content": digest_of_numbers(dataset.examples.keys),
    }
