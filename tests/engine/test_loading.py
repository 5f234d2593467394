import csv
import itertools
import json
import math
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from pronk_engine import EngineConfig, StartupError
from pronk_engine.cache import Cache
from pronk_engine.layers import mlp
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.runner import loading
from pronk_engine.runner.device import GIB, Device
from pronk_engine.runner.loading import size_up
from pronk_engine.weights.checkpoint import Checkpoint
from pronk_engine.weights.dummy import Dummy
from pronk_engine.weights.reader import Weights
from pronk_engine.weights.source import Header
from pronk_kernels.gemm.fp8 import dequantize
from pronk_kernels.moe.routing import route
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_glm, tiny_minimax, write_checkpoint, write_fp8_twin
from tests.engine.in_process import InProcess, make_runner

H200 = Device(torch.device("cuda"), torch.bfloat16, 126 * GIB)
NORM = "model.language_model.norm.weight"


class Table:
    """A release's tensor table, standing in for its files' headers."""

    def __init__(self, path):
        def numbers(ranges):
            parts = [part.partition("/") for part in ranges.split(",") if part != "-"]
            bounds = [([int(end) for end in ends.split("-")], int(step or 1)) for ends, _, step in parts]
            return [number for ends, step in bounds for number in range(ends[0], ends[-1] + 1, step)] or [None]

        self.names, self.split = {}, {}
        for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
            for layer, expert in itertools.product(numbers(row["L"]), numbers(row["E"])):
                name = row["name"].format(L=layer, E=expert)
                self.names[name] = Header(tuple(map(int, row["shape"].split("x"))), row["dtype"])
                self.split[name] = row["split"]
        self.pieces = {}

    def header(self, piece):
        if piece.shape:  # without one, it only asks for the type
            self.pieces.setdefault(piece.name, piece)  # MLA reads its projections again, whole
        return self.names.get(piece.name)


def release_files(pytestconfig, name):
    folder = pytestconfig.rootpath.parent / "shared/models" / name
    if not folder.is_dir():
        pytest.skip("the release's config and tensor table are not beside this checkout")
    return folder


@pytest.fixture
def glm_files(pytestconfig):
    return release_files(pytestconfig, "glm-5.3-flash")


@pytest.fixture
def minimax_files(pytestconfig):
    return release_files(pytestconfig, "minimax-m3")


