"""The peers of the attention and KDA benchmarks, each in a folder of its own, since their module names clash."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from kernel_bench.packing.elf import unshare_symbols
from kernel_bench.packing.fatbin import keep_kernels
from kernel_bench.packing.toolchain import FLASHINFER_WHEEL, TVM_FFI, add_tvm_ffi, find_nvcc, run_with_flashinfer
from kernel_bench.packing.wheels import extract, find_wheel, named, strip

WHEELS = (
    "vllm==0.35.0",
    "sgl-flash-mla==1.0.0",
    "tokenspeed-flashmla==1.0.0.post20260615",  # later builds need a torch after 2.11
    FLASHINFER_WHEEL,
    TVM_FFI,
)
VLLM = (
    "_flashmla_C.*",
    "_flashkda_C.*",
    "third_party/flashmla/flash_mla_interface.py",
    "third_party/flash_linear_attention/ops/kda.py",
    "models/glm5next/nvidia/ops/kda_prefill_conv.py",
    "model_executor/layers/mamba/ops/causal_conv1d.py",
    "model_executor/layers/mamba/ops/gather_initial_states.py",
    "model_executor/layers/mamba/ops/scatter_states.py",
    "model_executor/warmup/jit_warmup.py",
    "model_executor/warmup/jit_warmup_triton_helper.py",
    "utils/math_utils.py",
)
FLASHINFER = ("jit/*.py", "mla/*.py", "autotuner/*.py", "trace/*.py", "cute_dsl/*.py", "data/csrc/batch_mla*")
HOPPER_KERNELS = ("4sm90", "4smxx")  # FlashMLA's namespaces, mangled
BUILD_FLASHINFER = """
import shutil, torch
from flashinfer.jit import gen_batch_mla_module
for cache in (torch.bfloat16, torch.float8_e4m3fn):
    spec = gen_batch_mla_module("fa3", torch.bfloat16, cache, torch.bfloat16, torch.int32, 512, 0, False)
    spec.build()
    spec.aot_path.parent.mkdir(parents=True)
    shutil.copy(spec.jit_library_path, spec.aot_path)
"""


def fill(wheels: Path, tree: Path) -> None:
    wheel = partial(find_wheel, wheels)
    extract(wheel("vllm"), tree / "vllm", lambda member: named(member, "vllm", VLLM))
    (tree / "vllm/vllm/__init__.py").touch()
    extract(wheel("sgl_flash_mla"), tree / "sgl")
    keep_kernels(tree / "sgl/flash_mla/cuda.abi3.so", ())  # Blackwell's half, which must load all the same
    extract(wheel("tokenspeed_flashmla"), tree / "tokenspeed")
    for library in (tree / "sgl/flash_mla/_C_legacy.abi3.so", *(tree / "tokenspeed").rglob("*.so")):
        keep_kernels(library, HOPPER_KERNELS)
    strip(tree)
    for library in tree.rglob("*.so"):
        unshare_symbols(library)
    if nvcc := find_nvcc():
        add_tvm_ffi(wheels, tree / "flashinfer")
        _add_flashinfer(wheel("flashinfer_python"), tree / "flashinfer", nvcc)
    else:
        print("FlashInfer is left out: building its MLA kernels needs nvcc, on PATH or under CUDA_HOME.")


def _add_flashinfer(wheel: Path, folder: Path, nvcc: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        extract(wheel, scratch, lambda member: member.count("/") < 4 or "/data/csrc/" not in member)
        run_with_flashinfer(["-c", BUILD_FLASHINFER], scratch, nvcc)
        extract(wheel, folder, lambda member: _top_module(member) or named(member, "flashinfer", FLASHINFER))
        shutil.copy(scratch / "flashinfer/__init__.py", folder / "flashinfer")
        shutil.copytree(scratch / "flashinfer/data/aot", folder / "flashinfer/data/aot")


def _top_module(member: str) -> bool:
    return member.count("/") == 1 and member.endswith(".py")
