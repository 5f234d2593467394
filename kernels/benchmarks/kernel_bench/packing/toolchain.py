"""Runs FlashInfer's own compilers while packing, which would otherwise take minutes on each new machine."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from kernel_bench.packing.wheels import extract, find_wheel

FLASHINFER_WHEEL = "flashinfer-python==0.7.6.post1"
TVM_FFI = "apache-tvm-ffi==0.1.11"


def find_nvcc() -> str | None:
    return shutil.which("nvcc", path=Path(home, "bin") if (home := os.environ.get("CUDA_HOME")) else None)


def run_with_flashinfer(arguments: Sequence[str], scratch: Path, nvcc: str, *requirements: str) -> None:
    """Runs Python beside the FlashInfer that is unpacked in `scratch`, set to build for Hopper with no GPU."""
    # The package's own __init__ imports every kernel family.
    (scratch / "flashinfer/__init__.py").write_text("")
    site = scratch / "host"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={site}"]
    subprocess.run([*pip, TVM_FFI, "ninja", "requests", *requirements], check=True)
    # It links with the driver, which this machine may lack. Only the name is recorded.
    stub = ["c++", "-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1", "-o", f"{scratch}/libcuda.so"]
    subprocess.run(stub, check=True)
    environment = os.environ | {
        "CUDA_HOME": _cuda_home(nvcc),
        "CUTE_DSL_ARCH": "sm_90a",
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "FLASHINFER_WORKSPACE_BASE": str(scratch),
        "LIBRARY_PATH": str(scratch),
        "PATH": f"{site / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": f"{scratch}:{site}:{site / 'nvidia_cutlass_dsl/dsl_packages'}",
    }
    subprocess.run([sys.executable, "-P", *arguments], cwd=scratch, env=environment, check=True)


def add_tvm_ffi(wheels: Path, folder: Path) -> None:
    """What loads FlashInfer's libraries."""
    extract(find_wheel(wheels, "apache_tvm_ffi"), folder, lambda member: "/3rdparty/" not in member)


def _cuda_home(nvcc: str) -> str:
    # The nvcc on PATH may be a script or a link. The real one says where it is.
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True, check=True)
    here = next(line for line in plan.stderr.splitlines() if line.startswith("#$ _HERE_="))
    return str(Path(here.partition("=")[2]).parent)
