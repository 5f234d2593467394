import warnings

import pytest
import torch

from tests.kernels import interpreter, products, recurrence
from tests.kernels.cases import DEVICE


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpreter.install(monkeypatch)
        products.install(monkeypatch)
        recurrence.install(monkeypatch)
    # The interpreter's numpy warns of masked lanes that overflow, and of padding that is NaN on purpose.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        yield
