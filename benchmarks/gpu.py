"""Check every task on a GPU, and time it beside stock PyTorch. It makes up its own data.

With `--device cpu` the CPU takes the GPU's paths. That checks them, but its times say nothing.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from io import StringIO
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import fit_overhead
import torch
from safetensors.torch import load_file
from setups import TASKS, Setup, full_size, tiny, write_all, write_full_size
from speed import hardware, ratio, take_turns
from stock import attention, convolutional, recurrent, updating

import seqloom
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu.fusion import Fused
from seqloom.runs.events import has_ended
from seqloom.runs.folder import RunFolder, by_step

PEERS = {
    "word-lm": ("nn.LSTM", recurrent.LSTMModel),
    "char-lm": ("autograd", recurrent.HierarchicalModel),
    "text-lm": ("a plain GPT", attention.TextModel),
    "transformer": ("nn.Transformer", attention.Transformer),
    "gnmt": ("nn.LSTM and nn.LSTMCell", recurrent.GNMT),
    "acoustic": ("autograd", recurrent.PeepholeModel),
    "ctc": ("nn.Conv1d", convolutional.Recogniser),
    "bert": ("transformers", attention.Bert),
    "classify": ("transformers", attention.Bert),
    "tag": ("transformers", attention.Bert),
}
TOLERANCES = {"float32": 0.005, "bfloat16": 0.2, "float16": 0.05}
"""The largest error of a loss or of a whole gradient, as a share of it. cuDNN may use TF32."""
LEAST_RATIOS = {"char-lm": 3, "acoustic": 3}
"""How many times as fast as its peer a task is meant to be on a GPU, where that is above 1."""
KILLED = ("transformer", "acoustic")


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_headings(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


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
    task = setup.builder.build(setup.assets).task()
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
    gradients = torch.autograd.grad(loss, list(task.model.parameters()), materialize_grads=True)
    return [x.detach().cpu().double() for x in (loss, torch.cat([*map(torch.ravel, gradients)]))]


def check(task: str, data: Path, device: str) -> bool:
    """Compare the device's loss and gradient with the CPU's in float64, on a tiny model."""
    sampling = {"train.sampled_words": 5} if task == "word-lm" else {}
    setup = Setup.of(task, tiny(task, data, {"model.dropout": 0} | sampling))
    wanted = loss_and_gradient(setup, "cpu", "float64")
    errors = {}
    for precision in TOLERANCES:
        with gpu_paths(device):
            pairs = zip(loss_and_gradient(setup, device, precision), wanted, strict=True)
        errors[precision] = float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())
    is_right = all(errors[precision] < most for precision, most in TOLERANCES.items())
    print_row(f"`{task}`", *(f"{x:.0e}" for x in errors.values()), "yes" if is_right else "NO")
    return is_right


def timed(update: Callable[[], int], updates: int, device: str) -> Callable[[], float]:
    """Make a function that does some updates, and returns their tokens a second."""

    def run() -> float:
        begun = time.perf_counter()
        tokens = sum(update() for _ in range(updates))
        torch.get_device_module(device).synchronize()
        return tokens / (time.perf_counter() - begun)

    run()  # this compiles
    return run


def race(setup: Setup, device: str, precision: str, updates: int, rounds: int) -> list[list[float]]:
    """Return the speeds of seqloom and of its peer, which get the same batches."""
    settings = setup.builder.settings
    model = PEERS[settings.task][1](setup.builder, setup.assets)
    dtype = None if precision == "float32" else getattr(torch, precision)
    theirs, batches = updating(model, settings, device, dtype), setup.batches()
    with gpu_paths(device), setup.updating(device, precision) as ours:
        sides = ours, lambda: theirs(*next(batches))
        return take_turns([timed(side, updates, device) for side in sides], rounds)


def kill_and_resume(task: str, data: Path, device: str) -> bool:
    """Kill a run after its first checkpoint, and compare its end with that of one left alone."""
    changes = {"train.device": device, "train.steps": 80, "checkpoint.every": 5}
    overrides = tiny(task, data, changes | {"train.final": "last"})
    run, alone = RunFolder(data / f"{task}-killed"), RunFolder(data / f"{task}-alone")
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
    losses = [end.valid["loss"] for end in ends]
    print_row(f"`{task}`", *(f"{loss:.6f}" for loss in losses), "yes" if is_same else "no")
    return abs(losses[0] / losses[1] - 1) < 0.05


def main(device: str, is_small: bool, folder: Path) -> bool:
    os.environ["SEQLOOM_CACHE"] = str(folder / "cache")
    begun, had_compiler = time.monotonic(), Fused.has_compiler
    print(f"PyTorch {torch.__version__} on {hardware(device)}")
    data = write_all(folder)
    print_headings("Task", *(f"Error in {name}" for name in TOLERANCES), "Within bounds")
    verdicts = [check(task, data, device) for task in TASKS]

    print_headings("Task", "Peer", "Precision", "Tokens a second", "The peer's", "Ratio")
    (large := folder / "large").mkdir()
    sizes: Any = (tiny, data) if is_small else (full_size, write_full_size(large))
    updates, rounds = (1, 1) if is_small else (8, 3)
    is_timed_in_earnest = device != "cpu" and not is_small
    slow = []
    for task in TASKS:
        setup = Setup.of(task, sizes[0](task, sizes[1]))
        for precision in TOLERANCES:
            ours, theirs = race(setup, device, precision, updates, rounds)
            speeds = (f"{median(side):,.0f}" for side in (ours, theirs))
            print_row(f"`{task}`", PEERS[task][0], precision, *speeds, ratio(ours, theirs))
            if is_timed_in_earnest and median(ours) < LEAST_RATIOS.get(task, 1) * median(theirs):
                slow.append(f"{task} in {precision}")

    print()
    fit_overhead.compare(device, sentences=64 if is_small else 1600, rounds=rounds)
    print_headings("Task", "Loss after a kill and a resume", "Left alone", "The same bits")
    verdicts += [kill_and_resume(task, data, device) for task in KILLED]
    if slow:
        print("\nSlower than they are meant to be:", ", ".join(slow))
    verdicts += [Fused.has_compiler == had_compiler, not slow]
    print(f"\n{'Passed' if all(verdicts) else 'FAILED'} in {time.monotonic() - begun:.0f} s.")
    return all(verdicts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--small", action="store_true", help="time only the tiny models")
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; --device cpu --small checks the same paths")
    with TemporaryDirectory() as temporary:
        sys.exit(not main(given.device, given.small, Path(temporary)))
