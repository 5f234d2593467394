"""The peers of the MoE and dense benchmarks: most of vLLM, with DeepGEMM inside."""

from pathlib import Path

from kernel_bench.packing.fatbin import keep_kernels
from kernel_bench.packing.wheels import extract, strip

# vLLM pins a newer torch, but its libraries use the stable ABI. The rest is what its MoE modules import
# beyond a usual machine-learning image (torch, transformers, aiohttp, prometheus-client, ...).
WHEELS = (
    "vllm==0.35.0",
    "annotated-types==0.8.0",
    "cachetools==8.0.5",
    "cbor2==6.3.0",
    "msgspec==0.23.0",
    "pybase64==1.5.3",
    "pydantic==2.12.5",
    "pydantic-core==2.41.5",
    "pyzmq==27.3.0",
    "typing-inspection==0.4.5",
)
# vLLM's libraries that the benchmarks load, each with the kernels that they launch from it.
LIBRARIES = {
    "vllm/_C_stable_libtorch.abi3.so": ("per_token_group_quant", "act_and_mul", "silu_and_mul_per_block"),
    "vllm/_moe_C_stable_libtorch.abi3.so": ("moe_align", "moe_sum"),
}
DEEP_GEMM = "vllm/third_party/deep_gemm/"
UNUSED = (
    "vllm/entrypoints/",
    "vllm/models/",
    "vllm/third_party/fmha_sm100/",
    "vllm/third_party/tml_fa4/",
    "vllm/vllm_flash_attn/",
)


def wanted(member: str) -> bool:
    """Whether a file of a wheel goes into the archive."""
    if not member.startswith("vllm/") or member.startswith(DEEP_GEMM) or member in LIBRARIES:
        return True
    return member.endswith((".py", ".json")) and not member.startswith(UNUSED)


def fill(wheels: Path, tree: Path) -> None:
    for wheel in wheels.iterdir():
        extract(wheel, tree, wanted)
    for library, kernels in LIBRARIES.items():
        keep_kernels(tree / library, kernels)
    strip(tree / "vllm")
