"""The warpgroups that multiply."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.attention.gathered.work import (
    COPY,
    LANES,
    QUARTER,
    RESULT,
    ROWS,
    Job,
    Ring,
    by_head,
    first_turn,
    locate,
    stage_of,
    turns_for,
    wait,
)
from pronk_kernels.gluon import arrive, bit_set, jit, now


@jit()
def score(job: Job, ring: Ring, P: gl.constexpr) -> None:
    """Turns each stage's rows into weights, by an online softmax."""
    AXIS: gl.constexpr = 0 if P.swap else 1  # of the rows
    zeros = _zeros(ROWS, P)
    MMA: gl.constexpr = zeros.type.layout
    gdc_wait()
    gdc_launch_dependents()
    item, count, turn = _item(ring, 0), 0, first_turn(P)
    while item < job.items:
        entries = locate(job, item, P)[2]
        held: gl.tuple = ()
        if not P.direct:
            turn += 1
            wait(ring.full, turn, P)
            for part in gl.static_range(P.held, 4):
                ring.queries.index(part - P.held).store(by_head(ring, turn, part, P).load(COPY))
            for part in gl.static_range(P.held):
                held += (by_head(ring, turn, part, P).load(gl.DotOperandLayout(0, MMA, 2)),)
            fence_async_shared()
            arrive(ring.scored.index(stage_of(turn, P)))
        top = gl.full((P.heads,), -1e30, gl.float32, gl.SliceLayout(AXIS, MMA))  # finite, in case no row exists
        mass = zeros if P.swap else gl.zeros_like(top)  # a sum across warps waits for the last turn
        for first in range(0, gl.maximum(entries, 1), ROWS):
            turn += 1
            stage = stage_of(turn, P)
            wait(ring.full, turn, P)
            fence_async_shared()  # threads' copies and the MMAs' reads go through different proxies
            scores = zeros
            for part in gl.static_range(4):
                place = (count & 1) * 4 + part if P.direct else part - P.held
                query = held[part] if part < P.held else ring.queries.index(place)
                scores = _start(query, ring.tiles.index(stage * 4 + part).permute((1, 0)), scores, part > 0, P)
            if not P.swap:
                # The turn before is handed on only now, so that its products run beside this turn's softmax.
                arrive(ring.scored.index(stage_of(turn - 1, P)), first > 0)
            live = gl.max(ring.live.index(stage).load(LANES), 0)
            scores = warpgroup_mma_wait(0, (scores,))
            if live != -1:
                row = gl.expand_dims(gl.arange(0, ROWS, gl.SliceLayout(1 - AXIS, MMA)), 1 - AXIS)
                scores = gl.where(bit_set(live, row), scores, -float("inf"))
            new_top = gl.max(scores, AXIS) * job.scale
            # Weights may reach 2^8 before the top moves. So it seldom does, and the sums seldom need to fade.
            new_top = gl.where(new_top > top + 8, new_top, top)
            weights, fade = gl.exp2(scores * job.scale - gl.expand_dims(new_top, AXIS)), gl.exp2(top - new_top)
            mass, top = mass * fade[None, :] + weights if P.swap else mass * fade + gl.sum(weights, 1), new_top
            last = first + ROWS >= entries
            if last:
                total = gl.sum(mass, 0) if P.swap else mass
                inverse = 1 / gl.maximum(total, 0.5)  # some row weighs 1 or more, unless there is none
                weights, fade = weights * gl.expand_dims(inverse, AXIS), fade * inverse
                if job.log_masses is not None:
                    head = gl.arange(0, P.heads, top.type.layout)
                    gl.store(job.log_masses + item * P.heads + head, top + gl.log2(total))
            wait(ring.empty, turn + 1 - P.stages, P)
            _weights(ring, turn, P).store((weights.permute((1, 0)) if P.swap else weights).to(gl.bfloat16))
            ring.fades.index(stage).store(fade)
            if True if P.swap else last:
                fence_async_shared()
                arrive(ring.scored.index(stage))
        item, count = _item(ring, count + 1), count + 1


@jit()
def add(job: Job, ring: Ring, HALF: gl.constexpr, P: gl.constexpr) -> None:
    """Sums one half of the rows' channels by their weights."""
    AXIS: gl.constexpr = 0 if P.swap else 1  # of the channels
    gdc_wait()
    item, count, turn = _item(ring, 0), 0, first_turn(P)
    while item < job.items:
        if not P.direct:  # the query's stage
            turn += 1
            wait(ring.scored, turn, P)
            arrive(ring.empty.index(stage_of(turn, P)))
        left, right = _zeros(QUARTER, P), _zeros(QUARTER, P)
        BY_HEAD: gl.constexpr = gl.SliceLayout(AXIS, left.type.layout)
        for remaining in range(turns_for(locate(job, item, P)[2]), 0, -1):
            turn += 1
            stage = stage_of(turn, P)
            wait(ring.scored, turn, P)
            fades, weights = ring.fades.index(stage), _weights(ring, turn, P)
            if True if P.swap else gl.min(fades.load(gl.BlockedLayout([2], [32], [4], [0])).to(gl.int32), 0) < 1:
                fade = gl.expand_dims(fades.load(BY_HEAD), AXIS)
                left, right = left * fade, right * fade
            left = _start(weights, ring.tiles.index(stage * 4 + 2 * HALF), left, True, P)
            right = _start(weights, ring.tiles.index(stage * 4 + 2 * HALF + 1), right, True, P)
            left, right = warpgroup_mma_wait(0, (left, right))
            arrive(ring.empty.index(stage), remaining > 1)

        # The result leaves through the last stage.
        totals = left, right
        # Seeing a constant here, LLVM would work out every address before the loop, and spill them.
        own = now(gl.to_tensor(2 * HALF))
        for part in gl.static_range(2):
            total = totals[part].permute((1, 0)) if P.swap else totals[part]
            by_head(ring, turn, own + part, P, RESULT).store(total.to(gl.bfloat16))
        fence_async_shared()
        gl.thread_barrier()
        for part in gl.static_range(2 * HALF, 2 * HALF + 2):
            corner = [item * P.heads, part * QUARTER]
            tma.async_copy_shared_to_global(job.out, corner, by_head(ring, turn, part, P, RESULT))
        tma.store_wait(0)
        arrive(ring.empty.index(stage_of(turn, P)))
        item, count = _item(ring, count + 1), count + 1


@jit()
def _item(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Waits for the block's next item, after `count` others."""
    mbarrier.wait(ring.opened.index(count & 1), count >> 1 & 1)
    return gl.max(ring.items.index(count & 1).load(LANES), 0)


@jit()
def _weights(ring: Ring, turn: gl.tensor, P: gl.constexpr) -> gl.shared_memory_descriptor:
    return ring.weights.index(turn & P.stages - 2)


@jit()
def _zeros(N: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    SHAPE: gl.constexpr = (N, P.heads) if P.swap else (P.heads, N)
    return gl.zeros(SHAPE, gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE[1], 16]))


@jit()
def _start(
    a: gl.tensor, b: gl.shared_memory_descriptor, total: gl.tensor, adds: gl.tensor, P: gl.constexpr
) -> gl.tensor:
    """Starts a [heads, k] @ b [k, n]. If the plan swaps, `total` is its transpose."""
    if P.swap:
        total = warpgroup_mma(b.permute((1, 0)), a.permute((1, 0)), total, use_acc=adds, is_async=True)
    else:
        total = warpgroup_mma(a, b, total, use_acc=adds, is_async=True)
    return total
