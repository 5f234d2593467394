"""The kernel benchmark, as far as it goes without a GPU: everything but the timing."""

import ctypes
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.kernels import products

BENCHMARKS = Path(__file__).parents[2] / "kernels" / "benchmarks"
sys.path.insert(0, str(BENCHMARKS))

from kernel_bench import (  # noqa: E402
    archive,
    block_check,
    block_peers,
    blocks,
    cli,
    dense,
    inputs,
    measure,
    mla,
    mla_peers,
    moe,
    peers,
)
from kernel_bench.case import Check, Work, planned  # noqa: E402
from kernel_bench.catalog import NAMES, select  # noqa: E402
from kernel_bench.ceilings import Ceilings  # noqa: E402
from kernel_bench.packing import elf, gemm  # noqa: E402

from pronk_kernels.gemm.dense import mx_linear  # noqa: E402
from pronk_kernels.layout import Span  # noqa: E402

H200 = Ceilings(read=4.3e12, fp8=1.5e15, bf16=7.9e14)
SMALL = {
    "moe": {"hidden": 256, "width": 256, "experts": 9},
    "mega": {"hidden": 256, "width": 128, "experts": 2, "top_k": 2, "ranks": 2},
    "dense": {"n": 256, "k": 384},
    "sparse": {"heads": 8, "rows": 24, "context": 50},
    "mla-prefill": {"heads": 2, "rows": 32, "start": 70},
    "mla-decode": {"heads": 8, "rows": 32, "context": 100, "queries": 2},
    "kda": {"heads": 2, "seqs": 2},
    "index-decode": {"context": 2561, "queries": 2},  # its two tokens lie in different blocks
    "block-decode": {"context": 2561, "queries": 2},
    "block-prefill": {"start": 2558},
}


def small_case(name, size=5):
    shape = next(shape for prefix, shape in SMALL.items() if name.startswith(prefix))
    return select([name], [size], **shape)[0].build(most_calls=2)


@pytest.fixture
def no_peers(monkeypatch, tmp_path):
    monkeypatch.setattr(archive, "FOLDER", tmp_path)
    loaders = peers.load, peers.deep_gemm, peers.load_apart, peers.vllm_minimax, peers.flashinfer_msa
    for cached in (peers._tree, peers._install_vllm, *loaders):
        cached.cache_clear()


