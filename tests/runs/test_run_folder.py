"""A run owns only what it wrote, and what it stored is checked when it is read."""

import errno
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from corpora import tiny
from support import arguments, assert_same_run, events, flip_a_bit, rewrite_checkpoint, stop_at

import seqloom
from seqloom import InputError

pytestmark = pytest.mark.quick


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def plant(folder, *names):
    """Write files of the user's, and return them with their contents."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"mine": "{name}"}}')
    return {folder / name: (folder / name).read_bytes() for name in names}


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
@pytest.mark.parametrize(
    "names",
    [
        ["assets/data.json", "assets/logo.png"],
        ["assets/data.json", "config.toml"],
        ["checkpoints/step-00000001/notes"],
        ["metrics.jsonl"],
        ["report.html"],
        ["outputs/valid.txt"],
        [".lock"],
    ],
    ids="+".join,
)
def test_a_folder_with_the_users_files_in_the_way_is_refused(names, flags, cli, data, tmp_path):
    mine = plant(tmp_path, *names)
    settings = arguments(tiny("word-lm", data))
    message = cli("train", "word-lm", *settings, "--out", tmp_path, *flags, status=2).err
    assert "choose another folder" in message
    assert contents(tmp_path) == mine


USERS_FILES = [
    "notes.txt",
    "model/README.md",
    "model/cards/en.md",
    "assets/logo.png",
    "checkpoints/step-00000002/why-this-one.txt",
    "checkpoints/step-best/state.json",
    "outputs/reviewed.txt",
    "outputs/test.txt",
    "snapshots/mine.safetensors",
    "tensorboard/events.out.tfevents.1.mine",
]


def test_the_users_files_outlive_an_extended_run(train):
    changes = {"train.steps": 2, "checkpoint.every": 1, "checkpoint.keep": 1}
    run = train("transformer", changes).path
    mine = plant(run, *USERS_FILES)
    seqloom.resume(run, {"train.steps": 5})
    assert mine.items() <= contents(run).items()
    assert not (run / "checkpoints/step-00000002/model.safetensors").exists()
    assert len(seqloom.load(run).translate(["red fox"])) == 1


def test_overwrite_replaces_the_run_and_nothing_else(train, trained, cli, data):
    run = train(
        "transformer",
        {"train.steps": 12, "checkpoint.every": 2, "train.report": True, "train.tensorboard": True},
    ).path
    mine = plant(run, *USERS_FILES)
    cli("train", "word-lm", *arguments(tiny("word-lm", data)), "--out", run, "--overwrite")
    assert_same_run(run, fresh := trained("word-lm").path)
    left = {path.relative_to(run) for path in contents(run).keys() - mine.keys()}
    assert left == {path.relative_to(fresh) for path in contents(fresh)}
    assert mine.items() <= contents(run).items()


def test_an_output_never_replaces_a_file_of_the_users(train, data):
    run = train("transformer").path
    mine = plant(run, "outputs/test.txt")
    with pytest.raises(InputError, match="test.txt is not this run's; move it away"):
        seqloom.resume(run, {"train.steps": 8, "data.test": data / "valid"})
    assert mine.items() <= contents(run).items()
    (run / "outputs/test.txt").unlink()
    assert seqloom.resume(run).test["loss"] > 0


def test_a_model_whose_checkpoints_were_deleted_is_not_trained_again(train):
    run = train("word-lm").path
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    with pytest.raises(InputError, match="has a model but no checkpoint"):
        seqloom.resume(run, {"train.steps": 9})
    assert contents(run) == before


def test_a_run_inside_its_data_folder_is_not_read_as_data(train, data, tmp_path):
    shutil.copy(data / "train.txt", tmp_path)
    run = train("word-lm", {"data.train": tmp_path, "data.valid": None}, tmp_path / "runs/first")
    assert seqloom.load(run).evaluate()["loss"] == pytest.approx(run.valid["loss"])


@pytest.mark.parametrize("fault", ["data.train", "train.init_from"])
def test_an_overwrite_that_is_refused_leaves_the_old_run(fault, train, data):
    run = train("word-lm").path
    before = contents(run)
    with pytest.raises(InputError, match="cannot read|would remove"):
        changes = {fault: run / "missing" if fault == "data.train" else run}
        seqloom.train("word-lm", run, tiny("word-lm", data, changes), overwrite=True)
    assert contents(run) == before


def test_a_refusal_before_the_first_update_leaves_nothing_behind(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    for _ in range(2):
        with pytest.raises(InputError, match="pip install"):
            train("word-lm", {"train.tensorboard": True}, tmp_path / "runs/first")
        assert not list(tmp_path.iterdir())


def test_the_working_folder_and_a_mount_point_can_be_written(train, cli, tmp_path, monkeypatch):
    """A mount point is a folder that cannot be renamed or replaced, so its inode must stay."""
    places = [tmp_path / name for name in ("run", "mean", "onnx")]
    for place in places:
        place.mkdir()
    inodes = [place.stat().st_ino for place in places]
    monkeypatch.chdir(places[0])
    train("word-lm", {"checkpoint.every": 3}, out=".")
    monkeypatch.chdir(places[1])
    cli("average", places[0], "--last", 2, "--out", ".")
    cli("export", places[1], "--to", "onnx", "--out", places[2])
    assert [place.stat().st_ino for place in places] == inodes
    assert any(places[2].glob("*.onnx"))


def test_a_file_system_that_cannot_flush_folders_works(train, trained, monkeypatch):
    wanted, fsync = trained("word-lm"), os.fsync

    def as_on_smb(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", as_on_smb)
    assert_same_run(train("word-lm"), wanted)


def test_a_report_cannot_be_written_over_a_folder(
    trained, cli, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    mine = plant(tmp_path, "pages/mine.html")
    run = shutil.copytree(trained("word-lm"), tmp_path_factory.mktemp("own") / "run")
    for place in ".", "pages":
        assert "cannot write" in cli("report", run, "--out", place, status=2).err
    assert contents(tmp_path) == mine


def test_a_flipped_bit_in_a_model_folder_is_named(task, trained, tmp_path):
    for file in (trained(task).path / "model").iterdir():
        folder = shutil.copytree(file.parent, tmp_path / file.name)
        flip_a_bit(folder / file.name)
        with pytest.raises(InputError, match=file.name):
            seqloom.load(folder)


def test_a_flipped_bit_in_the_assets_is_named(train):
    run = train("word-lm").path
    flip_a_bit(run / "assets/vocab.json")
    with pytest.raises(InputError, match="vocab.json is damaged"):
        seqloom.resume(run, {"train.steps": 9})


def test_a_changed_digit_in_a_checkpoints_record_falls_back(train, caplog):
    constant = {"schedule.name": "constant", "checkpoint.every": 2}
    run = train("word-lm", constant | {"train.steps": 6}).path
    record = run / "checkpoints/step-00000006/state.json"
    record.write_text(record.read_text().replace('"updates": 6', '"updates": 7'))
    resumed = seqloom.resume(run, {"train.steps": 7})
    assert events(resumed, "resume")[0]["step"] == 4
    assert "state.json is not as it was written" in caplog.text
    assert_same_run(resumed, train("word-lm", constant))


@pytest.mark.parametrize("lost", ["one moment", "one weight", "all"])
def test_a_checkpoint_that_lacks_optimiser_state_is_refused(lost, task, trained, tmp_path):
    def drop(_, tensors):
        first = next(key for key, x in tensors["optimizer"].items() if x.dim())
        prefix = {"one moment": first, "one weight": first.rpartition("/")[0], "all": ""}[lost]
        kept = {key: x for key, x in tensors["optimizer"].items() if not key.startswith(prefix)}
        tensors["optimizer"] = kept

    rewrite_checkpoint(run := shutil.copytree(trained(task), tmp_path / "run"), drop)
    with pytest.raises(InputError, match="step-00000007.*optimiser"):
        seqloom.resume(run, {"train.steps": 9})


def test_a_flipped_bit_in_a_snapshot_is_named(train, cli, tmp_path):
    run = train("word-lm", {"checkpoint.snapshots": 3, "train.validate_every": 2}).path
    flip_a_bit(snapshot := max(run.glob("snapshots/*[0-6].safetensors")))
    message = cli("average", run, "--last", 3, "--out", tmp_path / "mean", status=2).err
    assert f"{snapshot.name} is damaged" in message


def test_a_model_that_was_changed_on_purpose_opens_without_its_checksums(trained, tmp_path):
    folder = shutil.copytree(trained("word-lm").path / "model", tmp_path / "model")
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(vocabulary.read_text().replace('"fox"', '"cat"'))
    with pytest.raises(InputError, match="delete checksums.json"):
        seqloom.load(folder)
    (folder / "checksums.json").unlink()
    assert seqloom.load(folder).score(["cat"]) == seqloom.load(trained("word-lm")).score(["fox"])


def test_an_extended_run_that_stopped_answers_with_its_newest_checkpoint(train, cli, tmp_path):
    changes = {"schedule.name": "constant", "train.final": "last", "decode.cache": False}
    run = train("word-lm", changes | {"train.steps": 4}).path
    with stop_at(8):
        seqloom.resume(run, {"train.steps": 20})
    eight = train("word-lm", changes | {"train.steps": 8}).path
    assert seqloom.load(run).score(["red fox"]) == seqloom.load(eight).score(["red fox"])

    tuned = [train("word-lm", {"train.init_from": origin}) for origin in (run, eight)]
    assert_same_run(*tuned)
    for name, origin in ("a", run), ("b", eight):
        cli("export", origin, "--to", "onnx", "--out", tmp_path / name)
    assert list(contents(tmp_path / "a").values()) == list(contents(tmp_path / "b").values())
