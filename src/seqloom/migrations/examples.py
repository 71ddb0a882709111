"""Which files an older run read, and which of their examples it held out."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from seqloom.data.corpora import digest_of_numbers
from seqloom.data.holding_out import HeldOut, Split, choose_by_position
from seqloom.errors import log
from seqloom.files import digest
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.outputs import BACKUP_SUFFIX
from seqloom.migrations.settings import version_of
from seqloom.runs.folder import RunFolder
from seqloom.tasks.builder import Assets, Builder


def described_data(run: RunFolder) -> dict[str, Any]:
    """Read the run's record of its data, with the files that today's readers open for the same."""
    described = run.described_data()
    version = version_of(run)
    if version >= 3:
        return described
    for split in described.values():
        sources = split["sources"]
        kept = {name: x for name, x in sources.items() if not name.endswith(BACKUP_SUFFIX)}
        split["sources"] = dict(_as_of_today(sources)) if version == 1 else kept or sources
    return described


def _as_of_today(sources: dict[str, str]) -> Iterator[tuple[str, str]]:
    """For `ctc`, format 1 knew a command by its output, and did not read `utt2spk`."""
    is_of_audio = any(Path(name).name.startswith("wav.scp") for name in sources)
    for name, recorded in sources.items():
        if is_of_audio and name.endswith("|"):
            recorded = Locator(True, "utf-8").find(name, None, "", defer=True).digest(digest)
        yield name, recorded
        speakers = Path(name).with_name("utt2spk") if is_of_audio else None
        last_table = "segments" if speakers and speakers.with_name("segments").exists() else "text"
        if speakers and Path(name).name.partition(".")[0] == last_table and speakers.is_file():
            yield str(speakers), digest(speakers)


def held_out(run: RunFolder, builder: Builder, assets: Assets) -> HeldOut:
    """Read what the run held out, or find it again by the rule of the release that began it."""
    version = version_of(run)
    if version >= 3:
        return HeldOut.load(run.assets)
    described = run.described_data()
    paths = builder.training_paths
    files = list(described["train"]["sources"])
    has_backups = any(file.endswith(BACKUP_SUFFIX) for file in files)
    whole = _holding_nothing_out(builder, files if has_backups else paths)
    usable = whole.read_training(assets)[0]
    examples = whole.training_examples
    if has_backups:  # each file now stands as a corpus of its own
        owners = [next((i for i, x in enumerate(paths) if file.startswith(x)), 0) for file in files]
        examples = replace(examples, corpora=np.array(owners)[examples.corpora])
    if version == 1:
        return HeldOut.of(_split_of_format_1(whole, usable, described), examples)
    # Format 2 knew only exact copies. For `ctc` it also chose among recordings with no transcript.
    choose = getattr(whole, "choose_among", whole.choose_held_out)
    split = choose(replace(examples, inputs=examples.keys))
    selections = split.held_out, np.intersect1d(split.held_out, usable.examples.items)
    if described["valid"].get("selection") not in map(digest_of_numbers, selections):
        log.warning("%s: the examples that it held out may not all have been found again", run.path)
    return HeldOut.of(split, examples)


def _holding_nothing_out(builder: Builder, paths: list[str]) -> Builder:
    data = builder.settings.data.model_copy(update={"train": paths, "valid": paths[0]})
    return type(builder)(builder.settings.model_copy(update={"data": data}))


def _split_of_format_1(builder: Builder, usable: Any, described: dict[str, Any]) -> Split:
    """It chose by position among the examples that it could train on, whatever their copies."""
    task = builder.settings.task
    items = usable.examples.items
    if task == "ctc":  # it also trained on silence
        items = np.flatnonzero(~usable.encoded.is_too_short)
    # Its tables differed from today's in the rows that were taken for a header and a title.
    count = described["train"]["examples"] + described["valid"]["examples"]
    surplus = count - len(items) if task in ("transformer", "gnmt", "ctc") else 0
    places = choose_by_position(len(items) + surplus, builder.holding_out) - surplus
    chosen = items[places[places >= 0]]
    return Split(np.setdiff1d(builder.training_examples.items, chosen), chosen)
