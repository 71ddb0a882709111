"""BLEU on Multi30k's test 2016 against minutes of training, for Eole and for seqloom.

Each side's points are kept, so one side can be run again alone.
"""

import argparse
import json
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.places import HERE, KEPT, SEQLOOM, data, multi30k, python_for
from matplotlib.figure import Figure
from sides import eole_files

import seqloom
from seqloom.data.tokenizers import Subwords
from seqloom.formats.text import read_lines

EOLE_MINUTES, EOLE_POINTS, OUR_MINUTES = 20, 4, (3, 6, 10)
EOLE_MODEL = eole_files.transformer(layers=3, width=128, heads=4, ffn=512, rotary=True)
EOLE_TRAINING = {
    "batch_size": 2000,
    "bucket_size": 29000,
    "optim": "adamw",
    "learning_rate": 0.0035,
    "param_init_method": "normal",
    "param_init": 0.06,
    "weight_decay": 0.05,
    "decay_method": "cosine",
    "max_grad_norm": 1,
    "dropout": [0.1],
    "attention_dropout": [0.0],
}
TEST = "multi30k/test_2016_flickr"

Points = list[tuple[float, float]]
"""Minutes from the command to a saved model, and that model's BLEU with beam 5."""


def lines(name: str) -> list[str]:
    return list(read_lines(data(name)))


def bleu(translations: list[str]) -> float:
    return seqloom.bleu(translations, [lines(f"{TEST}.de")]).score


def run(*words: Any) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)


def eole_points(folder: Path) -> Points:
    """The checkpoints of one run, whose schedule is fitted to the minutes by a short trial."""
    pieces = Subwords.learn(lines("multi30k/train.en") + lines("multi30k/train.de"), 4000)
    texts = {"train.source": "multi30k/train.en", "train.target": "multi30k/train.de"}
    for name, origin in (texts | {"test": f"{TEST}.en"}).items():
        cut = (" ".join(pieces.symbols[i] for i in ids) for ids in pieces.encode(lines(origin)))
        (folder / name).write_text("\n".join(cut) + "\n", encoding="utf-8")
    eole = python_for("eole"), "-m", "eole.bin.main"

    def train(name: str, every: int) -> dict[Path, float]:
        steps, model = every * EOLE_POINTS, folder / name
        own = {"train_steps": steps, "warmup_steps": steps // 8, "save_checkpoint_steps": every}
        training = EOLE_TRAINING | own | {"model_path": str(model)}
        config = eole_files.write_config(folder, pieces.symbols, EOLE_MODEL, training)
        begun = time.time()
        run(*eole, "train", "-config", config)
        saved = (model / f"step_{step}" for step in range(every, steps + 1, every))
        return {path: (path.stat().st_mtime - begun) / 60 for path in saved}

    first, *_, last = train("trial", 25).values()
    points, pace = [], (last - first) / (25 * (EOLE_POINTS - 1))
    for model, minutes in train("eole", round(EOLE_MINUTES / pace / EOLE_POINTS)).items():
        files = "-model_path", model, "-src", folder / "test", "-output", folder / "found"
        search = "-beam_size", 5, "-max_length", 100, "-batch_size", 64
        run(*eole, "predict", *files, *search, "-self_attn_backend", "pytorch")
        joined = (line.replace(" ", "").replace("▁", " ") for line in read_lines(folder / "found"))
        points.append((minutes, bleu(list(joined))))
    return points


def seqloom_points(folder: Path) -> Points:
    """A finished run of the `transformer` recipe for each point."""
    points = []
    for minutes in OUR_MINUTES:
        settings = multi30k() | {"data.valid": data("multi30k/val"), "train.minutes": minutes}
        given, out = (f"{key}={value}" for key, value in settings.items()), folder / str(minutes)
        begun = time.time()
        run(*SEQLOOM, "train", "transformer", *given, "--out", out)
        taken = ((out / "model" / "model.safetensors").stat().st_mtime - begun) / 60
        points.append((taken, bleu(seqloom.load(out).translate(lines(f"{TEST}.en"), beam=5))))
    return points


def draw(curves: dict[str, Points], path: Path) -> None:
    figure = Figure((6.4, 3.4), dpi=150, layout="constrained")
    axes = figure.subplots()
    for name, colour, shift in ("seqloom", "#2563eb", (-8, 7)), ("Eole", "#6b7280", (8, -14)):
        axes.plot(*zip(*curves[name], strict=True), "o-", color=colour, label=name)
        place = {"xytext": shift, "textcoords": "offset points", "ha": "center"}
        for minutes, score in curves[name]:
            axes.annotate(f"{score:.1f}", (minutes, score), color=colour, fontsize=9, **place)
    axes.axhline(curves["Eole"][-1][1], color="#6b7280", linestyle=":", linewidth=1)
    axes.margins(0.08, 0.12)
    axes.set(xlabel="Minutes on two cores", ylabel="BLEU, Multi30k test 2016", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path)


SIDES = {"seqloom": seqloom_points, "Eole": eole_points}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SIDES, help="run this side, and keep the other's points")
    only, kept = parser.parse_args().only, {name: KEPT / f"race-{name}.json" for name in SIDES}
    KEPT.mkdir(exist_ok=True)
    for name in [only] if only else SIDES:
        with TemporaryDirectory() as temporary:
            kept[name].write_text(json.dumps(SIDES[name](Path(temporary))))
    found = {name: json.loads(path.read_text()) for name, path in kept.items() if path.exists()}
    for name, points in found.items():
        print(f"{name}:", "; ".join(f"{score:.1f} after {at:.1f} min" for at, score in points))
    if len(found) == len(SIDES):
        draw(found, HERE.parent / "docs" / "race.png")
