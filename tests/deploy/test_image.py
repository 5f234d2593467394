"""The image's files, without building it."""

import tomllib

import pytest
from packaging.requirements import Requirement

from tests.deploy.tools import DEPLOY, ROOT, run


def test_hadolint_finds_nothing():
    assert run("hadolint", "--failure-threshold=style", DEPLOY / "Dockerfile") == ""


def test_actionlint_finds_nothing():
    assert run("actionlint", ROOT / ".github/workflows/image.yaml") == ""


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_the_lock_pins_every_dependency_within_its_range(target):
    lines = (DEPLOY / f"requirements-{target}.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))

    for wanted in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        assert wanted.name in pins and pins[wanted.name] in wanted.specifier, f"run deploy/lock.sh for {wanted}"
