import pytest
import torch

from pronk_kernels.gemm.fp8 import Matrix
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.routing import Router, route
from tests.kernels.cases import DEVICE, error, fp8_weight, randn, real


def count(tokens):
    return torch.tensor(tokens, dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("glm", [False, True])
@pytest.mark.parametrize(("tokens", "n", "top_k"), [(6, 11, 3), (3, 288, 8), real(4001, 288, 8), real(500, 32, 8)])
def test_route(tokens, n, top_k, glm):
    # Evenly spaced, so that no two choices are within rounding of each other.
    logits = (torch.rand(tokens, n, device=DEVICE).argsort() / n - 0.5) * 4
    bias = torch.randint(2, (n,), device=DEVICE) * 0.1234
    router = Router(top_k, bias, 2.5, shared=True) if glm else Router(top_k)

    got, want = route.kernel(logits, router, count(tokens - 1)), route.reference(logits, router, count(tokens - 1))

    assert torch.equal(got.experts, want.experts)
    assert error(got.weights, want.weights) < 1e-5


def test_nan_logits_still_give_distinct_experts():
    logits = torch.full((1, 11), torch.nan, device=DEVICE)

    chosen = route.kernel(logits, Router(4), count(1)).experts[0].tolist()

    assert len(set(chosen)) == 4
    assert set(chosen) <= set(range(11))


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("tokens", "n", "top_k", "hidden", "width", "fp8"),
    [
        (2, 5, 2, 128, 128, True),
        (70, 3, 2, 256, 128, True),
        (37, 6, 2, 80, 40, False),
        *(real(tokens, 288, 8, 4096, 512, True) for tokens in (2, 17, 64, 1001, 13312)),
        real(300, 288, 8, 4096, 256, True),
        *(real(tokens, 32, 8, 1024, 512, False) for tokens in (2, 100, 3001)),
    ],
)
def test_experts(tokens, n, top_k, hidden, width, fp8, skewed):
    def weight(rows, columns):
        return fp8_weight(n + 1, rows, columns) if fp8 else Matrix(randn(n + 1, rows, columns, std=columns**-0.5))

    x, gate_up, down = randn(tokens, hidden), weight(2 * width, hidden), weight(hidden, width)
    x[-1] = torch.nan  # padding
    bias = (torch.arange(n, device=DEVICE) < top_k) * 9.0 * skewed  # all tokens to the same experts
    routes = route.reference(randn(tokens, n, dtype=torch.float32), Router(top_k, bias, 2.5, True), count(tokens - 1))

    got, want = experts.kernel(x, routes, gate_up, down, 1.0), experts.reference(x, routes, gate_up, down, 1.0)

    # A rounding difference in the first product moves a few of the FP8 codes after it by a whole step.
    assert error(got, want) < (1.2e-2 if fp8 else 5e-3)
    assert torch.equal(got, experts.kernel(x, routes, gate_up, down, 1.0))