@pytest.fixture
def untimed(monkeypatch, no_peers):
    """A run in which graphs are plain calls, ours takes 8 µs and any peer 10."""

    class Calls:
        def __init__(self, contender, inputs):
            self.fresh_outputs = lambda: [contender(*arguments) for arguments in inputs]
            self.fresh_outputs()

    monkeypatch.setattr(measure, "rehearse", Calls)
    monkeypatch.setattr(measure, "Graph", Calls)
    monkeypatch.setattr(measure, "time_graphs", lambda graphs, *_: dict.fromkeys(graphs, 10.0) | {"ours": 8.0})
    monkeypatch.setattr(cli, "has_hopper", lambda: True)
    monkeypatch.setattr(cli, "measure_ceilings", lambda: H200)
    monkeypatch.setattr(cli, "describe_device", lambda: {"name": "H200"})
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only attention", "no benchmark starts with 'attention'"),
        ("--sizes 3,0", "'0' is not a positive whole number"),
        ("--sizes 3,,4", "'' is not a positive whole number"),
        ("--hidden -128", "not a positive whole number"),
        ("--width 100", "--width must be a multiple of 128"),
        ("--only dense-fp8 --k 200", "--k must be a multiple of 128"),
        ("--experts 4", "--top-k (8) cannot exceed --experts (4)"),
        ("--only moe-deepseek --top-k 2", "--top-k applies to none"),
        ("--start -1", "'-1' is not a whole number"),
        ("--only mla-decode --rows 30", "--rows must be a multiple of the pool"),
        ("--only mla-decode --context 2 --queries 3", "--queries (3) cannot exceed --context (2)"),
        ("--only index --context 2 --queries 3", "--queries (3) cannot exceed --context (2)"),
        ("--only sparse-prefill --context 100", "--rows (2176) cannot exceed --context (100)"),
        ("--json no/such/folder/out.json", "cannot write"),
    ],
)
def test_a_bad_option_is_named(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(arguments.split())
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_without_a_gpu_the_script_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, BENCHMARKS / "run.py"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs a Hopper GPU" in done.stderr
    assert "Traceback" not in done.stderr


def test_rows_are_chosen_by_name_or_prefix():
    assert {row.name for row in select()} == set(NAMES)
    assert {row.name for row in select(["dense-fp8"])} == {"dense-fp8"}
    assert {row.name for row in select(["dense-f", "moe-glm-s"])} == {"dense-fp8", "dense-fp8-layer", "moe-glm-skewed"}
    rows = select(["dense-bf16"], [3, 100], n=10, k=24)
    assert [(row.size, row.shape) for row in rows] == [(3, {"n": 10, "k": 24}), (100, {"n": 10, "k": 24})]


@pytest.mark.parametrize(("choose", "hit"), [(moe.uniform, 288), (moe.skewed, 96)])
def test_a_token_goes_to_distinct_experts(choose, hit):
    torch.manual_seed(0)
    chosen = choose(2048, 288, 8)
    assert chosen.shape == (2048, 8)
    assert chosen.sort().values.diff().all()
    counts = chosen.flatten().bincount()
    assert len(counts) <= 288
    assert counts.count_nonzero() == hit
    assert (counts.max() > 1024) == (choose is moe.skewed)


def test_balanced_routes_give_each_expert_its_rows_out_of_order():
    chosen = moe.balanced(4, 32, 1).flatten()
    assert chosen.bincount().tolist() == [4] * 32
    assert (chosen.diff() < 0).sum() > 32


def test_the_floor_is_the_slower_of_reading_and_multiplying():
    assert H200.floor(Work(flops=1.5e9, bytes=43e6, unit="fp8")) == pytest.approx(10)
    assert H200.floor(Work(flops=1.5e12, bytes=43e6, unit="fp8")) == pytest.approx(1000)
    assert H200.floor(Work(flops=7.9e11, bytes=43e6, unit="bf16")) == pytest.approx(1000)


def test_only_the_experts_that_are_hit_count_as_read():
    assert small_case("moe-glm-tp4", size=1).work == Work(8 * 6 * 256 * 256, 8 * 3 * 256 * 256 + 4 * 256, "fp8")


def test_weights_leave_l2_before_they_are_read_again():
    weight = inputs.fp8_weight(128, 128)

    def copies(bytes_read):
        return len({each.values.data_ptr() for each in inputs.rotate(weight, 32, bytes_read)})

    assert [copies(2**20), copies(2**24), copies(2**30)] == [32, 16, 1]
    assert [inputs.count_calls(Work(0, size, "fp8"), 32) for size in (1e6, 4e8, 4e9)] == [32, 5, 1]


def test_the_peers_get_the_same_scales_column_major():
    scales = torch.rand(5, 3)
    assert dense.column_major(scales, 4).stride() == (1, 8)
    assert torch.equal(dense.column_major(scales, 4), scales)


# The router's CPU twin rounds to bf16, and MegaMoE has none.
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith(("dense-router", "mega"))])
def test_our_output_passes_the_check(name):
    case = small_case(name)
    assert Check(case).error([case.ours(*arguments) for arguments in case.inputs]) < case.tolerance


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out * 1.1,
        lambda out: out.roll(1, 0),
        lambda out: out[:-1],
        lambda out: torch.cat([out[:-1], out[-1:] * 0]),
        lambda out: torch.cat([out[:1], out[1:2] * torch.nan, out[2:]]),  # not a sampled row
    ],
)
def test_a_spoilt_output_fails_the_check(spoil):
    case = small_case("moe-glm-tp4", size=100)
    first, last = (case.ours(*arguments) for arguments in case.inputs)
    assert Check(case).error([first, spoil(last)]) > case.tolerance


