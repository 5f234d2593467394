import os

import pytest
import torch

# Tests run side by side, and torch's threads spin against each other when they share cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

if not torch.cuda.is_available():
    # Read when a kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an H100 or H200"))
