"""What Linux alone has, shown by taking it away or by behaving as Windows or macOS does."""

import errno
import io
import os
import platform
import signal
import stat
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from corpora import write_lines
from support import assert_same_run, events, needs_linux, needs_posix, stop_at

import seqloom
from seqloom import InputError, files, terminal
from seqloom import cli as commands
from seqloom.data.cache import cached
from seqloom.files import digest
from seqloom.formats import folders
from seqloom.formats.kaldi import archives, locations
from seqloom.formats.kaldi.locations import Locator
from seqloom.formats.outputs import check_output
from seqloom.parallel import machine
from seqloom.runs.checkpoints import snapshots_of, write_checkpoint, write_snapshot
from seqloom.runs.folder import RunFolder, by_step
from seqloom.terminal import noting_signals


@pytest.fixture
def on_windows(monkeypatch):
    """Tell one module that this is Windows. `pathlib` would fail if it were told too."""

    def tell(module, **more):
        changes = {"name": "nt", "sep": "\\"} | more
        monkeypatch.setattr(module, "os", SimpleNamespace(**vars(os) | changes))

    return tell


def denied(path):
    return PermissionError(errno.EACCES, "Access is denied", str(path))


def located(path, dir_fd=None):
    folder = Path() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}")
    return (folder / path).resolve()


@pytest.fixture
def windows_files(monkeypatch, on_windows):
    """Keep Windows' rules for files. Return the paths that were refused for being in use."""
    refused = []
    rename, unlink = os.rename, os.unlink

    def refuse_if_in_use(path):
        lines = Path("/proc/self/maps").read_text().splitlines()
        held = {line.split(maxsplit=5)[-1] for line in lines}
        held |= {file.path for file in psutil.Process().open_files()}
        if any(f"{name}/".startswith(f"{path}/") for name in held):
            refused.append(path)
            raise denied(path)

    def is_read_only(path):
        return path.exists() and not path.stat().st_mode & stat.S_IWRITE

    def replace(source, target):
        refuse_if_in_use(located(source))
        refuse_if_in_use(located(target))
        if Path(target).is_dir():
            raise denied(target)
        rename(source, target)

    def rename_to_new(source, target):
        if Path(target).exists():
            raise FileExistsError(errno.EEXIST, "That file already exists", str(target))
        replace(source, target)

    def delete(path, *, dir_fd=None):
        place = located(path, dir_fd)
        if place.suffix != ".lock":  # `filelock` has other code for Windows
            refuse_if_in_use(place)
        if is_read_only(place):
            raise denied(path)
        unlink(path, dir_fd=dir_fd)

    def open_to_flush(path, flags):
        assert flags & os.O_RDWR, "Windows cannot flush what is open only for reading"
        if path.is_dir() or is_read_only(path):
            raise denied(path)
        return os.open(path, flags)

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "rename", rename_to_new)
    monkeypatch.setattr(os, "unlink", delete)
    on_windows(files, open=open_to_flush)
    return refused


def test_training_needs_nothing_that_only_linux_has(train, trained, monkeypatch, tmp_path):
    wanted = trained("word-lm")
    for module, name in (os, "sched_getaffinity"), (signal, "SIGHUP"), (psutil, "RLIMIT_AS"):
        monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path / "nothing")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    machine.keep_freed_memory.__wrapped__()
    assert machine._quota_of_cores.__wrapped__() >= os.cpu_count()
    assert machine.usable_threads() == 1
    assert machine.memory_of(torch.device("cpu")) == psutil.virtual_memory().total
    assert_same_run(train("word-lm"), wanted)


@needs_posix
def test_ctrl_break_is_a_signal_to_stop(monkeypatch):
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGWINCH, raising=False)  # a harmless stand-in
    with noting_signals() as received:
        signal.raise_signal(signal.SIGBREAK)
    assert received == [signal.SIGBREAK]


@needs_linux
def test_a_run_never_moves_or_deletes_what_it_has_open(windows_files, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path / "cache"))
    run = RunFolder(tmp_path / "run")
    changes = {"schedule.name": "constant", "checkpoint.every": 2, "checkpoint.keep": 1}
    with stop_at(3):
        train("word-lm", changes, run.path)
    unfinished = seqloom.load(run.path)
    finished = seqloom.load(seqloom.resume(run.path))
    seqloom.resume(run.path, {"train.steps": 9})
    assert not windows_files
    assert [event["step"] for event in events(run.path, "final")][-1] == 9
    assert list(by_step(run.checkpoints)) == [9]
    assert unfinished.score(["red fox"]) != finished.score(["red fox"])


@needs_linux
def test_old_weights_that_are_being_read_go_the_next_time(windows_files, tmp_path):
    run = RunFolder(tmp_path)

    def save(step):
        weights = {"weight": torch.ones(2)}
        write_checkpoint(run, step, {}, {"model": weights}, keep=1)
        write_snapshot(run, step, weights, keep=1)
        return list(by_step(run.checkpoints)), list(snapshots_of(run))

    save(1)
    checkpoint = by_step(run.checkpoints)[1] / "model.safetensors"
    with checkpoint.open("rb"), snapshots_of(run)[1].open("rb"):
        assert save(2) == ([1, 2], [1, 2])
    assert save(3) == ([3], [3])


