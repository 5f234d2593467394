"""Builds FlashInfer's Hopper MSA kernels for one index head and 16 query heads, as libraries in the folder given.

A script: it runs in a process of its own, beside FlashInfer and its compilers. Each library has the name under which
FlashInfer asks for it.
"""

# mypy: disable-error-code="import-not-found"

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import cutlass.cute as cute
import torch
from cuda.bindings.driver import CUstream
from cutlass import Float8E4M3FN, Float32, Int32
from flashinfer.jit.cake_hopper_msa import ROUTES, gen_hopper_msa_module
from flashinfer.msa_ops.cake_hopper_sm90 import topk_route_available
from tvm_ffi.libinfo import find_libtvm_ffi

FP8 = torch.float8_e4m3fn
SMS, SHARED_BYTES = 132, 228 * 1024  # of an H100 or H200, and of each SM
PROGRAMS = r"decode_v5:nc16|prefill_v\d:g16|proxy_decode:\w+:hq1|proxy_prefill:.*:wg4st|topk_select:.*:nvp"
# The top-k kernel depends on the shape. Where FlashInfer has no CUDA program for one, it turns to the CuTe DSL.
BLOCKS = (16, 32, 64, 104, 128, 256, 512, 1024, 2048, 4096, 8192)
TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 128, 256, 2048, 4096, 8192, 13312)
# All that the DSL's static runtime lacks of its shared one, which is 42 MiB.
RAISE = """
const char *cudaGetErrorName(int);
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*set_error)(const char *, const char **, int), int code) {
    const char *name = cudaGetErrorName(code);
    set_error("RuntimeError", &name, 1);
}
"""


def build_program(folder: Path, name: str) -> None:
    spec = gen_hopper_msa_module(name)
    spec.build()
    shutil.copy(spec.jit_library_path, folder / f"{name}.so")


def export(folder: Path, family: str, variant: str, build: Callable[[], Any], _: Sequence[str]) -> Callable[..., None]:
    """Stands in for FlashInfer's cache of CuTe DSL kernels. With the static runtime, a library needs no DSL to run."""
    name = re.sub(r"\W", "_", f"{family}_{variant}")
    build().export_to_c(f"{name}.o", function_name=name)
    runtime = Path(cute.__file__).parents[3] / "cu13/lib/libcuda_dialect_runtime_static.a"
    libraries = [str(runtime), find_libtvm_ffi(), f"-L{os.environ['CUDA_HOME']}/lib64", "-lcudart"]
    link = ["cc", "-shared", "-fPIC", "-Wl,-z,defs", f"{name}.o", "-x", "c", "-", "-x", "none", *libraries]
    subprocess.run([*link, "-o", f"{folder}/{name}.so"], input=RAISE, text=True, check=True)
    return lambda *arguments: None


def describe(tensor: torch.Tensor, assumed_align: int | None = None, use_32bit_stride: bool = False, **_: Any) -> Any:
    """Stands in for `from_dlpack`, which would build a kernel that takes tensors on the CPU."""

    def mark_layout_dynamic(leading_dim: int) -> Any:
        step = cute.sym_int32 if use_32bit_stride else cute.sym_int64
        shape = tuple(cute.sym_int32() for _ in tensor.shape)
        strides = tuple(1 if dim == leading_dim else step() for dim in range(tensor.ndim))
        dtype = {FP8: Float8E4M3FN, torch.float32: Float32, torch.int32: Int32}[tensor.dtype]
        return cute.runtime.make_fake_tensor(dtype, shape, strides, assumed_align=assumed_align)

    return SimpleNamespace(mark_layout_dynamic=mark_layout_dynamic)


def exporting(folder: Path, name: str) -> ModuleType:
    """One of FlashInfer's CuTe DSL modules, whose `run` now exports the kernel that it would have launched."""
    module = import_module(f"flashinfer.msa_ops.cute_dsl.{name}")
    vars(module).update(
        build_and_load_cute_dsl_kernel=partial(export, folder),
        from_dlpack=describe,
        _kf_stream=partial(CUstream, 0),
        _stream=partial(CUstream, 0),
        _SMS={None: SMS},
    )
    return module


def build_cute_kernels(folder: Path) -> None:
    floats, codes, ints = (
        partial(torch.empty, device="meta", dtype=each) for each in (torch.float32, FP8, torch.int32)
    )
    score = exporting(folder, "proxy_score_decode_sm90").run
    for queries in (1, 2, 3, 4):
        score(codes(queries, 1, 128), codes(64, 1, 128, 128), ints(2), ints(1, 64), ints(1), floats(1, 64, queries))
    attend = exporting(folder, "sparse_prefill_sm90").run
    q, one = floats(13312, 16, 128).bfloat16(), ints(1)
    attend(q, codes(104, 1, 128, 256), ints(1, len(q), 16), ints(2), ints(1, 104), one, one, q)
    select = exporting(folder, "topk_select_sm90").run
    for blocks, tokens in product(BLOCKS, TOKENS):
        if not topk_route_available(num_heads=1, tiles=blocks, total_q=tokens, num_sms=SMS, masked=True, nvp=True):
            select(floats(1, blocks, tokens), None, None, ints(1, tokens, 16), ints(tokens), 0, 1)


def main(folder: Path) -> None:
    # The size of shared memory is all that the DSL asks the driver for.
    with patch("cutlass.base_dsl.runtime.cuda.get_device_attribute", return_value=SHARED_BYTES):
        build_cute_kernels(folder)
    programs = {name for route, name in ROUTES.items() if re.match(PROGRAMS, route)}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(build_program, folder), programs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
