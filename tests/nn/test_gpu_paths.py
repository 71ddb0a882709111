"""What a GPU runs, with the CPU standing in. `test_layers.py` has more cases, not compiled."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from corpora import TINY
from support import EXACT, assert_same_run
from test_layers import LENGTHS, assert_same, leaf, randomised, stepwise
from torch._dynamo.utils import counters
from torch.autograd.graph import save_on_cpu
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F
from torch.utils._python_dispatch import BaseTorchDispatchMode

from seqloom.data.layout import RowMajor, TimeMajor
from seqloom.kernels.devices import cpu_as_gpu
from seqloom.kernels.gpu import attention as flash
from seqloom.kernels.gpu import scan
from seqloom.kernels.gpu.fusion import Fused, _each_tensor, _GraphCall
from seqloom.kernels.gpu.norm import fused_norm
from seqloom.kernels.loss import _fused_softmax, linear_cross_entropy
from seqloom.kernels.numba_internals import seconds_compiling
from seqloom.nn import attention
from seqloom.nn.hmlstm import HMLSTM
from seqloom.nn.lstm import LSTMLayer
from seqloom.nn.positions import rotated_reference, rotated_sequences
from seqloom.tasks.translation.models.gnmt_attention import AttentionLayer

PROOFS = 3


def doubles(*shape):
    return leaf(*shape, dtype=torch.float64)


def lstm(layout):
    layer = randomised(LSTMLayer(7, 21, 11, peepholes=True), "cpu", torch.float64)
    x, state = doubles(len(layout.rows), 7), doubles(len(layout.lengths), layer.state_size)
    plain = stepwise(layer, x, layout, state)
    return lambda: layer(x, layout, state), plain, [x, state, *layer.parameters()]


def hmlstm(layout):
    slope = len(layout.lengths) / 3
    cells = randomised(HMLSTM(7, 19, 2, layer_norm=True, slope=slope), "cpu", torch.float64)
    x = doubles(len(layout.rows), 7)
    state = cells.reference(torch.randn_like(x), layout)[2].detach()
    state[layout.lengths == 0] = state[0].clone()
    plain = cells.reference(x, layout, state.requires_grad_())
    return lambda: cells.run_kernels(x, layout, state), plain, [x, state, *cells.parameters()]


def gnmt(layout):
    layer = randomised(AttentionLayer(13), "cpu", torch.float64)
    sources = TimeMajor(layout.lengths[::-1] + 2)
    y, encoded = doubles(len(layout.rows), 13), doubles(len(sources.rows), 13)
    state = doubles(len(layout.lengths), 26)

    def run(way):
        return way(y, state, layer.memory_of(encoded, sources, layout.order), layout)

    inputs = [y, encoded, state, *layer.parameters()]
    return lambda: run(layer.run_fused), run(layer.run_steps), inputs


def loss(layout):
    x, weight, bias = inputs = doubles(len(layout.rows), 4), doubles(50, 4), doubles(50)
    targets = torch.randint(50, (len(x),))
    plain = F.cross_entropy(
        F.linear(x, weight, bias), targets, reduction="sum", label_smoothing=0.1
    )
    return lambda: linear_cross_entropy(*inputs, targets, 0.1)[:1], (plain,), inputs


def rotation(layout):
    layout = RowMajor(layout.lengths * 25)  # tables of two lengths
    qkv = doubles(len(layout.rows), 3 * 2 * 6)
    plain = rotated_reference(qkv, layout.times, 2).chunk(3, dim=1)
    return lambda: rotated_sequences(qkv, layout, 2), plain, [qkv]


def norm(layout):
    x, gain, bias = inputs = doubles(len(layout.rows), 10), doubles(10), doubles(10)
    return lambda: (fused_norm(*inputs, 0.01),), (F.layer_norm(x, [10], gain, bias, 0.01),), inputs


@pytest.mark.parametrize("make", [lstm, hmlstm, gnmt, loss, rotation, norm])
@pytest.mark.slow
def test_compiled_paths_match_their_references_and_serve_other_batches(make, monkeypatch):
    scan._fused.cache_clear()  # other tests may have compiled the same steps, or the same loss
    monkeypatch.setattr("seqloom.kernels.loss._fused_softmax", Fused(_fused_softmax.plain))
    torch.manual_seed(0)
    compiled = []
    for lengths in LENGTHS, [4, 2, 12, 4, 7], [14] * 17:
        fused, plain, inputs = make(TimeMajor(lengths))
        graphs, clock = counters["stats"]["unique_graphs"], seconds_compiling()
        with cpu_as_gpu():
            assert_same(fused(), plain, inputs)
            with torch.no_grad():
                torch.testing.assert_close(
                    *(torch.cat([*map(torch.ravel, x)]) for x in (fused(), plain))
                )
        compiled.append((counters["stats"]["unique_graphs"] - graphs, seconds_compiling() > clock))
    if not Fused.has_compiler:
        pytest.skip("torch.compile does not work here")
    variants = 1 if make is loss else 2
    assert compiled == [(variants, True), (0, False), (0, False)]


@pytest.mark.parametrize("make", [lstm, hmlstm, gnmt])
def test_without_a_compiler_a_recurrence_still_matches_its_reference(make, monkeypatch):
    monkeypatch.setattr(Fused, "has_compiler", False)
    torch.manual_seed(0)
    fused, plain, inputs = make(TimeMajor(LENGTHS))
    with cpu_as_gpu():
        assert_same(fused(), plain, inputs)


def test_a_repeated_call_looks_for_its_variant_only_until_that_is_proved(monkeypatch):
    fused = Fused(lambda fixed, pair: ((fixed[0] * pair[1],), (), (pair[1] + 1, -pair[1])))
    scale, grid = torch.randn(3), torch.randn(6, 5, 3)
    searches, run = [], fused._run
    monkeypatch.setattr(fused, "_run", lambda arguments: searches.append(1) or run(arguments))
    call = fused.repeated((scale,))
    first = grid[1]  # given twice, which later calls must not be held to
    for pair in *[(first, first)] * PROOFS, *zip(grid[:3], grid[3:], strict=True):
        torch.testing.assert_close(call(pair), fused.plain((scale,), pair))
    assert len(searches) == PROOFS


def test_a_call_looks_for_its_variant_only_if_it_is_unlike_the_last(monkeypatch):
    fused = Fused(lambda x, unused, y: (y - x, x * 2))
    searches, run = [], fused._run
    monkeypatch.setattr(fused, "_run", lambda arguments: searches.append(1) or run(arguments))
    grid = torch.randn(4, 5, 3)
    alike = [*[(grid[0], grid[0])] * PROOFS, (grid[1], grid[2]), (grid[3], torch.randn(3, 5).T)]
    unlike = [(grid[0, :4], grid[1, :4]), (grid[0, :4], grid[1, :4].double())]
    for x, y in alike + unlike:
        torch.testing.assert_close(fused(x, x, y), fused.plain(x, x, y))
    if not Fused.has_compiler:
        pytest.skip("torch.compile does not work here")
    assert len(searches) == PROOFS + len(unlike)


def test_a_call_keeps_none_of_its_arguments_alive():
    """The loss's are the logits."""
    fused, x = Fused(lambda x: (x + 1,)), torch.zeros(2, 3)
    for _ in range(PROOFS):  # the compiler may keep its examples
        fused(x)
    x = torch.zeros(4, 3)  # another shape, so that this is the call that is kept for repeating
    storage = StorageWeakRef(x.untyped_storage())
    fused(x)
    del x
    assert storage.expired()


