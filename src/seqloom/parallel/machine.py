"""What this process may use: devices, their precisions, cores and memory."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path

import psutil
import torch
from torch import Tensor

from seqloom.errors import InputError
from seqloom.kernels.cpu.products import Arithmetic, Precision, fastest_precision, instruction_set

_CGROUP = Path("/sys/fs/cgroup")

# These are the options of `mallopt`, as glibc's malloc.h numbers them.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_VECTOR_MATH = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def find_device(name: str, setting: str = "train.device") -> torch.device:
    """Find the named device. Where no number is given, each rank of a machine takes its own.

    `auto` passes over other accelerators than CUDA. Apple's MPS would launch an operation at a
    time where the CPU has compiled kernels.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name.lower() == "auto":
        name = "cuda" if accelerator and accelerator.type == "cuda" else "cpu"
    try:
        device = torch.device(name.lower())
    except RuntimeError as error:
        raise InputError(f"{setting}: {name!r} is not a device; try cpu, cuda or cuda:1") from error
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    present = accelerator and device.type == accelerator.type
    if not present or index >= torch.accelerator.device_count():
        raise InputError(f"{setting}: this machine has no {device.type}:{index}; try cpu")
    return torch.device(device.type, index)


def local_ranks() -> int:
    """Count the ranks that `torchrun` has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def usable_threads() -> int:
    """Count this rank's share of the cores that affinity, a container and PyTorch allow."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(min(min(cores, _quota_of_cores()) // local_ranks(), torch.get_num_threads()), 1)


@cache
def _quota_of_cores() -> int:
    for files in ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        with suppress(OSError, ValueError):
            text = " ".join((_CGROUP / file).read_text() for file in files)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return sys.maxsize


def memory_of(device: torch.device) -> int:
    """Return how many bytes of memory this process may use on the device."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for file in "memory.max", "memory/memory.limit_in_bytes":
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUP / file).read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. By default it maps and faults them in anew at every step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """Hand back what `keep_freed_memory` has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def settle_vector_math() -> None:
    """Call each of MKL's elementwise functions once, before several threads can.

    MKL 2024.2 chooses a function's kernel at its first call, and a thread that comes meanwhile may
    be given a less accurate one (pytorch/pytorch#188792).
    """
    for dtype in torch.float32, torch.float64:
        for name in _VECTOR_MATH.split():
            getattr(torch, name)(torch.full((1,), 0.5, dtype=dtype, device="cpu"))


class TrainingPrecision:
    """Applies a value of `train.precision`, and says what it has come to.

    On a GPU with bfloat16, `auto` is autocast. On such a CPU it lowers only the factors of the
    products in an update, so the compiled kernels stay in use, and validation stays exact.
    """

    def __init__(self, name: str, device: torch.device, fixed: Collection[Tensor] = ()) -> None:
        self._device = device
        products = Precision.FLOAT32
        if name == "auto" and device.type == "cpu":
            products = fastest_precision()
            name = "bfloat16 products" if products == Precision.BFLOAT16 else "float32"
        elif name == "auto":
            is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(False)
            name = "bfloat16" if is_native else "float32"
        self._arithmetic = Arithmetic(products, fixed=fixed)
        self.autocast_dtype = _AUTOCAST_DTYPES.get(name)
        self.meaning = f"{name} on {instruction_set() if device.type == 'cpu' else device.type}"
        self.description = f"on {device}, in {name}"

    def autocast(self) -> AbstractContextManager[object]:
        """Enter this for every forward pass."""
        enabled = self.autocast_dtype is not None
        return torch.autocast(self._device.type, self.autocast_dtype, enabled=enabled)

    def training_products(self) -> AbstractContextManager[object]:
        """Enter this for the forward and backward passes of an update."""
        return self._arithmetic.in_use()
