import re

import pytest
import torch

from pronk_kernels.activation import Swiglu
from pronk_kernels.gemm import fp4
from pronk_kernels.gemm.fp8 import FP8, Matrix, dequantize, empty_activations, quantize
from pronk_kernels.gemm.pipeline import launch, nibbles
from pronk_kernels.gemm.pipeline.launch import Gate, Groups, multiply
from pronk_kernels.gemm.tiling import FP4_EXPERTS, FP4_UNSORTED
from pronk_kernels.moe.experts import experts
from pronk_kernels.moe.grouping import group
from pronk_kernels.moe.mega import can_fuse
from pronk_kernels.moe.routing import Routes
from tests.kernels.cases import DEVICE, error, fp8_weight, randn, real
from tests.kernels.test_pipeline import UNTOUCHED, compare

TILINGS = [tiling for _, tiling in FP4_EXPERTS]


def checkpoint(n, k, least=110, span=fp4.SPAN):
    """Each row has a range of exponents of its own."""
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE)
    exponents = least + torch.randint(3, (n, 1)) + torch.randint(span + 1, (n, k // fp4.GROUP))
    return codes, exponents.to(DEVICE, torch.uint8)


def stack(count, codes, exponents):
    return Matrix(*(each.unflatten(0, (count, -1)) for each in fp4.pack(codes, exponents)))


def fp4_weight(count, n, k):
    return stack(count, *checkpoint(count * n, k, least=122 - k.bit_length() // 2, span=3))


def run_ptx(source, operands):
    """Straight-line PTX on int64 tensors that hold 32 bits, by the definitions in NVIDIA's manual."""

    def prmt(a, b, selector):
        out = 0
        for place in range(4):
            nibble = selector >> 4 * place & 15
            byte = (a | b << 32) >> 8 * (nibble & 7) & 255
            out |= torch.where(nibble > 7, (byte >> 7) * 255, byte) << 8 * place
        return out

    def lop3(a, b, c, table):
        terms = (i for i in range(8) if table >> i & 1)
        return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in terms)

    rules = {"and.b32": torch.bitwise_and, "mad.lo.u32": lambda a, b, c: a * b + c, "prmt.b32": prmt, "lop3.b32": lop3}
    rules |= {"shl.b32": torch.bitwise_left_shift, "shr.u32": torch.bitwise_right_shift}
    registers = dict(operands)
    for instruction in source.split(";")[1:-1]:  # after the declarations
        name, target, *sources = re.split(r"[\s,]+", instruction.strip())
        values = (int(each, 0) if each[0].isdigit() else registers[each] for each in sources)
        registers[target] = rules[name](*values) & 0xFFFFFFFF
    return registers


def test_expand_reads_the_low_nibble_first():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0xF9, *[0] * 11, 0x07, *[0] * 15]], dtype=torch.uint8)

    values = fp4.expand(codes, torch.tensor([[127, 125]], dtype=torch.uint8))[0]

    assert values[:10].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6]
    assert values[32:34].tolist() == [1.5, 0]


@pytest.mark.parametrize("least", [0, 110, 238])
def test_packing_loses_nothing(least, monkeypatch):
    monkeypatch.setattr(fp4, "CHUNK", 256 * 192)  # so the last chunk is partial
    codes, exponents = checkpoint(3 * 128, 384, least)
    kept = codes.clone(), exponents.clone()

    weight = stack(3, codes, exponents)

    assert (weight.fp4, weight.block_fp8, weight.mx, weight.k) == (True, True, False, 384)
    assert torch.equal(dequantize(weight).flatten(0, 1), fp4.expand(*kept))
    assert torch.equal(dequantize(Matrix(weight.values[1], weight.scales[1])), fp4.expand(*kept)[128:256])
    assert all(map(torch.equal, (codes, exponents), kept))


