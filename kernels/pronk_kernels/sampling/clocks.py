"""Sampling's noise: an exponential variate that depends on the seed, the position and the token alone.

Each seed and position starts a SplitMix64 stream, which the token's id indexes. Every token needs a number, and
Philox would cost several times as much for one. A clock takes 32 bits, so chances under about 1e-10 are not resolved.
"""

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray

from pronk_kernels.op import jit

GAMMA = tl.constexpr(0x9E3779B97F4A7C15)
MIX_1, MIX_2 = tl.constexpr(0xBF58476D1CE4E5B9), tl.constexpr(0x94D049BB133111EB)
BELOW_ONE = tl.constexpr(1 - 2**-24)


def _split_mix_reference(start: NDArray[np.uint64], index: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits: NDArray[np.uint64] = index * GAMMA.value
    bits += start + GAMMA.value
    bits ^= bits >> 30
    bits *= MIX_1.value
    bits ^= bits >> 27
    bits *= MIX_2.value
    bits ^= bits >> 31
    return bits


def streams_reference(seeds: list[int], positions: list[int]) -> NDArray[np.uint64]:
    """[rows, 1]: where each row's stream starts."""
    mixed = _split_mix_reference(np.array(seeds, np.uint64), np.zeros(len(seeds), np.uint64))
    return _split_mix_reference(mixed, np.array(positions, np.uint64))[:, None]


def clocks_reference(stream: NDArray[np.uint64], tokens: NDArray[np.uint64]) -> NDArray[np.float32]:
    bits = (_split_mix_reference(stream, tokens) >> 32).astype(np.uint32)
    uniform = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2**-32).clamp_(max=BELOW_ONE.value)
    return uniform.neg_().log1p_().neg_().numpy()


@jit()
def _split_mix(start: tl.tensor, index: tl.tensor) -> tl.tensor:
    bits = start.to(tl.uint64) + (index.to(tl.uint64) + 1) * GAMMA
    bits = (bits ^ (bits >> 30)) * MIX_1
    bits = (bits ^ (bits >> 27)) * MIX_2
    return bits ^ (bits >> 31)


@jit()
def clocks(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Positive and finite."""
    stream = _split_mix(_split_mix(seed, tl.zeros((), tl.int32)), position)
    bits = (_split_mix(stream, tokens) >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * (1 / 4294967296), BELOW_ONE)
    # An unlikely token wins only on a tiny clock. The series keeps the bits that `1 - uniform` would round away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform))
