"""Every task away from the CPU: on pretend devices, and on a GPU where there is one."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from own_models import QUICK, Tagger, sequences, tagging_loss
from pretend import pretend_devices
from support import EXACT, assert_same_run
from torch.utils._pytree import tree_leaves

import seqloom
from seqloom.kernels import devices
from seqloom.kernels.gpu.fusion import Fused

LINES = ["the red fox runs", "a dog"]
STEADY = {"schedule.name": "constant", "train.steps": 3}


def uses_of(task, model, data):
    """Call each of the model's verbs."""
    found = [model.evaluate()]
    if task.endswith("-lm"):
        found += [model.score(LINES), model.generate("the", length=4, temperature=0)]
    if task == "char-lm":
        found += [repr(model.segment(LINES))]
    if task in ("transformer", "gnmt"):
        found += [model.translate(LINES), model.score(zip(LINES, LINES, strict=True))]
    if task == "acoustic":
        found += [x.tolist() for _, x in model.log_likelihoods(str(data / "valid-kaldi"))]
    if task == "ctc":
        recording = min(data.rglob("*.wav"))
        found += [model.transcribe([recording]), len(model.align(data / "valid.tsv"))]
    if task in ("bert", "classify", "tag", "embed"):
        found += [model.embed(LINES).tolist()]
    if task == "bert":
        found += [model.fill_mask(["the [MASK] fox"])]
    if task in ("classify", "tag"):
        found += [getattr(model, f"{task}_with_probabilities")(LINES)]
    return tree_leaves(found)


def test_a_pretend_device_finds_a_tensor_that_was_left_behind():
    with pretend_devices():
        weight = torch.ones(3).to("cpu:1").requires_grad_()
        (weight * torch.tensor(2.0)).cpu().sum().backward()
        assert weight.grad.device == torch.device("cpu:1")
        for stray in torch.ones(3), torch.from_numpy(np.ones(3)), torch.ones(3, device="cpu:2"):
            with pytest.raises(RuntimeError, match="has tensors on"):
                weight + stray
        with pytest.raises(TypeError, match="NumPy cannot read"):
            weight.detach().numpy()


@pytest.mark.slow
def test_a_task_trains_resumes_and_works_on_another_device(task, train, data, monkeypatch):
    monkeypatch.setattr(Fused, "has_compiler", True)
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    wanted = train(task, EXACT | STEADY)
    with pretend_devices(), devices.cpu_as_gpu():
        run = train(task, EXACT | STEADY | {"train.device": "cpu:1", "train.steps": 2})
        seqloom.resume(run, STEADY)
        uses = uses_of(task, seqloom.load(run, device="cpu:1"), data)
    assert_same_run(run, wanted, 1e-6)
    assert uses == pytest.approx(uses_of(task, seqloom.load(run), data), abs=1e-4)


@pytest.mark.slow
def test_spreading_layers_over_devices_changes_only_rounding(task, train):
    changes = EXACT | ({"model.cell": "lstm"} if task == "char-lm" else {})
    with pretend_devices():
        spread = train(task, changes | {"parallel.devices": ["cpu:1", "cpu:2"]})
    assert_same_run(spread, train(task, changes), 1e-7)


def test_ctc_trains_on_a_device_that_has_no_ctc_loss(train):
    """Apple's has none."""
    with pretend_devices(lacks=[torch.ops.aten._ctc_loss]):
        run = train("ctc", EXACT | STEADY | {"train.device": "cpu:1"})
    assert_same_run(run, train("ctc", EXACT | STEADY), 1e-7)


@pytest.mark.parametrize("device", ["cpu:1", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fit_trains_and_resumes_on_another_device(device, tmp_path):
    def fit(out, changes):
        examples, overrides = (sequences(), sequences(7, 1)), QUICK | STEADY | changes
        return seqloom.fit(Tagger(), tagging_loss, *examples, out=out, overrides=overrides)

    with nullcontext() if device == "cuda" else pretend_devices():
        fit(tmp_path / "there", {"train.device": device, "train.steps": 2})
        run = fit(tmp_path / "there", {"train.device": device})
    wanted = fit(tmp_path / "here", {"train.device": "cpu"})
    assert run.valid["loss"] == pytest.approx(wanted.valid["loss"], rel=0.02)


def test_a_strided_array_is_pinned_as_a_contiguous_one(monkeypatch):
    pinned = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x) or x)
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *_, **__: x)
    devices.to_device(np.ones((4, 2))[:, 0], torch.device("cuda"))
    assert [x.is_contiguous() for x in pinned] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_gpu_trains_and_resumes_like_the_cpu(task, precision, train, data, caplog):
    changes = {"model.dropout": 0, "schedule.name": "constant"}
    run = train(
        task, changes | {"train.device": "cuda", "train.precision": precision, "train.steps": 4}
    )
    assert seqloom.resume(run, {"train.steps": 7}).valid["loss"] == pytest.approx(
        train(task, changes | {"train.device": "cpu"}).valid["loss"], rel=0.1
    )
    assert "does not work here" not in caplog.text
    if precision == "float32":
        there, here = (uses_of(task, seqloom.load(run, device=x), data) for x in ("cuda", "cpu"))
        assert there == pytest.approx(here, rel=0.02, abs=0.02)
