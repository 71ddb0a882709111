"""Pretend devices, `cpu:1` and `cpu:2`, which find a tensor that was left behind.

Their tensors hold real values in the CPU's memory, with a mark on the storage. As on a GPU, an
operation refuses tensors of different devices, and NumPy cannot read them.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST = torch.device("cpu")
ANYWHERE = None
"""For what PyTorch makes inside an operation, which on a real device it would make there."""

aten = torch.ops.aten
TAKE_INDICES_FROM_THE_HOST = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
_to, _numpy, _device = Tensor.to, Tensor.numpy, Tensor.device.__get__


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", _device(tensor))


def put(tensor, place):
    tensor.untyped_storage().place = place
    return tensor


def tensors_in(*nested):
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor) and x.layout == torch.strided]


class Propagation(TorchDispatchMode):
    """Gives each result the device of its arguments, in the backward pass too."""

    def __init__(self, lacks):
        super().__init__()
        self.lacks = lacks

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options, name = options or {}, operator.overloadpacket
        results = operator(*arguments, **options)
        if name in (aten.copy_, aten.set_) or operator.namespace != "aten":
            return results
        if name.__name__.startswith(("_foreach_", "_fused_adam")):  # each place in the lists alone
            for n in range(len(arguments[0])):
                own = [x[n] if isinstance(x, list) and x else x for x in (*arguments, results)]
                self.propagate(name, own[:-1], own[-1])
        elif name in TAKE_INDICES_FROM_THE_HOST:
            self.propagate(name, (arguments[0], arguments[2:]), results)
        else:
            self.propagate(name, (arguments, options), results, options.get("device", HOST))
        return results

    def propagate(self, name, arguments, results, asked=HOST):
        given = tensors_in(arguments)
        # The host's single numbers may join any operation.
        places = {place_of(x) for x in given if x.dim() or place_of(x) != HOST} - {ANYWHERE}
        if len(places) > 1:
            raise RuntimeError(f"{name} has tensors on {sorted(map(str, places))}")
        place = next(iter(places or map(place_of, given)), ANYWHERE)
        if name in self.lacks and place != HOST:
            raise NotImplementedError(f"{place} has no {name}")
        for result in tensors_in(results):
            put(result, place if asked == HOST else asked)


class Factories(TorchFunctionMode):
    """Puts a tensor that Python makes from nothing where it was asked for, or else on the host."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        result = function(*arguments, **options)
        if not isinstance(result, Tensor):
            return result
        given = tensors_in(arguments, options)
        if function is Tensor.new_tensor:
            return put(result, place_of(given[0]))
        return result if given else put(result, torch.device(options.get("device") or HOST))


class Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return put(gradient.clone(), ctx.origin), None


def to(tensor, *arguments, copy=False, **options):
    device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], Tensor):
        device = arguments[0].device
    converted = _to(tensor, dtype or tensor.dtype, copy=copy)
    return converted if device in (None, place_of(tensor)) else Transfer.apply(converted, device)


def numpy(tensor, force=False):
    if not (force or tensor.is_cpu):
        raise TypeError(f"NumPy cannot read a tensor on {tensor.device}")
    return _numpy(tensor.cpu(), force=force)


def find_device(name, *_):
    return torch.device(name.replace("auto", "cpu"))


@contextmanager
def pretend_devices(lacks=()):
    """`lacks` lists the operators that they do not have."""
    changes = {
        "device": property(lambda x: place_of(x) or HOST),
        "is_cpu": property(lambda x: x.device == HOST),
        "cpu": lambda x: x.to(HOST),
        "to": to,
        "numpy": numpy,
    }
    with ExitStack() as stack, Propagation(lacks), Factories():
        for name, value in changes.items():
            stack.enter_context(patch.object(Tensor, name, value))
        for module in "training.launch", "api.loading":
            stack.enter_context(patch(f"seqloom.{module}.find_device", find_device))
        yield
