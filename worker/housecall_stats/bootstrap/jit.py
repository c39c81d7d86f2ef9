"""Compile Numba kernels, and run them on several threads."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import types
from numba.extending import intrinsic


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for this CPU, to run without the GIL. The result is cached on disk."""
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy")(function))


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` inline into each kernel that calls it."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to each item in its own thread. The first item uses the calling thread.

    Numba's own thread pool is not used, because it aborts the process when two threads enter it in
    parallel. Each call creates a new `ThreadPoolExecutor`, because a persistent pool would hang in
    a forked child process.
    """
    first_item, *other_items = items
    with ThreadPoolExecutor(max(len(other_items), 1)) as pool:
        other_results = pool.map(function, other_items)
        return [function(first_item), *other_results]


def map_in_thread_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Apply `function` to many items with one thread per core, and yield the results in order.

    An interruption cancels the items that have not started.
    """
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        yield from pool.map(function, items)


def _define_prefetch_intrinsic(typing_context: Any, array: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(data, [arguments[1]])
        flag_type = ir.IntType(32)
        function_type = ir.FunctionType(
            ir.VoidType(), [address.type, flag_type, flag_type, flag_type]
        )
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type)
        # The flags mean: for reading, with no temporal locality, into the data cache.
        builder.call(function, [address, flag_type(0), flag_type(0), flag_type(1)])

    return types.void(array, offset), generate_code


# prefetch(array, offset) starts loading an element, by its flat offset, into the cache.
prefetch = cast(Callable[[Any, Any], None], intrinsic(_define_prefetch_intrinsic))
