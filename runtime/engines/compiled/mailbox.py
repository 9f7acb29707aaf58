"""The memory through which a kernel passes tasks to the spin worker, without Python or the GIL.

A mailbox is an int64 matrix. Its first element is the state: idle, running, or a posted task, which
is a positive integer. The rows from `FIRST_SLOT` on describe the tasks' arguments. The caller posts
a task, does its own part, and then reclaims the task, so it never waits for a worker to start.
"""

import ctypes
import sys
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import int32, int64
from numba.extending import intrinsic

from .jit import inline_kernel, view_kernel
from .matmul import get_address

Array = np.ndarray

SLOT_SIZE = 4  # an array's address, its first dimension and its last, and padding
FIRST_SLOT = 4  # the state has its cache lines to itself
NO_TASK = 0  # also the idle state
_RUNNING = -1
_POLLS_PER_YIELD = 8192  # 20 to 50 µs
_MAX_IDLE_POLL_COUNT = 24 * _POLLS_PER_YIELD

# A polling thread yields its core at times, in case the other thread is waiting for that core.
if sys.platform == "win32":
    _yield_function = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_function = ctypes.CDLL(None).sched_yield
llvmlite.binding.add_symbol("cmlp_yield_core", ctypes.cast(_yield_function, ctypes.c_void_p).value)
_yield_core: Any = numba.types.ExternalFunction("cmlp_yield_core", int32())


@intrinsic
def _compare_and_swap(typing_context: Any, mailbox: Any, expected: Any, desired: Any) -> Any:
    """Return the state and, if it equals `expected`, replace it with `desired`, atomically."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        state = context.make_array(mailbox)(context, builder, arguments[0]).data
        return builder.extract_value(builder.cmpxchg(state, *arguments[1:], "seq_cst"), 0)

    return int64(mailbox, int64, int64), generate_code


_swap_state: Any = _compare_and_swap


@inline_kernel
def post_task(mailbox: Array, task: int) -> None:
    """Offer `task` to the worker. The caller must call `reclaim_task` before it returns."""
    _swap_state(mailbox, NO_TASK, task)


@inline_kernel
def reclaim_task(mailbox: Array, task: int) -> bool:
    """Return True if the caller must run `task` itself, or False once the worker has run it."""
    if _swap_state(mailbox, task, NO_TASK) == task:
        return True
    poll_count = 1
    while _swap_state(mailbox, NO_TASK, NO_TASK) != NO_TASK:
        poll_count += 1
        if poll_count % _POLLS_PER_YIELD == 0:
            _yield_core()
    return False


@inline_kernel
def claim_task(mailbox: Array) -> int:
    """Wait for a task and return it, or return `NO_TASK` after about half a millisecond."""
    for poll_count in range(1, _MAX_IDLE_POLL_COUNT):
        task: int = _swap_state(mailbox, NO_TASK, NO_TASK)
        if task > 0 and _swap_state(mailbox, task, _RUNNING) == task:
            return task
        if poll_count % _POLLS_PER_YIELD == 0:
            _yield_core()
    return NO_TASK


@inline_kernel
def complete_task(mailbox: Array) -> None:
    """Report that the task from `claim_task` is done."""
    _swap_state(mailbox, _RUNNING, NO_TASK)


@inline_kernel
def write_array(slot: Array, array: Array | None) -> None:
    """Describe a C-contiguous vector or matrix in `slot`, which does not keep it alive.

    None is described as an empty array.
    """
    if array is None:
        slot[0] = slot[1] = slot[2] = 0
        return
    slot[0] = get_address(array)
    slot[1] = array.shape[0]
    slot[2] = array.shape[-1]


@view_kernel
def read_vector(slot: Array, dtype: Any) -> Any:
    """Return a view of the vector that `write_array` described in `slot`."""
    pointer: Any = np.uintp(slot[0])
    return numba.carray(pointer, slot[1], dtype)


@view_kernel
def read_matrix(slot: Array, dtype: Any) -> Any:
    """Return a view of the matrix that `write_array` described in `slot`."""
    pointer: Any = np.uintp(slot[0])
    return numba.carray(pointer, (slot[1], slot[2]), dtype)
