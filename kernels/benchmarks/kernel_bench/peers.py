"""Imports the peers from the archives that prepare_peers.py makes."""

import ctypes
import importlib
import importlib.metadata
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, wraps
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton

from kernel_bench.archive import PYTHON, archive_path, unpack
from pronk_kernels.op import multiprocessors

_versions: dict[str, str] = {}


class MissingPeerError(Exception):
    """A peer is not there, or does not import."""


def versions() -> dict[str, str]:
    """Of the peers that have been imported."""
    modules = {"vllm": "vllm", "deep_gemm": "vllm.third_party.deep_gemm"}
    return _versions | {name: sys.modules[each].__version__ for name, each in modules.items() if each in sys.modules}


def _once(importer: Callable[..., ModuleType]) -> Any:
    # A failure is kept too: importing again would take as long, and would trip over ops registered the first time.
    @cache
    def attempt(*names: str) -> ModuleType | Exception:
        try:
            return importer(*names)
        except Exception as error:
            return error

    @wraps(importer)
    def load(*names: str) -> ModuleType:
        loaded = attempt(*names)
        if isinstance(loaded, MissingPeerError):
            raise loaded
        if isinstance(loaded, Exception):
            what = names[-1] if names else importer.__name__
            raise MissingPeerError(f"{what} does not import: {type(loaded).__name__}: {loaded}") from loaded
        return loaded

    load.cache_clear = attempt.cache_clear
    return load


@_once
def load(module: str) -> ModuleType:
    """A module of the whole of vLLM, by its full name. The first takes half a minute."""
    _install_vllm()
    return importlib.import_module(module)


@cache
def deep_gemm() -> ModuleType:
    module = load("vllm.third_party.deep_gemm")
    # vLLM turns on dependent launch for the whole process. Do so too, or times would depend on which case ran first.
    module.set_pdl(True)
    return module


@_once
def load_apart(build: str, module: str) -> ModuleType:
    """A module of one build (vllm, sgl or tokenspeed), which leaves its name free for the other builds."""
    return _import_apart(_tree("attention") / build, module)


@_once
def vllm_minimax(module: str) -> ModuleType:
    """One of vLLM's modules of Triton kernels for MiniMax-M3."""
    return _import_apart(_tree("blocks") / "vllm", f"vllm.models.minimax_m3.{module}")


@_once
def flashinfer_mla() -> ModuleType:
    folder = _add_flashinfer("attention")
    os.environ.setdefault("FLASHINFER_WORKSPACE_BASE", str(folder.parent))
    loaded = importlib.import_module("flashinfer.mla")
    _note_versions(folder)
    return loaded


@_once
def flashinfer_msa() -> ModuleType:
    """FlashInfer's dispatch for Hopper, which its public MSA calls reach once they have checked their arguments.

    Where it would compile a kernel, it loads the one that was built for the archive.
    """
    folder = _add_flashinfer("blocks")
    tvm_ffi = importlib.import_module("tvm_ffi")
    # The libraries call the driver without naming it: they were linked where there may be none.
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)

    def load_kernel(name: str) -> Any:
        if not (library := folder / "kernels" / f"{name}.so").exists():
            raise MissingPeerError(f"the archive was built without the kernel for this shape, {name}")
        ctypes.CDLL(str(library))  # raises for a missing symbol, which would otherwise end the process later
        return tvm_ffi.load_module(str(library))

    def load_cute_kernel(family: str, variant: str, *_: Any) -> Any:
        name = re.sub(r"\W", "_", f"{family}_{variant}")
        return getattr(load_kernel(name), name)

    stand_ins: dict[str, Any] = {
        "jit.core": MagicMock(),
        "jit.env": MagicMock(),
        "jit.cute_dsl_core": SimpleNamespace(build_and_load_cute_dsl_kernel=load_cute_kernel),
        "utils": SimpleNamespace(
            get_compute_capability=torch.cuda.get_device_capability, get_device_sm_count=multiprocessors
        ),
    }
    sys.modules.update({f"flashinfer_msa.{name}": module for name, module in stand_ins.items()})
    dsl = ("", ".cute", ".cute.nvgpu", ".cute.runtime", ".utils", ".utils.hopper_helpers")
    with _apart(folder, "cutlass", {f"cutlass{name}": MagicMock() for name in dsl}):
        for source in folder.glob("flashinfer_msa/msa_ops/cute_dsl/*.py"):
            importlib.import_module(f"flashinfer_msa.msa_ops.cute_dsl.{source.stem}")
    vars(importlib.import_module("flashinfer_msa.msa_ops.cake_hopper_sm90"))["load_hopper_msa_module"] = load_kernel
    _note_versions(folder)
    return importlib.import_module("flashinfer_msa.msa_ops._sm90_dispatch")


