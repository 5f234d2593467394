import pytest
import torch

from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm.fp8 import Matrix, dequantize, empty_activations
from pronk_kernels.gemm.pipeline import launch
from pronk_kernels.gemm.pipeline.launch import Gate, multiply
from pronk_kernels.gemm.tiling import LADDER, MX_LADDER, MX_NARROW, MX_WIDE, NARROW, SKINNY, WIDE
from pronk_kernels.moe.grouping import group
from tests.kernels import products
from tests.kernels.cases import DEVICE, error, fp8_weight, mx_weight, randn, random_weight

UNTOUCHED = 7.0


def compare(x, weight, make_out, tiling, *args, ticket=None, **kwargs):
    got, want = make_out(), make_out()
    multiply(x, weight, got, tiling, *args, ticket=ticket, **kwargs)
    products.multiply(x, weight, want, tiling, *args, **kwargs)

    written = (want.values.float() != UNTOUCHED).any(-1)
    assert (got.values.float()[~written] == UNTOUCHED).all()
    got, want = (dequantize(out, block_rows=1)[written] for out in (got, want))
    return error(got, want)


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """So that each block takes several tiles even of a small product, and its ring wraps in the middle of them."""
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 3)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [*SKINNY, *LADDER, WIDE._replace(band=8)])
def test_dense(tiling):
    rows = 9 * tiling.rows + 3  # more than a band
    codes = randn(rows, 1536, dtype=torch.float8_e4m3fn)
    x = Matrix(codes, torch.rand(12, rows, device=DEVICE).T + 0.5)

    assert compare(x, fp8_weight(384, 1536), lambda: Matrix(randn(rows, 384).fill_(UNTOUCHED)), tiling) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [*MX_LADDER, MX_WIDE._replace(band=8)])
def test_dense_mx(tiling):
    rows = 9 * tiling.rows + 3
    x = Matrix(randn(rows, 1536))

    assert compare(x, mx_weight(384, 1536), lambda: Matrix(randn(rows, 384).fill_(UNTOUCHED)), tiling) < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", "8mb")
@pytest.mark.parametrize("epilogue", ["gate", "in order", "scatter", "split"])
def test_grouped(epilogue, kind):
    wide, narrow = (MX_WIDE, MX_NARROW) if kind == "m" else (WIDE, NARROW[0])
    tiling, epilogue = (narrow._replace(splits=2), "scatter") if epilogue == "split" else (wide, epilogue)
    fp8 = kind == "8"
    counts = torch.tensor([1, 0, 64, 65, 128, 129, 0, 300, 63], device=DEVICE)  # around every edge of a tile
    chosen = torch.cat([counts.new_full([4], -1), torch.repeat_interleave(counts)])
    chosen = chosen[torch.randperm(len(chosen), device=DEVICE)].int().view(-1, 2)
    x, groups, _, tickets = group(Matrix(randn(len(chosen), 512)), chosen, len(counts), tiling, fp8)
    rows = chosen.numel() if epilogue == "scatter" else len(groups.pairs)
    gate = Gate(Swiglu(1.0, 1.702, 1.0), torch.rand(chosen.shape, device=DEVICE)) if epilogue == "gate" else None

    def make_out():
        out = empty_activations(chosen.bfloat16(), rows, 384, fp8) if gate else Matrix(randn(tiling.splits, rows, 768))
        out.values.fill_(UNTOUCHED)
        return out

    options = {"pairs_per_row": 2, "scatter": epilogue == "scatter", "gate": gate, "early": False}
    options["ticket"] = None if tiling.swapped else tickets[0]
    distance = compare(x, random_weight(len(counts), 768, 512, kind=kind), make_out, tiling, groups, **options)

    assert distance < (1e-2 if gate and fp8 else 3e-3)


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [
        (lambda: randn(2, 20), (16, 20), "multiples of 8, not 16 x 20"),
        (lambda: randn(2, 32), (16, 24), "rows of 24"),
        (lambda: randn(2, 28)[:, :24], (16, 24), r"strides \(28, 1\)"),
    ],
)
def test_operands_that_the_copies_cannot_take_are_refused(x, weight, message):
    with pytest.raises(ValueError, match=message):
        multiply(Matrix(x()), Matrix(randn(*weight)), Matrix(randn(2, 16)), WIDE)