def test_mega_moe_is_checked_on_what_it_sends_and_on_its_own_sum():
    case = small_case("mega-deepseek-flash", 6)
    arguments, rows = case.inputs[0], torch.arange(len(case.inputs[0][0]))
    scene, check = arguments[-1], Check(replace(case, inputs=[arguments]))
    results = case.reference(rows, *arguments).bfloat16().split(scene.received.sum((1, 2)).tolist())
    for box, received, sent in zip(scene.mailboxes, scene.received, results, strict=True):
        box.results[received] = sent
    summed = scene.mailboxes[0].results.sum(1)

    assert check.error([case.collect(summed, *arguments)]) < 0.01
    assert check.error([case.collect(summed * 0.8, *arguments)]) > case.tolerance
    case.restore()
    assert check.error([case.collect(summed, *arguments)]) == torch.inf


def test_a_long_row_does_not_hide_a_wrong_short_one():
    want = torch.randn(4, 64) * torch.tensor([100.0, 1, 1, 1])[:, None]
    case = replace(small_case("dense-bf16"), inputs=[(want,)], reference=lambda rows, want: want[rows])
    assert Check(case).error([want * torch.tensor([1, 1, 1, 1.1])[:, None]]) == pytest.approx(0.05)


def test_the_peers_get_the_rows_of_the_chosen_pools_up_to_the_token():
    pools = torch.tensor([[7, -1, -1], [7, 2, -1], [7, 2, 5]], dtype=torch.int32)
    assert mla.rows_of(pools, torch.tensor([1, 7, 22])).tolist() == [
        [28, 29, *[-1] * 10],
        [28, 29, 30, 31, 8, 9, 10, 11, *[-1] * 4],
        [28, 29, 30, 31, 8, 9, 10, 11, 20, 21, 22, -1],
    ]


def test_decoding_sequences_share_no_rows_and_have_no_padding():
    chosen = mla.make_context([Span(slot, 255, 1) for slot in (1, 2, 3)], 64).chosen
    assert chosen.lengths.tolist() == [64] * 3
    assert chosen.trimmed(64).unique().numel() == 3 * 64
    assert chosen.trimmed(128).shape == (3, 128)


def test_a_peer_that_needs_more_heads_is_padded_between_its_products():
    def plan(q, chosen):
        assert q.shape == (5, 64, 576)
        return lambda: mla.attend(torch.arange(5), q[..., :512], chosen).bfloat16()

    case = small_case("mla-prefill")
    peer = planned(lambda *each: mla.plan_projected(mla_peers.Kernel(plan, (64, 128), 576), *each))
    assert Check(case).error([peer(*arguments) for arguments in case.inputs]) < case.tolerance


def test_a_peer_plans_once_for_each_input():
    plans, first, second = [], torch.ones(1), torch.zeros(1)
    peer = planned(lambda x: plans.append(x) or (lambda: x + 1))
    assert [peer(x).item() for x in (first, second, first)] == [2, 1, 2]
    assert len(plans) == 2


@pytest.mark.parametrize(("rope", "size"), [(0, 528), (64, 656)])
def test_flash_mla_gets_codes_then_scales_then_zeros(rope, size):
    rows = inputs.randn(3, 512)
    packed = mla_peers.pack_rows(rows, rope)
    assert packed.shape == (3, size)
    codes, scales = packed[:, :512].view(torch.float8_e4m3fn), packed[:, 512:528].view(torch.float32)
    assert (codes.float() * scales.repeat_interleave(128, 1) - rows).norm() < 0.03 * rows.norm()
    assert not packed[:, 528:].any()


def test_the_mxfp8_layer_reads_exponents_and_the_shared_expert():
    case = small_case("moe-minimax-mxfp8", size=1)
    assert case.work == Work(5 * 6 * 256 * 256, 5 * 3 * 256 * (256 + 8) + 4 * 256, "bf16")
    for _, routes, gate_up, _ in case.inputs:
        assert routes.experts[0, -1] == 9
        assert gate_up.scales.stride() == (512, 1, 10 * 512)