@pytest.mark.parametrize("ranks", [4, 8])
def test_every_tensor_of_the_glm_release_is_read_or_knowingly_skipped(glm_files, ranks):
    table, last = Table(glm_files / "tensors.tsv"), Group(ranks - 1, ranks)

    tally = size_up(EngineConfig(""), Release.find(str(glm_files)), table, last, H200)

    assert len(table.names) == 76_108
    assert set(table.names) - tally.names == {
        name for name in table.names if table.split[name] == "skip" or ".layers.45." in name
    }
    for name, (_, shape, part) in table.pieces.items():
        split = "rep" if "embed_tokens" in name else table.split[name]
        assert part == tuple(range(n - n // ranks if str(axis) == split else 0, n) for axis, n in enumerate(shape))
    # The preset has the same tensors, in the same formats.
    preset = Release.find("glm-5.3-flash")
    dummy = size_up(EngineConfig(""), preset, preset.dummy(), last, H200)
    assert (dummy.names, dummy.size) == (tally.names, tally.size)


def test_expert_parallel_ranks_read_each_expert_of_the_glm_release_whole_and_once(glm_files):
    config, release, readers = EngineConfig("", enable_expert_parallel=True), Release.find(str(glm_files)), Counter()

    for rank in range(4):
        table = Table(glm_files / "tensors.tsv")
        size_up(config, release, table, Group(rank, 4), H200)
        pieces = [piece for name, piece in table.pieces.items() if ".experts." in name]
        assert all(part == tuple(map(range, shape)) for _, shape, part in pieces)
        readers.update(piece.name for piece in pieces)

    assert readers == {name: 1 for name in table.names if ".experts." in name and ".layers.45." not in name}


def test_the_preset_agrees_with_the_release(glm_files):
    preset, real = Release.find("glm-5.3-flash"), Release.find(str(glm_files))
    ours, theirs = preset.config.to_dict(), real.config.to_dict()

    assert {key for key in ours if ours[key] != theirs[key]} <= {"dtype", "linear_attn_config"}
    assert preset.eos_token_ids == real.eos_token_ids


@pytest.mark.parametrize(("form", "count", "ranks"), [("", 23_416, 8), (".mxfp8", 45_838, 4), (".mxfp8", 45_838, 8)])
def test_every_tensor_of_a_minimax_release_is_read_or_knowingly_skipped(minimax_files, form, count, ranks):
    table, group = Table(minimax_files / f"tensors{form}.tsv"), Group(ranks - 3, ranks)
    release = Release.parse(json.loads((minimax_files / f"config{form}.json").read_text()), {})

    tally = size_up(EngineConfig(""), release, table, group, H200)

    assert len(table.names) == count
    assert set(table.names) - tally.names == {name for name in table.names if table.split[name] == "skip"}
    for name, (_, shape, part) in table.pieces.items():
        split, want = "rep" if "embed_tokens" in name else table.split[name], list(map(range, shape))
        if split != "rep":
            axis, parts = (0, 4) if split == "kv" else (int(split), ranks)
            own, size = group.rank * parts // ranks, shape[axis] // parts
            want[axis] = range(own * size, (own + 1) * size)
        assert part == tuple(want), name
    if form and ranks == 4:  # the preset has the same tensors, in the same formats
        preset = Release.find("minimax-m3")
        dummy = size_up(EngineConfig(""), preset, preset.dummy(), group, H200)
        assert (dummy.names, dummy.size) == (tally.names, tally.size)


def test_the_minimax_preset_agrees_with_the_release(minimax_files):
    files = (json.loads((minimax_files / name).read_text()) for name in ("config.mxfp8.json", "generation_config.json"))
    preset, real = Release.find("minimax-m3"), Release.parse(*files)
    ours, theirs = preset.config.to_dict(), real.config.to_dict()

    assert {key for key in ours if ours[key] != theirs[key]} <= {"dtype", "architectures"}
    assert (preset.eos_token_ids, preset.fp8, preset.mx) == (real.eos_token_ids, real.fp8, real.mx)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    return write_fp8_twin(write_checkpoint(folder / "plain", tiny_glm(layers=4)), folder / "fp8")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def edit_config(folder, edit):
    raw = json.loads((folder / "config.json").read_text())
    edit(raw)
    (folder / "config.json").write_text(json.dumps(raw))


def edit_tensors(folder, edit):
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        if tensors.keys() & {NORM, "norm.weight"}:
            edit(tensors)
            save_file(tensors, path)


def cut_off(folder):
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_config(f, lambda c: c.update(architectures=["Mamba"])), "Unknown architecture Mamba"),
        (lambda f: edit_config(f, lambda c: c["quantization_config"].update(quant_method="awq")), "format.*awq"),
        (lambda f: edit_config(f, lambda c: c["text_config"].update(n_group=2)), "n_group"),
        (lambda f: edit_config(f, lambda c: c["text_config"].update(hidden_size="wide")), "not valid.*hidden_size"),
        (lambda f: edit_config(f, lambda c: c["text_config"].update(vocab_size=600)), "has shape.*config gives"),
        (lambda f: edit_config(f, lambda c: c["text_config"].update(vocab_size=2**40)), "weights do not fit"),
        (lambda f: edit_config(f, lambda c: c.update(model_type="llama")), "needs the model_type glm5_next"),
        (lambda f: edit_config(f, lambda c: c.update(quantization_config="fp8")), "must be an object"),
        (lambda f: (f / "config.json").write_text("{"), "Cannot read .*config.json"),
        (lambda f: (f / "model-00001-of-00002.safetensors").unlink(), "00001-of-00002.safetensors is missing"),
        (cut_off, "00002-of-00002.safetensors is cut off"),
        (lambda f: edit_tensors(f, lambda t: t.pop(NORM)), f"no tensor {NORM}"),
        (lambda f: edit_tensors(f, lambda t: t.update(extra=torch.ones(1))), "does not use, such as extra"),
        (lambda f: edit_tensors(f, lambda t: t.update({NORM: t[NORM].int()})), "I32, an unknown weight format"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_cause(folder, damage, message):
    damage(folder)

    with pytest.raises(StartupError, match=message):
        make_runner(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "dummy", "simulate_tp": 3}, "4 linear attention heads do not divide among 3 ranks"),
        ({"load_format": "dummy", "simulate_tp": 4}, "cut through the 128-wide FP8 scale blocks"),
        ({"max_model_len": 513}, "more than the model's 512 positions"),
        ({"max_model_len": 500, "num_gpu_blocks_override": 3}, "cache does not fit"),
        ({"max_num_seqs": 10**9}, "cache does not fit"),
    ],
)
def test_limits_that_cannot_be_met_are_refused_before_any_weights_are_fetched(original, options, message, monkeypatch):
    monkeypatch.delattr(loading, "fetch_weights")

    with pytest.raises(StartupError, match=message):
        make_runner(original, **options)


