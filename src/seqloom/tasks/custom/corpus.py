"""The user's examples as a data set."""

import hashlib
import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import date
from enum import Enum
from numbers import Number
from pathlib import PurePath
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from seqloom.data.corpora import ExampleIndex, key_of
from seqloom.data.dataset import Batch, Dataset, Splits
from seqloom.data.holding_out import HoldingOut, hold_out
from seqloom.data.layout import Indices, Lengths, Rows
from seqloom.data.plans import ITEM, LENGTH, POSITIONS, Plan, plan_of, similar_lengths
from seqloom.data.sequences import with_progress
from seqloom.errors import InputError, log
from seqloom.settings.data import BatchSettings
from seqloom.tasks.custom.settings import FitSettings


def seed_generators(*key: int) -> None:
    """Make what Python, NumPy and PyTorch on the CPU draw next a function of these numbers."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserving_generators() -> Iterator[None]:
    """On leaving, put those three generators back as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class Examples(Protocol):
    """Anything with `len` and indexing."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Collate = Callable[[list[Any]], Any]
LengthOf = Callable[[Any], int]


@dataclass(frozen=True)
class CollatedBatch(Batch):
    collated: Any
    """What the user's loss is given."""
    random_key: tuple[int, ...]
    """The numbers that the loss's randomness derives from."""


@dataclass(frozen=True)
class Corpus:
    """One of the arguments of `fit`, with what one pass over it has found."""

    name: str
    examples: Examples
    lengths: Lengths
    digest: str
    index: ExampleIndex


class ExampleDataset(Dataset):
    """Some examples of a corpus. Whatever they draw as they are read follows from the position."""

    def __init__(
        self,
        corpus: Corpus,
        items: Indices,
        collate: Collate,
        batch: BatchSettings,
        seed: int | None,
        fewest_rows: int = 1,
    ) -> None:
        super().__init__(batch, seed, {corpus.name: corpus.digest}, corpus.index.select(items))
        self.corpus = corpus
        self.items = items
        self.fewest_rows = fewest_rows
        self._collate = collate
        self._lengths = corpus.lengths[items, None]

    def lengths(self, epoch: int) -> Lengths:
        return self._lengths

    def plan(self, epoch: int = 0) -> Plan:
        if self.seed is None:  # a model that pads needs a bound like that of its training batches
            positions = min(self.batch.tokens or POSITIONS, POSITIONS)
            batches = similar_lengths(self._lengths, self.batch.eval_size, positions)
            return plan_of(self._lengths, batches)
        plan = super().plan(epoch)
        if self.fewest_rows == 1 or self.batch.size == 1:
            return plan
        batches = _join_singles([rows[:, ITEM] for rows in plan], self._lengths[:, 0])
        return plan_of(self._lengths, batches, plan.buckets)

    def collate(self, rows: Rows, epoch: int) -> CollatedBatch:
        items = self.items[rows[:, ITEM]].tolist()
        key = (items[0],) if self.seed is None else (self.seed, epoch, items[0])
        seed_generators(*key, 1)
        collated = self._collate([self.corpus.examples[item] for item in items])
        tokens = int(rows[:, LENGTH].sum())
        counts = {"tokens": tokens, "examples": len(items)}
        return CollatedBatch(counts, tokens, collated, random_key=(*key, 2))


def read_splits(
    train: Examples,
    valid: Examples | None,
    collate: Collate,
    length_of: LengthOf,
    settings: FitSettings,
    fewest_rows: int,
) -> Splits:
    """Make the data sets of a run. Without `valid`, a part of `train` is held out."""
    training = _scan("train", train, length_of)
    training_items = np.arange(len(train))
    if valid is not None:
        validation = _scan("valid", valid, length_of)
        validation_items = np.arange(len(valid))
    else:
        validation = training
        split = hold_out(training.index, HoldingOut("examples", most=1000))
        training_items = split.training
        validation_items = split.held_out
    seed = settings.train.seed
    return Splits(
        ExampleDataset(training, training_items, collate, settings.batch, seed, fewest_rows),
        ExampleDataset(validation, validation_items, collate, settings.batch, seed=None),
    )


