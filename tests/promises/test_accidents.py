"""Training through ordinary accidents: a lost terminal, too little memory, a damaged cache."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from corpora import tiny, write_lines
from support import (
    SEQLOOM,
    arguments,
    assert_same_run,
    events,
    needs_linux,
    needs_posix,
    signal_at,
    stop_at,
)

import seqloom
from seqloom import InputError
from seqloom.parallel.engine import Engine
from seqloom.training.validation import Validator

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def hang_up():
    """Set what SIGHUP does, as the shell that started the process would have."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, before)


@needs_posix
def test_a_hang_up_saves_and_stops(train, trained, hang_up, tmp_path):
    hang_up(lambda *_: pytest.fail("this would have ended the process"))
    with stop_at(3, signal.SIGHUP):
        train("word-lm", out=tmp_path)
    assert (tmp_path / "checkpoints/step-00000003").is_dir()
    assert_same_run(seqloom.resume(tmp_path), trained("word-lm"))


@needs_posix
def test_a_hang_up_that_is_ignored_stays_ignored(train, trained, hang_up):
    hang_up(signal.SIG_IGN)
    with signal_at(3, signal.SIGHUP):
        run = train("word-lm")
    assert_same_run(run, trained("word-lm"))


@pytest.mark.parametrize(
    "fate", ["closed", "unread", "hung up", pytest.param("full", marks=needs_full_device)]
)
@needs_posix
@pytest.mark.slow
def test_a_lost_standard_error_does_not_stop_training(fate, data, trained, tmp_path):
    command = [*SEQLOOM, "train", "word-lm", *arguments(tiny("word-lm", data)), "--out", tmp_path]
    reading_end, writing_end = os.openpty() if fate == "hung up" else os.pipe()
    os.close(reading_end)
    redirection = {"closed": "2>&-", "full": "2>/dev/full"}.get(fate, "")
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    done = subprocess.run([*shell, *command], stdout=subprocess.PIPE, stderr=writing_end)
    os.close(writing_end)
    assert done.returncode == 0
    assert b"perplexity" in done.stdout
    assert_same_run(tmp_path, trained("word-lm"))


@needs_full_device
def test_output_to_a_full_device_is_a_message(trained):
    with Path("/dev/full").open("w") as full:
        command = [*SEQLOOM, "score", trained("word-lm").path]
        done = subprocess.run(command, input=b"red fox\n", stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == b"error: cannot write the output: No space left on device\n"


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    "message",
    [
        "[enforce fail at alloc_cpu.cpp:114] data. DefaultCPUAllocator: not enough memory: "
        "you tried to allocate 4000000000 bytes.",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4000000000 bytes.",
        "MPS backend out of memory (MPS allocated: 17.79 GB, max allowed: 18.13 GB).",
        "Invalid buffer size: 20.00 GB",
    ],
    ids=["windows and aarch64", "x86-64", "mps", "one mps buffer"],
)
def test_every_platforms_words_for_out_of_memory_are_known(message, train, monkeypatch):
    monkeypatch.setattr(Engine, "backward", failing(RuntimeError(message)))
    with pytest.raises(InputError, match="out of memory in update 1.*train.accumulate=2"):
        train("word-lm")


def test_other_errors_are_not_taken_for_out_of_memory(train, monkeypatch):
    monkeypatch.setattr(Engine, "backward", failing(RuntimeError("shapes cannot be multiplied")))
    with pytest.raises(RuntimeError, match="shapes"):
        train("word-lm")


def test_accumulation_is_not_offered_for_a_single_example(train, monkeypatch):
    monkeypatch.setattr(Engine, "backward", failing(torch.OutOfMemoryError()))
    with pytest.raises(InputError, match="cannot be split further") as refusal:
        train("transformer", {"batch.size": 1})
    assert "accumulate" not in str(refusal.value)


def test_out_of_memory_in_validation_saves_and_its_remedy_works(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Validator, "evaluate", failing(torch.OutOfMemoryError()))
        with pytest.raises(InputError, match="evaluation at step 5.*resume .* batch.eval_size=1"):
            train("transformer", out=tmp_path / "stopped")
    resumed = seqloom.resume(tmp_path / "stopped", {"batch.eval_size": 1})
    assert events(resumed, "resume")[0]["step"] == 5
    assert_same_run(resumed, train("transformer", {"batch.eval_size": 1}))


def run_in_two_gigabytes(*words):
    """About five times what a tiny model's process takes."""
    import resource

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    done = subprocess.run([*SEQLOOM, *words], capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 0, done.stderr[-500:]


@needs_linux
def test_a_batch_size_beyond_the_data_takes_no_memory(data, tmp_path):
    settings = tiny("word-lm", data, {"batch.size": 10**6, "model.width": 128, "train.steps": 1})
    run_in_two_gigabytes("train", "word-lm", *arguments(settings), "--out", tmp_path)


@needs_linux
@pytest.mark.slow
def test_what_a_model_cuts_off_a_long_line_takes_little_memory(trained, tmp_path):
    line = write_lines(tmp_path / "line", ["[MASK] " + "a . " * 2_490_000])
    run_in_two_gigabytes("fill-mask", trained("bert").path, "--input", line)


def test_a_resume_may_change_how_it_evaluates(task, trained, tmp_path):
    changes = {"train.steps": 8, "batch.eval_size": 1}
    if task in ("transformer", "gnmt"):
        changes["train.label_smoothing"] = 0.3
    run = seqloom.resume(shutil.copytree(trained(task), tmp_path / "run"), changes)
    assert events(run, "final")[0]["step"] == 8


def test_an_extended_running_average_covers_the_end_of_the_new_budget(train):
    changes = {"train.final": "running-average", "train.average_epochs": 1, "train.steps": None}
    changes["schedule.name"] = "constant"
    short = train("word-lm", changes | {"train.epochs": 2})
    extended = seqloom.resume(short, {"train.epochs": 5})
    assert_same_run(extended, train("word-lm", changes | {"train.epochs": 5}))


USES_A_KERNEL = """
import torch
from seqloom.kernels.cpu.dropout import dropout

print(dropout(torch.ones(64), 0.5).max().item())
"""


@pytest.mark.slow
def test_the_kernels_cache_may_be_outdated_damaged_or_unwritable(tmp_path):
    def run(**environment):
        environment |= {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": ""}
        command = [sys.executable, "-c", USES_A_KERNEL]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert done.stdout == "2.0\n", done.stderr[-500:]

    without_caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(seqloom.__file__).parent, tmp_path / "seqloom", ignore=without_caches)
    cache = tmp_path / "seqloom/kernels/cpu/__pycache__"
    run()
    cached = list(cache.glob("*.nb?"))
    assert cached
    with (tmp_path / "seqloom/kernels/cpu/simd.py").open("a") as helpers:
        helpers.write("# as after a git pull\n")
    run()
    assert len(list(cache.glob("*.nb?"))) > len(cached), "it was not compiled anew"
    for file in cache.glob("*.nb?"):
        file.write_bytes(file.read_bytes()[:40])
    run()

    # Permissions do not stop root, but a file in a folder's place does.
    shutil.rmtree(cache)
    blocked = str(write_lines(cache, []))
    run(HOME=blocked, XDG_CACHE_HOME=blocked)


def test_training_needs_no_home_folder(train, trained, tmp_path, monkeypatch):
    wanted = trained("word-lm")
    monkeypatch.delenv("SEQLOOM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(write_lines(tmp_path / "home", [])))
    assert_same_run(train("word-lm"), wanted)
