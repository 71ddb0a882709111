"""Looking at runs, and running seqloom in processes of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from corpora import write_lines
from safetensors.torch import load_file
from torch.testing import assert_close

from seqloom.api.loading import open_model, ready_for_use
from seqloom.errors import Interrupted
from seqloom.formats.filling import fill_file
from seqloom.formats.messages.accelerators import Accelerators
from seqloom.formats.messages.filler import Filler
from seqloom.formats.messages.memory import Memory
from seqloom.runs.checkpoints import newest_checkpoint, write_checkpoint
from seqloom.runs.folder import RunFolder
from seqloom.runs.weights import copy_of
from seqloom.stored import StoredRun
from seqloom.training.trainer import Trainer

SEQLOOM = [sys.executable, "-m", "seqloom"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
EXACT = {"model.dropout": 0, "train.precision": "float64", "train.final": "last"}

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs a POSIX system")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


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


def rewrite_checkpoint(run, change):
    """Let `change(record, tensors)` alter the newest checkpoint, and keep its checksums right.

    Whatever format it had, it is written in today's, with today's names.
    """
    folder = RunFolder(run)
    checkpoint = newest_checkpoint(StoredRun(run).saved())
    record = {key: value for key, value in checkpoint.record.items() if key != "format"}
    tensors = {part: copy_of(checkpoint.tensors(part)) for part in record.pop("checksums")}
    change(record, tensors)
    write_checkpoint(folder, record["progress"]["step"], record, tensors, keep=1)


def flip_a_bit(path):
    """Change a file near its end: a letter or a digit if it is text, so that it still parses."""
    content = bytearray(path.read_bytes())
    places = reversed(range(len(content)))
    is_text = path.suffix == ".json"
    content[next(i for i in places if not is_text or chr(content[i]).isalnum())] ^= 1
    path.write_bytes(content)


@contextmanager
def signal_at(step, number):
    """Send this process a signal during that update."""
    update = Trainer.update

    def signalled(trainer):
        if trainer.state.progress.step + 1 == step:
            signal.raise_signal(number)
        return update(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "update", signalled)
        yield


@contextmanager
def stop_at(step, number=signal.SIGTERM):
    with signal_at(step, number), pytest.raises(Interrupted):
        yield


def bracketed(lines):
    return [f"[{line}]" if line else "" for line in lines]


class WithoutNotes(Filler):
    def fill_for_review(self, messages):
        return [replace(filling, notes=()) for filling in self.fill(messages)]


def filler_of(translate=bracketed, language="de", kind=WithoutNotes, **options):
    return kind(lambda lines: [(x, -0.5) for x in translate(lines)], language or "", **options)


@dataclass
class PretendModel:
    translate: object
    language: str
    memory: tuple
    kind: type
    encoding = "utf-8"
    columns = None

    def languages(self, path, source, target):
        return "en", self.language

    def filler(self, target, finished, labels=None):
        accelerators = None if labels is None else Accelerators.among(labels)
        memory = Memory([*finished, *self.memory])
        return filler_of(
            self.translate, target, self.kind, memory=memory, accelerators=accelerators
        )


def fill(path, output, translate=bracketed, language="de", memory=(), notes=False, **options):
    """Fill a file in without a model, and return the count of its new translations."""
    model = PretendModel(translate, language, memory, Filler if notes else WithoutNotes)
    return len(fill_file(path, output, model, **options))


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
    if os.name != "posix":
        pytest.skip("needs a POSIX system")
    loopback = "GLOO_SOCKET_IFNAME=" + ("lo0" if sys.platform == "darwin" else "lo")
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch("env", loopback, *TORCHRUN, *meeting, f"--nproc-per-node={ranks}", *words)


def finish(process):
    with process:
        try:
            errors = process.communicate(timeout=280)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, errors[-6000:]
    return errors


def call_on_ranks(ranks, calls, folder, *options):
    listed = write_lines(folder / "calls", [json.dumps(calls)])
    return finish(torchrun(ranks, Path(__file__).parent / "ranks.py", listed, *options))
