"""Takes operands from global memory straight to the tensor cores.

A thread loads 16 neighbouring bytes, but an MMA wants pairs that take turns among four threads. No data need move: a
product does not depend on the order along K, so long as both operands have the same one.
"""

from triton.experimental.gluon import language as gl

from pronk_kernels.gluon import jit


@jit()
def interleave(x: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Of every four runs along the last axis, takes a pair from each in turn. With runs of 8, twice undoes it."""
    return x.reshape(x.numel // (4 * RUN), 4, RUN // 2, 2).permute(0, 2, 1, 3).reshape(x.shape)


@jit()
def halves(words: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The two floats in each int32, on a new last axis. Loops carry words: as halves, each would take a register."""
    return gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(DTYPE, bitcast=True)
