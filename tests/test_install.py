"""Both ways of installing give a `pronk` that works away from the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests import releases

PIP = [sys.executable, "-m", "pip", "--quiet"]
PROGRAM = """
import sys
import pronk_engine, pronk_kernels, pronk_server
assert all(package.__file__.startswith(sys.argv[1]) for package in (pronk_engine, pronk_kernels, pronk_server))
with pronk_engine.Engine(pronk_engine.EngineConfig("model", device="cpu", load_format="dummy")) as engine:
    print(len(engine.generate([[5, 6]], pronk_engine.SamplingParams(max_tokens=3, ignore_eos=True))[0].tokens))
"""


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_pronk_runs(source, tmp_path, pytestconfig):
    root, site = pytestconfig.rootpath, tmp_path / "site"
    if source == "wheel":
        subprocess.check_call([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, root])
        [package] = tmp_path.glob("*.whl")
    elif (root / ".git").exists():
        package = f"git+{root.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    subprocess.check_call([*PIP, "install", "--no-deps", "--target", site, package])
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(releases.SMOLLM2 | {"num_hidden_layers": 1}))

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, text=True)

    assert "MODEL" in run(site / "bin/pronk", "serve", "--help").upper()
    assert run(sys.executable, "-c", PROGRAM, site) == "3\n"
