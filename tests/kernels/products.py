"""`multiply` in torch. Gluon has no interpreter, so on a CPU this stands in for it, and the code around it is tested.

On a GPU, test_pipeline.py holds the two equal.
"""

import torch

from pronk_kernels.activation import swiglu_reference
from pronk_kernels.gemm.fp8 import Matrix, dequantize, quantize_reference


def tiles_of(groups, tiling, rows):
    """Each tile's expert, its rows in the order of the tiles, and its pairs."""
    if groups is None:
        yield None, torch.arange(rows), torch.arange(rows)
    elif groups.pairs is None:
        for pair, expert in enumerate(groups.experts.flatten().tolist()):
            if expert >= 0:
                yield expert, None, torch.tensor([pair])
    else:
        for tile in range(groups.used.item()):
            places = tile * tiling.rows + torch.arange(groups.counts[tile].item())
            yield groups.experts[tile].item(), places, groups.pairs[places].long().cpu()


def multiply(
    x, weight, out, tiling, groups=None, *, pairs_per_row=0, scatter=False, gate=None, ticket=None, early=True
):
    if ticket is not None:
        assert ticket[0] == 0
        ticket[0] = 1
    for expert, places, pairs in tiles_of(groups, tiling, out.values.shape[-2]):
        sources, targets = (
            pairs // pairs_per_row if pairs_per_row else places,
            pairs if scatter or tiling.swapped else places,
        )
        rows = x.values.float()[sources]
        if x.scales is not None:
            rows = dequantize(Matrix(rows, x.scales[sources if tiling.swapped else places]), block_rows=1)
        matrix = dequantize(weight if expert is None else Matrix(*(t if t is None else t[expert] for t in weight)))
        if gate:
            y = swiglu_reference(rows @ matrix.T, gate.form).values
            factor = gate.pair_weights.flatten()[pairs, None]
            if out.scales is None:
                out.values[targets] = (y * factor).to(out.values.dtype)
            else:
                codes, scales = quantize_reference(y)
                out.values.view(torch.uint8)[targets], out.scales[targets] = codes.view(torch.uint8), scales * factor
        else:
            outputs = out.values.view(tiling.splits, *out.values.shape[-2:])
            for output, a, b in zip(outputs, rows.chunk(tiling.splits, 1), matrix.chunk(tiling.splits, 1), strict=True):
                output[targets] = (a @ b.T).to(output.dtype)


def install(patch):
    for module in ("gemm.dense", "moe.experts"):
        patch.setattr(f"pronk_kernels.{module}.multiply", multiply)
