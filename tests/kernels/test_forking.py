"""Compiled tasks on PyTorch's threads."""

import numpy as np
import pytest

from seqloom.kernels.cpu.products import threads
from seqloom.kernels.cpu.products.forking import fork
from seqloom.kernels.numba_internals import jit
from seqloom.parallel.lanes import Lanes

pytestmark = pytest.mark.quick


@jit()
def count(part, parts, counts, size_of_last):
    counts[part] += parts + len(np.empty(size_of_last if part == parts - 1 else 0))


@jit()
def counting(team, part, parts, args):
    return fork(count, team, part, parts, args)


@pytest.mark.parametrize(("has_team", "wanted"), [(True, [3, 3, 3, 0]), (False, [1, 0, 0, 0])])
def test_each_part_runs_once_and_a_failure_is_raised(has_team, wanted, monkeypatch):
    if not has_team:
        monkeypatch.setattr(threads, "parallel_for", lambda: 0)
    counts = np.zeros(4, np.int64)
    with Lanes(divide=False, threads=3):
        threads.fork_in_threads(counting, 4, counts, 0)
        assert counts.tolist() == wanted
        with pytest.raises(MemoryError):
            threads.fork_in_threads(counting, 4, counts, 2**55)
