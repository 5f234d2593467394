"""What stands in for an all-gather on a simulated rank."""

import triton
import triton.language as tl
from torch import Tensor

from pronk_kernels.op import follow, jit, op

WIDEST = 8192  # elements of a row in registers at a time


def repeat_rows_reference(first: Tensor, *more: Tensor, times: int) -> list[Tensor]:
    return [part.expand(times, *part.shape).flatten(0, 1).contiguous() for part in (first, *more)]


@op(reference=repeat_rows_reference)
def repeat_rows(first: Tensor, *more: Tensor, times: int) -> list[Tensor]:
    """Each tensor `times` over, end to end, in one launch. All are contiguous, with the same number of rows."""
    parts, rows = (first, *more), len(first)
    outs = [part.new_empty(times * rows, *part.shape[1:]) for part in parts]
    widths = tuple(part.numel() // rows for part in parts)
    blocks = tuple(min(triton.next_power_of_2(width), WIDEST) for width in widths)
    _repeat_rows[(rows,)](parts, tuple(outs), times, widths, blocks, launch_pdl=True)
    return outs


@jit()
def _repeat_rows(
    parts: tl.tuple,
    outs: tl.tuple,
    TIMES: tl.constexpr,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    follow()
    for i in tl.static_range(len(parts)):
        _repeat_row(parts[i], outs[i], TIMES, WIDTHS[i], BLOCKS[i])


@jit()
def _repeat_row(part: tl.tensor, out: tl.tensor, TIMES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    for first in range(0, WIDTH, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = tl.load(part + row * WIDTH + column, column < WIDTH)
        for turn in tl.static_range(TIMES):
            tl.store(out + (row + turn * tl.num_programs(0)) * WIDTH + column, values, column < WIDTH)
