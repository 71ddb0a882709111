"""CUDA graphs, on a GPU or with a recorder of the CPU's operations in their place."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import EXACT, assert_same_run
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqloom.data.layout import RowMajor
from seqloom.kernels.devices import cpu_as_gpu, pad, take
from seqloom.kernels.gpu import graphs, norm
from seqloom.kernels.gpu.fusion import Fused
from seqloom.kernels.gpu.graphs import Graphs, replayed
from seqloom.kernels.gpu.recording import Memory, Recording
from seqloom.kernels.gpu.stacks import filled_up


class Recorder(TorchDispatchMode):
    """Like a graph, it replays operations on the same memory, and none of the Python round them."""

    def __init__(self, work):
        super().__init__()
        self.calls = []
        with self:
            work()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        results = operator(*arguments, **options or {})
        if not operator.is_view:
            self.calls.append((operator, arguments, options or {}, results))
        return results

    @torch.no_grad()
    def __call__(self):
        with torch.autocast("cpu", enabled=False):
            for operator, arguments, options, results in self.calls:
                again = operator(*arguments, **options)
                for old, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(Fused, "has_compiler", True)
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "has_room", lambda _: True)
        monkeypatch.setattr(Memory, "record", staticmethod(Recorder))
    with cpu_as_gpu() if request.param == "cpu" else nullcontext():
        yield request.param


@pytest.fixture
def replays(monkeypatch):
    calls, call = [], Recording.__call__
    monkeypatch.setattr(Recording, "__call__", lambda *x: calls.append(1) or call(*x))
    return calls


def warnings_in(caplog):
    return [x.message for x in caplog.records if "graph does not work" in x.message]


@pytest.mark.slow
def test_replaying_changes_no_result(task, device, train, replays, monkeypatch, caplog):
    changes = EXACT | {"model.dropout": 0.2, "train.steps": 14, "train.device": device}
    changes |= {"train.accumulate": 2}
    monkeypatch.setattr(graphs, "_CALLS_BEFORE_RECORDING", 0)
    found = train(task, changes)
    assert len(replays) >= 14
    assert not warnings_in(caplog)
    monkeypatch.setattr(graphs, "has_room", lambda _: False)
    assert_same_run(found, train(task, changes), 1e-9)


def test_odd_widths_and_a_fused_norm_change_only_rounding(device, train, monkeypatch):
    monkeypatch.setattr(norm, "_LEAST_NUMBERS", 0)
    for task, changes in {"word-lm": {"model.width": 13, "model.embedding": 5}, "ctc": {}}.items():
        found = train(task, EXACT | changes | {"train.device": device})
        with monkeypatch.context() as plain:
            plain.setattr(Fused, "has_compiler", False)
            assert_same_run(found, train(task, EXACT | changes | {"train.device": device}), 1e-7)


def padded_sums(x, weight, layout):
    return (pad(x * weight, layout).cumsum(1).tanh(),)


def reads_the_batch(x, weight, layout):
    return (take(x * weight, layout.times),)


def waits_for_the_device(x, weight, layout):
    return (x * weight * float(x.detach().sum()),)


def counts_its_calls(x, weight, layout, calls=[]):  # noqa: B006
    calls.append(1)
    is_third_of_all = len(calls) == 3
    return (x * weight * (2 if is_third_of_all else 1),)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (padded_sums, None),
        (reads_the_batch, "would keep this batch's array"),
        (waits_for_the_device, "captur"),
        (counts_its_calls, "its results differ"),
    ],
)
def test_a_function_is_replayed_or_gives_way_with_a_note(function, reason, device, replays, caplog):
    weight, own = torch.nn.Parameter(torch.randn(4, device=device)), Graphs()
    counts_its_calls.__defaults__[0].clear()
    for number, lengths in enumerate([[3, 1, 2], [1, 2, 3], [2, 3, 1]] * 2):
        inputs = torch.randn(6, 4, device=device, requires_grad=True), weight
        with own.in_use():
            (found,) = replayed(function, *inputs, RowMajor(lengths))
            gradients = torch.autograd.grad(found.sum(), inputs)
        if number > 1:
            (wanted,) = function(*inputs, RowMajor(lengths))
            assert_close((found, gradients), (wanted, torch.autograd.grad(wanted.sum(), inputs)))
        weight.data += 1
    assert len(replays) == (0 if reason else 4)
    assert [reason in message for message in warnings_in(caplog)] == [True] * bool(reason)


@given(st.lists(st.tuples(st.integers(1, 300), st.integers(1, 9)), min_size=1, max_size=70))
def test_filling_up_keeps_the_batch_and_adds_no_empty_sequence(pairs):
    layouts = [RowMajor(lengths) for lengths in zip(*pairs, strict=True)]
    filled = filled_up(layouts)
    assert len({len(x.lengths) for x in filled}) == 1
    for old, new in zip(layouts, filled, strict=True):
        assert np.array_equal(new.lengths[: len(pairs)], old.lengths)
        assert new.lengths.min() > 0
        assert len(new.rows) == graphs.rounded(len(new.rows), 8)
        assert new.longest == graphs.rounded(old.longest, 2)
