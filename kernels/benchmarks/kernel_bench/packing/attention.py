"""The peers of the attention and KDA benchmarks, each in a folder of its own, since their module names clash."""

import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from kernel_bench.packing.elf import unshare_symbols
from kernel_bench.packing.fatbin import keep_kernels
from kernel_bench.packing.wheels import extract, strip

TVM_FFI = "apache-tvm-ffi==0.1.11"
WHEELS = (
    "vllm==0.35.0",
    "sgl-flash-mla==1.0.0",
    "tokenspeed-flashmla==1.0.0.post20260615",  # later builds need a torch after 2.11
    "flashinfer-python==0.7.6.post1",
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
    def wheel(name: str) -> Path:
        return next(wheels.glob(f"{name}-*.whl"))

    extract(wheel("vllm"), tree / "vllm", lambda member: _named(member, "vllm", VLLM))
    (tree / "vllm/vllm/__init__.py").touch()
    extract(wheel("sgl_flash_mla"), tree / "sgl")
    keep_kernels(tree / "sgl/flash_mla/cuda.abi3.so", ())  # Blackwell's half, which must load all the same
    extract(wheel("tokenspeed_flashmla"), tree / "tokenspeed")
    for library in (tree / "sgl/flash_mla/_C_legacy.abi3.so", *(tree / "tokenspeed").rglob("*.so")):
        keep_kernels(library, HOPPER_KERNELS)
    strip(tree)
    for library in tree.rglob("*.so"):
        unshare_symbols(library)
    if nvcc := _find_nvcc():
        extract(wheel("apache_tvm_ffi"), tree / "flashinfer", lambda member: "/3rdparty/" not in member)
        _add_flashinfer(wheel("flashinfer_python"), tree / "flashinfer", nvcc)
    else:
        print("FlashInfer is left out: building its MLA kernels needs nvcc, on PATH or under CUDA_HOME.")


def _named(member: str, package: str, patterns: tuple[str, ...]) -> bool:
    return member.endswith(".dist-info/METADATA") or any(fnmatch(member, f"{package}/{each}") for each in patterns)


def _find_nvcc() -> str | None:
    return shutil.which("nvcc", path=Path(home, "bin") if (home := os.environ.get("CUDA_HOME")) else None)


def _add_flashinfer(wheel: Path, folder: Path, nvcc: str) -> None:
    """Runs FlashInfer's own compiler now, which would otherwise take a minute on each new machine."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        extract(wheel, scratch, lambda member: member.count("/") < 4 or "/data/csrc/" not in member)
        # The package's own __init__ imports every kernel family.
        (scratch / "flashinfer/__init__.py").write_text("")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={scratch / 'host'}"]
        subprocess.run([*pip, TVM_FFI, "ninja", "requests"], check=True)
        # It links with the driver, which this machine may lack. Only the name is recorded.
        stub = ["c++", "-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", scratch / "libcuda.so"]
        subprocess.run(stub, check=True)
        environment = os.environ | {
            "CUDA_HOME": _cuda_home(nvcc),
            "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
            "FLASHINFER_WORKSPACE_BASE": name,
            "LIBRARY_PATH": name,
            "PATH": f"{scratch / 'host/bin'}:{os.environ['PATH']}",
            "PYTHONPATH": str(scratch / "host"),
        }
        subprocess.run([sys.executable, "-c", BUILD_FLASHINFER], cwd=scratch, env=environment, check=True)
        extract(wheel, folder, lambda member: _top_module(member) or _named(member, "flashinfer", FLASHINFER))
        shutil.copy(scratch / "flashinfer/__init__.py", folder / "flashinfer")
        shutil.copytree(scratch / "flashinfer/data/aot", folder / "flashinfer/data/aot")


def _top_module(member: str) -> bool:
    return member.count("/") == 1 and member.endswith(".py")


def _cuda_home(nvcc: str) -> str:
    # The nvcc on PATH may be a script or a link. The real one says where it is.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True)
    here = next(line for line in plan.stderr.splitlines() if line.startswith("#$ _HERE_="))
    return str(Path(here.partition("=")[2]).parent)
