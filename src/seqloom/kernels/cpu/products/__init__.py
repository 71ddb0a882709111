"""Matrix products. This is the one place that chooses how a product runs.

The choice follows from the device, the instruction set and the shape, and never from a timing, so
results repeat. No flag of PyTorch's is read or changed, but for autocast.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Lock
from typing import Any, TypeVar

import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from seqloom.kernels.cpu.kernel import compiles
from seqloom.kernels.cpu.products.blocks import Packed, by_packed, in_huge_pages, pack_columns
from seqloom.kernels.cpu.products.instructions import (
    FEATURES,
    PANEL_WIDTH,
    Precision,
    instruction_set,
)
from seqloom.kernels.cpu.products.threads import multiply, multiply_by_packed

__all__ = [
    "LARGE",
    "Arithmetic",
    "Packed",
    "Precision",
    "add_product",
    "by_weight",
    "fastest_precision",
    "frozen_linear",
    "frozen_precision",
    "input_gradient",
    "instruction_set",
    "made_once",
    "matmul",
    "pack",
    "packed_once",
    "suits_micro_kernel",
    "weight_gradient",
]

T = TypeVar("T")

_FEWEST_ROWS = 8  # with fewer, packing the other matrix costs more than it saves
_STRIP_WEIGHTS = 2**21
LARGE = 550_000_000
"""A model of more weights must spare the memory, and cannot keep them packed both ways."""


class Arithmetic:
    """Says in which precision float32 tensors on the CPU are multiplied. Sums are never lowered.

    With `frozen`, no weight changes for as long as this object is used, so each is packed once.
    int8 needs that, and serves only for products by weights. `fixed` lists those that do not change
    where others do, which are packed once too if they are not too many.
    """

    def __init__(
        self,
        precision: Precision = Precision.FLOAT32,
        frozen: bool = False,
        fixed: Collection[Tensor] = (),
    ) -> None:
        self.precision = precision
        self.frozen = frozen
        self.fixed = set(fixed if sum(map(Tensor.numel, fixed)) <= LARGE else ())
        self.kept: dict[Hashable, Any] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Apply it in this thread and its lanes, to backward passes too."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current = ContextVar("arithmetic", default=Arithmetic())  # noqa: B039 - this one keeps nothing
_packing = Lock()


def fastest_precision() -> Precision:
    """Return the precision that this CPU trains fastest in."""
    return Precision.BFLOAT16 if "avx512bf16" in FEATURES else Precision.FLOAT32


def frozen_precision() -> Precision | None:
    """Return the precision that is in use, if no weight changes meanwhile."""
    arithmetic = _current.get()
    return arithmetic.precision if arithmetic.frozen else None


def made_once(key: Hashable, make: Callable[[], T]) -> T:
    """Keep what is made of weights that do not change, with the arithmetic that is in use."""
    kept = _current.get().kept
    with _packing:  # all lanes come to a weight at about the same time
        if key not in kept:
            kept[key] = make()
    return kept[key]


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for two matrices. This has no gradient."""
    if not suits_micro_kernel(left.shape[0], left, right):
        return _by_library(left, right)
    out = left.new_empty((left.shape[0], right.shape[1]))
    multiply(out.numpy(), None, _as_array(left), _as_array(right).T, _unpacked_precision())
    return out


def by_weight(x: Tensor, weight: Tensor, bias: Tensor | None, rectify: bool = False) -> Tensor:
    """Return `x @ weight.T + bias`, through a ReLU if `rectify`. This has no gradient.

    The bias may have a row for each of `x`. A frozen weight may be held in 16 bits.
    """
    is_kept = _is_packed_once(x, weight)
    if not is_kept and weight.itemsize < x.itemsize:
        out, strips = x.new_empty((len(x), len(weight))), _strips(weight)
        for some, strip in zip(out.split(len(strips[0]), dim=1), strips, strict=True):
            some.copy_(by_weight(x, strip.to(x.dtype), None))
        out = out if bias is None else out.add_(bias)
        return out.relu_() if rectify else out
    if not is_kept and not suits_micro_kernel(x.shape[0], x, weight):
        out = _by_library(x, weight.T, bias)
        return out.relu_() if rectify else out
    out = x.new_empty((x.shape[0], weight.shape[0]))
    addend = None if bias is None else np.atleast_2d(bias.numpy(force=True))
    if is_kept:
        _by_kept(out, addend, x, weight, rectify)
    else:
        factors = _as_array(x), _as_array(weight)
        multiply(out.numpy(), addend, *factors, _unpacked_precision(), rectify)
    return out


def frozen_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[..., Any]:
    """Prepare `by_weight` for arrays, since for a single row tensors cost as much as the product.

    The function takes `x` and, in place of the bias, anything else to add.
    """
    packed, width = packed_once(weight), len(weight)
    own = np.zeros((1, width), np.float32) if bias is None else bias.numpy(force=True)[None]

    def multiplied(x: Any, addend: Any = own) -> Any:
        out = np.empty((len(x), width), np.float32)
        multiply_by_packed(out, addend, x, packed, False)
        return out

    return multiplied


