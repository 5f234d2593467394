"""The warps that pull rows from the ranks' mailboxes into this rank's tiles."""

from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from pronk_kernels.collectives.peers import announce, patient
from pronk_kernels.gluon import jit
from pronk_kernels.moe.grouping import APART
from pronk_kernels.moe.mega.work import BY_TILE, DISPATCHERS, Job, count_rows, find, finish, lanes


@jit()
def dispatch(job: Job, ME: gl.constexpr, P: gl.constexpr) -> None:
    """One warp. All take rows in turn, so the first tiles are whole first.

    A remote row is not cached in this GPU's L2. So it is copied once, and not read by each item that needs it.
    """
    gdc_wait()
    warp, warps = gl.program_id(0) + ME * gl.num_programs(0), DISPATCHERS * gl.num_programs(0)
    for holder in range(warp, P.ranks, warps):
        _send_counts(job, holder, P)
    totals = count_rows(job.box, P)
    for number in range(warp, gl.sum(totals, 0), warps):
        expert, index = find(number, totals)
        row = gl.sum(gl.where(lanes(P.held_block) < expert, gl.cdiv(totals, P.rows), 0), 0) * P.rows + index
        rank = lanes(32)
        source, index = find(index, gl.load(job.box.counts + (rank * P.held + expert), rank < P.ranks, 0))
        if (row < job.tiles * P.rows) & (source < P.ranks):  # always, unless a wait gave up
            pair = gl.load(job.box.lists + ((source * P.held + expert) * job.room + index))
            _pull(job, gl.load(job.box.apart + source), pair, row, P)
    finish(job, P)


@jit()
def _send_counts(job: Job, holder: gl.tensor, P: gl.constexpr) -> None:
    box, expert = job.box, lanes(P.held_block)
    listed, apart, me = box.listed + (holder * P.held + expert) * APART, gl.load(box.apart + holder), gl.load(box.rank)
    call, counts = gl.load(box.call), gl.minimum(gl.load(listed, expert < P.held), job.room)
    sound = patient(box.patience)
    gl.store(box.counts + apart * 4 + me * P.held + expert, counts, (expert < P.held) & sound)
    gl.thread_barrier()
    announce(box.published + apart * 4 + me, call, (lanes(32) == 0) & sound)
    gl.store(listed, 0, expert < P.held)


@jit()
def _pull(job: Job, apart: gl.tensor, pair: gl.tensor, row: gl.tensor, P: gl.constexpr) -> None:
    STEPS: gl.constexpr = P.hidden // 128
    box, token = job.box, pair.to(gl.uint32) // P.choices
    gl.store(job.targets + row, apart + pair.to(gl.int64) * (P.hidden // 8))
    step = lanes(32 if STEPS <= 32 else 64 if STEPS <= 64 else 128)
    scales = gl.load(box.scales + apart * 4 + token * STEPS + step, step < STEPS)
    weight = gl.load(box.weights + apart * 4 + pair)
    source = box.codes + (apart + token.to(gl.int64) * (P.hidden // 16)) * 16
    _copy(source, job.first.x_codes + row.to(gl.int64) * P.hidden, P.hidden // 16, 256 // P.consumers)
    row = row.to(gl.uint32)
    gl.store(job.first.x_scales + (row // P.rows * STEPS + step) * P.rows + row % P.rows, scales, step < STEPS)
    gl.store(job.row_weights + row, weight)
    gl.thread_barrier()
    gl.atomic_add(job.counters + BY_TILE + 2 * (row // P.rows), 1, sem="release")


@jit()
def _copy(source: gl.tensor, target: gl.tensor, COUNT: gl.constexpr, VECTORS: gl.constexpr) -> None:
    """COUNT vectors of 16 bytes, with as many VECTORS in flight as the consumers leave registers for."""
    WORDS: gl.constexpr = gl.pointer_type(gl.int32)
    word = gl.arange(0, 4 * VECTORS, gl.BlockedLayout([4], [32], [1], [0]))
    for first in gl.static_range(0, 4 * COUNT, 4 * VECTORS):
        inside = word < 4 * COUNT - first
        gl.store(target.to(WORDS) + word + first, gl.load(source.to(WORDS) + word + first, inside), inside)
