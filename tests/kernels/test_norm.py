import pytest
import torch
import torch.nn.functional as F

from pronk_kernels.norm import add_rms_norm, rms_norm
from tests.kernels.cases import error, randn, real

SHAPES = [(1, 8), (3, 100), (2, 576), real(1, 4096), real(333, 576), real(2049, 1536), real(13312, 4096), real(7, 7168)]


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_rms_norm(tokens, width):
    x, weight = randn(tokens, width + 32, std=0.01)[:, 16:-16], randn(width)
    want = F.rms_norm(x.double(), [width], weight.double(), 1e-5)

    assert error(rms_norm.reference(x.float(), weight.float(), 1e-5), want) < 1e-6
    assert error(rms_norm.kernel(x, weight, 1e-5), rms_norm.reference(x, weight, 1e-5)) < 2e-3


@pytest.mark.parametrize("scale", [1.0, 0.22])
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_add_rms_norm(tokens, width, scale):
    x, weight, wide = randn(tokens, width + 16)[:, :width], randn(width), randn(tokens, width + 32)
    total = wide[:, 16:-16].double() + x.double() * scale

    for run in (add_rms_norm.kernel, add_rms_norm.reference):
        after = wide.clone()
        residual = after[:, 16:-16]
        out = run(x, residual, weight, 1e-5, scale)

        assert error(residual, total) < 4e-3
        assert error(out, rms_norm.reference(residual, weight, 1e-5)) < 2e-3
        assert torch.equal(after[:, :16], wide[:, :16]) and torch.equal(after[:, -16:], wide[:, -16:])