def _scan(name: str, examples: Examples, length_of: LengthOf) -> Corpus:
    """Read every example once, for its length and its key."""
    if not hasattr(examples, "__len__") or not hasattr(examples, "__getitem__"):
        raise InputError(
            f"{name} must have len and indexing, as a list or a Dataset does, "
            f"and a {type(examples).__name__} does not; for a DataLoader, give its dataset"
        )
    if not len(examples):
        raise InputError(f"{name} has no examples")
    is_repeatable = _content_of_first(examples) == _content_of_first(examples)
    if not is_repeatable:
        log.warning(
            "%s gives another example each time it is read, from a generator of its own, so a "
            "resume will not give the same bits; draw from random, numpy.random or torch instead",
            name,
        )
    lengths = np.empty(len(examples), np.int64)
    keys = np.empty(len(examples), np.int64)
    seed_generators(0)
    for index in with_progress(range(len(examples)), f"Reading {name}", every=64):
        example = examples[index]
        lengths[index] = _checked_length(length_of(example), f"{name}[{index}]")
        content = _content_of(example) if is_repeatable else None
        if is_repeatable and content is None:
            log.warning(
                "%s has objects that cannot be read, so a change in those examples, or a copy of "
                "one, will go unnoticed; tensors, arrays, numbers and text can be",
                name,
            )
        unlike_any_other = f"{name}[{index}]".encode()
        keys[index] = key_of(content or unlike_any_other)
    digest = hashlib.sha256(keys.tobytes() + (lengths.tobytes() if is_repeatable else b""))
    index_of_all = ExampleIndex.of(keys, [len(keys)], lambda item: f"{name}[{item}]")
    return Corpus(name, examples, lengths, digest.hexdigest(), index_of_all)


def _content_of_first(examples: Examples) -> bytes | None:
    seed_generators(0)
    return _content_of(examples[0])


def _content_of(value: Any, is_in_object: bool = False) -> bytes | None:
    """Write out an example's data, or return None if some object in it is not understood.

    An object's attributes are read, but not those of objects in it, which may lead anywhere.
    """
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().cpu().contiguous()
        data = dense.flatten().view(torch.uint8).numpy().tobytes() if dense.numel() else b""
        return f"{dense.dtype}{tuple(dense.shape)}".encode() + data
    if hasattr(value, "__array_interface__") and not isinstance(value, np.generic):
        value = np.asarray(value)  # an image, perhaps
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    if value is None or isinstance(
        value, str | bytes | Number | np.generic | PurePath | date | Enum
    ):
        return f"{value!s},".encode(errors="backslashreplace")
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    elif not isinstance(value, Mapping | tuple | list) and not is_in_object:
        is_in_object = bool(getattr(value, "__dict__", None))
        value = vars(value) if is_in_object else value
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if not isinstance(value, tuple | list | np.ndarray):
        return None
    parts = [f"[{len(value)}".encode()]
    for part in value:
        if (content := _content_of(part, is_in_object)) is None:
            return None
        parts.append(content)
    return b"".join(parts)


def _checked_length(length: Any, where: str) -> int:
    """An empty example counts as 1, so that it still has a place in a batch."""
    try:
        if operator.index(length) >= 0:
            return max(operator.index(length), 1)
    except TypeError:
        pass
    raise InputError(f"lengths must give a whole number, and for {where} it gave {length!r:.80}")


def _join_singles(batches: Sequence[Indices], lengths: Lengths) -> list[Indices]:
    """Join each batch of one example to the batch next to it in length. Their order stays."""
    by_length = sorted(range(len(batches)), key=lambda index: lengths[batches[index]].max())
    joined: dict[int, Indices] = {}
    waiting = batches[0][:0]
    for index in by_length:
        batch = np.concatenate([waiting, batches[index]])
        waiting = batch if len(batch) == 1 else batch[:0]
        if len(batch) > 1:
            joined[index] = batch
    if not joined:
        return list(batches)
    longest = next(reversed(joined))
    joined[longest] = np.concatenate([joined[longest], waiting])
    return [joined[index] for index in sorted(joined)]
