"""Each slot's sampling parameters, and the weights that they give to scores."""

import math
from typing import NamedTuple

import numpy as np
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from pronk_kernels.op import jit

LOG2_E = tl.constexpr(math.log2(math.e))

# The columns of `SamplingState.floats` and `SamplingState.integers`, and how many there are.
TEMPERATURE, MIN_P, TOP_P, REPETITION, FREQUENCY, PRESENCE, FLOATS = map(tl.constexpr, range(7))
SEED, TOP_K, ADJUSTED, FIRST_STOP, INTEGERS = map(tl.constexpr, range(5))

# A token's marks: two flags, and above them its count in the reply.
IN_PROMPT, STOPS, IN_REPLY = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)


class SamplingState(NamedTuple):
    """What sampling knows of each slot, over the whole vocabulary. All are contiguous.

    A temperature is 0, for greedy, or within 1e-30 to 1e30, as is a repetition penalty. A top-k of 0 keeps all.
    Tokens marked `STOPS` are not drawn before the first stop position. A slot that is not adjusted takes no bias,
    penalty or stop position, and its rows of `bias` and `marks` may hold anything.
    """

    floats: Tensor  # [slots, 6] float32: temperature, min-p, top-p, and repetition, frequency and presence penalties
    integers: Tensor  # [slots, 4] int64: seed, top-k, whether it is adjusted, first stop position
    bias: Tensor  # [slots, vocab] float32
    marks: Tensor  # [slots, vocab] int32
    tokens: Tensor  # [slots, 1 + most drafts] int32: the last sample, then the drafts. Always valid ids
    accepted: Tensor  # [slots] int32: the drafts that came before the last sample


class Settings(NamedTuple):
    """One slot's `floats` and `integers` on the host, for the references."""

    temperature: float
    min_p: float
    top_p: float
    repetition: float
    frequency: float
    presence: float
    seed: int
    top_k: int
    adjusted: int
    first_stop: int

    @classmethod
    def of(cls, state: SamplingState, slots: Tensor) -> list["Settings"]:
        rows = zip(state.floats[slots].tolist(), state.integers[slots].tolist(), strict=True)
        return [cls(*floats, *integers) for floats, integers in rows]


def weights_reference(scores: NDArray[np.float32], peak: float, settings: Settings) -> NDArray[np.float32]:
    with np.errstate(over="ignore", under="ignore"):
        values: NDArray[np.float32] = np.exp((scores - peak) / settings.temperature)
    return values * (values >= settings.min_p) if settings.min_p else values


@jit()
def weights(scores: tl.tensor, peak: tl.tensor, floats: tl.tensor) -> tl.tensor:
    """Probabilities relative to that of the score `peak`, and 0 under min-p. `floats` points to one slot's."""
    values = tl.exp2((scores - peak) * (LOG2_E / tl.load(floats + TEMPERATURE)))
    return tl.where(values >= tl.load(floats + MIN_P), values, 0.0)