@pytest.mark.parametrize(
    "tool", [torch.autograd.detect_anomaly, save_on_cpu, BaseTorchDispatchMode]
)
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_pytorchs_tools_do_not_turn_the_compiler_off(tool):
    had_compiler = Fused.has_compiler
    scan._fused.cache_clear()  # so that the steps are compiled under the tool
    fused, plain, inputs = lstm(TimeMajor(LENGTHS))
    with cpu_as_gpu(), tool():
        assert_same(fused(), plain, inputs)
    scan._fused.cache_clear()
    with cpu_as_gpu():
        fused()
    assert Fused.has_compiler == had_compiler


@pytest.mark.parametrize("make", [lstm, loss])
def test_a_layer_works_inside_a_model_that_its_user_has_compiled(make):
    had_compiler = Fused.has_compiler
    for _ in range(2):  # the second call repeats the first
        fused, plain, inputs = make(TimeMajor(LENGTHS))
        with cpu_as_gpu():
            assert_same(torch.compile(fused, backend="eager")(), plain, inputs)
    assert Fused.has_compiler == had_compiler


def test_functions_with_the_same_arguments_keep_their_own_kernels():
    functions = Fused(lambda x: (x + 2,)), Fused(lambda x: (x + 3,))
    assert [float(*function(torch.zeros(1))) for function in functions * 2] == [2, 3, 2, 3]