def test_a_model_without_an_fp8_cache_refuses_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(releases.SMOLLM2))

    with pytest.raises(StartupError, match="no FP8 cache"):
        make_runner(tmp_path, load_format="dummy", kv_cache_dtype="fp8")


def test_json_files_with_a_byte_order_mark_and_crlf_load_alike(original, folder):
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")

    [saved], [clean] = (InProcess(model).generate([random_tokens(9)], 3) for model in (folder, original))

    assert saved.logprobs == clean.logprobs


def test_a_folder_wins_over_the_preset_of_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder.rename(folder.with_name("glm-5.3-flash")).parent)

    assert make_runner("glm-5.3-flash").capacity.vocab_size == 511


def test_a_simulated_rank_counts_its_collectives(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_glm(vocab_size=512)))
    engine = InProcess(tmp_path, load_format="dummy", simulate_tp=4)

    [reply] = engine.generate([random_tokens(100)], 1)

    reduced, gathered = 2 * 3 / 4 * 100 * 128 * 4, 3 * (128 * 4 + 512)  # logits, and the draw's summary
    assert math.isfinite(reply.logprobs[0])
    assert engine.runner.group.modelled_seconds == pytest.approx(12 * 6e-6 + (10 * reduced + gathered) / 370e9)


def rehearse_minimax(ranks=8, **sizes):
    release = Release.parse(releases.minimax(num_hidden_layers=2, num_local_experts=4, **sizes), {})
    return size_up(EngineConfig(""), release, release.dummy(), Group(0, ranks), H200)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"sparse": {"sparse_index_dim": 64}}, "sparse_index_dim .* to 64, but it must equal head_dim"),
        ({"sparse": {"sparse_num_index_heads": 1}}, "sparse_num_index_heads .* must equal num_key_value_heads"),
        ({"sparse": {"sparse_local_block": 2}}, "sparse_local_block .* to 2"),
        ({"sparse": {"sparse_init_block": 1}}, "sparse_init_block to 1, but Pronk supports only 0"),
        ({"sparse": {"sparse_score_type": "lse"}}, "sparse_score_type to 'lse', but Pronk supports only 'max'"),
        ({"sparse": {"use_sparse_attention": False}}, "use_sparse_attention to False"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok to 5, but it must be from 1 to 4"),
        ({"sparse": {"sparse_block_size": 64}}, "sparse_block_size .* to 64, but on a GPU it must be a page"),
        ({"sparse": {"sparse_topk_blocks": 12}}, "sparse_topk_blocks .* to 12, but on a GPU .* power of two"),
        ({"sparse": {"sparse_topk_blocks": 128}}, "sparse_topk_blocks .* to 128, but on a GPU .* to 64"),
        ({"num_attention_heads": 512}, "num_attention_heads to 512, but on a GPU it must be at most"),
        ({"sparse": {"sparse_topk_blocks": 0}}, "sparse_topk_blocks .* to 0, but it must be positive"),
        ({"sparse": {"sparse_index_dim": 96}, "head_dim": 96}, "head_dim to 96, but on a GPU"),
        ({"sparse": {"sparse_index_dim": 256}, "head_dim": 256}, "head_dim to 256, but on a GPU"),
        ({"partial_rotary_factor": 0.01, "rotary_dim": 1}, "partial_rotary_factor|rotary_dim"),
        ({"partial_rotary_factor": math.nan}, "partial_rotary_factor"),
        ({"partial_rotary_factor": None}, "rotary_dim is 64, but a partial_rotary_factor of 1.0 turns 128"),
        ({"shared_intermediate_size": 1024}, "shared_intermediate_size to 1024"),
        ({"attention_output_gate": True}, "attention_output_gate"),
        ({"intermediate_size": 384, "shared_intermediate_size": 384}, "cut through the 32-wide FP8 scale blocks"),
    ],
)
def test_a_minimax_that_the_kernels_cannot_serve_is_refused_with_its_cause(sizes, message):
    with pytest.raises(StartupError, match=message):
        rehearse_minimax(**sizes)


def test_a_minimax_config_saved_by_transformers_loads_alike(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_minimax(layers=2))
    [before] = InProcess(folder).generate([random_tokens(60)], 3)

    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    [after] = InProcess(folder).generate([random_tokens(60)], 3)

    assert "sparse_attention_config" not in (folder / "config.json").read_text()
    assert after.logprobs == before.logprobs


