"""Random checkpoints in the releases' own layout, written and read back by transformers."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import releases

GLM_FP8 = r"(gate|up|down|q_a|q_b)_proj|kv_a_proj|layers\.3\.self_attn\.o_proj"


def tiny_glm(hidden=128, heads=4, linear_heads=4, linear_dim=16, width=64, dim=32, pool=4, layers=5, **sizes):
    """Selection drops tokens from position 32 + pool - 1 on. The low SwiGLU limit makes the clamp act."""
    linear = {"num_heads": linear_heads, "head_dim": linear_dim, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
    defaults = {
        "vocab_size": 511,
        "pad_token_id": 0,
        "eos_token_id": [1],
        "max_position_embeddings": 512,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "linear_attn_config": linear,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 128,
        "qk_nope_head_dim": dim,
        "v_head_dim": dim,
        "index_head_dim": 32,
        "index_topk": 32,
        "index_kpool": pool,
        "intermediate_size": 256,
        "moe_intermediate_size": width,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
    }
    return releases.glm(fp8=False, **defaults | sizes)


def _auto_class(raw):
    return AutoModelForImageTextToText if "text_config" in raw else AutoModelForCausalLM


def write_checkpoint(folder, raw, device="cpu"):
    """Redraws every tensor, since a stock model's constant gates and biases would hide mistakes."""
    torch.manual_seed(0)
    with torch.device(device):
        model = _auto_class(raw).from_config(AutoConfig.for_model(**copy.deepcopy(raw)))
    for tensor in model.state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor += 0.1 * torch.randn_like(tensor)
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def write_fp8_twin(plain, folder):
    """Quantises a GLM checkpoint into two shards, and rewrites `plain` with the values that those stand for."""
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        stored[name] = tensor.clone()
        if re.search(GLM_FP8, name) and "visual" not in name:
            # Powers of two, so that the twin is exact in bf16. They differ, so that a wrong one shows.
            least = (tensor.abs().max().float() / 448).log2().ceil()
            scales = (least + torch.randint(3, [-(-size // 128) for size in tensor.shape])).exp2()
            spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: tensor.shape[0], : tensor.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (tensor / spread).to(torch.float8_e4m3fn), scales
            tensors[name] = (stored[name].float() * spread).bfloat16()
    save_file(tensors, plain / "twin", {"format": "pt"})
    (plain / "twin").replace(plain / "model.safetensors")

    raw = json.loads((plain / "config.json").read_text())
    raw["quantization_config"] = releases.glm()["quantization_config"]
    stored[f"model.language_model.layers.{raw['text_config']['num_hidden_layers']}.enorm.weight"] = torch.ones(8)
    shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(stored)}
    folder.mkdir()
    for shard in set(shards.values()):
        save_file({name: stored[name] for name in stored if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def load_reference(folder, dtype=torch.float32, device="cpu"):
    raw = json.loads((folder / "config.json").read_text())
    return _auto_class(raw).from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device)


@torch.no_grad()
def reference_logprobs(model, tokens):
    """The log-probability of each token but the first, from one pass over them all."""
    ids = torch.tensor([tokens], device=model.device)
    table = model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None])[:, 0].cpu()


def random_tokens(count, seed=0, vocab=500):
    return torch.randint(2, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