@needs_linux
def test_a_cache_entry_that_is_mapped_stays_whole(windows_files, tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path))
    monkeypatch.setenv("SEQLOOM_CACHE_GB", "0")

    def entry(key):
        return cached(key, lambda folder: (folder / "ids").write_bytes(bytes(100)))

    first = entry("a")
    mapped = np.memmap(first / "ids", mode="r")
    second = entry("b")
    assert entry("a") == first
    del mapped
    entry("c")
    assert not first.exists()
    assert not second.exists()


@needs_linux
def test_a_users_read_only_file_does_not_stop_a_folder_being_replaced(windows_files, tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_lines(folder / "notes", ["mine"]).chmod(0o444)
    for text in "first", "second":
        with files.replacing_folder(folder, ["weights"]) as partial:
            write_lines(partial / "weights", [text])
    assert [path.read_text() for path in sorted(folder.iterdir())] == ["mine\n", "second\n"]
    assert stat.S_IMODE((folder / "notes").stat().st_mode) == 0o444
    assert list(tmp_path.iterdir()) == [folder]


def test_a_run_is_stored_in_the_same_bytes(train, trained, monkeypatch):
    wanted, open_path = trained("word-lm"), Path.open

    def with_defaults(path, mode="r", buffering=-1, encoding=None, errors=None, newline=None):
        if "b" not in mode:
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = "\r\n" if newline is None and "r" not in mode else newline
        return open_path(path, mode, buffering, encoding, errors, newline)

    monkeypatch.setattr(Path, "open", with_defaults)
    found = train("word-lm")
    for name in "checksums.json", "model.json", "vocab.json":
        assert Path(found, "model", name).read_bytes() == Path(wanted, "model", name).read_bytes()
    assert b"\r" not in Path(found, "metrics.jsonl").read_bytes()


def test_output_is_utf_8_with_line_feeds_whatever_the_code_page(monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\r\n")
    err = io.TextIOWrapper(io.BytesIO(), "cp1252", "backslashreplace")

    def command(*_, **__):
        print("狐")
        raise InputError("no 狐")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        patch.setattr(commands, "app", command)
        commands.main([])
    assert out.buffer.getvalue() == "狐\n".encode()
    assert err.buffer.getvalue().strip() == rb"error: no \u72d0"


def test_a_broken_pipe_is_no_error_as_windows_reports_it(on_windows, cli, monkeypatch):
    def command(*_, **__):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(commands, "app", command)
    on_windows(commands)
    assert not cli(status=1).err


def test_printed_commands_are_quoted_for_windows(on_windows, train, trained):
    run = trained("word-lm").path
    on_windows(terminal)
    assert terminal.command_line(r"runs\a", r"my runs\a", "a&b") == r'runs\a "my runs\a" a^&b'
    with pytest.raises(InputError, match="already holds a run") as refusal:
        train("word-lm", out=run)
    assert f"`{terminal.command_line('seqloom', 'resume', run)}`" in str(refusal.value)


@needs_posix
def test_files_are_read_in_one_order_whatever_separates_folders(on_windows, tmp_path):
    paths = [str(write_lines(tmp_path / name, [])) for name in (r"part\b.txt", "part2.txt")]
    on_windows(folders)
    assert folders.paths_under(str(tmp_path))[-2:] == paths


def test_a_file_that_a_command_names_with_backslashes_is_followed(
    on_windows, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "audio").mkdir()
    on_windows(locations)
    command = Locator(True, "utf-8").find(r"sox audio\a.wav -t wav - |", None, "here", defer=True)
    digests = set()
    for content in "old", "new":
        write_lines(tmp_path / "audio/a.wav", [content])
        digests.add(command.digest(digest))
    assert len(digests) == 2


@needs_linux
def test_an_input_is_known_by_its_name_in_another_case(tmp_path):
    source = write_lines(tmp_path / "a.ark", [])
    check_output(tmp_path / "A.ark", [source])
    (tmp_path / "A.ark").hardlink_to(source)  # one file by two names, as on macOS
    with pytest.raises(InputError, match="is also an input"):
        check_output(tmp_path / "A.ark", [source])


@needs_posix
def test_a_drive_letter_is_neither_a_specifier_nor_an_offset(tmp_path):
    (tmp_path / "C:").mkdir()
    write_lines(tmp_path / "C:/a.ark", ["u 5 6"])
    index = write_lines(tmp_path / "a.scp", [r"u C:\a.ark:2"])
    entry = archives.index_table(str(index), archives.read_labels, Locator(False, "utf-8"))["u"]
    assert entry.read().tolist() == [5, 6]
    assert archives.location_of(r"C:\a.ark") == archives.location_of(r"ark:C:\a.ark") == r"C:\a.ark"
