"""Random checkpoints in the releases' own layout, written and read back by transformers."""

import copy
import json
import re

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import releases

GLM_FP8 = r"(gate|up|down|q_a|q_b)_proj|kv_a_proj|layers\.3\.self_attn\.o_proj"
MINIMAX_FP8 = r"^language_model\..*(_proj|\.w[123])\.weight"
MINIMAX_FLOAT32 = r"block_sparse_moe\.(gate\.weight|e_score_correction_bias)"
DEEPSEEK_FP8 = r"\.(wq_[ab]|attn\.wkv|wo_[ab]|w[123]|[eh]_proj)\.weight"
DEEPSEEK_FLOAT32 = r"hc_|attn_sink|\.ape|gate\.bias"
# In a model that counts, the next number always leads, but with a probability well short of 1.
EMBEDDING_LENGTH, HIGHEST_LOGIT = 32, 7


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


def tiny_minimax(hidden=128, heads=8, kv_heads=4, dim=32, width=64, block=8, top=4, layers=3, sparse=None, **sizes):
    """Selection drops blocks from position `block` x `top` on. The low SwiGLU limit makes the clamp act."""
    selection = {
        "sparse_num_index_heads": kv_heads,
        "sparse_index_dim": dim,
        "sparse_block_size": block,
        "sparse_topk_blocks": top,
    }
    defaults = {
        "vocab_size": 511,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "max_position_embeddings": 512,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "rotary_dim": dim // 2,
        "dense_intermediate_size": 256,
        "intermediate_size": width,
        "shared_intermediate_size": width,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.0,
    }
    return releases.minimax(fp8=False, sparse=selection | (sparse or {}), **defaults | sizes)


def tiny_deepseek(hidden=128, heads=4, groups=2, dim=64, rotary=16, width=64, ratios=(0, 4, 128, 4), **sizes):
    """Selection drops entries from position 35 on. With fewer index heads, scores would tie at zero."""
    defaults = {
        "vocab_size": 511,
        "max_position_embeddings": 512,
        "hidden_size": hidden,
        "num_hidden_layers": len(ratios),
        "compress_ratios": list(ratios),
        "num_attention_heads": heads,
        "head_dim": dim,
        "qk_rope_head_dim": rotary,
        "q_lora_rank": 128,
        "o_groups": groups,
        "o_lora_rank": 128,
        "sliding_window": 32,
        "index_n_heads": 32,
        "index_head_dim": 32,
        "index_topk": 8,
        "moe_intermediate_size": width,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "num_hash_layers": 1,
        "swiglu_limit": 1.0,
    }
    return releases.deepseek(experts=None, **defaults | sizes)


def _is_minimax(raw):
    return raw["model_type"] == "minimax_m3_vl"


def _auto_class(raw):
    return AutoModelForImageTextToText if "text_config" in raw else AutoModelForCausalLM


def write_checkpoint(folder, raw, device="cpu"):
    """Redraws every tensor, since a stock model's constant gates and biases would hide mistakes."""
    torch.manual_seed(0)
    with torch.device(device):
        model = _auto_class(raw).from_config(AutoConfig.for_model(**copy.deepcopy(raw)))
    for tensor in model.state_dict().values():
        if not tensor.is_floating_point():  # a routing table
            tensor.copy_(torch.rand(len(tensor), raw["n_routed_experts"]).topk(tensor.shape[1]).indices)
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor += 0.1 * torch.randn_like(tensor)
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(raw))
    if _is_minimax(raw):
        _as_minimax_stores_it(folder)
    if raw["model_type"] == "deepseek_v4":
        _as_deepseek_stores_it(folder)
    return folder


def _as_deepseek_stores_it(folder):
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        wide = re.search(DEEPSEEK_FLOAT32, name)
        tensors[name.replace(".attn.norm.", ".attn.kv_norm.")] = tensor.float() if wide else tensor
    _rewrite(folder, tensors)


def _as_minimax_stores_it(folder):
    """transformers 5.17 misnames dense MLPs when it saves them. Routers get values that bf16 cannot hold."""
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if re.search(MINIMAX_FLOAT32, name):
            tensor = tensor.float() * (1 + 0.01 * torch.randn(tensor.shape))
        tensors[re.sub(r"block_sparse_moe\.(?=(gate_proj|up_proj|down_proj|fc1|fc2)\.)", "mlp.", name)] = tensor
    _rewrite(folder, tensors)


