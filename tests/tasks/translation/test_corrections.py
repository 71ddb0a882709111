"""Fine-tuning on a few corrections."""

import shutil

import pytest
from corpora import sentences, write_lines
from support import assert_same_run, stop_at

import seqloom

SHAPE = {
    "model.layers": 1,
    "model.width": 48,
    "model.heads": 2,
    "model.ffn": 96,
    "model.dropout": 0,
}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    for name, lines in ("train", sentences(600, 1)), ("valid", sentences(30, 2)):
        write_lines(folder / f"{name}.tsv", ["en\txx", *(f"{x}\t{x.upper()}" for x in lines)])
    files = {f"data.{name}": folder / f"{name}.tsv" for name in ("train", "valid")}
    given = {"train.epochs": 8, "batch.size": 32, "vocab.size": 100, "decode.alpha": 1}
    return seqloom.train("transformer", folder / "run", files | SHAPE | given)


@pytest.fixture
def corrections(tmp_path):
    pairs = {x: f"{x.upper()} TREE" for x in sentences(8, 3) if len(x.split()) > 3}
    write_lines(tmp_path / "new.tsv", ["en\txx", *map("\t".join, pairs.items())])
    return pairs


def test_they_are_learned_and_the_rest_is_kept(earlier, corrections, tmp_path):
    given = {"data.train": tmp_path / "new.tsv", "train.init_from": earlier.path}
    run = seqloom.train("transformer", tmp_path / "run", given)
    assert seqloom.load(run).translate(corrections) == list(corrections.values())
    assert run.valid["corrected"] == 1
    assert run.valid["bleu"] > earlier.valid["bleu"] - 10 > 50
    assert not (run.path / "model/rehearsal.json").exists()  # it has the earlier data's text


def test_a_resume_needs_no_earlier_run(earlier, corrections, tmp_path):
    start = shutil.copytree(earlier.path, tmp_path / "start")
    given = {"data.train": tmp_path / "new.tsv", "train.init_from": start, "train.steps": 5}
    whole = seqloom.train("transformer", tmp_path / "whole", given)
    with stop_at(3):
        seqloom.train("transformer", tmp_path / "stopped", given)
    shutil.rmtree(start)
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)
