"""What to serve, and with which limits."""

from typing import Literal

from msgspec import Struct

Device = Literal["auto", "cpu", "cuda"]
DType = Literal["auto", "float32", "bfloat16"]
CacheDType = Literal["auto", "fp8"]
LoadFormat = Literal["auto", "safetensors", "dummy"]
SchedulingPolicy = Literal["shortest", "fcfs", "priority"]


class EngineConfig(Struct, frozen=True):
    """The engine's options. A limit left at None is chosen from the model and the device."""

    model: str  # a hub id, a folder or the name of a preset
    device: Device = "auto"
    dtype: DType = "auto"
    load_format: LoadFormat = "auto"
    tensor_parallel_size: int = 1
    simulate_tp: int | None = None  # run rank 0 of this many alone; needs dummy weights
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    num_gpu_blocks_override: int | None = None  # pages in the cache, on either device
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    kv_cache_dtype: CacheDType = "auto"
    seed: int | None = None  # requests without a seed draw theirs from this one
    revision: str | None = None  # of a hub id: a branch, a tag or a commit
    download_dir: str | None = None  # stands in for the hub client's cache folder
    block_size: int | None = None  # tokens in a page; the device decides that, so any other value is refused
    scheduling_policy: SchedulingPolicy = "shortest"
    max_step_ms: int | None = None  # how long a step that holds up other requests may be planned to take
    enable_expert_parallel: bool = False  # a rank holds some experts whole, and not a slice of each
    step_timeout: int = 120  # seconds for which a rank or the scheduler may be stuck before the engine fails
    nnodes: int = 1  # the machines that the ranks are spread over, evenly and in order
    node_rank: int = 0
    master_addr: str = "127.0.0.1"  # node 0's
    master_port: int = 29501
    disable_custom_all_reduce: bool = False  # and MegaMoE: ranks talk through NCCL alone
    num_speculative_tokens: int = 0  # the most that the model's own draft layer proposes for a request at a time
    speculative_backoff: bool = True  # draft fewer tokens, or none, while that is predicted to be faster


def model_ranks(config: EngineConfig) -> int:
    """How many the model is split over, real or simulated."""
    return config.simulate_tp or config.tensor_parallel_size


def own_ranks(config: EngineConfig) -> range:
    """Those that run on this machine."""
    count = config.tensor_parallel_size // config.nnodes
    return range(config.node_rank * count, (config.node_rank + 1) * count)
