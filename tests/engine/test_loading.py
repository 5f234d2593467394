import csv
import itertools
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from pronk_engine import EngineConfig, StartupError
from pronk_engine.models.release import Release
from pronk_engine.parallel.group import Group
from pronk_engine.runner import loading
from pronk_engine.runner.device import GIB, Device
from pronk_engine.runner.loading import rehearse
from pronk_engine.weights.source import Dummy, Header
from tests import releases
from tests.engine.checkpoints import random_tokens, tiny_glm, write_checkpoint, write_fp8_twin
from tests.engine.in_process import InProcess, make_runner

H200 = Device(torch.device("cuda"), torch.bfloat16, 126 * GIB)
NORM = "model.language_model.norm.weight"


class Table:
    """A release's tensor table, standing in for its files' headers."""

    def __init__(self, path):
        def numbers(ranges):
            bounds = [[int(end) for end in part.split("-")] for part in ranges.split(",") if part != "-"]
            return [number for ends in bounds for number in range(ends[0], ends[-1] + 1)] or [None]

        self.names, self.split = {}, {}
        for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
            for layer, expert in itertools.product(numbers(row["L"]), numbers(row["E"])):
                name = row["name"].format(L=layer, E=expert)
                self.names[name] = Header(tuple(map(int, row["shape"].split("x"))), row["dtype"])
                self.split[name] = row["split"]
        self.pieces = {}

    def header(self, piece):
        self.pieces.setdefault(piece.name, piece)  # MLA reads its projections again, whole
        return self.names.get(piece.name)


@pytest.fixture
def glm_files(pytestconfig):
    folder = pytestconfig.rootpath.parent / "shared/models/glm-5.3-flash"
    if not folder.is_dir():
        pytest.skip("the release's config and tensor table are not beside this checkout")
    return folder


@pytest.mark.parametrize("ranks", [4, 8])
def test_every_tensor_of_the_glm_release_is_read_or_knowingly_skipped(glm_files, ranks):
    table, last = Table(glm_files / "tensors.tsv"), Group(ranks - 1, ranks)

    tally = rehearse(EngineConfig(""), Release.find(str(glm_files)), table, last, H200)

    assert len(table.names) == 76_108
    assert set(table.names) - tally.names == {
        name for name in table.names if table.split[name] == "skip" or ".layers.45." in name
    }
    for name, (_, shape, part) in table.pieces.items():
        split = "rep" if "embed_tokens" in name else table.split[name]
        assert part == tuple(range(n - n // ranks if str(axis) == split else 0, n) for axis, n in enumerate(shape))
    # The preset has the same tensors, in the same formats.
    preset = Release.find("glm-5.3-flash")
    dummy = rehearse(EngineConfig(""), preset, Dummy(preset.architecture.FP8), last, H200)
    assert (dummy.names, dummy.size) == (tally.names, tally.size)


def test_the_preset_agrees_with_the_release(glm_files):
    preset, real = Release.find("glm-5.3-flash"), Release.find(str(glm_files))
    ours, theirs = preset.config.to_dict(), real.config.to_dict()

    assert {key for key in ours if ours[key] != theirs[key]} <= {"dtype", "linear_attn_config"}
    assert preset.eos_token_ids == real.eos_token_ids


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
        if NORM in tensors:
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

    reduced, gathered = 2 * 3 / 4 * 100 * 128 * 4, 3 * 128 * 4
    assert math.isfinite(reply.logprobs[0])
    assert engine.runner.group.modelled_seconds == pytest.approx(11 * 6e-6 + (10 * reduced + gathered) / 370e9)
