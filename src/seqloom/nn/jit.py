"""Compiling with Numba, whose cache on disk saves time but is never needed."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys

compile_clock = event.TimingListener()
event.register("numba:compile", compile_clock)


def seconds_compiling() -> float:
    """Return the time that this process has spent on kernels which were not in the cache."""
    return compile_clock.duration if compile_clock.done else 0.0


def jit(signature: str | None = None, **options: Any) -> Callable[[Any], Any]:
    """Make a decorator that compiles a function to run without the interpreter lock.

    With a signature it is compiled at once, and for that alone.
    """

    def decorate(function: Any) -> Any:
        compiled = numba.njit(nogil=True, **options)(function)
        _cache_on_disk(compiled, function)
        if signature:
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return decorate


def c_function(signature: Any, function: Callable[..., None]) -> Any:
    """Compile a function that can be called by its `address`, for as long as it is kept."""
    compiled = CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    _cache_on_disk(compiled, function)
    compiled.compile()
    return compiled


def _cache_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    with suppress(RuntimeError):  # Numba has found no folder that it may write to
        compiled._cache = _ForgivingCache(function)


class _ForgivingCache(FunctionCache):
    """Takes a damaged file for an empty cache, and does without one that cannot be written."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method would first import all that compiling needs, for half a second.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)
