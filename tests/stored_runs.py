"""Tiny stored runs of each format version, with what the release that wrote them made of them.

Run this file once for each new format version. It adds whatever that version's folder lacks.
"""

import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from corpora import TINY, VARIANTS, sentences, tiny, write_all, write_lines
from own_models import fit_named
from published import publish, tuning
from published_speech import publish_wav2vec, publish_whisper
from safetensors.torch import load_file
from support import events, weights

import seqloom
from seqloom.files import FORMAT, write_listing

FIXTURES = Path(__file__).resolve().parent / "fixtures"
_HELD_OUT = {
    f"{task}-held-out": (task, {"data.valid": None, "model.layers": 1})
    for task in ("word-lm", "text-lm", "transformer", "acoustic", "ctc", "bert", "classify", "tag")
}
# Format 1 read this table's first column as the source, whatever its header said.
_TABLE = {
    "data.train": "data/pairs.tsv",
    "data.valid": None,
    "data.target": "de",
    "model.layers": 1,
}
SET_UPS = {task: (task, {}) for task in TINY} | VARIANTS | _HELD_OUT
SET_UPS["transformer-table"] = "transformer", _TABLE
SET_UPS["classify-number"] = "classify", {"data.train": "data/scores.tsv", "data.valid": None}
SET_UPS["tag-lora"] = (
    "tag",
    {"train.init_from": "xlm-roberta", "train.tune": "lora", "lora.rank": 2},
)
SET_UPS["ctc-wav2vec"] = (
    "ctc",
    {"train.init_from": "wav2vec2", "data.max_length": None, "features.bins": None},
)
# The older formats also have a few runs on data that only they read so, each with its own test.
_SHORT = {"train.steps": 3, "train.validate_every": 2, "model.width": 8, "checkpoint.snapshots": 0}


def resumed_figures(name):
    """Resume the run of that name in the working folder, and sum up where it leads.

    A weight or an optimiser state that is lost or misplaced changes the figures. They name no
    weight, so they do not rest on the map of names that they test. Float64 makes them the same
    on any machine.
    """
    run = seqloom.resume(name, {"train.steps": 6, "train.precision": "float64"})
    last_step = load_file(run.path / "checkpoints/step-00000006/model.safetensors")
    return {
        "losses": [event["loss"] for event in events(run) if "loss" in event],
        "gradient_norms": [event["grad_norm"] for event in events(run, "train")],
        "last_weights": sorted(map(_fingerprint, last_step.values())),
        "final_weights": sorted(map(_fingerprint, weights(run).values())),
    }


def fit_tagger(out, steps):
    """Train or resume a model of one's own, and return its losses."""
    overrides = {"train.steps": steps, "train.precision": "float64", "checkpoint.snapshots": 0}
    fit_named(out, overrides, {"dropout": 0.0, "batch_norm": True})
    return [event["loss"] for event in events(out) if "loss" in event]


def _fingerprint(weight):
    return float(weight.flatten() @ torch.arange(weight.numel(), dtype=weight.dtype).cos())


def _store(name, folder):
    task, changes = SET_UPS[name]
    with chdir(folder):
        if start := changes.get("train.init_from"):  # the run must do without it
            make = publish_wav2vec if task == "ctc" else partial(publish, architecture=start)
            make(start, hidden_size=8, intermediate_size=8)
            seqloom.train(task, name, tuning(task, "data", start, _SHORT | changes))
            shutil.rmtree(start)
        elif task == "whisper":
            publish_whisper("data/whisper", d_model=8)
            seqloom.train(task, name, tiny(task, "data", _SHORT))
        else:
            seqloom.train(task, name, tiny(task, "data", _SHORT | changes))
        shutil.rmtree("data/whisper", ignore_errors=True)
    run = folder / name
    shutil.rmtree(run / "outputs", ignore_errors=True)
    (run / ".lock").unlink(missing_ok=True)
    for path in run / "config.toml", run / "findings.json", run / "assets" / "data.json":
        path.write_text(path.read_text().replace(f"{folder}/", ""))
    write_listing(run / "assets")


def _complete(folder):
    if not (folder / "data").is_dir():
        (folder / "data").mkdir(parents=True)
        write_all(folder / "data")
    pairs = (f"{line.upper()}\t{line}" for line in sentences(26, seed=2))
    write_lines(folder / "data/pairs.tsv", ["German\tEnglish", *pairs])
    scores = (f"{line}\t{len(line) / 10}" for line in sentences(26, seed=2))
    write_lines(folder / "data/scores.tsv", ["text\tscore", *scores])
    for name in SET_UPS:
        if not (folder / name).is_dir():
            _store(name, folder)
        if not (expected := folder / name / "resumed.json").is_file():
            with TemporaryDirectory() as scratch, chdir(shutil.copytree(folder, f"{scratch}/copy")):
                expected.write_text(json.dumps(resumed_figures(name)) + "\n")
    if not (run := folder / "fit").is_dir():
        fit_tagger(run, steps=3)
        (run / ".lock").unlink(missing_ok=True)
        with TemporaryDirectory() as scratch:
            losses = fit_tagger(shutil.copytree(run, f"{scratch}/copy"), steps=6)
        (run / "resumed.json").write_text(json.dumps(losses) + "\n")


if __name__ == "__main__":
    _complete(FIXTURES / f"format-{FORMAT}")
