"""The ranks that train together, and the few small things that they tell each other.

These messages are JSON or safetensors over gloo: nothing is pickled, and no device is waited for.
Gradients and activations travel by the engines instead.
"""

import gc
import json
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import safetensors.torch
import torch
import torch.distributed as dist

from seqloom.errors import InputError
from seqloom.runs.weights import Weights, to_bytes

T = TypeVar("T")

_TIMEOUT = timedelta(hours=6)  # ranks wait this long for one that prepares data or decodes


@dataclass(frozen=True)
class World:
    """Ranks form `replicas` copies of the model, each of `stages` consecutive ranks."""

    rank: int = 0
    size: int = 1
    stages: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def replica(self) -> int:
        return self.rank // self.stages

    @property
    def replicas(self) -> int:
        return self.size // self.stages

    @property
    def stage(self) -> int:
        return self.rank % self.stages

    def all_gather(self, value: T) -> list[T]:
        """Give every rank the values of all ranks."""
        if self.size == 1:
            return [value]
        message = _as_tensor(json.dumps(value).encode())
        sizes = self._sizes(message)
        inbox = [torch.empty(max(sizes), dtype=torch.uint8) for _ in sizes]
        dist.all_gather(inbox, torch.nn.functional.pad(message, (0, max(sizes) - len(message))))
        return [
            json.loads(_as_bytes(padded[:size])) for padded, size in zip(inbox, sizes, strict=True)
        ]

    def all_sum(self, numbers: Mapping[str, float]) -> dict[str, float]:
        """Give every rank the sum of each number over all ranks."""
        return sum_dicts(self.all_gather(numbers))

    def gather(self, tensors: Weights) -> list[Weights]:
        """Give the main rank the tensors of all ranks, and the others nothing."""
        if self.size == 1:
            return [tensors]
        message = torch.empty(0) if self.is_main else _as_tensor(to_bytes(tensors))
        sizes = self._sizes(message)
        if not self.is_main:
            dist.send(message, 0)
            return []
        gathered = [tensors]
        for rank in range(1, self.size):
            received = torch.empty(sizes[rank], dtype=torch.uint8)
            dist.recv(received, rank)
            gathered.append(safetensors.torch.load(_as_bytes(received)))
        return gathered

    def gather_stages(self, tensors: Weights) -> Weights:
        """Give the main rank the tensors of all the stages of its replica, as one set."""
        stages = self.gather(tensors if self.replica == 0 else {})
        return {name: tensor for stage in stages for name, tensor in stage.items()}

    def on_main(self, action: Callable[[], T]) -> T:
        """Act on the main rank alone. All get its result, or its refusal."""
        if self.size == 1:
            return action()
        outcome: dict[str, Any] = {}
        if self.is_main:
            try:
                outcome["result"] = action()
            except InputError as error:
                outcome["refusal"] = str(error)
        outcome = self.all_gather(outcome)[0]
        if "refusal" in outcome:
            raise InputError(outcome["refusal"])
        return outcome["result"]

    def _sizes(self, message: torch.Tensor) -> list[int]:
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(sizes, torch.tensor([len(message)]))
        return [int(size) for size in sizes]


@contextmanager
def init_distributed() -> Iterator[World]:
    """Join the ranks that `torchrun` describes in the environment, or be the only one."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield World()
        return
    if dist.is_initialized():  # the program that calls us has joined them already
        yield World(dist.get_rank(), dist.get_world_size())
        return
    # Gloo's threads end only when nothing refers to the group, and one that outlives Python can
    # abort the process. This module's default arguments would refer to a group that it found.
    import_module("torch.distributed.nn")
    store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    store = dist.PrefixStore(agree_on_attempt(store, rank, size), store)
    dist.init_process_group(backend(), store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    try:
        yield World(rank, size)
    finally:
        gc.collect()  # an engine in a cycle of references may still hold the group
        dist.destroy_process_group()


def backend() -> str:
    """Use NCCL between GPUs, unless PyTorch was built without it, as it is for Windows."""
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    return "cpu:gloo,cuda:nccl" if has_nccl else "gloo"


def agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """Find a name that all the ranks of this start of the job share, and no earlier start had.

    The store outlives a restart, and still holds whatever the ranks that died wrote in it. So each
    rank posts a new token, and the main rank answers the latest tokens until all have heard.
    """
    token = f"seqloom/{uuid.uuid4().hex}"
    if rank:
        store.set(f"seqloom/token/{rank}", token)
        attempt = store.get(f"{token}/answer").decode()
        store.add(f"{attempt}/heard", 1)
        return attempt
    while store.add(f"{token}/heard", 0) < size - 1:
        for other in range(1, size):
            store.set(store.get(f"seqloom/token/{other}").decode() + "/answer", token)
        time.sleep(0.01)
    return token


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


def sum_dicts(dicts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Add up the values that have the same name."""
    totals: dict[str, Any] = {}
    for values in dicts:
        for name, value in values.items():
            totals[name] = totals.get(name, 0) + value
    return totals
