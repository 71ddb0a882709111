"""Runs and models that a release stored open whole in this one."""

import json
import shutil
from pathlib import Path

import pytest
from corpora import tiny
from stored_runs import FIXTURES, SET_UPS, fit_tagger, resumed_figures
from support import events, rewrite_checkpoint

import seqloom

STORED = [
    (folder.name, name)
    for folder in sorted(FIXTURES.glob("format-*"))
    for name in SET_UPS
    if (folder / name).is_dir()
]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Copy a stored run and its data into the working folder."""

    def copy(version, name):
        for folder in "data", name:
            shutil.copytree(FIXTURES / version / folder, tmp_path / folder)
        monkeypatch.chdir(tmp_path)

    return copy


def assert_resumes_as_its_release_did(name):
    expected = json.loads(Path(name, "resumed.json").read_text())
    for kind, figures in resumed_figures(name).items():
        # Layer normalisation makes this tiny recurrence chaotic. Over the one long stream of its
        # validation, weights that two CPUs leave 1e-12 apart give losses that are 1e-3 apart.
        tolerance = 5e-3 if (name, kind) == ("char-lm-normed", "losses") else 1e-5
        assert figures == pytest.approx(expected[kind], rel=tolerance, abs=1e-5), kind


@pytest.mark.parametrize(("version", "name"), STORED)
def test_a_stored_run_answers_and_resumes_as_it_did(version, name, stored):
    stored(version, name)
    task, changes = SET_UPS[name]
    valid = tiny(task, "data", changes).get("data.valid")
    metrics = seqloom.load(f"{name}/model" if valid else name).evaluate(valid)
    assert metrics["loss"] == pytest.approx(events(name, "final")[0]["loss"], rel=1e-4)
    assert_resumes_as_its_release_did(name)


@pytest.mark.parametrize("version", [run.parent.name for run in sorted(FIXTURES.glob("*/fit"))])
def test_a_stored_run_of_fit_resumes_as_it_did(version, stored):
    stored(version, "fit")
    expected = json.loads(Path("fit/resumed.json").read_text())
    assert fit_tagger("fit", steps=6) == pytest.approx(expected, rel=1e-5)


def test_the_users_files_outlive_a_run_that_has_no_checksums(stored):
    stored("format-1", "transformer")
    Path("transformer/model/vocab.json").write_text("mine")
    seqloom.resume("transformer", {"train.steps": 4})
    seqloom.train("gnmt", "transformer", tiny("gnmt", "data"), overwrite=True)
    assert Path("transformer/model/vocab.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("part", "key", "other"),
    [
        ("optimizer", "encoder.layers.1.attention.norm.bias/exp_avg", None),
        (
            "optimizer",
            "encoder.layers.0.attention.qkv.weight/exp_avg",
            "encoder.layers.1.attention.qkv.weight/exp_avg",
        ),
        ("optimizer", "encoder.norm.weight/exp_avg_sq", "decoder.norm.weight/exp_avg_sq"),
        (
            "model",
            "decoder.layers.0.cross_attention.query.weight",
            "decoder.layers.1.cross_attention.query.weight",
        ),
    ],
)
def test_that_check_notices_one_tensor_zeroed_or_two_swapped(part, key, other, stored):
    def damage(_, parts):
        tensors = parts[part]
        if other:
            tensors[key], tensors[other] = tensors[other], tensors[key]
        else:
            tensors[key].zero_()

    stored("format-1", "transformer")
    rewrite_checkpoint("transformer", damage)
    with pytest.raises((AssertionError, seqloom.InputError)):
        assert_resumes_as_its_release_did("transformer")


def test_that_check_passes_a_checkpoint_that_was_rewritten_unchanged(stored):
    stored("format-1", "transformer")
    rewrite_checkpoint("transformer", lambda *_: None)
    assert_resumes_as_its_release_did("transformer")
