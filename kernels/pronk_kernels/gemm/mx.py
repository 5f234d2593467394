"""MXFP8 weights: E4M3 codes, and for each 32 along a row one byte e. A value is its code x 2^(e - 127)."""

import torch
from torch import Tensor

GROUP = 32
LARGEST_EXPONENT = 134  # the kernel multiplies by 2^(e - 7), which bf16 must hold


def expand(codes: Tensor, exponents: Tensor) -> Tensor:
    """In float32, from a checkpoint's own form: codes [..., K] and uint8 exponents [..., K / 32]."""
    scales = torch.exp2(exponents.float() - 127)
    return (codes.float().reshape(*exponents.shape, GROUP) * scales[..., None]).flatten(-2)


def pack_exponents(exponents: Tensor) -> Tensor:
    """uint8 [N, K / 32] as a `Matrix` holds them: int32 [N, K / 128], column-major.

    A product reads one word for many rows at a time. For a stack of experts, pack all their rows together.
    """
    return exponents.view(torch.int32).T.contiguous().T


def unpack_exponents(packed: Tensor) -> Tensor:
    return packed.flatten().view(torch.uint8).view(*packed.shape[:-1], -1)