def _add_flashinfer(family: str) -> Path:
    folder = _tree(family) / "flashinfer"
    if not folder.exists():
        raise MissingPeerError("run kernels/benchmarks/prepare_peers.py on a machine with nvcc")
    sys.path.insert(0, str(folder))
    return folder


def _import_apart(folder: Path, module: str) -> ModuleType:
    with _apart(folder, module.partition(".")[0], _vllm_stand_ins() if folder.name == "vllm" else {}):
        loaded = importlib.import_module(module)
    _note_versions(folder)
    return loaded


@cache
def _tree(family: str) -> Path:
    archive = archive_path(family, PYTHON)
    if not archive.exists():
        raise MissingPeerError(f"run kernels/benchmarks/prepare_peers.py --python-version {PYTHON}")
    return unpack(archive)


def _note_versions(folder: Path) -> None:
    _versions.update({each.name: each.version for each in importlib.metadata.distributions(path=[str(folder)])})


@contextmanager
def _apart(folder: Path, package: str, stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """Inside, `package` is the one in `folder`. Outside, it is whatever it was."""

    def take() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == package}

    others = take()
    sys.modules.update(stand_ins)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        take()
        sys.modules.update(others)


def _vllm_stand_ins() -> dict[str, Any]:
    """What vLLM's kernel modules ask of the rest of vLLM, answered as on a Hopper card."""
    hopper = SimpleNamespace(
        is_cuda=lambda: True,
        is_cpu=lambda: False,
        is_arch_support_pdl=lambda: True,
        has_device_capability=lambda capability: capability <= 90,
        is_device_capability=lambda capability: capability in (90, (9, 0)),
        is_device_capability_family=lambda capability: capability == 90,
    )
    # The gated norm shares its file with a Triton KDA, which is not called.
    unused = ("chunk_delta_h", "cumsum", "fused_recurrent", "index", "l2norm", "op", "solve_tril", "utils")
    return {
        "vllm.platforms": SimpleNamespace(current_platform=hopper),
        "vllm.triton_utils": SimpleNamespace(HAS_TRITON=True, triton=triton, tl=triton.language),
        "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0, PAD_SLOT_ID=-1),
        **{f"vllm.{name}": MagicMock() for name in ("envs", "logger", "model_executor.custom_op")},
        **{f"vllm.third_party.flash_linear_attention.ops.{name}": MagicMock() for name in unused},
    }


@cache
def _install_vllm() -> None:
    tree = _tree("gemm")
    sys.path.insert(0, str(tree))
    # The checkpoints' scales are any float32, and so are ours; vLLM would round the activations' to powers of two.
    os.environ["VLLM_USE_DEEP_GEMM_E8M0"] = "0"
    # It warns, with tracebacks, about every optional package that is absent.
    logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR"))
    # DeepGEMM's default depends on whether vLLM calls it first.
    os.environ.setdefault("DG_JIT_CACHE_DIR", str(tree.parent / "deep_gemm"))
    # vLLM's MoE package imports its grammar back ends, which are large and are never called here.
    for name in ("llguidance", "xgrammar"):
        sys.modules.setdefault(name, MagicMock())
