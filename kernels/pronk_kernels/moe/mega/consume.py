"""The warpgroups that multiply, send their results, and at the end sum this rank's."""

from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from pronk_kernels.collectives.peers import patient
from pronk_kernels.gemm.pipeline.consume import skip, sum_wide
from pronk_kernels.gemm.pipeline.store import activated, quantized, spread
from pronk_kernels.gemm.pipeline.work import Ring
from pronk_kernels.gluon import jit
from pronk_kernels.moe.mega.work import BY_TILE, Job, decode, finish, posted, wait_for_ranks

VECTORS = gl.constexpr(256)  # of 16 bytes of the output, that a warpgroup sums at a time


@jit()
def consume(job: Job, ring: Ring, ME: gl.constexpr, P: gl.constexpr) -> None:
    """One warpgroup, which takes the `ME`th share of each tile's rows."""
    SHAPE: gl.constexpr = (128, P.share) if P.swap else (P.share, 128)
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE[1], 32])
    staging = gl.allocate_shared_memory(gl.bfloat16, [P.share, 128], gl.NVMMASharedLayout(128, 16))
    gdc_wait()
    gdc_launch_dependents()
    code, turn, stage, phase = posted(ring, 0), 0, 0, 0
    while code > 0:
        steps = gl.where(decode(code)[0], P.inner // 128, P.hidden // 128)
        if decode(code)[3] > ME * P.share:
            zeros = gl.zeros(SHAPE, gl.float32, MMA)
            left, right, stage, phase = sum_wide(zeros, ring, stage, phase, steps, job.tiles < 0, ME, P)
            _store(_by_row(left, P), _by_row(right, P), staging, job, code, ME, P)
        else:
            stage, phase = skip(ring, stage, phase, steps, P)
        code, turn = posted(ring, turn + 1), turn + 1
    finish(job, P)
    _combine(job, ME, P)


@jit()
def _by_row(values: gl.tensor, P: gl.constexpr) -> gl.tensor:
    return values.permute((1, 0)) if P.swap else values


@jit()
def _store(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.shared_memory_descriptor,
    job: Job,
    code: gl.tensor,
    ME: gl.constexpr,
    P: gl.constexpr,
) -> None:
    second, tile, column, count = decode(code)
    first, count = tile * P.rows + ME * P.share, count - ME * P.share
    if second:
        _send(left, right, staging, job, first, count, column * 256)
    else:
        row = gl.arange(0, P.share, gl.SliceLayout(1, left.type.layout))
        weight = gl.load(job.row_weights + first + row, row < count, 0.0)
        scales = job.second.x_scales + (tile * (P.inner // 128) + column) * P.rows + ME * P.share + row
        codes = quantized(activated(left, right, P), weight, scales).to(gl.float8e4nv)
        narrow = staging._reinterpret(gl.float8e4nv, staging.shape, gl.NVMMASharedLayout(128, 8))
        rows, columns = spread(narrow)
        narrow.store(codes)
        place = job.second.x_codes + (first.to(gl.int64) * P.inner + column * 128) + (rows * P.inner + columns)
        gl.store(place, narrow.load(place.type.layout), rows < count)
        gl.thread_barrier()
        gl.atomic_add(job.counters + BY_TILE + 2 * tile + 1, 1, sem="release")


@jit()
def _send(
    left: gl.tensor,
    right: gl.tensor,
    staging: gl.shared_memory_descriptor,
    job: Job,
    first: gl.tensor,
    count: gl.tensor,
    column: gl.tensor,
) -> None:
    """Through swizzled shared memory, so that whole lines cross the links."""
    left, right = left.to(gl.bfloat16), right.to(gl.bfloat16)
    row, columns = spread(staging)
    place = job.box.results + (gl.load(job.targets + first + row, row < count, 0) * 8 + column + columns)
    live = (row < count) & patient(job.box.patience)  # or the targets may never have been written
    staging.store(left)
    gl.store(place, staging.load(place.type.layout), live)
    staging.store(right)
    gl.store(place + 128, staging.load(place.type.layout), live)


@jit()
def _combine(job: Job, ME: gl.constexpr, P: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [4, 1], [1, 0])
    ROW: gl.constexpr = P.hidden // 8
    start = (gl.program_id(0) * P.consumers + ME) * VECTORS
    if start < job.tokens * ROW or start == 0:  # one waits even with no tokens, or the rank could run a call ahead
        wait_for_ranks(job.box.finished, job.box, P)
    element = gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]
    empty = gl.where(patient(job.box.patience), 0.0, float("nan"))
    for first in range(start, job.tokens * ROW, gl.num_programs(0) * P.consumers * VECTORS):
        vector = first + gl.arange(0, VECTORS, gl.SliceLayout(1, LAYOUT))[:, None]
        inside, pair = vector < job.tokens * ROW, vector // ROW * P.choices
        place = job.box.results + ((pair.to(gl.int64) * ROW + vector % ROW) * 8 + element)
        total = gl.full([VECTORS, 8], empty, gl.float32, LAYOUT)
        for choice in gl.static_range(P.choices):
            result = gl.load(place + choice * P.hidden, inside, eviction_policy="evict_first")
            total += gl.where(gl.load(job.chosen + pair + choice, inside) >= 0, result.to(gl.float32), 0.0)
        gl.store(job.out + (vector.to(gl.int64) * 8 + element), total.to(gl.bfloat16), inside)
