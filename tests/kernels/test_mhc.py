import pytest
import torch

from pronk_kernels.gemm.fp8 import quantize
from pronk_kernels.mhc import Boundary, hyper_connect
from tests.kernels.cases import DEVICE, error, randn, real


@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [(1, 128), (19, 208), (3, 1152), (65, 72), (131, 384), *(real(tokens, 4096) for tokens in (1, 65, 1001, 13312))],
)
def test_hyper_connect(tokens, hidden):
    projection = randn(24, 4 * hidden, std=(4 * hidden) ** -0.5)
    base, scale = randn(24, dtype=torch.float32), randn(3, dtype=torch.float32, std=0.3) + 1
    boundary = Boundary(projection, base, scale, randn(hidden), 1e-5, 1e-6, 20, fp8=hidden % 128 == 0)
    streams, y, mix = randn(tokens, 4, hidden), randn(tokens, hidden), torch.rand(tokens, 5, 4, device=DEVICE)
    want_streams, want_mix = streams.clone(), mix.clone()

    got, want = (
        hyper_connect.kernel(streams, y, mix, boundary),
        hyper_connect.reference(want_streams, y, want_mix, boundary),
    )

    assert error(streams, want_streams) < 1e-3
    assert error(mix, want_mix) < 1e-3
    assert error(got.plain, want.plain) < 2e-3
    if boundary.fp8:
        codes, scales = quantize.reference(got.plain)
        assert error(got.quantized.values, codes) < 4e-3
        assert error(got.quantized.scales, scales) < 1e-6
