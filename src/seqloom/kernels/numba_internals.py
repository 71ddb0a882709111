"""Compiling with Numba: all that seqloom uses of its private interfaces.

Without them kernels are compiled in every process and count references, which only costs time.
`call_compiled`, `cgutils` and `imputils` have no stand-in, so `pyproject.toml` bounds the version.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import cgutils, event, imputils

__all__ = [
    "c_function",
    "call_compiled",
    "cgutils",
    "compile_clock",
    "cpu_features",
    "imputils",
    "jit",
]

compile_clock = event.TimingListener()
event.register("numba:compile", compile_clock)


def seconds_compiling() -> float:
    """Return the time that this process has spent on kernels which were not in the cache."""
    return compile_clock.duration if compile_clock.done else 0.0


def jit(
    signature: str | None = None, counts_references: bool = True, **options: Any
) -> Callable[[Any], Any]:
    """Make a decorator that compiles a function to run without the interpreter lock.

    With a signature it is compiled at once, and for that alone. A function that allocates nothing
    need not count the references of its views. A brief one keeps the lock, with `nogil=False`,
    since a lane that lets go of it must wait to be woken.
    """
    with suppress(AttributeError):
        if not counts_references and numba.core.cpu.CPUTargetOptions._nrt:
            options["_nrt"] = False

    def decorate(function: Any) -> Any:
        compiled = numba.njit(**{"nogil": True} | options)(function)
        _cache_on_disk(compiled, function)
        if signature:
            compiled.compile(signature)
            compiled.disable_compile()
        return compiled

    return decorate


def c_function(signature: Any, function: Callable[..., None]) -> Any:
    """Compile a function that can be called by its `address`, for as long as it is kept."""
    try:
        from numba.core.ccallback import CFunc

        compiled = CFunc(function, (signature.args, signature.return_type), locals={}, options={})
    except (ImportError, TypeError):
        return numba.cfunc(signature)(function)
    _cache_on_disk(compiled, function)
    compiled.compile()
    return compiled


def call_compiled(context: Any, builder: Any, kind: Any, signature: Any, args: Any) -> Any:
    """Emit a call of the compiled function whose type is `kind`. Return whether it has raised."""
    compiled = kind.dispatcher.get_compile_result(signature)
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, signature, args)
    return status.is_error


def cpu_features() -> str:
    """List the extensions that Numba compiles for, as LLVM writes them."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES
    try:
        return numba.core.codegen.get_host_cpu_features()
    except AttributeError:
        return binding.get_host_cpu_features().flatten()


def _cache_on_disk(compiled: Any, function: Callable[..., Any]) -> None:
    # The first is for a Numba that has found no folder that it may write to.
    with suppress(RuntimeError, ImportError, AttributeError):
        compiled._cache = _cache_class()(function)


@cache
def _cache_class() -> Any:
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    digest = hashlib.sha256(sources).hexdigest()
    index_key = FunctionCache._index_key

    class ForgivingCache(FunctionCache):
        """Takes a damaged file for an empty cache, and does without one that cannot be written."""

        def _index_key(self, signature: Any, codegen: Any) -> Any:
            # Numba's own key covers only the kernel's file, and not the helpers that it calls.
            return *index_key(self, signature, codegen), digest

        def load_overload(self, signature: Any, context: Any) -> Any:
            try:
                # Numba's own method would first import all that compiling needs, for half a second.
                rtsys.initialize(context)
                return self._load_overload(signature, context)
            except Exception:  # unpickling a damaged file can raise anything
                with suppress(OSError):
                    self.flush()
                return None

        def save_overload(self, signature: Any, result: Any) -> None:
            with suppress(Exception):
                super().save_overload(signature, result)

    return ForgivingCache
