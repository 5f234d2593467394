"""Keeps the drafts that were drawn again, and notes each slot's new tokens."""

import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op
from pronk_kernels.sampling.state import ADJUSTED, IN_REPLY, INTEGERS, SamplingState

UNREACHED = tl.constexpr(-2)


def accept_reference(tokens: Tensor, state: SamplingState, slots: Tensor, depths: Tensor) -> None:
    reached = False
    for row, (token, slot, depth) in enumerate(zip(tokens.tolist(), slots.tolist(), depths.tolist(), strict=True)):
        reached = not depth or (reached and bool(tokens[row - 1] == state.tokens[slot, depth]))
        if not reached:
            tokens[row] = UNREACHED.value
            continue
        state.tokens[slot, 0], state.accepted[slot] = max(token, 0), depth
        if token >= 0 and state.integers[slot, ADJUSTED.value]:
            state.marks[slot, token] += IN_REPLY.value


@op(reference=accept_reference)
def accept(tokens: Tensor, state: SamplingState, slots: Tensor, depths: Tensor) -> None:
    """tokens: from `pick`. A slot's rows are adjacent, at depths 0, 1, 2 and so on.

    A row is reached if each row before it drew the slot's next draft. The others' tokens become `UNREACHED`. Counts the
    reached in `state.marks`, and writes the last of them, or 0 for -1, to `state.tokens`, and its depth to `accepted`.
    """
    _accept[(len(tokens),)](
        *(tokens, slots, depths, state.integers, state.marks, state.tokens, state.accepted),
        *(state.marks.shape[1], state.tokens.shape[1]),
        num_warps=1,
        launch_pdl=True,
    )


@jit("slots", "depths", "vocab", "width")
def _accept(
    tokens: tl.tensor,
    slots: tl.tensor,
    depths: tl.tensor,
    integers: tl.tensor,
    marks: tl.tensor,
    held: tl.tensor,
    accepted: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
) -> None:
    follow()
    depth = tl.arange(0, 32)
    row, slot = tl.program_id(0) + depth, tl.load(slots + tl.program_id(0)).to(tl.int64)
    own = tl.load(depths + row, row < tl.num_programs(0), -1) == depth
    if tl.load(depths + tl.program_id(0)) == 0:
        token = tl.load(tokens + row, own, 0)
        draft = tl.load(held + slot * width + 1 + depth, 1 + depth < width, 0)
        last = tl.min(tl.where(own, tl.where(token == draft, 32, depth), depth - 1))
        tl.store(tokens + row, UNREACHED, own & (depth > last))
        tl.store(held + slot * width + depth * 0, tl.maximum(token, 0), depth == last)
        tl.store(accepted + slot, last)
        counted = (depth <= last) & (token >= 0) & (tl.load(integers + slot * INTEGERS + ADJUSTED) != 0)
        tl.atomic_add(marks + slot * vocab + token, IN_REPLY, counted, sem="relaxed")