@pytest.mark.parametrize("change", [{"limit": None}, {"alpha": 1.0}, {"shift": 0.0}])
def test_the_mxfp8_check_sees_each_part_of_the_activation(change):
    case, form = small_case("moe-minimax-mxfp8"), moe.MINIMAX_LAYER.form._replace(**change)
    assert Check(case).error([case.ours(*case.inputs[0], form=form)]) > case.tolerance


def test_the_fp4_layers_rival_has_the_same_weights_in_block_fp8():
    case = small_case("moe-fp4-flash-tp4", size=1)
    assert case.work == Work(6 * 6 * 256 * 256, 6 * 3 * 256 * (128 + 8) + 4 * 256, "fp8")
    for arguments in case.inputs:
        assert torch.equal(case.peers["fp8"](*arguments), case.ours(*arguments))


def test_cublas_gets_the_same_weights_expanded(untimed):
    assert measure.measure(small_case("dense-mxfp8"))["cublas"].status == "ok"


def test_our_decode_knows_no_lengths_and_the_peers_do():
    layout, batch, pages = blocks.lay_out_decode(3, 300, 2)
    assert (layout.known, layout.max_length, layout.page_table.shape) == ((), 2**20, (4, 8192))
    assert (batch.length, batch.cached.tolist(), batch.visible.tolist()) == (300, [298] * 3, [3] * 6)
    assert torch.equal(batch.table, layout.page_table[1:, :3])
    assert sorted(batch.table.flatten().tolist()) == list(range(1, pages))
    assert block_peers.ascending(blocks.draw_blocks(layout))[0, 0].tolist() == [0, 1, 2, *[-1] * 13]


def test_the_floors_count_only_the_blocks_that_must_be_read():
    index, attention = (
        row.build(1).work for row in select(["index-decode-fp8", "block-decode-bf16"], [2], context=2570)
    )
    assert index == Work(2 * 2 * 2560 * 128, 2 * (2560 * 128 + 256 + 64), "fp8")
    assert attention == Work(2 * 4 * 1930 * 16 * 128, 2 * (1930 * 512 + 2 * 16 * 256), "bf16")


@pytest.mark.parametrize(
    ("place", "block", "right"),
    [
        (0, 0, True),
        (14, 15, True),  # all but ties with block 14
        (14, 16, False),
        (0, 15, False),  # ties, but not with the block that it replaces
        (15, 15, False),  # in place of the token's own
        (14, 0, False),
        (14, -1, False),
        (14, -2, False),
        (14, 21, False),
        (14, 99, False),
    ],
)
def test_a_selection_may_differ_only_in_a_tie(place, block, right):
    scores = torch.tensor([[*range(50, 35, -1), 35.99, 35.9, 3, 2, 1, torch.inf, -torch.inf]])
    chosen = torch.tensor([*range(15), 20])
    chosen[place] = block
    assert (block_check.selection_distance(chosen.flip(0)[None, None], scores) <= block_check.TIE) == right


@pytest.mark.parametrize("name", ["index-decode-bf16", "block-decode-fp8", "block-prefill-fp8"])
def test_a_short_context_needs_no_choice(name):
    shape = {"start": 126} if "prefill" in name else {"context": 130, "queries": 3}
    case = select([name], [4], **shape)[0].build(1)
    assert Check(case).error([case.ours(*case.inputs[0])]) < case.tolerance


@pytest.mark.parametrize("name", ["index-decode-fp8", "block-decode-bf16", "block-prefill-bf16"])
def test_the_wrong_pages_or_positions_fail_the_check(name):
    case = small_case(name)
    *tensors, layout = case.inputs[0]
    table = layout.page_table.clone()
    table[:, :20] = table[:, :20].roll(1, 1)
    spoilt = [replace(layout, positions=layout.positions - 1)]
    if "prefill" not in name:  # there the indexer would follow the pages
        spoilt.append(replace(layout, page_table=table))
    for wrong in spoilt:
        assert Check(case).error([case.ours(*tensors, wrong)]) > case.tolerance


