"""Runs and models that a release stored open whole in this one."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import regex
from corpora import tiny
from stored_runs import FIXTURES, SET_UPS, fit_tagger, resumed_figures
from support import events, opened, rewrite_checkpoint

import seqloom
from seqloom.api.training import average
from seqloom.data import records
from seqloom.stored import StoredRun
from seqloom.tasks.speech.recognition import corpus as ctc_corpus
from seqloom.tasks.translation.corpus.files import AlignedFiles
from seqloom.tasks.translation.text import span_rules

pytestmark = pytest.mark.quick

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


@pytest.mark.parametrize(("version", "name"), [x for x in STORED if "held-out" in x[1]])
def test_opening_changes_nothing_and_a_resume_writes_out_what_was_held_out(
    version, name, stored, caplog
):
    stored(version, name)
    before = contents(name)
    tokens = seqloom.load(name).evaluate(None)["tokens"]
    assert contents(name) == before
    seqloom.resume(name, {"train.steps": 4})
    assert json.loads(Path(name, "assets/held-out.json").read_text())["items"]
    assert seqloom.load(name).evaluate(None)["tokens"] == tokens
    assert "other examples" not in caplog.text


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["transformer", "ctc"])
def test_an_unfinished_run_of_format_1_opens_and_is_averaged(name, stored):
    stored("format-1", name)
    valid = tiny(name, "data")["data.valid"]
    wanted = seqloom.load(name).evaluate(valid)["loss"]
    shutil.rmtree(f"{name}/model")
    average(name, 1, "mean")
    for model in name, "mean":
        assert seqloom.load(model).evaluate(valid)["loss"] == pytest.approx(wanted, rel=0.2)


def test_a_run_whose_folder_of_data_had_a_backup_goes_on_without_it(stored, caplog):
    stored("format-2", "word-lm-backup")
    tokens = events("word-lm-backup", "final")[0]["tokens"]
    run = seqloom.resume("word-lm-backup", {"train.steps": 5})
    assert "is now read as other examples" in caplog.text
    assert 0 < run.valid["tokens"] <= tokens


@pytest.mark.parametrize("change", ["skips a line", "respells"])
def test_a_corrected_reader_is_named_and_what_was_held_out_stays_out(
    change, train, monkeypatch, tmp_path, caplog
):
    def lines_of(run):
        bundle = opened(run)[1]
        datasets = bundle.builder.read_training(bundle.assets)
        return [{x.examples.name(i) for i in range(len(x.examples.items))} for x in datasets]

    def corrected(part):
        for line, (source, target) in read(part):
            if change == "respells":
                yield line, (source.replace("o", "a") + " a", target)
            elif line != skipped:
                yield line, (source, target)

    run = train("transformer", {"data.valid": None})
    training, held_out = lines_of(run)
    skipped, read = min(int(name.rpartition(" ")[2]) for name in training), AlignedFiles.read
    monkeypatch.setattr(AlignedFiles, "read", corrected)
    monkeypatch.setenv("SEQLOOM_CACHE", str(tmp_path / "another release's cache"))
    for steps, notes in (9, True), (11, False):
        caplog.clear()
        seqloom.resume(run, {"train.steps": steps})
        assert ("is now read as other examples" in caplog.text) == notes
        assert lines_of(run)[1] == held_out
        assert lines_of(run)[0] <= training


@pytest.mark.parametrize("version", ["format-1", "format-2", "format-3"])
def test_a_model_keeps_its_own_rules_for_text(version, stored, monkeypatch):
    monkeypatch.setattr(span_rules, "_PATTERNS", {})
    monkeypatch.setattr(ctc_corpus, "normalisation_for", None)
    stored(version, "transformer")
    assert "%s" in regex.findall(
        opened("transformer")[1].assets.rules.patterns["placeholders"], "%s"
    )
    normalise = opened(FIXTURES / version / "ctc/model")[1].assets.normalisation
    assert normalise("İt’s — 'HERE'!") == "it's here"


@pytest.mark.parametrize("pattern", ["(", "(a{9999}){9999}", 7, r"(?:\w|\w\w|\w\w\w)+\d\b"])
def test_a_faulty_pattern_in_a_model_is_named(pattern, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_SECONDS", 0.05)
    model = shutil.copytree(trained("transformer").path / "model", tmp_path / "model")
    (model / "checksums.json").unlink()
    patterns = json.loads((model / "spans.json").read_text())["patterns"] | {"code": pattern}
    (model / "spans.json").write_text(json.dumps({"patterns": patterns, "hint": ""}))
    with pytest.raises(seqloom.InputError, match="spans.json"):
        seqloom.load(model).translate(["a" * 200])


@pytest.mark.parametrize("name", ["transformer-held-out", "ctc-held-out"])
def test_a_later_format_would_leave_what_format_3_stored_as_it_is(name, stored, monkeypatch):
    stored("format-3", name)
    wanted = seqloom.load(name).evaluate(None)
    for module in [x for name, x in sys.modules.items() if name.startswith("seqloom.")]:
        if hasattr(module, "FORMAT"):
            monkeypatch.setattr(module, "FORMAT", 4)
    assert StoredRun(name).assets_folder() == Path(name, "assets")
    assert seqloom.load(name).evaluate(None) == wanted


@pytest.mark.parametrize("name", ["word-lm-jsonl", "ctc-kaldi"])
def test_data_that_format_1_read_in_another_way_gives_its_run_the_same_examples(name, stored):
    """It took JSON Lines for plain text, and knew no speakers. These have snapshots too."""
    stored("format-1", name)
    average(name, 2, "before")
    expected = json.loads(Path(name, "resumed.json").read_text())["losses"]
    assert resumed_figures(name)["losses"] == pytest.approx(expected, rel=1e-5)
    seqloom.resume(name, {"train.steps": 7, "train.final": "checkpoint-average"})


def test_a_full_disk_leaves_a_run_of_format_1_whole(stored):
    def full(*_):
        raise seqloom.InputError("No space left on device")

    stored("format-1", "transformer")
    StoredRun("transformer").saved()  # the cache has room
    with pytest.MonkeyPatch.context() as patch, pytest.raises(seqloom.InputError, match="space"):
        patch.setattr("seqloom.migrations.folders.save_checkpoint", full)
        seqloom.resume("transformer", {"train.steps": 6})
    assert_resumes_as_its_release_did("transformer")
