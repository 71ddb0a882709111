"""Check every task on a GPU, and time it beside stock PyTorch. It makes up its own data.

With `--device cpu` the CPU takes the GPU's paths. That checks them, but its times say nothing.
"""

import argparse
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from multiprocessing import get_context
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import fit_overhead
import torch
from common.setups import BATCHES, TASKS, Setup, full_size, tiny, write_all, write_full_size
from common.starts import STARTS
from common.tables import print_headings, print_row
from safetensors.torch import load_file
from speed import hardware, ratio, take_turns
from stock import attention, convolutional, published, recurrent, updating

import seqloom
from seqloom.errors import log
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.parallel.machine import memory_of, usable_threads
from seqloom.runs.events import has_ended
from seqloom.runs.folder import RunFolder, by_step
from seqloom.tasks.encoder.stock import ARCHITECTURES

PEERS = {
    "word-lm": ("nn.LSTM", recurrent.LSTMModel),
    "char-lm": ("autograd", recurrent.HierarchicalModel),
    "text-lm": ("a plain GPT", attention.TextModel),
    "transformer": ("nn.Transformer", attention.Transformer),
    "gnmt": ("nn.LSTM and nn.LSTMCell", recurrent.GNMT),
    "acoustic": ("autograd", recurrent.PeepholeModel),
    "ctc": ("nn.Conv1d", convolutional.Recogniser),
    "whisper": ("transformers", attention.Whisper),
    "bert": ("transformers", attention.Bert),
    "classify": ("transformers", attention.Bert),
    "tag": ("transformers", attention.Bert),
    "embed": ("transformers", attention.Bert),
}
PEERS_OF_STARTS = {
    "ctc": published.Wav2Vec2,
    "transformer": published.Translator,
    "text-lm": published.Causal,
}
TOLERANCES = {"float32": 0.005, "bfloat16": 0.2, "float16": 0.05}
"""The largest error of a loss or of a whole gradient, as a share of it. cuDNN may use TF32."""
LEAST_RATIOS = {"char-lm": 3, "acoustic": 3}
"""How many times as fast as its peer a task is meant to be on a GPU, where that is above 1."""
BERT_BASE = {"model.layers": 12, "model.width": 768, "model.heads": 12, "model.ffn": 3072}
TINY_STOCK = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
KILLED_WHEN_SMALL = ("transformer", "acoustic")
WARM_ROUNDS, ROUNDS = 3, 5
BYTES_A_WORKER = 7 * 2**30


class Notes(logging.Handler):
    """Fails the proof if a fast path gives way to a plain one."""

    def emit(self, record: logging.LogRecord) -> None:
        if "does not work here" in record.getMessage():
            sys.exit(record.getMessage())


log.addHandler(Notes())


@contextmanager
def gpu_paths(device: str) -> Iterator[None]:
    """On the CPU, keep oneDNN out too: a GPU has none, and its LSTM may have no 16-bit form."""
    if device != "cpu":
        yield
        return
    with cpu_as_gpu(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def loss_and_gradient(setup: Setup, device: str, precision: str) -> list[torch.Tensor]:
    """Take them on the first batch, from weights that are nudged so that none is 0."""
    task = setup.task()
    weights = list(task.model.parameters())
    chance = torch.Generator().manual_seed(0)
    for weight in weights:
        weight.data += 0.02 * torch.randn(weight.shape, generator=chance)
    dtype = getattr(torch, precision)
    is_lowered = dtype.itemsize == 2
    task.model.to(device, torch.float32 if is_lowered else dtype).train()
    task.begin_update((0,))
    with torch.autocast(torch.device(device).type, dtype) if is_lowered else nullcontext():
        sums, _ = task.loss(next(setup.batches())[0], {})
    loss = sum(sums[name] for name in task.objective)
    gradients = torch.autograd.grad(
        loss, [x for x in task.model.parameters() if x.requires_grad], materialize_grads=True
    )
    return [x.detach().cpu().double() for x in (loss, torch.cat([*map(torch.ravel, gradients)]))]


def errors_of(task: str, data: Path, device: str) -> dict[str, float]:
    """Compare the device's loss and gradient with the CPU's in float64, on a tiny model."""
    sampling = {"train.sampled_words": 5} if task == "word-lm" else {}
    setup = Setup.of(task, tiny(task, data, {"model.dropout": 0} | sampling))
    wanted = loss_and_gradient(setup, "cpu", "float64")
    errors = {}
    for precision in TOLERANCES:
        with gpu_paths(device):
            pairs = zip(loss_and_gradient(setup, device, precision), wanted, strict=True)
        errors[precision] = float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())
    return errors


def timed(update: Callable[[], int], updates: int, device: str) -> Callable[[], float]:
    """Make a function that does some updates, and returns their tokens a second."""

    def run() -> float:
        begun = time.perf_counter()
        tokens = sum(update() for _ in range(updates))
        torch.get_device_module(device).synchronize()
        return tokens / (time.perf_counter() - begun)

    return run


def race(setup: Setup, peer: Any, device: str, precision: str, is_small: bool) -> list[list[float]]:
    """Return the speeds of seqloom and of its peer, which get the same batches."""
    settings = setup.builder.settings
    model = peer(setup.builder, setup.assets)
    dtype = None if precision == "float32" else getattr(torch, precision)
    theirs, batches = updating(model, settings, device, dtype), setup.batches()
    # The HM-LSTM's batches are all alike, and its peer takes most of a second for one.
    updates = 1 if is_small or settings.task == "char-lm" else BATCHES
    with gpu_paths(device), setup.updating(device, precision) as ours:
        sides = [timed(side, updates, device) for side in (ours, lambda: theirs(*next(batches)))]
        if is_small:
            return take_turns(sides, 1)
        take_turns(sides, WARM_ROUNDS)
        return take_turns(sides, ROUNDS)


