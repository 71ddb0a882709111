"""No command loses what a file had."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer
from corpora import write_lines
from support import SEQLOOM, needs_posix

import seqloom
from seqloom import InputError
from seqloom.cli import app
from seqloom.formats.folders import find_files
from seqloom.formats.outputs import writing

MINE = b"corrected by hand\n"
PO = 'msgid "the fox"\nmsgstr ""\n'

# For each way to write: the task, the output, the command, and the inputs that it reads.
WRITERS = {
    "translate": (
        "gnmt",
        "out.txt",
        "translate RUN --input valid.en --glossary terms.tsv --output OUT",
        ["valid.en", "terms.tsv"],
    ),
    "fill": (
        "gnmt",
        "out.po",
        "translate RUN --input new.po --glossary terms.tsv --output OUT",
        ["terms.tsv"],
    ),
    "transcribe": (
        "ctc",
        "out.txt",
        "transcribe RUN valid.tsv --lm valid.txt --output OUT",
        ["valid.tsv", "valid.txt"],
    ),
    "subtitles": ("ctc", "out.srt", "transcribe RUN a.wav --format srt --output OUT", ["a.wav"]),
    "subtitles each": ("ctc", "a.srt", "transcribe RUN a.wav b.wav --format srt --output .", []),
    "align": ("ctc", "out.json", "align RUN --data pairs --output OUT", ["pairs/a.txt"]),
    "textgrids": ("ctc", "a.TextGrid", "align RUN --data pairs --format textgrid --output .", []),
    "classify": ("classify", "out.txt", "classify RUN --input valid.en --output OUT", ["valid.en"]),
    "new table": (
        "classify",
        "out.csv",
        "classify RUN --input valid.en --output OUT",
        ["valid.en"],
    ),
    "table": ("classify", "out.csv", "classify RUN --input new.csv --output OUT", []),
    "embed": ("bert", "out.npy", "embed RUN --input valid.en --output OUT", ["valid.en"]),
    "segment": ("char-lm", "out.svg", "segment RUN --input valid.en --plot OUT", ["valid.en"]),
    "forward": (
        "acoustic",
        "out.ark",
        "forward RUN --features scp:valid-kaldi/feats.scp --output ark:OUT",
        ["valid-kaldi/feats.scp", "valid-kaldi/feats.ark"],
    ),
    "index": (
        "acoustic",
        "out.scp",
        "forward RUN --features valid-kaldi --output ark,scp:other.ark,OUT",
        ["valid-kaldi/feats.scp"],
    ),
    "report": ("word-lm", "out.html", "report RUN --out OUT", ["RUN/metrics.jsonl"]),
}
FOLDER_WRITERS = {
    "export": "export RUN --to onnx --out OUT",
    "average": "average RUN --last 1 --out OUT",
    "train": "train RUN/config.toml --out OUT",
    "demo": "demo --out OUT",
}
LINKS = {"symbolic": Path.symlink_to, "hard": Path.hardlink_to}


@pytest.fixture
def work(data, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "work"))
    write_lines(Path("terms.tsv"), ["fox\tFUCHS"])
    Path("new.po").write_text(PO)
    write_lines(Path("new.csv"), ["id,text", "1,the fox"])
    Path("pairs").mkdir()
    shutil.copy("a.wav", "pairs")
    Path("pairs/a.txt").write_text("a")
    return Path.cwd()


@pytest.fixture
def command(work, trained, cli):
    """Run one of those commands, with a copy of its task's run."""

    def run(task, line, output, *more, status=0):
        if not Path("RUN").exists():
            shutil.copytree(trained(task), "RUN")
        return cli(*line.replace("OUT", str(output)).split(), *more, status=status)

    return run


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_every_command_that_writes_is_tried_here():
    tried = {line.split()[0] for _, _, line, _ in WRITERS.values()} | {*FOLDER_WRITERS, "download"}
    commands = typer.main.get_command(app).commands
    writers = {
        name
        for name, command in commands.items()
        for parameter in command.params
        if {"--out", "--output", "--plot", "--overwrite"} & set(parameter.opts)
    }
    assert writers == tried  # `download` needs the server of test_downloads.py


@pytest.mark.parametrize("name", WRITERS)
@needs_posix
def test_no_command_loses_what_a_file_had(name, command):
    task, output, line, inputs = WRITERS[name]
    output = Path(output)
    output.write_bytes(MINE)
    assert f"kept in {output}.bak" in command(task, line, output).err
    assert Path(f"{output}.bak").read_bytes() == MINE != (result := output.read_bytes())
    command(task, line, output)
    assert not Path(f"{output}.2.bak").exists(), "the same result needs no backup"

    output.write_bytes(b"again")
    command(task, line, output)
    assert Path(f"{output}.2.bak").read_bytes() == b"again"
    output.write_bytes(b"unwanted")
    command(task, line, output, "--overwrite")
    assert b"unwanted" not in contents().values()

    for kind, link in LINKS.items():
        Path(kind).write_bytes(kind.encode())
        output.unlink()
        link(output, kind)
        command(task, line, output)
        assert kind.encode() in contents().values()
        assert (output.read_bytes(), output.is_symlink()) == (result, kind == "symbolic")

    Path("unnamed").write_bytes(Path("c.wav").read_bytes())
    for precious in *inputs, "c.wav", "unnamed", *(["RUN/model/model.json"] if inputs else []):
        for link in LINKS.values():
            output.unlink()
            link(output, precious)
            before = contents()
            refusal = command(task, line, output, "--overwrite", status=2).err
            assert "is also an input" in refusal or "names a recording" in refusal
            assert contents() == before


