"""Looking at runs, and running seqloom in processes of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file
from torch.testing import assert_close

SEQLOOM = [sys.executable, "-m", "seqloom"]
EXACT = {"model.dropout": 0, "train.precision": "float64", "train.final": "last"}


def arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def events(run, kind=None):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def weights(run):
    return load_file(Path(run, "model", "model.safetensors"))


def assert_same_run(found, wanted, tolerance=0.0):
    """The same final weights, and the same figures on the way."""
    assert_close(weights(found), weights(wanted), rtol=tolerance, atol=tolerance)
    keys = "step", "loss", "tokens", "lr", "grad_norm"
    for kind in "train", "valid", "final":
        ours, theirs = (
            [[e.get(key, 0) for key in keys] for e in events(run, kind)] for run in (found, wanted)
        )
        assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


def launch(*words):
    return subprocess.Popen(
        list(map(str, words)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_for(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)
