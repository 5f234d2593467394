import numpy as np
import pytest
import torch

from tests.kernels import interpreter


@pytest.fixture(autouse=True)
def like_a_gpu(monkeypatch):
    torch.manual_seed(0)
    interpreter.install(monkeypatch)
    with np.errstate(all="ignore"):  # masked lanes overflow, and padding is NaN on purpose
        yield
