"""Nothing is lost: kills, signals, damage, full disks and divergence."""

import errno
import json
import shutil
import signal
from functools import partial

import pytest
import safetensors.torch
import torch
from corpora import tiny
from support import (
    SEQLOOM,
    arguments,
    assert_same_run,
    events,
    launch,
    needs_posix,
    opened,
    wait_for,
    weights,
)

import seqloom
from seqloom import InputError
from seqloom.parallel.engine import Engine
from seqloom.training.gradients import Gradients

LONG = {"train.steps": 300, "checkpoint.every": 5}
CONSTANT = {"schedule.name": "constant", "checkpoint.every": 2}


def has_reached(run, step):
    return any(path.name >= f"step-{step:08}" for path in run.glob("checkpoints/step-*"))


@needs_posix
def test_killed_and_stopped_runs_end_with_the_same_weights(data, train, tmp_path):
    run = tmp_path / "stopped"
    words = ["train", "word-lm", *arguments(tiny("word-lm", data, LONG)), "--out", run]
    for step, stop in (10, signal.SIGKILL), (40, signal.SIGTERM), (70, signal.SIGINT):
        with launch(*SEQLOOM, *words) as process:
            wait_for(partial(has_reached, run, step), process)
            process.send_signal(signal.SIGSTOP)
            for second in (lambda: seqloom.resume(run), lambda: train("word-lm", out=run)):
                with pytest.raises(InputError, match="in use"):
                    second()
            process.send_signal(stop)
            process.send_signal(signal.SIGCONT)
            message = process.stderr.read()
        if stop != signal.SIGKILL:
            assert process.returncode == 128 + stop
            assert "seqloom resume" in message
            assert (
                max(run.glob("checkpoints/step-*")).name
                == f"step-{events(run, 'train')[-1]['step']:08}"
            )
        words = ["resume", run]
    assert_same_run(seqloom.resume(run), train("word-lm", LONG))


def test_a_finished_run_can_be_extended_to_the_same_bits(train):
    changes = CONSTANT | {
        "schedule.name": "plateau",
        "schedule.margin": 1,
        "train.validate_every": 2,
    }
    short = train("word-lm", changes | {"train.steps": 3})
    with pytest.raises(InputError, match="used 3 of its 3 steps; raise train.steps"):
        seqloom.resume(short)
    assert_same_run(seqloom.resume(short, {"train.steps": 7}), train("word-lm", changes))


