"""The manual is true."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
from corpora import RATE, sentences, voiced, write_lines

from seqloom.formats.annotations.elan import elan_text, read_elan
from seqloom.formats.annotations.tiers import Cue, Tier

ROOT = Path(__file__).parents[2]
STAND_INS = {
    "corpus.txt": "train.txt",
    "texts": "train.txt",
    "other.txt": "valid.txt",
    "corpus.en": "train.en",
    "corpus.de": "train.xx",
    "new.en": "valid.en",
    "new.de": "valid.xx",
    "clips.tsv": "train.tsv",
    "tickets.tsv": "train-labels.tsv",
    "pairs.tsv": "train-pairs.tsv",
    "new.txt": "valid.en",
    "one.wav": "a.wav",
    "kaldi/train": "train-kaldi",
    "kaldi/test": "valid-kaldi",
}


@pytest.mark.parametrize(
    "page", ["language-models", "translation", "speech", "bert", "labels", "tagging", "vectors"]
)
def test_each_tasks_first_commands_run(page, data, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(data, tmp_path / "work"))
    for name, stand_in in STAND_INS.items():
        (shutil.copytree if Path(stand_in).is_dir() else shutil.copy)(stand_in, name)
    write_lines(Path("masked.txt"), ["the [MASK] runs"])
    block = re.search(r"```sh\n(.*?)```", (ROOT / f"docs/tasks/{page}.md").read_text(), re.DOTALL)[
        1
    ]
    block = re.sub(r" train.init_from=\S+ \\\n", "", block)  # that would download a model
    block = block.replace("train whisper", "train whisper train.init_from=whisper")
    for line in filter(
        None, re.sub(r"train.minutes=\d+", "train.steps=2 train.report=false", block).splitlines()
    ):
        program, *words = shlex.split(line)
        assert program == "seqloom"
        assert (
            cli(*words).out
            or Path("vectors.npy" if "embed" in words else "loglikes.ark").stat().st_size
        )


def test_the_tutorial_works_as_printed(data, tmp_path, monkeypatch, cli, capfd):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["tickets.csv", "later.csv"]):
        rows = (f"{x},{'fox' if 'fox' in x else 'other'}" for x in sentences(100, seed))
        write_lines(Path(name), ["Message,Category", *rows])
    write_lines(Path("new.txt"), ["How do I change my PIN?"])
    page = (ROOT / "docs/tutorial.md").read_text()
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    commands = commands.replace(
        " whisper", f" whisper train.init_from={(data / 'whisper').as_posix()}"
    )
    for name in "story", "new":
        soundfile.write(f"{name}.wav", voiced(30), RATE)
    cues = [Cue(n, n + 0.9, "abc"[n % 3]) for n in range(30)]
    Path("story.eaf").write_text(elan_text([Tier("tx", cues)], Path("story.wav")))
    printed = {}
    for line in re.sub(r"train.minutes=\d+", "train.steps=30", commands).splitlines():
        result = cli(*shlex.split(line)[1:])
        printed.setdefault(line.split()[1], result.out + result.err)
    assert "reading 'Message' as the text and 'Category' as the label" in printed["check"]
    assert " better than the commonest label: on the validation data" in printed["train"]
    assert printed["evaluate"].count("note: ") == 1
    assert read_elan("new.eaf")[0][0].name == "utterances"
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert capfd.readouterr().out == printed["classify"]


def test_the_reference_of_settings_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_settings.py"], text=True)
    assert made == (ROOT / "docs/settings.md").read_text(), "run make docs"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