def test_a_compiler_that_fails_in_the_backward_pass_costs_no_gradient(monkeypatch):
    monkeypatch.setattr(Fused, "has_compiler", True)
    fused, plain, inputs = lstm(TimeMajor(LENGTHS))
    with cpu_as_gpu():
        outputs = fused()
        monkeypatch.setattr(Fused, "_compiled", property(lambda _: 1 / 0))
        assert_same(outputs, plain, inputs)
    assert not Fused.has_compiler


def test_without_a_compiler_the_plain_function_runs_and_that_is_said_once(monkeypatch, caplog):
    monkeypatch.setattr(Fused, "has_compiler", True)
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        functions = Fused(lambda x: (x.sin() * 7,)), Fused(lambda x: (x.cos() * 7,))
        found = [float(*function(torch.zeros(1))) for function in functions * 2]
    assert found == [0, 7, 0, 7]
    (message,) = (x.message for x in caplog.records if x.name == "seqloom")
    assert message.startswith("torch.compile does not work here")


@pytest.mark.parametrize("make", [lstm, hmlstm, gnmt, loss, rotation, norm])
def test_a_miscompiled_kernel_gives_way_before_any_result_of_its_is_used(make, monkeypatch, caplog):
    def miscompiled(fused):
        def run(*arguments):
            fused._graph_call = _GraphCall(fused, arguments)
            return _each_tensor(
                lambda x: x * 1.01 if x.is_floating_point() else x, fused.plain(*arguments)
            )

        return run

    monkeypatch.setattr(Fused, "has_compiler", True)
    monkeypatch.setattr(Fused, "_compiled", property(miscompiled))
    fused, plain, inputs = make(TimeMajor(LENGTHS))
    with cpu_as_gpu():
        assert_same(fused(), plain, inputs)
    (message,) = (x.message for x in caplog.records if x.name == "seqloom")
    assert "its results differ from the plain operations'" in message


def test_a_result_that_cannot_be_compared_is_the_plain_one(monkeypatch):
    def miscompiled(fused):
        fused._graph_call = _GraphCall(fused, ())
        return lambda x: (torch.zeros_like(x),)

    monkeypatch.setattr(Fused, "has_compiler", True)
    monkeypatch.setattr(Fused, "_compiled", property(miscompiled))
    fused = Fused(lambda x: (1 / x,))
    assert all(fused(torch.zeros(1))[0].isinf() for _ in range(2 * PROOFS))


def test_a_gpus_paths_train_the_same_model(task, train, monkeypatch):
    monkeypatch.setattr(Fused, "has_compiler", False)
    wanted = train(task, EXACT)
    with cpu_as_gpu():
        assert_same_run(train(task, EXACT), wanted, 1e-6)


@pytest.mark.parametrize("task", ["char-lm", "acoustic", "gnmt"])
def test_so_does_the_loop_back_through_time(task, train, monkeypatch):
    """It runs only where there is a compiler, which here leaves the steps as they are."""
    monkeypatch.setattr(Fused, "has_compiler", True)
    monkeypatch.setattr(Fused, "_compiled", property(lambda fused: fused.plain))
    changes = EXACT | {"train.steps": 3, "train.clip_value": 1e-3, "train.weight_penalty": 0.01}
    wanted = train(task, changes)
    with cpu_as_gpu():
        assert_same_run(train(task, changes), wanted, 1e-6)
    assert Fused.has_compiler


@pytest.mark.parametrize("task", ["text-lm", "transformer"])
def test_a_gpu_is_sent_only_indices(task, train, monkeypatch):
    """Rows of a table, such as the positions' sinusoids, would be megabytes in every update."""
    monkeypatch.setattr(Fused, "has_compiler", False)
    changes = (
        {"model.positions": "paper", "train.guided_alignment": 0} if task == "transformer" else {}
    )
    sent, from_numpy = [], torch.from_numpy
    with cpu_as_gpu():
        train(task, changes)  # this sends the tables
        monkeypatch.setattr(torch, "from_numpy", lambda x: sent.append(x) or from_numpy(x))
        train(task, changes)
    assert {x.dtype.kind for x in sent} - {"b"} == {"i"}


