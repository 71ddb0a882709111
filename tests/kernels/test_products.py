"""Matrix products against exact ones of the same rounded factors, for every kind of CPU."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from llvmlite import binding, ir
from torch.testing import assert_close

from seqloom.kernels.cpu import products
from seqloom.kernels.cpu.products import (
    Arithmetic,
    Precision,
    by_weight,
    instructions,
    matmul,
    threads,
    weight_gradient,
)
from seqloom.kernels.cpu.products.blocks import by_matrix, square_product
from seqloom.kernels.cpu.products.instructions import FEATURES, INT8_WEIGHT_LIMIT
from seqloom.kernels.cpu.products.tiles import micro_kernel
from seqloom.kernels.cpu.simd import FLOATS
from seqloom.parallel.lanes import Lanes

FLOAT32, BFLOAT16, INT8 = Precision
# Rows, depth and columns: ragged in every direction, and several blocks long in each.
SHAPES = [(1, 1, 1), (3, 5, 2), (9, 1, 17), (13, 33, 70), (101, 811, 65), (200, 50, 2900)]
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def rounded(x, precision, are_weights=False):
    if precision == INT8:
        above, below = (y.amax(1, keepdim=True).clamp(min=0) for y in (x, -x))
        step = above.maximum(below) / INT8_WEIGHT_LIMIT if are_weights else (above + below) / 254
        return (x / step).round().double() * step
    return (x.bfloat16() if precision == BFLOAT16 else x).double()


def drawn(rows, columns, are_weights):
    """Random numbers, of which none lies halfway between two steps of int8."""
    x = torch.randn(rows, columns)
    is_end = (x == x.amax(1, keepdim=True)) | (x == x.amin(1, keepdim=True))
    return x.where(is_end, x.lerp(rounded(x, INT8, are_weights).float(), 0.1))


def assert_product(found, wanted, precision):
    """In bfloat16 a library, which takes the smallest shapes, rounds the result too."""
    rtol = 2**-7 if precision == BFLOAT16 and (len(found) < 8 or "amx-bf16" in FEATURES) else 1e-5
    assert found.dtype == torch.float32
    assert_close(found.double(), wanted, rtol=rtol, atol=max(rtol * 4, 5e-4))


def stored(x, way):
    """The same matrix, laid out in another way."""
    if way == "by columns":
        return x.T.contiguous().T
    if way == "part of a wider one":
        return torch.cat([x, torch.full_like(x, torch.nan)], dim=1)[:, : x.shape[1]]
    return x.repeat_interleave(2, dim=1)[:, ::2] if way == "with gaps" else x


@pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_products_are_exact_for_any_shape_and_layout(rows, depth, columns, precision):
    left, right = torch.randn(rows, depth), torch.randn(depth, columns)
    wanted = rounded(left, precision) @ rounded(right, precision)
    ways = "by rows", "by columns", "part of a wider one", "with gaps"
    with Arithmetic(precision).in_use():
        for first in ways:
            for second in ways:
                assert_product(
                    matmul(stored(left, first), stored(right, second)), wanted, precision
                )
        assert_product(
            weight_gradient(left.T, right, onto=torch.ones(rows, columns)), wanted + 1, precision
        )


@pytest.mark.parametrize(
    ("precision", "frozen"),
    [(FLOAT32, False), (FLOAT32, True), (BFLOAT16, False), (BFLOAT16, True), (INT8, True)],
)
@pytest.mark.parametrize(("rows", "depth", "columns"), SHAPES)
def test_products_by_weights_are_exact(rows, depth, columns, precision, frozen):
    x, weight = drawn(rows, depth, False), drawn(columns, depth, True)
    bias = torch.randn(columns)
    wanted = rounded(x, precision) @ rounded(weight, precision, True).T
    with Arithmetic(precision, frozen).in_use():
        assert_product(by_weight(x, weight, None), wanted, precision)
        assert_product(by_weight(x, weight, bias, rectify=True), (wanted + bias).relu(), precision)


@pytest.mark.parametrize("rows", [20, 64, 75, 300])
def test_square_and_symmetric_products(rows):
    def product(left, right, symmetric):
        out = torch.empty(rows, rows)
        kernel = micro_kernel(FLOAT32).address
        square_product(out.numpy(), left.numpy(), right.numpy(), kernel, symmetric)
        return out

    left, right = torch.randn(2, rows, 9)
    assert_close(product(left, right.T, symmetric=False), left @ right.T)
    for x in left, left.T.contiguous().T:
        assert_close(product(x, x.T, symmetric=True), x @ x.T)


def test_empty_matrices():
    for rows, depth, columns in (0, 4, 5), (20, 0, 5), (20, 4, 0):
        found = matmul(torch.ones(rows, depth), torch.ones(depth, columns))
        assert torch.equal(found, torch.zeros(rows, columns))
    with Arithmetic(INT8, frozen=True).in_use():
        assert by_weight(torch.ones(0, 4), torch.ones(5, 4), None).shape == (0, 5)
        assert not by_weight(torch.zeros(2, 4), torch.zeros(5, 4), None).any()


@pytest.mark.parametrize("precision", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_factor_that_is_not_finite_shows_in_its_own_row(bad, precision):
    x = torch.randn(20, 33)
    x[7, 30] = bad
    with Arithmetic(precision).in_use():
        found = by_weight(x, torch.rand(70, 33) + 1, None, rectify=True)
    assert (~found.isfinite()).sum(1).tolist() == [0] * 7 + [70] + [0] * 12


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(700, 90), (90, 700)])
def test_threads_change_no_bit_of_the_micro_kernels_products(rows, columns, frozen, monkeypatch):
    monkeypatch.setattr(products, "FEATURES", {"avx2"})
    x, weight, bias = torch.randn(rows, 400), torch.randn(columns, 400), torch.randn(columns)
    with Arithmetic(frozen=frozen).in_use():
        alone = by_weight(x, weight, bias)
        torch.set_num_threads(3)
        try:
            assert torch.equal(by_weight(x, weight, bias), alone)
        finally:
            torch.set_num_threads(1)


@pytest.mark.parametrize("items", [1, 2, 7])
def test_idle_lanes_take_parts_of_a_product_and_change_no_bit(items, monkeypatch):
    monkeypatch.setattr(products, "FEATURES", {"avx2"})
    x, weight = torch.randn(700, 400), torch.randn(400, 400)
    alone, heights = by_weight(x, weight, None), []

    def recorded(out, *rest):
        heights.append(len(out))
        by_matrix(out, *rest)

    monkeypatch.setattr(threads, "by_matrix", recorded)
    with Lanes(divide=True, threads=3) as lanes:
        found = lanes.map(lambda _: by_weight(x, weight, None), range(items))
    assert all(torch.equal(product, alone) for product in found)
    assert sum(heights) == items * 700
    assert len(heights) == 3 or items > 1


def test_frozen_weights_are_packed_once_and_others_each_time():
    x, weight = torch.ones(9, 4), torch.ones(5, 4)
    for frozen, after_doubling in (True, 4), (False, 8):
        with Arithmetic(frozen=frozen).in_use():
            by_weight(x, weight.fill_(1), None)
            assert by_weight(x, weight.fill_(2), None).unique().tolist() == [after_doubling]


@pytest.mark.parametrize(
    ("features", "precision"), [({"amx-bf16", "avx2"}, BFLOAT16), (set(), FLOAT32)]
)
def test_matrix_units_and_arm_get_the_library(features, precision, monkeypatch):
    monkeypatch.setattr(products, "FEATURES", features)
    monkeypatch.setattr(products, "multiply", None)
    d_out, x = torch.randn(40, 30), torch.randn(40, 20)
    with Arithmetic(precision).in_use():
        found = weight_gradient(d_out, x, onto=torch.full((30, 20), 1000.0))
    wanted = rounded(d_out, precision).T @ rounded(x, precision)
    assert_close(found.double() - 1000, wanted, rtol=2**-7, atol=1e-3)


def dot_product(precision, features, triple, monkeypatch):
    """Compile one step of the micro-kernel for such a CPU, as a function of three pointers."""
    monkeypatch.setattr(instructions, "FEATURES", features)
    module = ir.Module()
    function = ir.Function(
        module, ir.FunctionType(ir.VoidType(), [FLOATS.as_pointer()] * 3), "step"
    )
    builder = ir.IRBuilder(function.append_basic_block())
    words = [builder.load(pointer, align=4) for pointer in function.args]
    builder.store(instructions.multiply_add(builder, precision, *words), function.args[0], align=4)
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    listed = ",".join(f"+{name}" for name in features)
    machine = binding.Target.from_triple(triple).create_target_machine(features=listed)
    return binding.parse_assembly(str(module)), machine


INSTRUCTIONS = [
    (BFLOAT16, {"avx512f", "avx512bf16"}, X86, "vdpbf16ps"),
    (BFLOAT16, {"avx2", "fma"}, X86, "vfmadd"),
    (INT8, {"avx512f", "avx512vnni"}, X86, "vpdpbusd"),
    (INT8, {"avx2", "avxvnni"}, X86, "vpdpbusd"),
    (INT8, {"avx2"}, X86, "vpmaddubsw"),
    (INT8, {"sse2"}, X86, "paddd"),
    (FLOAT32, {"neon"}, ARM, "fmla"),
    *[(INT8, {"dotprod"}, ARM, "sdot")] * instructions.IS_ARM,  # it needs Arm's assembler
]


@pytest.mark.parametrize("has_dot", [True, False])
def test_arms_dot_product_is_used_though_llvm_does_not_report_it(has_dot, monkeypatch):
    monkeypatch.setattr(instructions, "cpu_features", lambda: "+neon,+fp-armv8,+crc,+lse")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"neon": True, "dot": has_dot})
    monkeypatch.setattr(instructions, "FEATURES", instructions._features())
    module, _ = dot_product(INT8, instructions.FEATURES, ARM, monkeypatch)
    assert str(module).count("sdot") == 4 * has_dot


@pytest.mark.parametrize(("precision", "features", "triple", "mnemonic"), INSTRUCTIONS)
def test_each_cpu_gets_its_instruction_and_the_same_sums(
    precision, features, triple, mnemonic, monkeypatch
):
    """The sums are checked wherever this CPU can run the code."""
    module, machine = dot_product(precision, features, triple, monkeypatch)
    assert mnemonic in machine.emit_assembly(module.clone())
    if not features <= FEATURES:
        return
    x, weights = np.random.default_rng(0).integers(-63, 64, (2, 16, precision))
    if precision == INT8:
        x = 2 * x + 128 + instructions.INT8_LOWEST_INPUT
    kind = {FLOAT32: torch.float32, BFLOAT16: torch.bfloat16, INT8: torch.int8}[precision]
    sums = torch.ones(16, dtype=torch.int32 if precision == INT8 else torch.float32)
    operands = sums, torch.tensor(x).to(kind), torch.tensor(weights).to(kind)
    with binding.create_mcjit_compiler(module, machine) as engine:
        engine.finalize_object()
        step = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("step"))
        step(*(operand.data_ptr() for operand in operands))
    assert sums.tolist() == (1 + (x * weights).sum(1)).tolist()


@pytest.mark.skipif("avx512f" not in FEATURES, reason="the other tests have used the narrow tile")
@pytest.mark.slow
def test_the_narrow_tile_of_avx2_and_arm_is_exact_too(tmp_path):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    environment = os.environ | avx2 | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "are_exact"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
