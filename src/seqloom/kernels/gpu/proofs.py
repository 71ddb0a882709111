"""A GPU's fast path is trusted only once it has given what its plain reference does.

Kernels are compiled on the user's machine, for a card and a driver that no test has seen.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqloom.errors import log

_TOLERANCES = {torch.bfloat16: 0.05, torch.float16: 0.01}
_TOLERANCE = 0.005  # which leaves room for TF32
_NOISE = 1e-5


class Disagreement(ArithmeticError):
    """A fast path has given other results than its reference."""


@torch.no_grad()
def compare(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
    """Raise if they differ by more than rounding. Return False if the reference is not finite.

    A result may be nothing but rounding, so an error that is small beside the largest is let pass.
    """
    if [(x.shape, x.dtype) for x in found] != [(y.shape, y.dtype) for y in wanted]:
        raise Disagreement("its results have other shapes than the plain operations'")
    sizes = torch.stack([y.float().norm() for y in wanted])
    if not sizes.isfinite().all():
        return False
    errors = torch.stack(
        [(x.float() - y.float()).norm() for x, y in zip(found, wanted, strict=True)]
    )
    tolerance = max(_TOLERANCES.get(y.dtype, _TOLERANCE) for y in wanted)
    if not (errors <= tolerance * sizes + _NOISE * sizes.max()).all():
        raise Disagreement("its results differ from the plain operations'")
    return True


def note_failure(path: str, instead: str, cause: BaseException) -> None:
    first_line = str(cause).partition("\n")[0]
    log.warning("%s does not work here, so %s, which is slower (%s)", path, instead, first_line)
