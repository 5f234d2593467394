"""What the Gluon kernels share. They are written for Triton 3.6, and have no interpreter."""

from collections.abc import Callable
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`pronk_kernels.op.jit`, for Gluon."""
    return lambda function: gluon.jit(function, do_not_specialize=varying)


class Constants:
    """The base of a frozen dataclass that holds all that a kernel's variant is compiled for."""

    def __post_init__(self) -> None:
        # Triton unrolls and branches only on values of its own constant type.
        vars(self).update({name: gl.constexpr(value) for name, value in vars(self).items()})


@jit()
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), ARRIVALS)
    return made


@jit()
def arrive(barrier: gl.shared_memory_descriptor, due: gl.tensor = True) -> None:
    """One arrival for a whole warpgroup."""
    gl.thread_barrier()
    mbarrier.arrive(barrier, pred=due)


@jit()
def now(values: gl.tensor) -> gl.tensor:
    """Stops LLVM from computing 32-bit `values` any later, and what follows from them any sooner."""
    return gl.inline_asm_elementwise(
        "", "=f,0" if values.dtype.is_floating() else "=r,0", [values], values.dtype, False, 1
    )


@jit()
def bit_set(word: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Bit `column` of int64 `word`.

    An accumulator's columns differ between threads in bits 1 and 2 alone. After one shift, each test is of a constant.
    """
    half = gl.where(column & 32 == 0, word.to(gl.int32), (word >> 32).to(gl.int32))
    return half >> (column & 6) & 1 << (column & 25) != 0
