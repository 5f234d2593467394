import pytest
import torch

from pronk_kernels.gemm.fp8 import FP8
from pronk_kernels.repeat import repeat_rows
from tests.kernels.cases import randn, real


@pytest.mark.parametrize(("rows", "width"), [(1, 128), (5, 200), (2, 35_840), real(3328, 4096)])
def test_repeat_rows(rows, width):
    parts = randn(rows, width, dtype=FP8), randn(rows, 3, 3, std=99).int(), randn(rows)

    for run in repeat_rows.kernel, repeat_rows.reference:
        for got, part in zip(run(*parts, times=3), parts, strict=True):
            assert torch.equal(got.float(), torch.cat([part.float()] * 3))
