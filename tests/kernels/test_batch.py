import pytest
import torch

from pronk_kernels.batch import open_batch
from pronk_kernels.layout import Span
from tests.kernels.cases import DEVICE, make_layout


@pytest.mark.parametrize("side", ["kernel", "reference"])
def test_a_batch_lists_its_pages_and_fetches_the_tokens_that_slots_hold(side):
    layout, _ = make_layout([Span(2, 130, 300), Span(1, 255, 3, drafts=2)])
    want = layout.page_table.clone()
    want[2, :1], want[1, :1] = 0, 0
    layout.page_table.zero_()
    tokens = torch.tensor([*range(300), ~0, ~1, ~2, 0, 0, 0], dtype=torch.int32, device=DEVICE)

    getattr(open_batch, side)(tokens, torch.arange(500, 512, dtype=torch.int32, device=DEVICE).view(3, 4), layout)

    assert torch.equal(layout.page_table, want)
    assert tokens.tolist() == [*range(300), 504, 505, 506, 0, 0, 0]
