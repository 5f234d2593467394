"""The configs of real releases, as far as their sizes go."""

import copy

from pronk_engine.presets import PRESETS

SMOLLM2 = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "tie_word_embeddings": True,
}
LLAMA_8B = SMOLLM2 | {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
}
GRANITE = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 1500000.0,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}


def glm(fp8=True, **sizes):
    """GLM-5.3-Flash with some sizes changed, and a token vision tower."""
    config = copy.deepcopy(PRESETS["glm-5.3-flash"])
    config["text_config"] |= sizes
    config["vision_config"] = {
        "depth": 1,
        "hidden_size": 32,
        "num_heads": 2,
        "intermediate_size": 32,
        "out_hidden_size": 32,
        "projection_intermediate_size": 32,
    }
    if not fp8:
        del config["quantization_config"]
    return config


def deepseek(preset="flash", experts="fp4", **sizes):
    """DeepSeek-V4 with some sizes changed. Its `experts` are "fp4" or "fp8", or None if nothing is quantised."""
    config = copy.deepcopy(PRESETS[f"deepseek-v4-{preset}"]) | {"expert_dtype": experts} | sizes
    if not experts:
        del config["quantization_config"], config["expert_dtype"]
    return config


def minimax(fp8=True, dense=1, sparse=None, **sizes):
    """MiniMax-M3 with some sizes changed, and a token vision tower. Only the first `dense` layers are dense.

    `sparse` changes the `sparse_attention_config`.
    """
    config = copy.deepcopy(PRESETS["minimax-m3"])
    text = config["text_config"]
    kinds = [int(index >= dense) for index in range((text | sizes)["num_hidden_layers"])]
    text |= {"moe_layer_freq": kinds} | sizes
    text["sparse_attention_config"] |= {"sparse_attention_freq": list(kinds)} | (sparse or {})
    tower = {"num_hidden_layers": 1, "hidden_size": 48, "num_attention_heads": 2, "intermediate_size": 32}
    config |= {"vision_config": tower, "projector_hidden_size": 32}
    if not fp8:
        del config["quantization_config"]
    return config