def test_prefill_may_attend_to_either_block_of_a_tie_and_to_no_other():
    case = small_case("block-prefill-bf16", size=1)
    q, kv, index_q, keys, layout = case.inputs[0]
    order = block_check.score(torch.tensor([0]), index_q, keys, layout)[0].argsort(descending=True)
    pages = layout.page_table[1, order[15:17]]
    keys[pages[1]] = keys[pages[0]]
    outputs = (block_check.attend(0, order[[*range(15), last]], q, kv, layout)[None] for last in (15, 16, 17))
    assert [Check(case).error([output]) < case.tolerance for output in outputs] == [True, True, False]


def test_the_report_gives_geometric_means_over_both_caches(untimed, monkeypatch, tmp_path, capsys):
    times = iter([2.5, 40.0])
    monkeypatch.setattr(measure, "time_graphs", lambda graphs, *_: dict.fromkeys(graphs, next(times)) | {"ours": 8.0})
    monkeypatch.setattr(blocks, "count_calls", lambda *_: 1)
    monkeypatch.setattr(block_peers.Vllm, "select", lambda *_: torch.tensor([[[0, *[-1] * 15]]]))
    path = tmp_path / "out.json"
    assert cli.main(["--only=index-decode", "--context=100", "--sizes=1", f"--json={path}"]) == 0

    printed, document = capsys.readouterr().out, json.loads(path.read_text())
    assert "flashinfer-cute missing" in printed
    assert "index-decode-*: vllm-triton 0.800 (2 of 2)" in printed
    assert document["geometric_means"]["index-decode-fp8"] == {"vllm-triton": {"ratio": pytest.approx(0.2), "rows": 1}}
    assert [row["ratio"] for row in document["rows"]] == [3.2, 0.2]
    assert document["rows"][0]["over_floor"] == 8 / document["rows"][0]["floor_microseconds"]


def test_kda_is_checked_from_its_first_state_after_any_number_of_replays(untimed):
    case = small_case("kda-prefill")
    assert measure.measure(case)["ours"].status == "ok"
    assert measure.measure(replace(case, restore=lambda: None))["ours"].status == "wrong"


def test_kdas_last_row_depends_on_tokens_far_before_it():
    case = small_case("kda-prefill", size=200)
    qkv = case.inputs[0][0]
    want = case.reference(torch.tensor([199]))
    qkv[:72] = 0
    assert (case.ours(*case.inputs[0])[199] - want).norm() > 3 * case.tolerance * want.norm()


def test_builds_with_one_module_name_load_side_by_side(no_peers, monkeypatch, tmp_path):
    for build in ("sgl", "tokenspeed"):
        (package := tmp_path / build / "flash_mla").mkdir(parents=True)
        (package / "__init__.py").write_text("from flash_mla.inner import NAME")
        (package / "inner.py").write_text(f"NAME = {build!r}")
    monkeypatch.setattr(peers, "_tree", lambda family: tmp_path)
    monkeypatch.setitem(sys.modules, "flash_mla", sys)

    assert [mla_peers.load_flash_mla(build).NAME for build in ("sgl", "tokenspeed")] == ["sgl", "tokenspeed"]
    assert sys.modules["flash_mla"] is sys
    assert "flash_mla.inner" not in sys.modules
    with pytest.raises(peers.MissingPeerError, match="flash_mla_interface does not import"):
        mla_peers.load_flash_mla("vllm")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_two_builds_of_a_library_keep_their_own_inline_variables(tmp_path):
    def build(value):
        source = f'inline int setting = {value}; extern "C" int get() {{ return setting; }}'
        library = tmp_path / f"{value}.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        elf.unshare_symbols(library)
        return ctypes.CDLL(str(library))

    assert [build(value).get() for value in (1, 2)] == [1, 2]


def test_rivals_are_chosen_by_prefix():
    assert list(small_case("mla-decode").contenders(only=["flash", "sgl"])) == ["ours", "sgl", "flashinfer"]


