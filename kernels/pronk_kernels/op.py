"""Ties each kernel to its torch reference."""

from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")
LOWEST = tl.constexpr(-(2**31))  # below all that `ordered` gives for a number


class Op(Generic[P, R]):
    """One function, written twice. Its first tensor decides: the reference on the CPU, the kernel elsewhere."""

    def __init__(self, kernel: Callable[Concatenate[Tensor, P], R], reference: Callable[Concatenate[Tensor, P], R]):
        self.kernel = kernel
        self.reference = reference
        update_wrapper(self, kernel)

    def __call__(self, x: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return (self.reference if x.is_cpu else self.kernel)(x, *args, **kwargs)


def op(
    reference: Callable[Concatenate[Tensor, P], R],
) -> Callable[[Callable[Concatenate[Tensor, P], R]], Op[P, R]]:
    """Makes an op of a function that launches kernels."""
    return lambda kernel: Op(kernel, reference)


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, given the integer arguments that change from step to step.

    Triton otherwise compiles anew when such a value is 1 or a multiple of 16, in the middle of a request.
    """
    return lambda function: triton.jit(function, do_not_specialize=varying)


@cache
def multiprocessors(device: torch.device) -> int:
    """The device's SMs. Kernels that are only compiled, on the meta device, get an H100's or H200's."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


@jit()
def follow() -> None:
    """Opens a kernel launched with `launch_pdl`: waits for the kernel before it, then lets the one after it start.

    The one after must wait in turn, but until it does it can read whatever was finished before this kernel.
    """
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()


@jit()
def prefetch(lines: tl.tensor) -> None:
    """Starts to bring the cache line at each pointer into L2."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@jit()
def ordered(x: tl.tensor) -> tl.tensor:
    """Turns float32s' bits into int32s in the same order, and back. A warp reduces integers in one instruction."""
    return x ^ (x >> 31 & 0x7FFFFFFF)
