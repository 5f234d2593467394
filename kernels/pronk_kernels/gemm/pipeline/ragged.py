"""TMA copies that stop at any row of a matrix, by the method of `triton.tools.ragged_tma`.

TMA clips only at a dimension's end. So the third of four dimensions ends at EDGE, a copy puts the end of its rows
there, and the second says which row of the matrix that is. The first cancels EDGE: so many of its strides are -EDGE
rows, modulo 2^64.
"""

from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from pronk_kernels.gluon import jit

EDGE = gl.constexpr(2**30)


def describe(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For boxes of `rows` x `columns`."""
    box, stride = [1, 1, rows, columns], matrix.stride(-2)
    shape, strides = [EDGE.value + 1, 2**31 - 2**16, EDGE.value, matrix.shape[-1]], [2**34 - stride, stride, stride, 1]
    layout = gl.NVMMASharedLayout.get_default_for(box, gl.dtype(f"int{8 * matrix.element_size()}"))
    return TensorDescriptor(matrix, shape, strides, box, layout)


@jit()
def corner_of(first: gl.tensor, count: gl.tensor, row: gl.tensor, column: gl.tensor) -> Any:
    """Where a box starts, at `row` of the `count` rows from `first`. It leaves out those beyond, or reads zeros."""
    return gl.to_tensor(EDGE), first + count, EDGE - count + row, column


@jit()
def box_of(buffer: gl.shared_memory_descriptor, descriptor: gl.tensor) -> gl.shared_memory_descriptor:
    return buffer._reinterpret(buffer.dtype, descriptor.block_shape, descriptor.layout)