def test_groups_of_zeros_may_have_any_exponent():
    codes, exponents = checkpoint(128, 256)
    codes[:, :16], codes[:, 16:32], codes[5] = 0, 0x88, 0
    exponents[:, 0], exponents[:, 1] = 0, 255

    assert torch.equal(dequantize(Matrix(*fp4.pack(codes, exponents))), fp4.expand(codes, exponents))


def test_groups_far_below_their_rows_largest_are_rounded_to_the_nearest_code():
    codes, exponents = checkpoint(128, 128)
    exponents[:, 0], exponents[:, 1:] = 127 + fp4.SPAN, torch.arange(127, -1, -1)[:, None]
    want, magnitudes = fp4.expand(codes, exponents), torch.tensor(fp4.MAGNITUDES, device=DEVICE)

    got = dequantize(Matrix(*fp4.pack(codes, exponents)))

    assert torch.equal(got[:, :32], want[:, :32])
    assert torch.equal((got - want)[:, 32:].abs(), (want[:, 32:, None].abs() - magnitudes).abs().amin(-1))


def test_packing_works_on_the_meta_device():
    values, scales = fp4.pack(*(each.to("meta") for each in checkpoint(256, 384)))

    assert (values.shape, scales.shape, scales.dtype) == ((256, 192), (256, 3), torch.int32)


