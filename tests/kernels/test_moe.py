import pytest
import torch

from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm.fp8 import quantize
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.routing import Router, Routes, route, router_logits
from tests.kernels.cases import DEVICE, error, randn, random_weight, real

CLAMPED, SHIFTED = Swiglu(1.0), Swiglu(1.0, 1.702, 1.0)


def live(tokens, padding=0):
    return (torch.arange(tokens, device=DEVICE) < tokens - padding).int()


@pytest.mark.parametrize("glm", [False, True])
@pytest.mark.parametrize(("tokens", "n", "top_k"), [(6, 11, 3), (3, 288, 8), real(4001, 288, 8), real(500, 32, 8)])
def test_route(tokens, n, top_k, glm):
    # Evenly spaced, so that no two choices are within rounding of each other.
    logits = (torch.rand(tokens, 1, n, device=DEVICE).argsort() / n - 0.5) * 4
    bias = torch.randint(2, (n,), device=DEVICE) * 0.1234
    router = Router(top_k, bias, 2.5, shared=True) if glm else Router(top_k)

    got, want = route.kernel(logits, router, live(tokens, 1)), route.reference(logits, router, live(tokens, 1))

    assert torch.equal(got.experts, want.experts)
    assert error(got.weights, want.weights) < 1e-5


@pytest.mark.parametrize("hashed", [False, True])
@pytest.mark.parametrize(("tokens", "n"), [(4, 11), real(500, 384)])
def test_route_by_the_root_of_a_softplus(tokens, n, hashed):
    logits = (torch.rand(tokens, 1, n, device=DEVICE).argsort() / n - 0.5) * 4
    logits[0] -= 20  # where 1 + exp(logit) is 1
    table, ids = torch.rand(9, n, device=DEVICE).topk(6).indices.int(), torch.randint(9, (tokens,), device=DEVICE).int()
    router = Router(6, None if hashed else logits.new_zeros(n), 1.5, True, root=True, table=table if hashed else None)

    got, want = (run(logits, router, live(tokens, 1), ids) for run in (route.kernel, route.reference))

    assert torch.equal(got.experts, want.experts)
    assert error(got.weights, want.weights) < 1e-5


def test_a_logit_may_be_a_sum_of_terms_and_parts():
    logits = (torch.rand(5, 1, 128, device=DEVICE).argsort() / 128 - 0.5) * 4
    other, router = randn(5, 1, 128, dtype=torch.float32), Router(4, torch.zeros(128, device=DEVICE), 2.0, True)
    want = route.reference(logits, router, live(5))

    for run in route.kernel, route.reference:
        terms = torch.cat([logits - other, other], 2)
        got = run(torch.cat([terms / 4, terms / 4, terms / 2], 1), router._replace(terms=2), live(5))
        assert torch.equal(got.experts, want.experts)
        assert error(got.weights, want.weights) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "hidden", "outputs"), [(1, 4096, 288), (65, 6144, 256), (257, 4096, 288), (3, 576, 8)]
)
def test_router_logits(tokens, hidden, outputs):
    x, gate = randn(tokens, hidden), randn(outputs, hidden)

    assert error(router_logits(x, gate).sum(1), x.double() @ gate.double().T) < 1e-4


def test_nan_logits_still_give_distinct_experts():
    logits = torch.full((1, 1, 11), torch.nan, device=DEVICE)

    chosen = route.kernel(logits, Router(4), live(1)).experts[0].tolist()

    assert len(set(chosen)) == 4
    assert set(chosen) <= set(range(11))


def layer(n, hidden, width, formats):
    gate_up = random_weight(n, 2 * width, hidden, kind=formats[0])
    return gate_up, random_weight(n, hidden, width, kind=formats[1])


def check(x, routes, gate_up, down, form):
    got = experts.kernel(x, routes, gate_up, down, form)
    want = experts.reference(x.float(), routes, gate_up, down, form)  # with no bf16 roundings of its own

    # A rounding difference in the first product moves a few of the FP8 codes after it by a whole step.
    assert error(got, want) < (1.2e-2 if down.block_fp8 else 5e-3)
    assert not got[(routes.experts < 0).all(1)].any()
    assert torch.equal(got, experts.kernel(x, routes, gate_up, down, form))


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "n", "top_k", "hidden", "width", "formats"),  # of `random_weight`, for gate and up and for down
    [
        (2, 99, 2, 1024, 128, "88"),  # not sorted, and split
        (2, 99, 2, 80, 40, "bb"),
        (2, 5, 2, 128, 128, "88"),
        (70, 3, 2, 256, 128, "88"),
        (37, 6, 2, 80, 40, "bb"),
        (9, 3, 2, 128, 128, "8b"),
        (9, 3, 2, 128, 128, "b8"),
        (2, 99, 2, 512, 128, "mm"),
        (37, 6, 2, 256, 128, "mm"),
        *(real(tokens, 128, 4, 6144, 768, "mm") for tokens in (1, 17, 64, 300, 1001, 5001)),
        real(40, 128, 4, 6144, 384, "mm"),
        *(real(tokens, 288, 8, 4096, 512, "88") for tokens in (2, 17, 64, 300, 1001, 13312)),
        *(real(tokens, 288, 8, 4096, 256, "88") for tokens in (2, 300)),
        *(real(tokens, 32, 8, 1024, 512, "bb") for tokens in (2, 100, 3001)),
    ],
)
def test_experts(tokens, n, top_k, hidden, width, formats, skewed):
    x = randn(tokens, hidden + 64)[:, :hidden]
    x[-1] = torch.nan  # padding
    bias = (torch.arange(n, device=DEVICE) < top_k) * 9.0 * skewed  # all tokens to the same experts, and none to others
    routes = route.reference(randn(tokens, 1, n, dtype=torch.float32), Router(top_k, bias, 2.5, True), live(tokens, 1))

    check(x, routes, *layer(n + 1, hidden, width, formats), SHIFTED if formats == "mm" else CLAMPED)


