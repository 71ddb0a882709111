"""The instructions that products are made of, and the tile that this CPU's registers can hold.

Every precision multiplies 32-bit *words*. A word holds one float32, two bfloat16 or four int8, and
a dot product of two words is added to one 32-bit sum. Where the CPU has no instruction for that,
the same result is made from plainer ones.
"""

import platform
from collections.abc import Callable
from enum import IntEnum

import torch
from llvmlite import binding, ir

from seqloom.kernels.cpu import simd
from seqloom.kernels.cpu.simd import FLOATS, INTEGERS, VECTOR_WIDTH
from seqloom.kernels.numba_internals import cgutils, cpu_features


class Precision(IntEnum):
    """The type of a product's factors. Its value is how many of them a word holds."""

    FLOAT32 = 1
    BFLOAT16 = 2
    INT8 = 4


def _features() -> frozenset[str]:
    found = {name[1:] for name in cpu_features().split(",") if name.startswith("+")}
    has_dot = torch.cpu.get_capabilities().get("dot")  # LLVM never reports this one of Arm's
    return frozenset(found | {"dotprod"} if has_dot else found)


FEATURES = _features()
"""The extensions that kernels are compiled for, by LLVM's names."""
IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

# A tile's sums, a row of weights and one factor must all fit the registers: 32 of 16 floats with
# AVX-512, 16 of 8 with AVX2, and 32 of 4 on Arm.
TILE_ROWS = 6
TILE_BLOCKS = 4 if "avx512f" in FEATURES else 1
PANEL_WIDTH = TILE_BLOCKS * VECTOR_WIDTH

INT8_LOWEST_INPUT = -128 if IS_ARM else 0
"""x86 multiplies unsigned inputs, and Arm signed ones."""
INT8_WEIGHT_LIMIT = 63
"""Weights have seven bits, since AVX2 adds two products in 16. So all CPUs get the same sums."""


def instruction_set() -> str:
    """Name the kind of CPU. Two of one kind round alike."""
    names = {"amx-bf16": "AMX", "avx512f": "AVX-512", "avx2": "AVX2"}
    return next((names[name] for name in names if name in FEATURES), platform.machine())


def multiply_add(
    builder: ir.IRBuilder, precision: Precision, sums: ir.Value, x: ir.Value, weights: ir.Value
) -> ir.Value:
    """Add the dot product of each element's two words to its sum. All are typed as floats."""
    if precision == Precision.FLOAT32:
        return simd.call(builder, "fmuladd", x, weights, sums)
    emit = _bfloat16 if precision == Precision.BFLOAT16 else _int8
    words = (builder.bitcast(value, INTEGERS) for value in (sums, x, weights))
    return builder.bitcast(emit(builder, *words), FLOATS)


def _bfloat16(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, weights: ir.Value) -> ir.Value:
    sums = builder.bitcast(sums, FLOATS)
    if "avx512bf16" in FEATURES:
        return _call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, sums, x, weights)
    upper = [builder.and_(word, simd.integers(-0x10000)) for word in (x, weights)]
    lower = [builder.shl(word, simd.integers(16)) for word in (x, weights)]
    for halves in upper, lower:
        factors = [builder.bitcast(half, FLOATS) for half in halves]
        sums = simd.call(builder, "fmuladd", *factors, sums)
    return sums


def _int8(builder: ir.IRBuilder, *words: ir.Value) -> ir.Value:
    if "avx512vnni" in FEATURES:
        return _call(builder, "x86.avx512.vpdpbusd.512", INTEGERS, *words)
    if "avxvnni" in FEATURES:
        return _in_parts(builder, _avx_vnni, 8, words)
    if "avx2" in FEATURES:
        return _in_parts(builder, _avx2, 8, words)
    if "dotprod" in FEATURES:
        return _in_parts(builder, _neon, 4, words)
    sums, x, weights = words
    widen_input = builder.ashr if INT8_LOWEST_INPUT else builder.lshr
    for shift in 0, 8, 16, 24:
        input_byte = widen_input(builder.shl(x, simd.integers(shift)), simd.integers(24))
        weight_byte = builder.ashr(builder.shl(weights, simd.integers(shift)), simd.integers(24))
        sums = builder.add(sums, builder.mul(input_byte, weight_byte))
    return sums


def _avx_vnni(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, weights: ir.Value) -> ir.Value:
    return _call(builder, "x86.avx512.vpdpbusd.256", sums.type, sums, x, weights)


def _avx2(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, weights: ir.Value) -> ir.Value:
    shorts = ir.VectorType(ir.IntType(16), 16)
    pairs = _call(builder, "x86.avx2.pmadd.ub.sw", shorts, *_as_bytes(builder, x, weights))
    return builder.add(
        sums, _call(builder, "x86.avx2.pmadd.wd", sums.type, pairs, shorts([1] * 16))
    )


def _neon(builder: ir.IRBuilder, sums: ir.Value, x: ir.Value, weights: ir.Value) -> ir.Value:
    """It is written out, since LLVM would refuse its intrinsic for a CPU whose name it lacks."""
    binding.initialize_native_asmparser()
    text = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
    signature = ir.FunctionType(sums.type, [sums.type] * 3)
    return builder.asm(signature, text, "=w,0,w,w", [sums, x, weights], side_effect=False)


def _as_bytes(builder: ir.IRBuilder, *words: ir.Value) -> list[ir.Value]:
    return [builder.bitcast(x, ir.VectorType(ir.IntType(8), 4 * x.type.count)) for x in words]


def _in_parts(
    builder: ir.IRBuilder, emit: Callable[..., ir.Value], elements: int, words: tuple[ir.Value, ...]
) -> ir.Value:
    """Apply an instruction whose registers have only that many elements."""
    parts = [
        emit(builder, *(simd.shuffle(builder, x, x, range(first, first + elements)) for x in words))
        for first in range(0, VECTOR_WIDTH, elements)
    ]
    while len(parts) > 1:
        elements *= 2
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [simd.shuffle(builder, low, high, range(elements)) for low, high in pairs]
    return parts[0]


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values)