def test_the_kernels_instructions_widen_every_code_at_every_exponent():
    n, k = 256, 384
    codes, exponents = checkpoint(n, k)
    values, scales = (each.cpu().view(torch.int32).long() & 0xFFFFFFFF for each in fp4.pack(codes, exponents))
    row, step, thread, which = torch.meshgrid(*map(torch.arange, (n, k // 128, 4, 4)), indexing="ij")
    # As the loader finds them.
    words = values.view(n // 2, -1)[row // 2, step * 32 + row % 2 * 16 + thread * 4 + which]
    scales = scales.flatten()[(row // 128 * (k // 128) + step) * 128 + row % 128]

    out = run_ptx(nibbles.WIDEN.value, {"$2": words, "$3": scales, "$4": nibbles.SELECTOR.value + which})

    widened = torch.stack([out["$0"], out["$1"]], -1).permute(0, 1, 3, 4, 2).flatten().int().view(FP8).float()
    row_scales = (scales >> 1 & 0x78000000 | scales << 3 & 0x07800000).int().view(torch.float32)[:, -1, 0, :1]
    assert torch.equal(widened.view(n, k) * row_scales, fp4.expand(codes, exponents).cpu())
    assert widened.abs().unique().tolist() == sorted({m * 2.0**e for m in fp4.MAGNITUDES for e in range(-5, 7)})


def test_what_the_kernels_cannot_take_is_refused():
    gate_up, down = fp4_weight(2, 512, 256), fp4_weight(2, 256, 256)
    routes = Routes(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), torch.ones(1, 1, device=DEVICE))

    assert not can_fuse(gate_up, down)
    with pytest.raises(ValueError, match="not 64 x 128"):
        fp4.pack(*checkpoint(64, 128))
    with pytest.raises(ValueError, match="uint8"):
        fp4.pack(*(each.view(torch.int8) for each in checkpoint(128, 128)))
    with pytest.raises(ValueError, match="both be FP4"):
        experts.kernel(randn(1, 256), routes, gate_up, fp8_weight(2, 256, 256), Swiglu())
    with pytest.raises(ValueError, match="must be experts'"):
        multiply(quantize(randn(1, 256)), down, Matrix(randn(1, 256)), TILINGS[0])
    groups, gate = Groups(routes.experts), Gate(Swiglu(), routes.weights)
    with pytest.raises(ValueError, match="whole blocks of FP8"):
        multiply(quantize(randn(1, 256)), gate_up, Matrix(randn(1, 256)), TILINGS[-1], groups, gate=gate)


@pytest.mark.gpu
def test_the_kernel_widens_exactly():
    """Each row of x picks one column."""
    codes, exponents = checkpoint(128, 256)
    x = Matrix(torch.eye(256, device=DEVICE).to(FP8), torch.ones(256, 2, device=DEVICE))
    out, groups = torch.empty(256, 128, device=DEVICE), Groups(torch.zeros(256, dtype=torch.int32, device=DEVICE))

    multiply(x, stack(1, codes, exponents), Matrix(out), FP4_UNSORTED.second, groups, pairs_per_row=1, early=False)

    assert torch.equal(out.T, fp4.expand(codes, exponents))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tiling", "epilogue"),
    [
        *((tiling, "scatter") for tiling in TILINGS),
        *((tiling, epilogue) for tiling in TILINGS if not tiling.swapped for epilogue in ("gate", "in order")),
        (FP4_UNSORTED.first, "scatter"),
    ],
)
def test_product(tiling, epilogue, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors", lambda device: 3)  # so that rings wrap in the middle of tiles
    counts = torch.tensor([1, 0, 64, 65, 128, 129, 0, 300, 63], device=DEVICE)  # around every edge of a tile
    chosen = torch.cat([counts.new_full([4], -1), torch.repeat_interleave(counts)])
    chosen = chosen[torch.randperm(len(chosen), device=DEVICE)].int().view(-1, 2)
    x = randn(len(chosen), 2048) * torch.rand(len(chosen), 16, device=DEVICE).repeat_interleave(128, 1).bfloat16()
    x, groups, _, tickets = group(Matrix(x), chosen, len(counts), tiling, True)
    rows = chosen.numel() if epilogue == "scatter" else len(groups.pairs)
    gate = Gate(Swiglu(1.0), torch.rand(chosen.shape, device=DEVICE)) if epilogue == "gate" else None

    def make_out():
        out = empty_activations(chosen, rows, 384, True) if gate else Matrix(randn(tiling.splits, rows, 384))
        out.values.fill_(UNTOUCHED)
        return out

    options = {"pairs_per_row": 2, "scatter": epilogue == "scatter", "gate": gate, "early": False}
    options["ticket"] = None if tiling.swapped else tickets[0]
    weight = fp4_weight(len(counts), 768 if gate else 384, 2048)  # 384 is a tile and a half

    assert compare(x, weight, make_out, tiling, groups, **options) < (1e-2 if gate else 3e-3)


@pytest.mark.parametrize(
    ("tokens", "n", "top_k", "hidden", "width"),
    [
        (2, 33, 1, 256, 128),
        (9, 3, 2, 128, 384),
        (30, 2, 2, 256, 128),
        *(real(tokens, 96, 6, 4096, 512) for tokens in (1, 17, 300, 700, 3001)),
        *(real(300, 3, 2, hidden, 128) for hidden in (128, 384)),  # wide tiles of one step, and of three
        real(3001, 96, 6, 4096, 256),
        *(real(tokens, 96, 6, 7168, 384) for tokens in (1, 64, 3001)),
        *(real(tokens, 8, 1, 4096, 2048) for tokens in (17, 2001)),
    ],
)
def test_experts(tokens, n, top_k, hidden, width):
    x, weights = randn(tokens, hidden), (fp4_weight(n, 2 * width, hidden), fp4_weight(n, hidden, width))
    chosen = torch.rand(tokens, n, device=DEVICE).topk(top_k).indices.int()
    chosen[1::40], chosen[2::7, 0], x[1::40] = -1, -1, torch.nan  # padding, and another rank's experts
    routes, form = Routes(chosen, torch.rand(tokens, top_k, device=DEVICE)), Swiglu(1.0)

    got = experts.kernel(x, routes, *weights, form)

    # A rounding difference in the first product moves a few of the FP8 codes after it by a whole step.
    assert error(got, experts.reference(x.float(), routes, *weights, form)) < 1.2e-2
    assert not got[1::40].any()
    codes, scales = quantize.kernel(x)
    assert torch.equal(got, experts.kernel(codes, routes, *weights, form, scales.contiguous()))
