"""Making a batch of the user's examples, whatever their tensors are nested in."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from copy import copy
from dataclasses import fields, is_dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_sequence

from seqloom.errors import InputError

_NUMBERS = (Number, np.number, np.bool_)


def pad_collate(examples: Sequence[Any], where: str = "example") -> Any:
    """Stack numbers, and pad tensors with zeros to (examples, longest, ...).

    Tuples, lists and dicts keep their form. Arrays and lists of numbers count as tensors, and
    anything else, such as text, is gathered in a list.
    """
    first = examples[0]
    if isinstance(first, Mapping):
        _require_alike([sorted(map(str, example)) for example in examples], "keys", where)
        return {
            key: pad_collate([example[key] for example in examples], f"{where}[{key!r}]")
            for key in first
        }
    if isinstance(first, _NUMBERS):
        return torch.tensor(examples)
    if all(map(_is_tensor_like, examples)):
        return _pad(examples, where)
    if isinstance(first, list) and all(isinstance(item, str) for item in first):
        return list(examples)
    if isinstance(first, tuple | list):
        _require_alike([len(example) for example in examples], "numbers of parts", where)
        columns = enumerate(zip(*examples, strict=True))
        return _like(first, [pad_collate(column, f"{where}[{i}]") for i, column in columns])
    return list(examples)


def first_length(example: Any) -> int:
    """Return the length of the example's first tensor that has one, or 1 if there is none."""
    return next((len(tensor) for tensor in _tensors_in(example) if np.ndim(tensor)), 1)


def map_tensors(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Return the batch with each tensor in it replaced."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
        return batch.to(function(batch.data))  # type: ignore[arg-type]
    if isinstance(batch, tuple | list):
        return _like(batch, [map_tensors(function, part) for part in batch])
    if isinstance(batch, MutableMapping):
        mapped = copy(batch)
        mapped.update({key: map_tensors(function, part) for key, part in batch.items()})
        return mapped
    if is_dataclass(batch):
        record = copy(batch)
        for field in fields(batch):
            object.__setattr__(
                record, field.name, map_tensors(function, getattr(batch, field.name))
            )
        return record
    return batch


def _is_tensor_like(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, _NUMBERS) for item in value)
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    )


def _tensors_in(value: Any) -> Iterator[Any]:
    if _is_tensor_like(value):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(part)
    elif is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name) for field in fields(value)])


def _pad(values: Sequence[Any], where: str) -> Tensor:
    tensors = [value if isinstance(value, Tensor) else _as_tensor(value) for value in values]
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(tensors)
    _require_alike([len(shape) for shape in shapes], "numbers of dimensions", where)
    dtype = next(
        (tensor.dtype for tensor in tensors if tensor.is_floating_point()), tensors[0].dtype
    )
    if len({shape[1:] for shape in shapes}) == 1 and all(x.dtype == dtype for x in tensors):
        return pad_sequence(tensors, batch_first=True)
    padded = tensors[0].new_zeros(len(tensors), *map(max, zip(*shapes, strict=True)), dtype=dtype)
    for row, tensor in zip(padded, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return padded


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())  # it may be read-only, or run backwards
    return torch.tensor(value) if value else torch.zeros(0, dtype=torch.int64)


def _like(original: tuple[Any, ...] | list[Any], parts: list[Any]) -> Any:
    """Put the parts in the original's kind of container."""
    if hasattr(original, "_fields"):  # a named tuple
        return type(original)(*parts)
    return tuple(parts) if isinstance(original, tuple) else parts


def _require_alike(properties: list[Any], what: str, where: str) -> None:
    for other in properties:
        if other != properties[0]:
            raise InputError(
                f"{where} cannot be batched, as the examples have different {what} there "
                f"({properties[0]} and {other}); make them alike, or give fit a collate function"
            )