def kill_and_resume(task: str, overrides: dict[str, Any], folder: Path) -> tuple[float, bool]:
    """Kill a run after its first checkpoint, and compare its end with that of one left alone.

    Return the share by which their losses differ, and whether their weights have the same bits.
    """
    overrides = overrides | {"train.steps": 60, "checkpoint.every": 20, "train.final": "last"}
    overrides |= {"train.report": False, "train.threads": 1}
    run, alone = RunFolder(folder / f"{task}-killed"), RunFolder(folder / f"{task}-alone")
    command = [sys.executable, "-m", "seqloom", "train", task, f"--out={run.path}"]
    command += [f"{key}={value}" for key, value in overrides.items()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not by_step(run.checkpoints):
            time.sleep(0.005)
        process.kill()
    if has_ended(run) or not by_step(run.checkpoints):
        sys.exit(f"this was not killed in mid-run: {' '.join(command)}")
    with redirect_stderr(StringIO()):
        ends = seqloom.resume(run.path), seqloom.train(task, alone.path, overrides)
    found, wanted = (load_file(x.model / "model.safetensors") for x in (run, alone))
    is_same = all(torch.equal(found[name], wanted[name]) for name in wanted)
    return abs(ends[0].valid["loss"] / ends[1].valid["loss"] - 1), is_same


def check_all(sizes: dict[str, Any], data: Path, device: str, killed: Sequence[str]) -> bool:
    """Nothing is timed here, so the tasks run side by side. They leave their kernels on disk."""
    workers = min(usable_threads(), max(memory_of(torch.device(device)) // BYTES_A_WORKER, 1))
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        resumes = {
            task: pool.submit(kill_and_resume, task, sizes[task] | {"train.device": device}, data)
            for task in killed
        }
        errors = {task: pool.submit(errors_of, task, data, device) for task in TASKS}
    verdicts = []
    print_headings("Task", *(f"Error in {name}" for name in TOLERANCES), "Within bounds")
    for task in TASKS:
        found = errors[task].result()
        verdicts.append(all(found[precision] < most for precision, most in TOLERANCES.items()))
        print_row(
            f"`{task}`", *(f"{x:.0e}" for x in found.values()), "yes" if verdicts[-1] else "NO"
        )
    print_headings("Task", "Change of the loss by a kill and a resume", "The same bits")
    for task in killed:
        change, is_same = resumes[task].result()
        verdicts.append(change < 0.05)
        print_row(f"`{task}`", f"{change:.0e}", "yes" if is_same else "no")
    return all(verdicts)


def cases(sizes: dict[str, Any], data: Path, is_small: bool) -> Iterator[tuple[Any, ...]]:
    """Yield each task, and then each published architecture with random weights, with its peer."""
    for task in TASKS:
        yield task, Setup.of(task, sizes[task]), *PEERS[task]
    classifier = Setup.of("classify", sizes["classify"] | ({} if is_small else BERT_BASE))
    yield "bert-base", classifier, *PEERS["classify"]
    for name in ARCHITECTURES:
        yield (
            name,
            classifier.as_published(name, TINY_STOCK if is_small else {}),
            *PEERS["classify"],
        )
    for split in "train", "valid":  # a published model must know the language
        shutil.copy(data / f"{split}.xx", data / f"{split}.de")
    for name, start in STARTS.items():
        with TemporaryDirectory() as folder:
            stored = start.publish(Path(folder, name), is_small)
            setup = Setup.tuning(start.task, data, stored, is_small)
            yield name, setup, "transformers", PEERS_OF_STARTS[start.task]


def race_all(sizes: dict[str, Any], data: Path, device: str, is_small: bool) -> bool:
    slow = []
    print_headings(
        "Task", "Peer", "Tokens a second in bfloat16", *(f"Ratio in {x}" for x in TOLERANCES)
    )
    for name, setup, peers_name, peer in cases(sizes, data, is_small):
        task = setup.builder.settings.task
        speeds = {kind: race(setup, peer, device, kind, is_small) for kind in TOLERANCES}
        ratios = (ratio(*sides) for sides in speeds.values())
        print_row(f"`{name}`", peers_name, f"{median(speeds['bfloat16'][0]):,.0f}", *ratios)
        for precision, sides in speeds.items():
            if median(map(truediv, *sides)) < LEAST_RATIOS.get(task, 1):
                slow.append(f"{name} in {precision}")
    if slow := slow * (device != "cpu" and not is_small):
        print("\nSlower than they are meant to be:", ", ".join(slow))
    return not slow


def main(device: str, is_small: bool, folder: Path) -> bool:
    os.environ["SEQLOOM_CACHE"] = str(folder / "cache")
    begun = time.monotonic()
    print(f"PyTorch {torch.__version__} on {hardware(device)}")
    data = write_all(folder)
    (large := folder / "large").mkdir()
    size, files = (tiny, data) if is_small else (full_size, write_full_size(large))
    sizes = {task: size(task, files) for task in TASKS}
    is_right = check_all(sizes, data, device, KILLED_WHEN_SMALL if is_small else TASKS)
    has_passed = race_all(sizes, files, device, is_small) and is_right
    print()
    fit_overhead.compare(device, sentences=64 if is_small else 1600, rounds=1 if is_small else 3)
    print(f"\n{'Passed' if has_passed else 'FAILED'} in {time.monotonic() - begun:.0f} s.")
    return has_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="time only the tiny models")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu --small checks the same paths")
    with TemporaryDirectory() as temporary:
        sys.exit(not main(given.device, given.small, Path(temporary)))
