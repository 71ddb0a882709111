"""`train.precision=auto` and `decode.precision=int8`, from the user's side."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_run, events, stop_at, weights

import seqloom
from seqloom.kernels.cpu.products import Precision, instruction_set
from seqloom.parallel import machine as precision

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def cpu_with(monkeypatch):
    """Pretend that the CPU is fastest in a precision. Without the instructions it is emulated."""
    return lambda name: monkeypatch.setattr(precision, "fastest_precision", lambda: Precision[name])


def test_auto_is_float32_without_bfloat16(train, cpu_with):
    cpu_with("FLOAT32")
    run = train("transformer")
    assert_same_run(run, train("transformer", {"train.precision": "float32"}))
    assert events(run, "end")[0]["precision"] == f"float32 on {instruction_set()}"


def test_auto_lowers_the_products_and_resumes_to_the_same_bits(
    task, train, cpu_with, tmp_path, caplog
):
    cpu_with("BFLOAT16")
    changes = {"train.threads": 2, "optimizer.name": "adamw", "optimizer.lr": 0.002}
    whole, exact = train(task, changes), train(task, changes | {"train.precision": "float32"})
    assert events(whole, "end")[0]["precision"] == f"bfloat16 products on {instruction_set()}"
    assert whole.valid["loss"] == pytest.approx(exact.valid["loss"], rel=0.005)
    assert whole.valid["loss"] != exact.valid["loss"]
    assert all(weight.dtype == torch.float32 for weight in weights(whole).values())
    with stop_at(4):
        train(task, changes, tmp_path / "stopped")
    assert_same_run(seqloom.resume(tmp_path / "stopped"), whole)
    assert "precision" not in caplog.text


def test_float32_is_true_on_any_cpu_and_no_flag_of_pytorchs_changes(train, cpu_with):
    def flags():
        mkldnn = torch.backends.mkldnn
        return mkldnn.enabled, mkldnn.matmul.fp32_precision, torch.get_float32_matmul_precision()

    before, runs = flags(), []
    for name in "FLOAT32", "BFLOAT16":
        cpu_with(name)
        runs.append(train("word-lm", {"train.precision": "float32"}))
    assert_same_run(*runs)
    train("word-lm")
    assert flags() == before


def test_a_resume_on_another_kind_of_cpu_says_so(train, cpu_with, caplog):
    cpu_with("BFLOAT16")
    run = train("word-lm")
    cpu_with("FLOAT32")
    assert events(seqloom.resume(run, {"train.steps": 9}), "end")[-1]["step"] == 9
    cpu = instruction_set()
    assert f"meant bfloat16 products on {cpu} so far, and means float32 on {cpu}" in caplog.text


def test_a_stored_run_keeps_float32(cpu_with, tmp_path, monkeypatch):
    cpu_with("BFLOAT16")
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "stored"))
    run = seqloom.resume("word-lm", {"train.steps": 6})
    assert events(run, "end")[-1]["precision"].startswith("float32")


def in_both_precisions(run):
    return [seqloom.load(run, overrides={"decode.precision": name}) for name in ("float32", "int8")]


@pytest.mark.parametrize("task", ["transformer", "gnmt"])
def test_int8_translates_nearly_alike_whatever_the_batch(task, trained, data):
    exact, lowered = in_both_precisions(trained(task))
    lines = (data / "valid.en").read_text().splitlines()

    def scores(model, **options):
        return [found[0].score for found in model.nbest(lines, 2, **options)]

    # Rounding may tip a search between two near ties, and then it goes another way.
    assert sum(np.isclose(scores(lowered), scores(exact), rtol=0.05)) >= len(lines) - 1
    assert scores(lowered) != scores(exact)
    assert scores(lowered, batch_size=1) == pytest.approx(scores(lowered), rel=1e-4)
    assert lowered.evaluate()["loss"] == exact.evaluate()["loss"]


@pytest.mark.parametrize("task", ["word-lm", "char-lm", "ctc"])
def test_int8_samples_and_transcribes_alike(task, trained, data):
    def answer(model):
        if task == "ctc":
            return model.transcribe(sorted(data.glob("*.wav")))
        return model.generate("the", length=3, temperature=0)

    exact, lowered = in_both_precisions(trained(task))
    assert answer(lowered) == answer(exact)
    assert {packed.precision for packed in lowered._arithmetic.kept.values()} == {Precision.INT8}


@pytest.mark.parametrize("task", ["word-lm", "text-lm", "transformer", "acoustic"])
def test_int8_scores_nearly_alike(task, trained, data):
    def scores(model):
        if task == "acoustic":
            return next(iter(model.log_likelihoods(str(data / "valid-kaldi"))))[1].ravel().tolist()
        return model.score(["the red fox\tTHE RED FOX", "a dog\tA DOG"])

    exact, lowered = map(scores, in_both_precisions(trained(task)))
    assert exact != lowered == pytest.approx(exact, rel=0.02, abs=0.05)
