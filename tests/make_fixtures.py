"""Store a tiny run of each task in today's format. Run it once for each new format version."""

import shutil
from pathlib import Path

from corpora import TINY, tiny, write_all

import seqloom
from seqloom.files import FORMAT

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / "fixtures" / f"format-{FORMAT}"
    (folder / "data").mkdir(parents=True)
    write_all(folder / "data")
    changes = {
        "train.steps": 3,
        "train.validate_every": 2,
        "model.width": 8,
        "checkpoint.snapshots": 0,
    }
    for task in TINY:
        run = seqloom.train(task, folder / task, tiny(task, folder / "data", changes)).path
        shutil.rmtree(run / "outputs", ignore_errors=True)
        (run / ".lock").unlink(missing_ok=True)
        for path in run / "config.toml", run / "assets" / "data.json":
            path.write_text(path.read_text().replace(f"{folder}/", ""))