def input_gradient(d_out: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return `d_out @ weight`. Given a contiguous matrix `onto`, add it to that."""
    if _is_packed_once(d_out, weight):
        out = d_out.new_empty((len(d_out), weight.shape[1])) if onto is None else onto
        _by_kept(out, None if onto is None else onto.numpy(), d_out, weight.T, False)
        return out
    if weight.itemsize < d_out.itemsize:
        strips = _strips(weight)
        out = d_out.new_zeros((len(d_out), weight.shape[1])) if onto is None else onto
        for some, strip in zip(d_out.split(len(strips[0]), dim=1), strips, strict=True):
            out += matmul(some, strip.to(d_out.dtype))
        return out
    return matmul(d_out, weight) if onto is None else onto.add_(matmul(d_out, weight))


def weight_gradient(d_out: Tensor, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return `d_out.T @ x`. Given a contiguous matrix `onto`, add it to that and return the sum."""
    if suits_micro_kernel(d_out.shape[1], d_out, x):
        out = x.new_empty((d_out.shape[1], x.shape[1])) if onto is None else onto
        addend = None if onto is None else onto.numpy()
        multiply(out.numpy(), addend, _as_array(d_out).T, _as_array(x).T, _unpacked_precision())
        return out
    if onto is None:
        return _by_library(d_out.T, x).to(x.dtype)
    if torch.is_autocast_enabled(x.device.type) or _wants_bfloat16(x):
        return onto.add_(_by_library(d_out.T, x))  # the sum keeps its full precision
    return onto.addmm_(d_out.T, x)


def pack(weight: Tensor) -> Any:
    """Prepare a (depth, width) matrix as the right-hand side of `add_product`.

    A library rearranges the weights on every call, which for the 10 to 60 rows of one time step
    costs about as much as the arithmetic.
    """
    if not compiles(weight):
        return weight
    return packed_once(weight.T) if frozen_precision() else _packed(weight.T)


def add_product(out: Tensor, x: Tensor, weight: Any, step: int) -> None:
    """Add `x @ weight` to `out`, in a kernel. `weight` is what `pack` has made.

    Odd and even steps go through the weights in opposite directions, so that each begins with
    those that the last has left in the cache.
    """
    out.addmm_(x, weight)


@overload(add_product, strict=False)
def _compiled_add_product(*kinds: Any) -> Any:
    def add(out: Any, x: Any, weight: Any, step: int) -> None:
        by_packed(out, out, x, weight.panels, weight.precision, weight.kernel, False, step % 2 > 0)

    return add


def suits_micro_kernel(rows: int, left: Tensor, right: Tensor) -> bool:
    """Choose between our micro-kernel and PyTorch's library, for matrices that are not packed.

    On x86 ours is near MKL at its best, and MKL leaves AMD's wide registers unused. Intel's AMX
    and Apple's matrix units are far ahead of any vector code, and only libraries reach them.
    """
    if not (compiles(left) and compiles(right)) or torch.is_autocast_enabled("cpu"):
        return False
    if rows < _FEWEST_ROWS or not right.numel():
        return False
    if _current.get().precision == Precision.BFLOAT16:
        return "amx-bf16" not in FEATURES
    return "avx2" in FEATURES


def _wants_bfloat16(x: Tensor) -> bool:
    return compiles(x) and _current.get().precision == Precision.BFLOAT16


def _by_library(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if _wants_bfloat16(left):
        product = (left.bfloat16() @ right.bfloat16()).float()
    else:
        product = left @ right
    return product if bias is None else product.to(bias.dtype).add_(bias)


def _is_packed_once(x: Tensor, weight: Tensor) -> bool:
    arithmetic = _current.get()
    if arithmetic.frozen:
        return compiles(x)
    return weight in arithmetic.fixed and suits_micro_kernel(_FEWEST_ROWS, x, x)


def _strips(weight: Tensor) -> Sequence[Tensor]:
    """Cut a weight of 16 bits into rows that are widened together."""
    return weight.split(max(_STRIP_WEIGHTS // weight.shape[1] // PANEL_WIDTH, 1) * PANEL_WIDTH)


def _by_kept(out: Tensor, addend: Any, x: Tensor, columns: Tensor, rectify: bool) -> None:
    rows = np.ascontiguousarray(x.numpy(force=True))
    multiply_by_packed(out.numpy(), addend, rows, packed_once(columns), rectify)


def _packed(columns: Tensor) -> Packed:
    precision = _current.get().precision
    if columns.dtype == torch.float32:
        return pack_columns(_as_array(columns), precision)
    first, panels = 0, None
    for strip in _strips(columns):
        packed = pack_columns(_as_array(strip.float()), precision)
        if panels is None:
            panels = in_huge_pages((-(-len(columns) // PANEL_WIDTH), *packed.panels.shape[1:]))
        panels[first : first + len(packed.panels)] = packed.panels
        first += len(packed.panels)
    return packed._replace(panels=panels)


def packed_once(columns: Tensor) -> Packed:
    """Pack a frozen weight, or find it with the arithmetic that is in use."""
    key = (columns.data_ptr(), columns.shape, columns.stride())
    return made_once(key, lambda: _packed(columns))


def _unpacked_precision() -> Precision:
    precision = _current.get().precision
    return Precision.FLOAT32 if precision == Precision.INT8 else precision


def _as_array(x: Tensor) -> Any:
    """View a matrix or a stack whose rows or columns are contiguous, and copy any other."""
    return (x if 1 in x.stride()[-2:] else x.contiguous()).numpy(force=True)
