"""Whether `check` and an epoch of `train` take time or memory faster than their corpus grows.

Each task's recipe has its standard size, on the corpus of `speed.py` and on a tenth of its lines.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from commands import Cost, cost_of
from common.jobs import RECIPES, Training
from common.places import data
from common.tables import print_headings, print_row
from corpora import write_lines

from seqloom.api.configuring import NewRun, read_recipe
from seqloom.formats.text import read_lines


def tenth_of(corpus: Path, folder: Path) -> Path:
    """Mirror the corpus's folder in links, but for the first tenth of what lists its examples."""
    listings = [corpus / "feats.scp"] if corpus.is_dir() else corpus.parent.glob(f"{corpus.name}*")
    for listing in listings:
        lines = list(read_lines(listing))
        copy = folder / listing.relative_to(corpus.parent)
        copy.parent.mkdir(exist_ok=True)
        write_lines(copy.with_name(copy.name.removesuffix(".gz")), lines[: len(lines) // 10])
    for own, mirror in (corpus.parent, folder), (corpus, folder / corpus.name):
        for path in own.glob("*"):
            if not (mirror / path.name).exists():
                (mirror / path.name).symlink_to(path)
    return folder / corpus.name.removesuffix(".gz")


def costs(job: Training, corpus: Path, folder: Path) -> list[Cost]:
    """`check` reads the corpus first, and `train` then finds it in the cache."""
    given = job.overrides | {"data.train": corpus, "train.epochs": 1, "train.report": "false"}
    if NewRun(read_recipe(job.recipe), job.overrides).open_keys:
        given["model.size"] = "standard"
    os.environ["SEQLOOM_CACHE"] = mkdtemp(dir=folder)
    words = [job.recipe, *(f"{key}={value}" for key, value in given.items())]
    return [cost_of("check", *words), cost_of("train", *words, "--out", mkdtemp(dir=folder))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    tasks = parser.parse_args().tasks or [x for x, job in RECIPES.items() if x == job.recipe]
    print_headings("Task", "`check`, s", "Peak MiB", "An epoch of `train`, s", "Peak MiB")
    for task in tasks:
        with TemporaryDirectory() as temporary:
            job, folder = RECIPES[task], Path(temporary)
            corpora = tenth_of(data(job.corpus), Path(mkdtemp(dir=folder))), data(job.corpus)
            cells = []
            for both in zip(*(costs(job, corpus, folder) for corpus in corpora), strict=True):
                cells.append(", ".join(f"{x.seconds - x.importing:.1f}" for x in both))
                cells.append(", ".join(f"{x.mebibytes:,.0f}" for x in both))
            print_row(f"`{task}`", *cells)
