import pytest
import torch

from pronk_kernels.layout import Span
from pronk_kernels.pages import list_pages
from tests.kernels.cases import make_layout


@pytest.mark.parametrize("side", ["kernel", "reference"])
def test_a_batch_lists_the_pages_that_it_writes(side):
    layout, _ = make_layout([Span(2, 130, 300), Span(1, 256, 1)])
    table, want = torch.zeros_like(layout.page_table), layout.page_table.clone()
    want[2, :1], want[1, :2] = 0, 0

    getattr(list_pages, side)(table, layout)

    assert torch.equal(table, want)