@pytest.mark.parametrize("name", FOLDER_WRITERS)
@needs_posix
def test_a_folder_that_has_the_users_files_is_refused(name, command):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/notes.txt").write_bytes(MINE)
    Path("link").symlink_to("mine")
    for place in "mine", "link", "valid.en":
        before = {path: x for path, x in contents().items() if path.parts[0] != "RUN"}
        command("word-lm", FOLDER_WRITERS[name], place, status=2)
        assert before.items() <= contents().items()


def test_an_export_leaves_hidden_files_alone(command):
    hidden = [Path(x) for x in ("out/.seqloom", ".out.old", ".out.partial", "out/.gitignore")]
    Path("out").mkdir()
    for path in hidden:
        path.write_bytes(MINE)
    command("word-lm", FOLDER_WRITERS["export"], "out")
    assert Path("out/model.onnx").exists()
    assert all(path.read_bytes() == MINE for path in hidden)


@pytest.mark.parametrize(
    "line",
    [
        "transcribe RUN a.wav --output a.wav",
        "transcribe RUN --output a.wav b.wav",
        "transcribe RUN a.wav --format srt --output b.wav",
        "transcribe RUN a.wav --format srt --output valid.en",
        "transcribe RUN a.wav --output new.flac",
        "transcribe RUN missing.wav --output valid.en",
        "transcribe RUN missing.wav --output absent.txt",
        "transcribe RUN missing.wav valid.xx --format tsv --output valid.en",
        "align RUN --data missing.tsv --output valid.en",
    ],
)
def test_a_command_without_a_result_changes_nothing(line, command):
    command("ctc", "transcribe RUN a.wav", "")
    before = contents()
    command("ctc", line, "", status=2)
    assert contents() == before


def test_the_recordings_that_could_be_read_are_a_result(command):
    Path("t.txt").write_bytes(MINE)
    command("ctc", "transcribe RUN missing.wav a.wav --output t.txt", "", status=2)
    assert Path("t.txt").read_text().count("\n") == 2
    assert Path("t.txt.bak").read_bytes() == MINE


@needs_posix
@pytest.mark.slow
def test_what_the_shell_has_opened_is_added_to_and_never_read_back(work, trained):
    def translate(*words, **streams):
        words = [*SEQLOOM, "translate", trained("gnmt").path, *words]
        return subprocess.run(words, stderr=subprocess.PIPE, text=True, check=False, **streams)

    (log := Path("log")).write_bytes(MINE)
    with log.open("ab") as appended:
        assert not translate("--input=valid.en", "--output=/dev/stdout", stdout=appended).returncode
        assert "also an input" in translate("--input=log", stdout=appended).stderr
    with log.open("rb") as read:
        assert "also an input" in translate("--output=log", stdin=read).stderr
    assert log.read_bytes().startswith(MINE)
    assert log.read_bytes().count(b"\n") == 8
    assert not list(Path().glob("*.bak"))


@needs_posix
def test_a_pipe_or_a_descriptor_is_written_to_as_it_is(command):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    command("bert", WRITERS["embed"][2], "pipe")
    Path("read.npy").write_bytes(os.read(reader, 1 << 16))
    os.close(reader)
    assert (Path("pipe").is_fifo(), len(np.load("read.npy"))) == (True, 7)

    with Path("log").open("wb", buffering=0) as log:
        log.write(b"before ")
        with writing(f"/dev/fd/{log.fileno()}") as stream:
            stream.write(b"ours")
        log.write(b" after")
    assert Path("log").read_bytes() == b"before ours after"


@needs_posix
def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "out.txt").touch(0o600)
    with writing(path) as stream:
        stream.write(b"secret")
        assert {x.stat().st_mode & 0o777 for x in tmp_path.iterdir()} == {0o600}
    assert path.stat().st_mode & 0o777 == 0o600


def test_the_python_api_follows_the_same_rule(work, trained):
    acoustic, translator = (seqloom.load(trained(task)) for task in ("acoustic", "gnmt"))
    for name, write in {
        "out.ark": lambda **options: acoustic.forward("valid-kaldi", "ark:out.ark", **options),
        "out.po": lambda **options: translator.translate_file("new.po", "out.po", **options),
    }.items():
        for overwrite in True, False:
            Path(name).write_bytes(MINE)
            write(overwrite=overwrite)
            assert Path(f"{name}.bak").exists() != overwrite
    with pytest.raises(InputError, match="names a recording"):
        translator.translate_file("new.po", "a.wav")


def test_a_folder_is_read_without_its_backups(tmp_path):
    for name in "a.txt", "a.txt.bak", "a.txt.2.bak":
        (tmp_path / name).touch()
    assert find_files(str(tmp_path)) == find_files(f"{tmp_path}/a*") == [str(tmp_path / "a.txt")]
    assert len(find_files(f"{tmp_path}/*.bak")) == 2


def test_a_page_of_the_users_outlives_the_runs_examples(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/examples.html").write_bytes(MINE)
    run = train("word-lm", {"train.report": True}, tmp_path / "run")
    seqloom.resume(run, {"train.steps": 8})
    assert [path.read_bytes() for path in run.path.glob("*.bak")] == [MINE]