@pytest.mark.parametrize("damage", ["cut", "missing", "flipped", "record", "unfinished"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, train, caplog):
    run = train("word-lm", CONSTANT | {"train.steps": 6}).path
    newest = run / "checkpoints/step-00000006"
    content = (file := newest / "optimizer.safetensors").read_bytes()
    {
        "cut": lambda: file.write_bytes(content[:100]),
        "missing": file.unlink,
        "flipped": lambda: file.write_bytes(content[:-1] + bytes([content[-1] ^ 1])),
        "record": lambda: (newest / "state.json").write_text("{"),
        "unfinished": lambda: newest.rename(newest.with_name(f".{newest.name}.partial")),
    }[damage]()
    resumed = seqloom.resume(run, {"train.steps": 7})
    assert events(resumed, "resume")[0]["step"] == 4
    assert ("damaged checkpoint" in caplog.text) == (damage != "unfinished")
    assert_same_run(resumed, train("word-lm", CONSTANT))
    assert not list(run.glob("checkpoints/.*"))


def test_a_run_with_no_checkpoint_starts_again(trained, tmp_path):
    run = shutil.copytree(trained("word-lm"), tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "model")
    assert_same_run(seqloom.resume(run), trained("word-lm"))


def test_a_full_disk_leaves_the_earlier_checkpoint(train, tmp_path, monkeypatch):
    write = safetensors.torch.save_file

    def full(tensors, path, metadata):
        if "step-00000004" in str(path) and path.name == "optimizer.safetensors":
            path.write_bytes(b"ten bytes.")
            raise safetensors.SafetensorError(f"I/O error: it is full (os error {errno.ENOSPC})")
        return write(tensors, path, metadata)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", full)
        with pytest.raises(InputError, match="step-00000004: No space left"):
            train("word-lm", CONSTANT, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    assert_same_run(seqloom.resume(tmp_path / "run"), train("word-lm", CONSTANT))


def test_folders_that_cannot_or_must_not_be_written_are_refused(train, trained, tmp_path):
    (tmp_path / "model").write_text("mine")
    for out, message in (
        (tmp_path / "model/run", "cannot write"),
        (tmp_path, "would be overwritten"),
        (trained("word-lm").path, "already holds a run"),
    ):
        with pytest.raises(InputError, match=message):
            train("word-lm", out=out)
    assert (tmp_path / "model").read_text() == "mine"


def test_a_refused_start_leaves_the_folder_usable(train, tmp_path):
    with pytest.raises(InputError, match="missing.txt"):
        train("word-lm", {"data.test": tmp_path / "missing.txt"}, tmp_path / "run")
    assert train("word-lm", out=tmp_path / "run").valid["tokens"] > 0


def test_out_of_memory_stops_resumably_and_names_the_setting(train, tmp_path, monkeypatch):
    backward = Engine.backward

    def hungry(self, objective, micro_batches, key):
        if key[-1] == 3:
            raise torch.OutOfMemoryError
        return backward(self, objective, micro_batches, key)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "backward", hungry)
        with pytest.raises(InputError, match="train.accumulate=2"):
            train("word-lm", out=tmp_path / "run")
    resumed = seqloom.resume(tmp_path / "run")
    assert events(resumed, "resume")[0]["step"] == 3
    assert_same_run(resumed, train("word-lm"))


@pytest.fixture
def poison(monkeypatch):
    """Make the weights NaN in the third update."""
    collect, calls = Gradients.collect, []

    def poisoned(self, per_lane, *rest, **options):
        calls.append(None)
        if len(calls) == 3:
            next(iter(per_lane[0].values())).fill_(torch.nan)
        return collect(self, per_lane, *rest, **options)

    monkeypatch.setattr(Gradients, "collect", poisoned)


@pytest.mark.parametrize("every", [1, 100])
def test_weights_that_are_not_finite_are_never_saved(task, every, train, tmp_path, poison):
    with pytest.raises(InputError, match="not finite.*optimizer.lr"):
        train(task, {"checkpoint.every": 2, "train.log_every": every}, tmp_path / "run")
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000002"]
    assert not (tmp_path / "run/model").exists()
    assert "NaN" not in (tmp_path / "run/metrics.jsonl").read_text()


def test_the_reverting_schedule_recovers_from_nan(task, train, poison):
    run = train(task, {"schedule.name": "revert", "train.validate_every": 3})
    assert events(run, "revert")[0]["step"] == 3
    assert all(weight.isfinite().all() for weight in weights(run).values())


@pytest.mark.parametrize("file", ["model/model.json", "checkpoints/step-00000007/state.json"])
def test_a_newer_format_is_refused(file, trained, tmp_path):
    run = shutil.copytree(trained("word-lm"), tmp_path / "run")
    (run / file).write_text(json.dumps(json.loads((run / file).read_text()) | {"format": 99}))
    with pytest.raises(InputError, match="format version 99.*newer seqloom"):
        seqloom.load(run) if "model" in file else seqloom.resume(run, {"train.steps": 9})


def test_a_damaged_model_folder_is_named(task, trained, tmp_path):
    for name in [path.name for path in (trained(task).path / "model").iterdir()]:
        folder = shutil.copytree(trained(task).path / "model", tmp_path / name)
        (folder / name).write_bytes((folder / name).read_bytes()[:30])
        with pytest.raises(InputError, match=name):
            seqloom.load(folder)


@needs_posix
def test_a_model_folder_cannot_point_outside_itself(trained, data, tmp_path):
    folder = shutil.copytree(trained("acoustic").path / "model", tmp_path / "model")
    record = json.loads((folder / "model.json").read_text())
    record["settings"] |= {
        "data.allow_commands": True,
        "data.train": str(data),
        "data.test": str(data / "valid-kaldi"),
    }
    (folder / "model.json").write_text(json.dumps(record))
    (folder / "checksums.json").unlink()
    model, bundle = opened(folder)
    assert not bundle.settings.data.allow_commands
    with pytest.raises(InputError, match="names no data"):
        model.evaluate()
    (folder / "features.json").symlink_to(
        (folder / "features.json").rename(tmp_path / "outside.json")
    )
    with pytest.raises(InputError, match="leaves the model folder"):
        seqloom.load(folder)


def test_a_resume_refuses_to_change_the_model_or_the_plan(trained):
    with pytest.raises(InputError, match="model.width, batch.size cannot change"):
        seqloom.resume(trained("word-lm"), {"model.width": 8, "batch.size": 2})
