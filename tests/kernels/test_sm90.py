import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import pronk_kernels

SHARED_MEMORY = 227 * 1024  # the most that one block can have on Hopper
USUAL = ["glm-tp4-drafts", "minimax-tp4", "flash-tp4-drafts", "smollm2", "collectives", "expert-rank"]


def launched_kernels():
    """The names of the kernels that the package's source launches."""
    root = Path(pronk_kernels.__file__).parent
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        yield from (f"{module}.{name}" for name in re.findall(r"^ +(_\w+)\[", path.read_text(), re.MULTILINE))


# A variant takes over a second. The usual runs have some 240, which cover every kernel, and all runs have 400.
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("runs", [USUAL, pytest.param([], marks=pytest.mark.slow)], ids=["usual", "all"])
def test_every_kernel_compiles_for_hopper_at_real_shapes_without_spills(runs, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.sm90", *runs],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
    )
    variants = [json.loads(line) for line in output.splitlines()]

    assert {variant["name"] for variant in variants} == set(launched_kernels())
    assert [variant for variant in variants if variant["stack"] or variant["shared"] > SHARED_MEMORY] == []