@pytest.mark.parametrize(
    ("tokens", "n", "top_k", "hidden", "width", "formats"),
    [
        (1, 99, 4, 256, 128, "88"),
        (37, 3, 4, 256, 128, "88"),
        (9, 3, 4, 256, 128, "mm"),
        *(real(tokens, 73, 9, 4096, 2048, "88") for tokens in (1, 17, 64, 1001)),
        *(real(tokens, 33, 5, 6144, 3072, "mm") for tokens in (1, 64, 1001)),
    ],
)
def test_choices_that_are_another_ranks_add_nothing(tokens, n, top_k, hidden, width, formats):
    chosen = torch.rand(tokens, 4 * n, device=DEVICE).topk(top_k).indices.int()
    chosen[0] = torch.arange(n - 1, n - 1 + top_k).roll(1)  # one of them at least is this rank's
    routes = Routes(chosen.where(chosen < n, -1), torch.rand(tokens, top_k, device=DEVICE))

    check(randn(tokens, hidden), routes, *layer(n, hidden, width, formats), CLAMPED)


@pytest.mark.parametrize(
    ("tokens", "n", "hidden"), [(2, 99, 256), (9, 3, 256), (230, 3, 256), *(real(t, 288, 4096) for t in (1, 64, 1001))]
)
def test_rows_that_are_quantised_already(tokens, n, hidden, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("pronk_kernels.moe.experts.multiprocessors", lambda device: 1)
    x, weights = randn(tokens, hidden), layer(n, hidden, 128, "88")
    routes = route.reference(randn(tokens, 1, n, dtype=torch.float32), Router(2), live(tokens))
    codes, scales = quantize.kernel(x)

    for run in experts.kernel, experts.reference:
        got = run(codes, routes, *weights, CLAMPED, scales.contiguous())
        assert error(got, run(x, routes, *weights, CLAMPED)) < 1.2e-2


@pytest.mark.parametrize("choices", [1, 2])
@pytest.mark.parametrize(
    ("hidden", "width", "formats"), [(384, 256, "88"), (200, 136, "bb"), (128, 128, "b8"), (384, 128, "mm")]
)
def test_wide_tiles_at_small_sizes(hidden, width, formats, choices, monkeypatch):
    monkeypatch.setattr("pronk_kernels.moe.experts.multiprocessors", lambda device: 1)
    chosen = torch.rand(230, 3, device=DEVICE).topk(choices).indices.int()
    chosen[5::40] = -1

    check(
        randn(230, hidden),
        Routes(chosen, torch.rand(230, choices, device=DEVICE)),
        *layer(4, hidden, width, formats),
        Swiglu(),
    )


@pytest.mark.parametrize("expert", [-1, 2])
@pytest.mark.parametrize(
    ("tokens", "n", "hidden", "width"),
    [(0, 4, 128, 128), (50, 4, 128, 128), real(2, 32, 4096, 2048), real(5000, 32, 4096, 2048)],
)
def test_all_tokens_on_one_expert_or_on_none(tokens, n, hidden, width, expert):
    routes = Routes(expert * live(tokens)[:, None], torch.rand(tokens, 1, device=DEVICE))

    check(randn(tokens, hidden), routes, *layer(n, hidden, width, "88"), Swiglu())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 2, 20, 200, 700])
def test_a_graph_of_overlapping_launches_equals_separate_calls(tokens):
    gate, (gate_up, down) = randn(288, 4096, std=0.02), layer(289, 4096, 256, "88")
    router, every, x = Router(8, torch.zeros(288, device=DEVICE), 2.5, True), live(tokens), randn(tokens, 4096)
    down.scales.mul_(8)  # or the values would die out

    def layers(pause):
        y = x
        for _ in range(6):
            routes = route(pause(router_logits(y, gate)), router, every)
            y = pause(experts(y, pause(routes), gate_up, down, CLAMPED))
        return y

    layers(lambda value: value)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = layers(lambda value: value)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert torch.equal(got, layers(lambda value: torch.cuda.synchronize() or value))
    assert got.float().std() > 0.1
