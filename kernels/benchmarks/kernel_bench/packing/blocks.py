"""The peers of the block-sparse benchmarks: vLLM's Triton kernels, and FlashInfer's MSA kernels for Hopper."""

import shutil
import tempfile
from pathlib import Path

from kernel_bench.packing.toolchain import FLASHINFER_WHEEL, TVM_FFI, add_tvm_ffi, find_nvcc, run_with_flashinfer
from kernel_bench.packing.wheels import extract, find_wheel, named, strip

WHEELS = ("vllm==0.35.0", FLASHINFER_WHEEL, TVM_FFI)
COMPILERS = ("nvidia-cutlass-dsl[cu13]==4.8.0", "nvidia-ml-py")
VLLM = (
    "models/minimax_m3/common/ops/index_topk.py",
    "models/minimax_m3/common/ops/sparse_attn.py",
    "models/minimax_m3/nvidia/ops/sparse_prefill.py",
    "utils/math_utils.py",
)
FLASHINFER = (
    "jit/cake_hopper_msa.py",
    "msa_ops/_sm90_dispatch.py",
    "msa_ops/cake_hopper_sm90.py",
    "msa_ops/cute_dsl/proxy_score_decode_sm90.py",
    "msa_ops/cute_dsl/sparse_prefill_sm90.py",
    "msa_ops/cute_dsl/topk_select_sm90.py",
)


def fill(wheels: Path, tree: Path) -> None:
    extract(find_wheel(wheels, "vllm"), tree / "vllm", lambda member: named(member, "vllm", VLLM))
    (tree / "vllm/vllm/__init__.py").touch()
    if nvcc := find_nvcc():
        add_tvm_ffi(wheels, tree / "flashinfer")
        _add_flashinfer(find_wheel(wheels, "flashinfer_python"), tree / "flashinfer", nvcc)
    else:
        print("FlashInfer is left out: building its MSA kernels needs nvcc, on PATH or under CUDA_HOME.")


def _add_flashinfer(wheel: Path, folder: Path, nvcc: str) -> None:
    def needed(member: str) -> bool:
        return member.count("/") < 4 or "/data/csrc/" not in member or "/cake_hopper_msa/" in member

    (kernels := folder / "kernels").mkdir()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        extract(wheel, scratch, needed)
        (scratch / "flashinfer/msa_ops/__init__.py").write_text("")
        run_with_flashinfer([str(Path(__file__).with_name("build_msa.py")), str(kernels)], scratch, nvcc, *COMPILERS)
    strip(kernels)
    extract(wheel, folder, lambda member: named(member, "flashinfer", FLASHINFER))
    # These modules import each other relatively. Under another name they load beside the attention family's copy.
    shutil.move(folder / "flashinfer", folder / "flashinfer_msa")