def test_only_correct_peers_set_the_ratio(untimed):
    case = small_case("dense-bf16")
    rivals = {"wrong": lambda *each: -case.ours(*each), "refuses": lambda x, weight: x @ weight}
    outcomes = measure.measure(case, {"ours": case.ours, **rivals})
    assert [outcome.status for outcome in outcomes.values()] == ["ok", "wrong", "failed"]
    assert "cannot be multiplied" in outcomes["refuses"].reason
    assert measure.ratio(outcomes) is None
    assert measure.ratio(outcomes | {"fast": measure.judge(4, 0, 1), "slow": measure.judge(16, 0, 1)}) == 2


def test_a_missing_peer_is_reported_and_the_run_goes_on(untimed, tmp_path, capsys):
    path = tmp_path / "out.json"
    arguments = ["--only=dense-fp8-layer", "--only=dense-bf16", "--n=128", "--k=128", "--sizes=2", f"--json={path}"]
    assert cli.main(arguments) == 0

    assert "vllm-deepgemm missing: run kernels/benchmarks/prepare_peers.py" in capsys.readouterr().out
    document = json.loads(path.read_text())
    assert (document["format_version"], document["device"]) == (1, {"name": "H200"})
    assert document["versions"]["torch"] == torch.__version__
    assert [(row["name"], row["ratio"]) for row in document["rows"]] == [("dense-fp8-layer", None), ("dense-bf16", 0.8)]
    assert document["rows"][0]["contenders"]["vllm-deepgemm"]["status"] == "missing"


def test_our_wrong_output_fails_the_run_and_gets_no_ratio(untimed, monkeypatch, tmp_path):
    monkeypatch.setattr(dense, "plain_linear", lambda x, weight: x @ weight.T * torch.nan)
    path = tmp_path / "out.json"
    assert cli.main(["--only=dense-bf16", "--n=8", "--k=8", "--sizes=2", f"--json={path}"]) == 1
    (row,) = json.loads(path.read_text())["rows"]
    assert (row["ratio"], row["contenders"]["ours"]["status"]) == (None, "wrong")


def test_tilings_are_rivals_that_overrule_the_heuristic(untimed, monkeypatch):
    seen = []
    monkeypatch.setattr(dense, "fp8_linear", dense.fp8_linear.kernel)
    monkeypatch.setattr(dense, "linear", mx_linear.kernel)
    monkeypatch.setattr(moe, "our_experts", moe.our_experts.kernel)
    stand_in = products.multiply
    monkeypatch.setattr(products, "multiply", lambda *args, **more: seen.append(args[3][:2]) or stand_in(*args, **more))
    products.install(monkeypatch)

    for name, shape in [
        ("dense-fp8", (64, 32)),
        ("moe-glm-tp4", (128, 256)),
        ("dense-mxfp8", (128, 256)),
        ("moe-minimax-mxfp8", (128, 256)),
        ("moe-fp4-flash-tp4", (16, 128)),
    ]:
        case = small_case(name, size=1)
        tiling = next(each for each in case.tilings if each.startswith("{}x{}".format(*shape)))
        seen.clear()
        outcomes = measure.measure(case, {tiling: case.contenders("tilings")[tiling]})
        assert (outcomes[tiling].status, set(seen)) == ("ok", {shape})


def test_an_archive_is_unpacked_once(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with tarfile.open(tmp_path / "peers.tar.xz", "w:xz") as packed:
        packed.add(__file__, "peer.py")
    tree = archive.unpack(tmp_path / "peers.tar.xz")
    (tree / "peer.py").write_text("kept")
    assert (archive.unpack(tmp_path / "peers.tar.xz") / "peer.py").read_text() == "kept"


def test_the_archive_leaves_out_libraries_that_are_never_loaded():
    kept = ["vllm/envs.py", "vllm/_C_stable_libtorch.abi3.so", "vllm/third_party/deep_gemm/include/a.cuh", "zmq/a.so"]
    dropped = ["vllm/vllm-rs", "vllm/_deepselect_C.abi3.so", "vllm/entrypoints/llm.py"]
    assert list(filter(gemm.wanted, kept + dropped)) == kept