def test_attention_with_dropout_needs_no_padding_and_no_copies(monkeypatch):
    """The meta device checks the operator's arguments and shapes, and that it has a gradient."""
    monkeypatch.setattr(flash, "_has_flash", lambda _: True)
    monkeypatch.setattr(flash, "_is_proved", lambda *_: True)
    layout = RowMajor([3, 17, 1])
    qkv = leaf(21, 3 * 64, device="meta", dtype=torch.bfloat16)
    mixed = attention.attend([qkv], layout, layout, heads=2, causal=True, rate=0.25)
    ((call, _),) = mixed.grad_fn.next_functions
    assert (call._saved_dropout_p, call._saved_is_causal, call._saved_max_q) == (0.25, True, 17)
    read = call._saved_query, call._saved_key, call._saved_value
    assert {x.stride() for x in read} == {(3 * 64, 32, 1)}
    assert torch.autograd.grad(mixed.sum(), qkv)[0].shape == qkv.shape


def test_flash_attention_is_given_the_keys_own_offsets(monkeypatch):
    monkeypatch.setattr(flash, "_has_flash", lambda _: True)
    monkeypatch.setattr(flash, "_is_proved", lambda *_: True)
    sent, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: sent.append(x) or from_numpy(x))
    inputs = [leaf(*shape, device="meta", dtype=torch.bfloat16) for shape in [(5, 64), (9, 128)]]
    mixed = attention.attend(inputs, RowMajor([2, 3]), RowMajor([8, 1]), heads=2)
    ((call, _),) = mixed.grad_fn.next_functions
    assert [x.tolist() for x in sent] == [[0, 2, 5], [0, 8, 9]]
    assert call._saved_cum_seq_k is not call._saved_cum_seq_q


@pytest.mark.parametrize("fault", [None, "ignores the mask", "fails"])
def test_flash_attention_is_used_only_if_it_gives_what_padding_does(fault, monkeypatch, caplog):
    calls = []

    def operator(q, k, v, offsets, _, longest, __, rate, causal, debug):
        calls.append(len(q))
        if fault == "fails":
            raise RuntimeError("no kernel image is available")
        layout, flat = RowMajor(offsets.diff()), (x.flatten(1) for x in (q, k, v))
        mixed = attention.attend_padded(*flat, layout, layout, q.shape[1], causal and not fault)
        return (mixed.view(q.shape),)

    monkeypatch.setattr(flash, "_has_flash", lambda _: True)
    monkeypatch.setattr(flash, "flash_attention", lambda: operator)
    monkeypatch.setattr(flash, "_is_proved", cache(flash._is_proved.__wrapped__))
    layout, qkv = RowMajor([4, 9]), torch.randn(13, 3 * 16).half()
    wanted = attention.attend_padded(*qkv.chunk(3, dim=1), layout, layout, 2, causal=True)
    for _ in range(2):
        with torch.inference_mode():
            torch.testing.assert_close(attention.attend([qkv], layout, layout, 2, True), wanted)
    assert calls.count(13) == (0 if fault else 2)
    assert sum("flash attention does not work" in x for x in caplog.messages) == bool(fault)


def printed_by(script, *words):
    command = [sys.executable, Path(__file__).parents[2] / "benchmarks" / script, *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_fusing_leaves_a_small_share_of_the_launches():
    rows = re.findall(r"\| (\d+) \| (\d+) \|", printed_by("launches.py", "--steps-only"))
    for (plain, fused), most in zip(rows, [61, 12, 17, 8], strict=True):
        assert 0 < int(fused) <= most < int(plain) / 2


@pytest.mark.slow
def test_the_script_for_a_gpu_runs_to_its_end(monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # compiling it all would take many minutes
    printed = printed_by("gpu.py", "--device", "cpu", "--small")
    rows = [line.split(" | ") for line in printed.splitlines()]
    assert {row[0].strip("|` ") for row in rows if len(row) == 6} >= set(TINY)
    assert "\nfit takes " in printed
    assert [row[-1] for row in rows if len(row) == 3][-2:] == ["yes |"] * 2  # the same bits
