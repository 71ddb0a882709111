"""Looking at runs, and running seqloom in processes of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file
from torch.testing import assert_close

from seqloom.api.loading import open_model, ready_for_use

SEQLOOM = [sys.executable, "-m", "seqloom"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
EXACT = {"model.dropout": 0, "train.precision": "float64", "train.final": "last"}


def arguments(overrides):
    return [f"{key}={value}" for key, value in overrides.items()]


def events(run, kind=None):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def weights(run):
    return load_file(Path(run, "model", "model.safetensors"))


def opened(run, overrides=None):
    """What `load` returns, and the bundle inside it."""
    bundle = open_model(run, overrides)
    return ready_for_use(bundle, "cpu"), bundle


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


def torchrun(ranks, *words):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch(
        "env", "GLOO_SOCKET_IFNAME=lo", *TORCHRUN, *meeting, f"--nproc-per-node={ranks}", *words
    )


def finish(process):
    with process:
        try:
            errors = process.communicate(timeout=280)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, errors[-6000:]