def mxfp8_weights(folder, edit=lambda tensors: None, group=None, for_gpu=True):
    """Two [256, 512] matrices, `a` and `b`, and the values that they stand for."""
    torch.manual_seed(0)
    tensors, values = {}, {}
    for name in "ab":
        codes, exponents = (32 * torch.randn(256, 512)).to(torch.float8_e4m3fn), torch.randint(100, 135, (256, 16))
        tensors |= {f"{name}.weight": codes, f"{name}.weight_scale_inv": exponents.to(torch.uint8)}
        values[name] = codes.float() * 2.0 ** (exponents - 127).repeat_interleave(32, 1)
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return Weights(Checkpoint(folder), group or Group(), torch.device("cpu"), torch.float32, for_gpu), values


@pytest.mark.parametrize(("ranks", "for_gpu", "kept"), [(2, True, True), (2, False, False), (16, True, False)])
def test_mxfp8_scales_are_cut_with_their_rows_and_columns(tmp_path, ranks, for_gpu, kept):
    weights, values = mxfp8_weights(tmp_path, group=Group(1, ranks), for_gpu=for_gpu)

    rows = weights.matrix(weights.rows("a", 256, 512), weights.rows("b", 256, 512))
    columns = weights.matrix(weights.columns("a", 256, 512))

    assert rows.mx == columns.mx == kept
    assert torch.equal(dequantize(rows), torch.cat([values[name].chunk(ranks)[1] for name in "ab"]))
    assert torch.equal(dequantize(columns), values["a"].chunk(ranks, 1)[1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t["b.weight_scale_inv"][7, 3].fill_(135), r"b.weight_scale_inv holds a scale of 2\^8"),
        (lambda t: t.pop("b.weight_scale_inv"), "no tensor b.weight_scale_inv"),
        (lambda t: t.update({"b.weight_scale_inv": torch.ones(256, 16)}), r"has shape \[256, 16\].* gives \[2, 4\]"),
        (lambda t: t.update({"b.weight_scale_inv": torch.ones(256, 32).byte()}), r"has shape \[256, 32\]"),
        (lambda t: t.update({"b.weight": t["b.weight"].view(torch.uint8)}), "U8, an unknown weight format"),
    ],
)
def test_bad_mxfp8_tensors_are_refused_by_name(tmp_path, edit, message):
    weights, _ = mxfp8_weights(tmp_path, edit)

    with pytest.raises(StartupError, match=message):
        weights.matrix(weights.whole("a", 256, 512), weights.whole("b", 256, 512))


def test_experts_that_are_only_partly_mxfp8_are_refused():
    release = Release.parse(releases.minimax(num_hidden_layers=2, num_local_experts=4), {})

    with pytest.raises(StartupError, match=r"Only some of the experts' matrices in .*layers\.1\.block_sparse_moe"):
        size_up(EngineConfig(""), release, Dummy(r"gate_proj|up_proj|\.w[13]\.", mx=True), Group(0, 4), H200)


def test_a_glm_in_mxfp8_is_given_bf16_activations():
    release, meta = Release.parse(releases.glm(num_hidden_layers=4, n_routed_experts=8), {}), torch.device("meta")
    weights = Weights(Dummy(release.architecture.FP8, mx=True), Group(0, 4), meta, torch.bfloat16, True)

    *_, mla, moe = release.architecture(release.config, weights, Cache(128, torch.bfloat16, meta)).sublayers

    assert [(sublayer.down.mx, sublayer.takes_fp8) for sublayer in (mla, moe)] == [(True, False)] * 2


def test_a_float32_router_keeps_its_precision_in_bf16(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_minimax(layers=2))
    stored = load_file(folder / "model.safetensors")["language_model.model.layers.1.block_sparse_moe.gate.weight"]

    high, low = make_runner(folder, dtype="bfloat16").model.sublayers[-1].gate.float().chunk(2)

    assert ((high - stored) / stored).abs().max() > 2**-10
    assert ((high + low - stored) / stored).abs().max() < 2**-15


def test_dummy_mxfp8_weights_stay_finite_and_spread_the_tokens_over_the_experts(tmp_path, monkeypatch):
    raw = tiny_minimax(256, width=32, layers=60, num_local_experts=8)
    raw |= {"quantization_config": releases.minimax()["quantization_config"]}
    raw["text_config"]["swiglu_limit"] = 7.0
    (tmp_path / "config.json").write_text(json.dumps(raw))
    chosen = []
    monkeypatch.setattr(mlp, "route", lambda *inputs: chosen.append(route(*inputs)) or chosen[-1])

    [reply] = InProcess(tmp_path, load_format="dummy").generate([list(range(256))], 1, prompt_logprobs=0)

    assert all(map(math.isfinite, reply.logprobs))
    loads = torch.stack([routes.experts[:, :2].flatten().bincount(minlength=8) for routes in chosen[-10:]]) / 64
    assert loads.std() < 0.3  # of the mean; chance alone gives 0.11
