import json
import logging

import pytest
import torch

from pronk_engine import EngineConfig, StartupError
from pronk_engine.cache import Cache
from pronk_engine.layers import mlp
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.runner.device import GIB
from pronk_engine.runner.loading import size_up
from pronk_engine.weights.checkpoint import Checkpoint
from pronk_engine.weights.reader import Weights
from pronk_kernels.gemm.fp8 import dequantize
from pronk_kernels.moe.routing import route
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_deepseek, write_checkpoint, write_deepseek_twin
from tests.engine.in_process import InProcess, make_runner
from tests.engine.test_loading import H200, Table, edit_tensors, release_files


def find(files, form):
    return Release.parse(json.loads((files / f"config{form}.json").read_text()), {})


@pytest.mark.parametrize(
    ("form", "ranks", "drafts", "gib"), [("", 4, 1, 39.1), (".flash-0731", 8, 0, 20.2), (".pro", 8, 1, 105.5)]
)
def test_every_tensor_of_a_release_is_read_or_knowingly_skipped(pytestconfig, form, ranks, drafts, gib):
    files = release_files(pytestconfig, "deepseek-v4")
    table, config = Table(files / f"tensors{form}.tsv"), EngineConfig("", num_speculative_tokens=drafts)

    tally = size_up(config, find(files, form), table, Group(ranks - 1, ranks), H200)

    assert set(table.names) - tally.names == {name for name in table.names if name.startswith("mtp.") and not drafts}
    for name, (_, shape, part) in table.pieces.items():
        split = "rep" if name == "embed.weight" or ".indexer." in name else table.split[name]
        assert part == tuple(range(n - n // ranks if str(axis) == split else 0, n) for axis, n in enumerate(shape)), (
            name
        )
    assert tally.size / GIB == pytest.approx(gib, abs=0.1)


@pytest.mark.parametrize(("preset", "form"), [("flash", ""), ("pro", ".pro")])
def test_a_preset_agrees_with_its_release(pytestconfig, preset, form):
    ours = Release.find(f"deepseek-v4-{preset}").config.to_dict()
    theirs = find(release_files(pytestconfig, "deepseek-v4"), form).config.to_dict()

    assert {key for key in ours if ours[key] != theirs[key]} <= {"dtype", "quantization_config", "transformers_version"}


def test_pro_fits_sixteen_expert_parallel_ranks_before_its_format_is_known():
    raw = releases.deepseek("pro", num_hidden_layers=3)
    del raw["expert_dtype"]
    release = Release.parse(raw, {})

    tally = size_up(EngineConfig("", enable_expert_parallel=True), release, release.dummy(), Group(15, 16), H200)

    assert "layers.2.ffn.shared_experts.w2.scale" in tally.names


def test_index_keys_narrower_than_what_turns_are_refused():
    release = Release.parse(releases.deepseek(index_head_dim=32), {})

    with pytest.raises(StartupError, match="qk_rope_head_dim must be at most"):
        size_up(EngineConfig(""), release, release.dummy(), Group(), H200)


@pytest.mark.parametrize(("fp8", "size"), [(False, 6880), (True, 4480)])
def test_flashs_cache_bytes_for_a_token(fp8, size):
    release, meta = Release.parse(releases.deepseek(n_routed_experts=8), {}), torch.device("meta")
    cache = Cache(128, torch.bfloat16, meta, fp8)

    release.architecture(release.config, Weights(release.dummy(), Group(0, 4), meta, torch.bfloat16, True), cache)

    assert cache.page_bytes / 128 == pytest.approx(size, abs=1)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    raw = tiny_deepseek(width=256, ratios=(0,), n_routed_experts=3)
    return write_checkpoint(tmp_path_factory.mktemp("deepseek"), raw)


def test_a_gpu_keeps_fp4_experts_in_4_bits(plain, tmp_path):
    folder, cpu = write_deepseek_twin(plain, tmp_path / "fp4", "fp4"), torch.device("cpu")
    release = Release.find(str(folder))

    def moe(folder):
        weights = Weights(
            Checkpoint(folder), Group(1, 2), cpu, torch.float32, True, prefix="layers.0.ffn.", scales=".scale"
        )
        pieces = [mlp.MlpPieces.named(weights[f"experts.{index}"], 128, 256, ("w1", "w3", "w2")) for index in range(3)]
        return mlp.Moe(weights, weights.whole("gate", 3, 128), mlp.Router(release.config.num_experts_per_tok), pieces)

    packed, twin = moe(folder), moe(plain)

    for ours, theirs in (packed.gate_up, twin.gate_up), (packed.down, twin.down):
        assert ours.values.nbytes == theirs.values.numel() // 2
        assert torch.equal(dequantize(ours), theirs.values)


def test_dspark_layers_are_skipped_and_drafting_is_said_to_be_off(plain, tmp_path):
    folder = write_deepseek_twin(plain, tmp_path / "fp4", "fp4")
    edit_tensors(
        folder, lambda t: t.update({f"mtp.{name}.weight": torch.ones(2) for name in ("0.main_proj", "2.norm")})
    )

    runner = make_runner(folder, num_speculative_tokens=3)

    assert runner.capacity.drafts == 0
    assert [(level, "Drafting is off" in note and "DSpark" in note) for level, note in runner.notes] == [
        (logging.WARNING, True)
    ]


def test_a_routing_table_that_names_no_expert_is_refused(plain, tmp_path):
    folder = write_deepseek_twin(plain, tmp_path / "fp8", "fp8")
    edit_tensors(folder, lambda tensors: tensors["layers.0.ffn.gate.tid2eid"][7].fill_(3))

    with pytest.raises(StartupError, match="tid2eid must hold numbers from 0 to 2"):
        make_runner(folder)


def test_dummy_weights_stay_finite_and_spread_over_the_experts(tmp_path, monkeypatch):
    sizes = tiny_deepseek(width=128, n_routed_experts=16)
    (tmp_path / "config.json").write_text(json.dumps(releases.deepseek(**sizes)))
    engine, routes = InProcess(tmp_path, load_format="dummy"), []
    monkeypatch.setattr(mlp, "route", lambda *inputs: routes.append(route(*inputs)) or routes[-1])

    [reply] = engine.generate([random_tokens(200)], 1, prompt_logprobs=0)

    assert torch.tensor(reply.logprobs).isfinite().all()
    assert [each.experts.flatten().bincount(minlength=16).min() > 5 for each in routes] == [True] * 4
