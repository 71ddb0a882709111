"""Running compiled code on PyTorch's threads without the interpreter.

Handing its lock to a second thread and back takes as long as a small model's whole step.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from seqloom.kernels.numba_internals import call_compiled, cgutils

_INDEX = ir.IntType(64)
_CALLBACK = ir.FunctionType(ir.VoidType(), [_INDEX] * 3)
_PARALLEL_FOR = ir.FunctionType(ir.IntType(32), [*[_INDEX] * 3, _CALLBACK.as_pointer(), _INDEX])


@intrinsic
def fork(typing: Any, task: Any, team: Any, part: Any, parts: Any, args: Any) -> Any:
    """Call `task(part, parts, *args)`, and return whether that has failed.

    Unless `team` is 0, it is the address of `parallel_for`, and all the parts are called.
    """
    of_task = task.get_call_type(typing, (types.int64, types.int64, *args), {})

    def generate(context: Any, builder: Any, _: Any, values: Any) -> ir.Value:
        _, team, part, parts, args = values
        fields = [cgutils.false_bit, parts, args]
        frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
        callback = ir.Function(builder.module, _CALLBACK, builder.module.get_unique_name("parts"))
        callback.linkage = "internal"

        own = ir.IRBuilder(callback.append_basic_block())
        first, end, address = callback.args
        shared = own.inttoptr(address, frame.type)
        _, own_parts, own_args = cgutils.unpack_tuple(own, own.load(shared), len(fields))
        with cgutils.for_range(own, end, first) as loop:
            given = [loop.index, own_parts, *cgutils.unpack_tuple(own, own_args, len(args.type))]
            with own.if_then(call_compiled(context, own, task, of_task, given)):
                own.store(cgutils.true_bit, cgutils.gep_inbounds(own, shared, 0, 0))
        own.ret_void()

        address = builder.ptrtoint(frame, _INDEX)
        with builder.if_else(cgutils.is_null(builder, team)) as (alone, together):
            with alone:
                builder.call(callback, [part, builder.add(part, _INDEX(1)), address])
            with together:
                parallel_for = builder.inttoptr(team, _PARALLEL_FOR.as_pointer())
                builder.call(parallel_for, [_INDEX(0), parts, _INDEX(1), callback, address])
        return builder.extract_value(builder.load(frame), 0)

    return types.boolean(task, types.int64, types.int64, types.int64, args), generate
