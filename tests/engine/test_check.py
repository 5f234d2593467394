import json

import pytest
import torch

from pronk_engine import EngineConfig, StartupError
from pronk_engine.check import kernels, machine
from pronk_engine.layers.mlp import Moe
from pronk_engine.models import glm
from pronk_engine.models.release import Release
from pronk_engine.runner.device import Device
from tests import releases
from tests.engine.checkpoints import tiny_deepseek, tiny_glm, tiny_minimax

NARROW_CPU = Device(torch.device("cpu"), torch.bfloat16, 0)  # stands in for a GPU


def failures(raw, **options):
    findings = kernels.compare(EngineConfig("", tensor_parallel_size=2, **options), Release.parse(raw, {}), NARROW_CPU)
    assert len(findings) >= 5
    return [text.split(":")[0] for text, passed in findings if not passed]


@pytest.mark.parametrize("raw", [tiny_glm(), tiny_minimax(), tiny_deepseek()], ids=["glm", "minimax", "deepseek"])
def test_rounding_alone_fails_no_kernel(raw):
    assert failures(raw) == []


def test_a_rank_has_its_own_whole_experts_and_splits_no_batch(monkeypatch):
    seen, call = set(), Moe.__call__

    def spy(self, x, layout, share):
        seen.add((len(self.down.values), share.split))
        return call(self, x, layout, share)

    monkeypatch.setattr(Moe, "__call__", spy)

    assert failures(tiny_glm(max_position_embeddings=1024), enable_expert_parallel=True) == []
    assert seen == {(4 + 1, False)}


@pytest.mark.parametrize("spoil", [lambda y: y.mul_(1.3), lambda y: y[::20].neg_(), lambda y: y[7].fill_(torch.nan)])
def test_a_wrong_kernel_is_named(spoil, monkeypatch):
    def kda(*inputs, right=glm.kda):
        y = right(*inputs)
        if y.dtype == torch.bfloat16 and len(y) > 2:
            spoil(y)
        return y

    monkeypatch.setattr(glm, "kda", kda)

    assert "Kda, prefill" in failures(tiny_glm())


def test_a_model_that_does_not_fit_is_refused_from_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(releases.LLAMA_8B | {"intermediate_size": 2**24}))

    with pytest.raises(StartupError, match="The weights do not fit"):
        machine.fit(EngineConfig(str(tmp_path), device="cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "raw", [releases.glm(), releases.minimax(), releases.deepseek()], ids=["glm", "minimax", "deepseek"]
)
def test_a_gpu_passes_at_a_releases_widths(raw, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(raw))
    torch.set_num_threads(4)

    findings = kernels.check_kernels(EngineConfig(str(tmp_path), "cuda", simulate_tp=4))

    torch.set_num_threads(1)
    print(*findings, sep="\n")
    assert len(findings) >= 5 and all(passed for _, passed in findings)


@pytest.mark.gpu
def test_a_copy_is_awaited_so_that_it_seems_no_faster_than_memory():
    assert 0 < machine.copy_rate(torch.device("cuda"), torch.device("cuda")) < 5e12
