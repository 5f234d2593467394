"""Ranks in one process, with their buffers in plain memory. tests/engine/test_gpu_collectives.py has real ones."""

import time
from functools import partial

import pytest
import torch

from pronk_kernels.activation import Swiglu
from pronk_kernels.collectives.peers import Peers
from pronk_kernels.collectives.reduce import Exchange
from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize_reference
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.mega import Mailbox, launch, mega_experts
from pronk_kernels.moe.mega.mailbox import publish
from pronk_kernels.moe.routing import Routes
from pronk_kernels.norm import add_rms_norm
from tests.kernels.cases import DEVICE, error, fp8_weight, randn

FORM = Swiglu(1.0, 1.702, 1.0)


def connects(ranks, seconds=10):
    buffers = []

    def connect(rank, size):
        if not buffers:
            buffers.extend(torch.zeros(ranks, size, dtype=torch.uint8, device=DEVICE))
        return Peers(buffers, rank, torch.tensor([int(seconds * 1e9)], device=DEVICE))

    return [partial(connect, rank) for rank in range(ranks)]


def draw_routes(tokens, count, top_k):
    chosen = torch.rand(tokens, count, device=DEVICE).topk(top_k).indices.int()
    return Routes(chosen, torch.rand(tokens, top_k, device=DEVICE) + 0.5)


def test_each_pair_is_listed_with_the_rank_that_holds_its_expert():
    boxes = [Mailbox.open(connect, 3, 5, 90, 3, 256) for connect in connects(3)]
    x, routes, counters = randn(90, 256), draw_routes(90, 12, 3), torch.ones(700, dtype=torch.int32, device=DEVICE)
    routes.experts[:, 2], routes.experts[7] = 12, -1  # the shared expert, and padding

    publish(x, routes, boxes[1], True, counters)

    for expert in range(13):
        holder, place = divmod(expert, 4) if expert < 12 else (1, 4)
        listed = boxes[holder].lists[1, place, : boxes[1].listed[holder, place, 0]]
        assert sorted(listed.tolist()) == (routes.experts.flatten() == expert).nonzero()[:, 0].tolist()
    assert boxes[1].listed.sum() == 89 * 3
    assert error(dequantize(Matrix(boxes[1].codes, boxes[1].scales), 1), dequantize(quantize_reference(x), 1)) < 5e-3
    assert not counters.any()


def test_what_a_buffer_was_not_opened_for_is_refused():
    weights, box = (fp8_weight(2, 256, 256), fp8_weight(2, 256, 128)), Mailbox.open(connects(1)[0], 1, 2, 4, 1, 256)
    with pytest.raises(ValueError, match="not opened for 5 tokens"):
        mega_experts(randn(5, 256), draw_routes(5, 2, 1), *weights, FORM, box, 5, False)
    with pytest.raises(ValueError, match="up to 64 contiguous"):
        add_rms_norm.kernel(randn(65, 8), randn(65, 8), randn(8), 1e-5, 1.0, Exchange.open(connects(1)[0], 1, 8))


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "width"), [(4096, 2048), (7168, 3072)])
def test_mega_moe_at_real_widths(hidden, width):
    weights = fp8_weight(8, 2 * width, hidden), fp8_weight(8, hidden, width)
    box = Mailbox.open(connects(1)[0], 1, 8, 2000, 2, hidden)
    for tokens in 1, 90, 200, 2000:
        x, routes = randn(tokens, hidden), draw_routes(tokens, 8, 2)
        got = mega_experts(x, routes, *weights, FORM, box, tokens, False)

        assert error(got, experts.reference(x, routes, *weights, FORM)) < 1.2e-2
        assert torch.equal(got, mega_experts(x, routes, *weights, FORM, box, tokens, False))


@pytest.mark.gpu
def test_ranks_that_really_run_at_once_agree_on_every_replay(monkeypatch):
    """Processes take turns on a card. Streams with a few SMs each race."""
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 20)
    weights = fp8_weight(16, 512, 768), fp8_weight(16, 768, 256)
    boxes = [Mailbox.open(connect, 4, 4, 300, 3, 768) for connect in connects(4)]
    exchanges = [Exchange.open(connect, 4, 768) for connect in connects(4)]
    x, routes, gain = randn(4, 304, 768), draw_routes(4 * 304, 16, 3), randn(768)
    streams, graph = [torch.cuda.Stream() for _ in boxes], torch.cuda.CUDAGraph()

    def run(rank):
        held = [Matrix(*(part[4 * rank : 4 * rank + 4] for part in weight)) for weight in weights]
        own, sums, outputs = Routes(*(part[304 * rank :] for part in routes)), torch.zeros_like(x[0, :8]), []
        for count in 300, 8:
            chosen = Routes(*(part[:count] for part in own))
            outputs.append(mega_experts(x[rank, :count], chosen, *held, FORM, boxes[rank], count, False))
            add_rms_norm(outputs[-1][:8], sums, gain, 1e-5, 1.0, exchanges[rank])
        return *outputs, sums

    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        outputs = []
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                outputs.append(run(rank))
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    for _ in range(300):
        x.normal_(), routes.experts.copy_(draw_routes(4 * 304, 16, 3).experts)
        graph.replay()
        want = experts(x.flatten(0, 1), routes, *weights, FORM).view(x.shape)
        for rank, (many, few, sums) in enumerate(outputs):
            assert torch.equal(many, want[rank, :300])
            assert error(few, want[rank, :8]) < 1.2e-2
            assert error(sums, 2 * want[:, :8].float().sum(0)) < 1.2e-2
    assert all(each.patience for each in boxes + exchanges)


@pytest.mark.gpu
@pytest.mark.parametrize("dies", ["before", "midway", "all-reduce"])
def test_a_dead_peer_frees_the_gpu_and_gives_nan(dies):
    connect, x = connects(2, seconds=0.2)[0], randn(40, 768)
    if dies == "all-reduce":
        state = Exchange.open(connect, 2, 768)
        run = partial(add_rms_norm, x, x.clone(), x[0], 1e-5, 1.0, state)
    else:
        state, weights = Mailbox.open(connect, 2, 4, 40, 3, 768), (fp8_weight(4, 512, 768), fp8_weight(4, 768, 256))
        state.published[1], state.counts[1] = dies == "midway", 40
        run = partial(mega_experts, x, draw_routes(40, 8, 3), *weights, FORM, state, 40, False)

    assert run().isnan().all()
    start = time.monotonic()
    for _ in range(200):  # which would take 40 s if each waited anew
        run()

    assert not state.patience
    assert dies == "all-reduce" or state.published[0] == 1  # it told nobody of its later calls
    assert time.monotonic() - start < 20
