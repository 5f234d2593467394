import pytest
import torch

from pronk_engine import EngineConfig
from pronk_engine.models.release import Release
from pronk_engine.runner.buckets import graph_buckets
from pronk_engine.runner.capacity import wanted_capacity
from pronk_engine.runner.device import Device
from pronk_kernels.layout import Shape, Span


@pytest.mark.parametrize(
    ("spans", "tokens", "alone"),
    [
        ([Span(1, 900, 1)], 1, False),
        ([Span(1, 0, 700)], 768, False),
        ([Span(1, 0, 1000)], 1024, True),
        ([Span(1, 128, 1000)], 1024, False),
        ([Span(1, 0, 1000), Span(2, 5, 1)], 1024, False),
        ([Span(1, 0, 2049)], 2560, True),
        ([Span(slot, 0, 10) for slot in range(1, 65)], 1024, False),
        ([Span(slot, 120, 20) for slot in range(1, 65)], 2048, False),
        ([Span(1, 0, 10_241)], None, None),
    ],
)
def test_a_batch_takes_the_smallest_bucket_whose_assumptions_it_meets(spans, tokens, alone):
    gpu = Device(torch.device("cuda"), torch.bfloat16, 0)
    buckets = graph_buckets(wanted_capacity(EngineConfig(""), Release.find("glm-5.3-flash"), gpu))

    found = [(bucket.shape.tokens, bool(bucket.known)) for bucket in buckets if bucket.holds(Shape.of(spans), spans)]

    assert next(iter(found), (None, None)) == (tokens, alone)
