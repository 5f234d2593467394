"""Released models' sizes, in the form of their `config.json`, for runs on dummy weights."""

from pathlib import Path
from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "glm-5.3-flash": {
        "architectures": ["Glm5NextForConditionalGeneration"],
        "model_type": "glm5_next",
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "text_config": {
            "vocab_size": 154_880,
            "max_position_embeddings": 1_048_576,
            "eos_token_id": [154_820, 154_827, 154_829],
            "hidden_size": 4096,
            "num_hidden_layers": 45,  # by default every fourth is sparse MLA, and the first three have a dense MLP
            "rms_norm_eps": 1e-5,
            "linear_attn_config": {
                "num_heads": 64,
                "head_dim": 128,
                "short_conv_kernel_size": 4,
                "gate_lower_bound": -5.0,
            },
            "num_attention_heads": 64,
            "num_key_value_heads": 64,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 256,
            "v_head_dim": 256,
            "index_n_heads": 32,
            "index_head_dim": 128,
            "index_topk": 2048,
            "index_kpool": 4,
            "intermediate_size": 12_288,
            "moe_intermediate_size": 2048,
            "n_routed_experts": 288,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "routed_scaling_factor": 2.5,
            "swiglu_limit": 10.0,
            "hc_mult": 4,
            "hc_sinkhorn_iters": 20,
            "hc_eps": 1e-6,
        },
    },
    "minimax-m3": {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"],
        "model_type": "minimax_m3_vl",
        "quantization_config": {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "text_config": {
            "vocab_size": 200_064,
            "max_position_embeddings": 1_048_576,
            "eos_token_id": 200_020,
            "hidden_size": 6144,
            "num_hidden_layers": 60,
            "rms_norm_eps": 1e-6,
            "num_attention_heads": 64,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "rope_theta": 5_000_000,
            "partial_rotary_factor": 0.5,
            "sparse_attention_config": {
                "sparse_attention_freq": [0] * 3 + [1] * 57,
                "sparse_num_index_heads": 4,
                "sparse_index_dim": 128,
                "sparse_block_size": 128,
                "sparse_topk_blocks": 16,
                "sparse_local_block": 1,
            },
            "moe_layer_freq": [0] * 3 + [1] * 57,
            "dense_intermediate_size": 12_288,
            "intermediate_size": 3072,
            "shared_intermediate_size": 3072,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "routed_scaling_factor": 2.0,
            "swiglu_alpha": 1.702,
            "swiglu_limit": 7.0,
        },
    },
}


def is_preset(model: str) -> bool:
    """A folder of the same name wins."""
    return model in PRESETS and not Path(model).is_dir()