def _rewrite(folder, tensors):
    """Not in place, since the tensors may be mapped from the file."""
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def misguessed(vocab):
    """For each token, whether a draft layer that accepts "some" guesses wrongly after it."""
    return torch.rand(vocab, generator=torch.Generator().manual_seed(0)) < 0.3


def write_drafting_twin(plain, folder, accepts=None):
    """Copies a GLM checkpoint and adds a draft (MTP) layer, which transformers cannot write.

    Unless `accepts` is given the layer is random, and greedy decoding draws next to none of its drafts. With "all",
    "some" or "none", the model is changed to count: its likeliest token is the last one plus 1. It is the same model
    for all three, and its sublayers still make up much of its output, so log-probabilities depend on every cache.
    """
    torch.manual_seed(1)
    config, tensors = json.loads((plain / "config.json").read_text()), load_file(plain / "model.safetensors")
    body, (vocab, hidden) = "model.language_model.", tensors["lm_head.weight"].shape
    sparse, draft = f"{body}layers.3.", f"{body}layers.{config['text_config']['num_hidden_layers']}."
    layer = {
        name.removeprefix(sparse): tensor.flatten()[torch.randperm(tensor.numel())].view_as(tensor)
        for name, tensor in tensors.items()
        if name.startswith(sparse) and ".hc_" not in name
    }
    layer |= {f"{name}.weight": 1 + 0.1 * torch.randn(hidden) for name in ("enorm", "hnorm", "shared_head.norm")}
    layer["eh_proj.weight"] = torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5
    if accepts:
        # Each token's embedding lies in one half of the channels. The draft layer passes a half on, or negates it.
        halves = torch.arange(hidden) >= hidden // 2
        directions = F.normalize(torch.randn(vocab, hidden) * (misguessed(vocab)[:, None] == halves))
        signs = torch.tensor({"all": [1, 1], "some": [1, -1], "none": [-1, -1]}[accepts])[halves.long()]
        tensors[f"{body}embed_tokens.weight"] = (EMBEDDING_LENGTH * directions).bfloat16()
        tensors["lm_head.weight"] = (HIGHEST_LOGIT / hidden**0.5 * directions.roll(1, 0)).bfloat16()
        layer["eh_proj.weight"][:, :hidden] = torch.diag(signs * EMBEDDING_LENGTH / hidden**0.5)
    folder.mkdir()
    _rewrite(folder, tensors | {draft + name: tensor.bfloat16() for name, tensor in layer.items()})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_mtp_twin(plain, folder):
    """Copies a DeepSeek checkpoint and adds a random MTP layer. Its block is also left in `block`, as a whole model."""
    raw = json.loads((plain / "config.json").read_text())
    block = write_checkpoint(
        folder / "block", raw | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    )
    hidden, own = raw["hidden_size"], load_file(block / "model.safetensors")
    layer = {name.removeprefix("layers.0."): own[name] for name in own if not name.startswith(("embed", "head"))}
    for name in "eh":
        layer[f"{name}norm.weight"] = (1 + 0.1 * torch.randn(hidden)).bfloat16()
        layer[f"{name}_proj.weight"] = (torch.randn(hidden, hidden) / hidden**0.5).bfloat16()
    _rewrite(folder, load_file(plain / "model.safetensors") | {f"mtp.0.{name}": layer[name] for name in layer})
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def _block_fp8(tensor):
    """Codes, scales as stored, and each code's scale. Powers of two, so that the twin is exact in bf16."""
    least = (tensor.abs().max().float() / 448).log2().ceil()
    # They differ, so that a wrong one shows.
    scales = (least + torch.randint(3, [-(-size // 128) for size in tensor.shape], device=tensor.device)).exp2()
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: tensor.shape[0], : tensor.shape[1]]
    return (tensor / spread).to(torch.float8_e4m3fn), scales, spread


def _mxfp8(tensor):
    """The same, with an exponent byte for each row and 32 columns."""
    least = (tensor.unflatten(1, (-1, 32)).abs().amax(2).float() / 448).log2().ceil()
    powers = least + torch.randint_like(least, 3)
    spread = powers.exp2().repeat_interleave(32, 1)
    return (tensor / spread).to(torch.float8_e4m3fn), (powers + 127).to(torch.uint8), spread


def _fp4(tensor):
    """Two codes a byte, an E8M0 scale for each row and 32 columns, and the values that they stand for."""
    groups = tensor.float().unflatten(1, (-1, 32))
    scales = ((groups.abs().amax(2, keepdim=True) / 6).log2().ceil() + (torch.rand_like(groups[..., :1]) < 0.3)).exp2()
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=tensor.device)
    nearest = torch.bucketize(groups.abs() / scales, (magnitudes[1:] + magnitudes[:-1]) / 2)
    codes = (nearest + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    values = (magnitudes[nearest] * scales).copysign(groups).flatten(1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).view(torch.int8), scales[..., 0].to(torch.float8_e8m0fnu), values


def write_deepseek_twin(plain, folder, experts, device="cpu"):
    """`write_fp8_twin` for DeepSeek-V4. With "fp8" `experts`, like the repacks: F32 scales, and `wo_a` in bf16."""
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if not re.search(DEEPSEEK_FP8, name) or (experts == "fp8" and "wo_a" in name):
            stored[name] = tensor.clone()
            continue
        if experts == "fp4" and ".experts." in name:
            codes, scales, values = _fp4(tensor.to(device))
        else:
            codes, scales, spread = _block_fp8(tensor.to(device))
            scales, values = scales.to(torch.float8_e8m0fnu) if experts == "fp4" else scales, codes.float() * spread
        stored[name], stored[name.replace(".weight", ".scale")] = codes.cpu(), scales.cpu()
        tensors[name] = values.bfloat16().cpu()
    _rewrite(plain, tensors)
    folder.mkdir()
    _rewrite(folder, stored)
    raw = json.loads((plain / "config.json").read_text())
    raw["quantization_config"] = releases.deepseek()["quantization_config"]
    (folder / "config.json").write_text(json.dumps(raw | ({"model_type": "deepseek_ref"} if experts == "fp8" else {})))
    return folder


def write_fp8_twin(plain, folder, device="cpu"):
    """Quantises a checkpoint as its release is, in two shards. Rewrites `plain` with the same values."""
    raw = json.loads((plain / "config.json").read_text())
    names, quantise = (MINIMAX_FP8, _mxfp8) if _is_minimax(raw) else (GLM_FP8, _block_fp8)
    tensors, stored = load_file(plain / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if re.search(names, name) and "visual" not in name:
            codes, scales, spread = quantise(tensor.to(device))
            stored[name], stored[f"{name}_scale_inv"] = codes.cpu(), scales.cpu()
            tensors[name] = (codes.float() * spread).bfloat16().cpu()
        else:
            stored[name] = tensor.clone()
    _rewrite(plain, tensors)

    raw["quantization_config"] = (releases.minimax() if _is_minimax(raw) else releases.glm())["quantization_config"]
    if not _is_minimax(raw):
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
    if raw["model_type"] == "deepseek_v4" and dtype != torch.float32:  # transformers 5.17 would mix types, and fail
        model = load_reference(folder, device=device)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        return model
    return _auto_class(raw).from_pretrained(folder, dtype=dtype, experts_implementation="eager").to(device)


def pack_entries(model):
    """Makes transformers' DeepSeek round its compressed entries as a packed cache does."""

    def pack(module, inputs, outputs):
        still, turned = outputs[0].float().tensor_split([-model.config.qk_rope_head_dim], -1)
        scales = (still.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
        rounded = torch.cat([(still / scales).to(torch.float8_e4m3fn).float() * scales, turned.bfloat16()], -1)
        return rounded.to(outputs[0].dtype), *outputs[1:]

    for layer in model.model.layers:
        if layer.self_attn.compressor:
            layer.self_attn.compressor.register_forward_hook(pack)


class Fp8Blocks(TorchFunctionMode):
    """Makes transformers' MiniMax round what an FP8 cache does: an indexer's operands, then its layer's K and V."""

    def __init__(self):
        super().__init__()
        self.indexed, self.layers = False, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def rounded(tensors):
            return [tensor.to(torch.float8_e4m3fn).to(tensor.dtype) for tensor in tensors]

        if function is torch.matmul and args[0].ndim == 4:
            args, self.indexed = rounded(args), True
        elif function is F.scaled_dot_product_attention and self.indexed:
            args, self.indexed = [args[0], *rounded(args[1:3]), *args[3:]], False
            self.layers += 1
        return function(*args, **kwargs or {})


@torch.no_grad()
def reference_logprobs(model, tokens):
    """The log-probability of each token but the first, from one pass over them all."""
    ids = torch.tensor([tokens], device=model.device)
    table = model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None])[:, 0].cpu()


def random_tokens(count, seed=0, vocab=500):
    return torch.randint(2, vocab, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
