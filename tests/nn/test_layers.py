"""Every fast layer against its plain reference, in values and gradients."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close

import seqloom
from seqloom.data.layout import RowMajor, TimeMajor
from seqloom.kernels.cpu.convolution import depthwise, depthwise_padded
from seqloom.kernels.cpu.dropout import dropout, seeded
from seqloom.kernels.cpu.linear import linear
from seqloom.kernels.cpu.ranking import likeliest, top_k, top_k_reference
from seqloom.kernels.devices import pad
from seqloom.kernels.gpu.rotation import fused_rotation
from seqloom.kernels.loss import linear_cross_entropy
from seqloom.nn.attention import attend, attend_at, attend_padded
from seqloom.nn.lstm import LSTMLayer
from seqloom.nn.positions import rotated, rotated_reference
from seqloom.tasks.translation.models.gnmt_attention import AttentionLayer

pytestmark = pytest.mark.quick

LENGTHS = [3, 9, 1, 9, 0, 6, 2, 5]
# Kernels run compiled for float32 on the CPU, and as tensor operations everywhere else.
both_ways = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_same(fast, plain, inputs, tolerance=2e-4):
    """Two tuples of outputs agree, and so do the gradients of a random mix of them."""
    if fast[0].dtype == torch.float64:
        tolerance = 1e-9
    fast, plain = (
        [output for output in outputs if output.numel()] or outputs for outputs in (fast, plain)
    )
    mix = [torch.randn_like(output) for output in plain]
    found, wanted = (
        (*outputs, *torch.autograd.grad(outputs, inputs, mix, materialize_grads=True))
        for outputs in (fast, plain)
    )
    assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def randomised(module, device, dtype):
    for weight in module.parameters():
        if weight.dim() == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return module.to(device, dtype)


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(*shape, device=device, dtype=dtype, requires_grad=True)


def stepwise(layer, x, layout, state):
    outputs, finals, grid = [], [], pad(x, layout)
    for row, length in enumerate(layout.lengths):
        current, own = state[row : row + 1], {}
        for time in reversed(range(length)) if layer.reverse else range(length):
            own[time], current = layer.step(grid[row, time][None], current)
        outputs.append(own)
        finals.append(current)
    return torch.cat(
        [outputs[r][t] for r, t in zip(layout.rows, layout.times, strict=True)]
    ), torch.cat(finals)


@both_ways
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reverse": True},
        {"proj_size": 9},
        {"proj_size": 21},
        {"peepholes": True},
        {"proj_size": 16, "peepholes": True},
    ],
)
def test_lstm_layer_matches_single_steps(options, dtype, device):
    layer, layout = randomised(LSTMLayer(7, 21, **options), device, dtype), TimeMajor(LENGTHS)
    x, state = (
        leaf(*shape, device=device, dtype=dtype)
        for shape in [(sum(LENGTHS), 7), (8, layer.state_size)]
    )
    assert_same(
        layer(x, layout, state),
        stepwise(layer, x, layout, state),
        [x, state, *layer.parameters()],
        2e-3 if x.is_cuda else 2e-4,
    )


@pytest.mark.parametrize("projection", [0, 5])
def test_pytorchs_operator_is_driven_correctly(projection):
    layer = randomised(LSTMLayer(7, 12, projection), "cpu", torch.float64)
    layout = TimeMajor(LENGTHS)
    x = leaf(sum(LENGTHS), 7, dtype=torch.float64)
    state = leaf(8, layer.state_size, dtype=torch.float64)
    assert_same(
        layer.run_cudnn(x, layout, state),
        layer.run_kernels(x, layout, state),
        [x, state, *layer.parameters()],
    )


@pytest.mark.parametrize(
    "options", [{}, {"proj_size": 5}, {"bidirectional": True, "batch_first": True}]
)
def test_public_lstm_matches_torch(options):
    ours = randomised(seqloom.nn.LSTM(6, 10, 2, **options), "cpu", torch.float32)
    theirs = torch.nn.LSTM(6, 10, 2, **options)
    weights = {}
    for layer, names in zip(ours.layers, theirs._all_weights, strict=True):
        own = layer.incoming, layer.recurrent, layer.bias, torch.zeros(40), layer.projection
        weights |= dict(zip(names, own, strict=False))
    first, lengths = options.get("batch_first", False), [4, 7, 1]
    x = leaf(*((3, 8) if first else (8, 3)), 6)
    state = leaf(len(ours.layers), 3, ours.output_size), leaf(len(ours.layers), 3, 10)
    packed = pack_padded_sequence(x, lengths, first, enforce_sorted=False)
    wanted, final = torch.func.functional_call(theirs, weights, (packed, state))
    y, found = ours(x, state, lengths)
    assert_same(
        (y, *found),
        (pad_packed_sequence(wanted, first, total_length=8)[0], *final),
        [x, *state, *ours.parameters()],
    )


def test_public_lstm_refuses_lengths_that_do_not_fit():
    with pytest.raises(ValueError, match="lengths must be 2 numbers from 0 to 3"):
        seqloom.nn.LSTM(4, 4)(torch.zeros(3, 2, 4), lengths=[3, 4])


@both_ways
@pytest.mark.parametrize(
    ("layers", "layer_norm", "slope"), [(3, False, 1.0), (3, True, 2.5), (1, False, 1.0)]
)
def test_hmlstm_matches_its_reference(layers, layer_norm, slope, dtype, device):
    cells = randomised(
        seqloom.nn.HMLSTM(7, 19, layers, layer_norm=layer_norm, slope=slope), device, dtype
    )
    layout, x = TimeMajor(LENGTHS), leaf(sum(LENGTHS), 7, device=device, dtype=dtype)
    state = cells.run_kernels(torch.randn_like(x), layout)[2].detach()
    state[4] = state[0]  # a zero state would be normalised, which magnifies rounding
    fast, plain = (
        cells.run_kernels(x, layout, state.requires_grad_()),
        cells.reference(x, layout, state),
    )
    assert layers == 1 or 0 < fast[1].mean() < 1
    assert_same(fast, plain, [x, state, *cells.parameters()], 2e-3)


def test_copy_leaves_the_state_unchanged_bit_for_bit():
    cells, size = seqloom.nn.HMLSTM(4, 8, 3), 17
    state = torch.randn(2, 3 * size)
    state[:, size - 1 :: size] = 0
    for bias in cells.biases[:2]:
        bias.data[-1] = -1000
    _, fired, after = cells(torch.randn(5, 2, 4), state)
    assert not fired.any()
    assert torch.equal(after[:, size:], state[:, size:])
    assert not torch.equal(after[:, :size], state[:, :size])


def test_the_slope_changes_the_gradient_and_not_the_output():
    cells, x, results = seqloom.nn.HMLSTM(4, 8, 3), torch.randn(12, 3, 4), []
    for cells.slope in 1.0, 3.0:
        y, fired, _ = cells(x)
        results.append((y, fired, torch.autograd.grad(y.sum(), cells.links[1])[0]))
    assert_close(results[0][:2], results[1][:2], rtol=0, atol=0)
    assert not torch.allclose(results[0][2], results[1][2], rtol=0.01)


def test_the_cap_shortens_only_the_boundary_weights():
    cells = seqloom.nn.HMLSTM(4, 8, 2)
    before = [weight.clone() for weight in cells.links]
    cells.cap_boundary_weights(0.1)
    assert_close(torch.cat([cells.links[k][-1] for k in range(3)]).norm(), torch.tensor(0.1))
    assert all(
        torch.equal(old[:32], new[:32]) for old, new in zip(before, cells.links, strict=True)
    )


def test_gate_blocks_start_independent():
    links = seqloom.nn.HMLSTM(8, 8, 2).links
    blocks = [block for link in links for block in link[:32].split(8)]
    assert len({float(block.detach().sum()) for block in blocks}) == len(blocks)
    assert_close(blocks[0] @ blocks[0].T, torch.eye(8))


@both_ways
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize(
    ("rows", "classes", "shift"), [(5, 7, 0), (5, 37, -200), (600, 25_000, 0), (0, 7, 0)]
)
def test_chunked_loss_matches_cross_entropy(rows, classes, shift, smoothing, dtype, device):
    x, weight, bias = (
        leaf(*shape, device=device, dtype=dtype) for shape in [(rows, 4), (classes, 4), (classes,)]
    )
    bias.data += shift
    targets, logits = torch.randint(classes, (rows,), device=device), F.linear(x, weight, bias)
    targets[::2] = logits.argmax(1)[::2]
    total, each, correct = linear_cross_entropy(x, weight, bias, targets, smoothing)
    assert_close(each, F.cross_entropy(logits, targets, reduction="none"), rtol=1e-4, atol=1e-4)
    assert torch.equal(correct, logits.argmax(1) == targets)
    assert_same(
        (total,),
        (F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing),),
        [x, weight, bias],
    )


@pytest.mark.parametrize("rectify", [False, True])
@pytest.mark.parametrize("rows", [(), (3,), (50,), (2, 9)])
def test_the_linear_layer_matches_pytorchs(rows, rectify):
    inputs = leaf(*rows, 21), leaf(70, 21), leaf(70)
    plain = F.linear(*inputs)
    assert_same((linear(*inputs, rectify),), (plain.relu() if rectify else plain,), inputs)


def test_rotation_matches_complex_numbers(device):
    qkv, times = leaf(sum(LENGTHS), 3 * 64, device=device), RowMajor(LENGTHS).times * 40
    assert_same((rotated(qkv, times, 2),), (rotated_reference(qkv, times, 2),), [qkv])


@pytest.mark.parametrize(
    "device", ["cpu-as-gpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gpus_rotation_matches_them_too(dtype, device):
    layout = RowMajor([3, 300, 1])
    qkv = leaf(304, 3 * 64, device=device, dtype=dtype)
    plain = rotated_reference(qkv, layout.times, 2).chunk(3, dim=1)
    assert_same(fused_rotation(qkv, layout, 2), plain, [qkv], 2e-4 if dtype.itemsize > 2 else 2e-3)


def test_a_logit_that_is_not_finite_shows_in_the_loss():
    weight = torch.ones(20, 2)
    weight[3, 0] = torch.nan
    loss = linear_cross_entropy(torch.ones(1, 2), weight, torch.zeros(20), torch.tensor([0]))
    assert loss.total.isnan()


@pytest.mark.parametrize(
    ("queries", "keys", "causal"),
    [
        ([3, 17, 1], [3, 17, 1], True),
        ([2, 0, 20], [33, 4, 16], False),
        ([5, 5], [5, 5], True),
        ([48, 130, 49], [48, 130, 49], True),
        ([1500], [1500], True),  # too many weights to keep for the gradient
        ([4, 4], [9, 2], False),
        ([1, 6], [7, 7], False),
    ],
)
def test_attention_matches_pytorchs(queries, keys, causal):
    q, pairs = leaf(sum(queries), 64), leaf(sum(keys), 128)
    layouts = RowMajor(queries), RowMajor(keys)
    fast = attend([q, pairs], *layouts, 2, causal)
    plain = attend_padded(q, *pairs.chunk(2, 1), *layouts, 2, causal)
    assert_same((fast,), (plain,), [q, pairs])


@both_ways
@pytest.mark.parametrize(("width", "count"), [(64, 1), (64, 19), (10, 16)])
def test_attention_to_listed_keys_matches_that_to_a_copy(width, count, dtype, device):
    q, k, v = torch.randn(30, 3 * width, dtype=dtype, device=device).chunk(3, 1)
    places = torch.randint(30, (30, count))
    layouts = RowMajor([1] * 30), RowMajor([count] * 30)
    plain = attend_padded(q, k[places.flatten()], v[places.flatten()], *layouts, heads=2)
    assert_close(attend_at(q, k, v, places.numpy(), heads=2), plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("classes", "count", "banned", "shift"),
    [(1000, 5, [], 0), (37, 1, [1], -300), (37, 20, [1, 0, 36], 300), (4, 9, [], 0)],
)
def test_ranking_matches_topk_of_the_log_softmax(classes, count, banned, shift):
    logits = 5 * torch.randn(6, classes) + shift
    logits[0, 1] += 200
    wanted = top_k_reference(logits.clone(), count, banned, [3, *banned])
    assert_close(top_k(logits, count, banned, [3, *banned]), wanted, rtol=1e-5, atol=1e-4)


def test_ranking_a_chunk_of_rows_at_a_time_misses_none():
    output, states = torch.nn.Linear(8, 50).requires_grad_(False), torch.randn(250, 8)
    assert_close(likeliest(output, states, 3, [7]), top_k_reference(output(states), 3, [7]))


@both_ways
def test_attention_dropout_is_unbiased_and_has_the_gradient_of_its_mask(dtype):
    layout = RowMajor([40, 9])
    inputs = q, k, v = [leaf(49, 16, dtype=dtype) for _ in range(3)]

    def run(*tensors):
        with seeded(1):
            return attend(tensors, layout, layout, rate=0.3)

    mixed = run(q, k, torch.ones_like(v))
    assert mixed.std() > 0.05
    assert abs(mixed.mean() - 1) < 0.08
    mix, directions = torch.randn_like(q), [torch.randn_like(q) * 1e-2 for _ in inputs]
    gradients = torch.autograd.grad(run(*inputs), inputs, mix)
    up, down = (
        run(*(x + sign * d for x, d in zip(inputs, directions, strict=True))) for sign in (1, -1)
    )
    predicted = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert_close(((up - down) * mix).sum() / 2, predicted, rtol=0.01, atol=1e-3)


@both_ways
def test_dropout_is_a_scaled_mask_with_independent_elements(dtype):
    x = leaf(400, 512, dtype=dtype)
    y = dropout(x, 0.25)
    mask = (y != 0).to(dtype)
    assert_same((y,), (x * mask / 0.75,), [x])
    other = (dropout(x, 0.25) != 0).to(dtype)
    assert abs(mask.mean() - 0.75) < 0.005
    for neighbour in mask.roll(1, 0), mask.roll(1, 1), mask.roll(2, 1), other:
        assert abs((mask * neighbour).mean() - 0.75**2) < 0.006
    assert dropout(x, 0.25, training=False) is x


@both_ways
def test_dropout_adds_a_residual_in_the_same_pass(dtype):
    x, residual = leaf(9, 33, dtype=dtype), leaf(9, 33, dtype=dtype)
    with seeded(1):
        fused = dropout(x, 0.25, plus=residual)
    with seeded(1):
        assert_same((fused,), (residual + dropout(x, 0.25),), [x, residual])


def test_dropout_depends_only_on_its_position():
    def draw(*position):
        with seeded(*position):
            return dropout(torch.ones(64), 0.5)

    assert torch.equal(draw(1, 2), draw(1, 2))
    assert not torch.equal(draw(1, 2), draw(1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("widths", [(64, 64, 64), (64, 128), (192,)])
def test_flash_attention_matches_the_padded_path(causal, widths):
    layout = RowMajor([3, 17, 1])
    inputs = [leaf(21, width, device="cuda", dtype=torch.float16) for width in widths]
    fast = attend(inputs, layout, layout, 2, causal)
    plain = attend_padded(*torch.cat(inputs, dim=1).chunk(3, dim=1), layout, layout, 2, causal)
    assert_same((fast,), (plain,), inputs, 2e-2)


@pytest.mark.parametrize("taps", [1, 5, 21])
def test_depthwise_convolution_keeps_within_each_sequence(taps):
    layout = RowMajor(LENGTHS)
    inputs = [torch.randn(rows, 19, requires_grad=True) for rows in (sum(LENGTHS), taps)]
    assert_same([depthwise(*inputs, layout)], [depthwise_padded(*inputs, layout)], inputs)


@pytest.mark.parametrize("width", [13, 32])
@pytest.mark.parametrize("lengths", [[4, 4], [3, 9, 1, 9, 6, 2, 5]])
def test_gnmts_compiled_attention_matches_its_steps(width, lengths):
    layer = randomised(AttentionLayer(width), "cpu", torch.float32)
    targets = TimeMajor(lengths)
    sources = TimeMajor(targets.lengths[::-1] * 4 - 3)
    y, encoded = leaf(len(targets.rows), width), leaf(len(sources.rows), width)
    state = leaf(len(lengths), 2 * width)
    fast, plain = (
        run(y, state, layer.memory_of(encoded, sources, targets.order), targets)
        for run in (layer.run_compiled, layer.run_steps)
    )
    assert_same(fast, plain, [y, encoded, state, *layer.parameters()])
