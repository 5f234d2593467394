"""The draft (MTP) layers in plain float32 torch, with no cache, and a spy on what the engine's give.

transformers drops these layers, so it only supplies the model's own output, and DeepSeek's block.
"""

import functools
import json
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.engine.checkpoints import load_reference


class Round(NamedTuple):
    """The drafts that were made at one time for one sequence."""

    known: int  # tokens in the sequence by then, its last sample included
    drafts: list[int]
    logits: list[torch.Tensor]  # that each was drawn from


class DraftReference:
    def __init__(self, folder):
        self.model = load_reference(folder)
        self.config = SimpleNamespace(**json.loads((folder / "config.json").read_text())["text_config"])
        prefix = f"model.language_model.layers.{self.config.num_hidden_layers}."
        self.tensors = {
            name.removeprefix(prefix).removeprefix("self_attn.").removesuffix(".weight"): tensor.float()
            for name, tensor in load_file(folder / "model.safetensors").items()
            if name.startswith(prefix)
        }
        self.outputs = functools.cache(self._outputs)

    @torch.no_grad()
    def _outputs(self, *tokens):
        """The model's, after its final norm, at each position but the last."""
        return self.model.model.language_model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def logprobs(self, tokens, count):
        """The model's own, of the last `count` tokens."""
        table = self.model.lm_head(self.outputs(*tokens)[-count:]).log_softmax(1)
        return table[range(count), tokens[-count:]].tolist()

    def errors(self, tokens, rounds):
        """[drafts, vocabulary]: the rounds' logits less the true ones. Skips rounds from past the end of `tokens`."""
        rounds = [each for each in rounds if each.known <= len(tokens)]
        want = self.logits(tokens, [each.known for each in rounds], [each.drafts for each in rounds])
        got = torch.stack([row for each in rounds for row in each.logits])
        return got[:, : want.shape[1]] - want

    @torch.no_grad()
    def logits(self, tokens, known, drafts):
        """A row for each draft, in order. Each list of `drafts` follows so many `known` tokens."""
        ids, outputs = torch.tensor(tokens), self.outputs(*tokens)
        # Position i joins the model's output there to token i + 1. Later steps add no rows, and select none.
        rows = self.norm(self.join(outputs, ids[1:]), "input_layernorm")
        at = torch.tensor(known) - 2
        selected = self.select(rows, at)
        hidden, token, steps = outputs[at], ids[at + 1], []
        for depth in range(max(map(len, drafts))):
            x = self.join(hidden, token)
            x = x + self.attend(self.norm(x, "input_layernorm"), rows, selected)
            x = x + self.experts(self.norm(x, "post_attention_layernorm"))
            hidden = self.norm(x, "shared_head.norm")
            steps.append(self.model.lm_head(hidden))
            token = torch.tensor([own[depth] if depth < len(own) else 0 for own in drafts])
        return torch.cat([own[: len(some)] for own, some in zip(torch.stack(steps, 1), drafts, strict=True)])

    def norm(self, x, name):
        return x * (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).rsqrt() * self.tensors[name]

    def linear(self, x, name):
        return x @ self.tensors[name].T

    def join(self, hidden, tokens):
        embedded = self.model.get_input_embeddings()(tokens)
        return self.linear(torch.cat([self.norm(embedded, "enorm"), self.norm(hidden, "hnorm")], -1), "eh_proj")

    def query_latent(self, x):
        return self.norm(self.linear(x, "q_a_proj"), "q_a_layernorm")

    def select(self, rows, at):
        """[len(at), len(rows)]: whether the position attends to the row."""
        size, dim, heads = self.config.index_kpool, self.config.index_head_dim, self.config.index_n_heads
        pooled = rows[: len(rows) // size * size].unflatten(0, (-1, size))
        gain, bias = self.tensors["indexer.k_norm"], self.tensors["indexer.k_norm.bias"]
        keys = F.layer_norm(self.linear(pooled, "indexer.wk"), [dim], gain, bias, 1e-6)
        gates = self.linear(pooled, "indexer.index_kpool_compress_gate")
        keys = ((gates + self.tensors["indexer.index_kpool_compress_ape"]).softmax(1) * keys).sum(1)
        q = self.linear(self.query_latent(rows[at]), "indexer.wq_b").unflatten(1, (heads, dim))
        weights = self.linear(rows[at], "indexer.weights_proj") * heads**-0.5
        scores = (weights[:, :, None] * (q @ keys.T * dim**-0.5).relu()).sum(1)
        selected = torch.zeros(len(at), len(rows), dtype=torch.bool)
        for own, score, position in zip(selected, scores, at.tolist(), strict=True):
            complete = (position + 1) // size
            best = score[:complete].argsort(descending=True)[: self.config.index_topk // size]
            own[best[:, None] * size + torch.arange(size)] = True
            own[complete * size : position + 1] = True
        return selected

    def attend(self, x, rows, selected):
        heads, dim = self.config.num_attention_heads, self.config.qk_nope_head_dim
        q = self.linear(self.query_latent(x), "q_b_proj").unflatten(1, (heads, dim))
        latents = self.norm(self.linear(rows, "kv_a_proj_with_mqa"), "kv_a_layernorm")
        k, v = self.linear(latents, "kv_b_proj").unflatten(1, (heads, -1)).split([dim, self.config.v_head_dim], 2)
        scores = (torch.einsum("qhd,rhd->hqr", q, k) * dim**-0.5).masked_fill(~selected, -torch.inf)
        return self.linear(torch.einsum("hqr,rhd->qhd", scores.softmax(2), v).flatten(1), "o_proj")

    def experts(self, x):
        scores = self.linear(x, "mlp.gate").sigmoid()
        picked = (scores + self.tensors["mlp.gate.e_score_correction_bias"]).topk(self.config.num_experts_per_tok)
        weights = torch.zeros_like(scores).scatter(1, picked.indices, scores.gather(1, picked.indices))
        weights *= self.config.routed_scaling_factor / weights.sum(1, keepdim=True)
        routed = sum(weight[:, None] * self.mlp(x, f"mlp.experts.{index}") for index, weight in enumerate(weights.T))
        return routed + self.mlp(x, "mlp.shared_experts")

    def mlp(self, x, name):
        limit = self.config.swiglu_limit
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        return self.linear(F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit), f"{name}.down_proj")


class StreamsReference(DraftReference):
    """For `write_mtp_twin`."""

    def __init__(self, folder):
        self.model, self.block = load_reference(folder), load_reference(folder / "block").model
        self.config, self.outputs = self.model.config, functools.cache(self._outputs)
        self.tensors = {
            name.removeprefix("mtp.0.").removesuffix(".weight"): tensor.float()
            for name, tensor in load_file(folder / "model.safetensors").items()
        }

    @torch.no_grad()
    def _outputs(self, *tokens):
        return self.run(self.model.model, tokens[:-1])[0]

    @staticmethod
    def run(body, tokens, streams=None):
        """The head's input and the last streams. Any `streams` take the place of the first."""
        last = []
        with (
            body.layers[0].register_forward_pre_hook(lambda _, args: args if streams is None else (streams[None],)),
            body.hc_head.register_forward_pre_hook(lambda _, args: last.append(args[0][0])),
        ):
            return body(torch.tensor([tokens]), use_cache=False).last_hidden_state[0], last[0]

    @torch.no_grad()
    def logits(self, tokens, known, drafts):
        true, rows = self.join(self.run(self.model.model, tokens[:-1])[1], torch.tensor(tokens[1:])), []
        for count, own in zip(known, drafts, strict=True):
            inputs = true[: count - 1]
            for draft in own:
                outputs, streams = self.run(self.block, [0] * len(inputs), inputs)
                rows.append(self.model.lm_head(outputs[-1]))
                inputs = torch.cat([inputs, self.join(streams[-1:], torch.tensor([draft]))])
        return torch.stack(rows)

    def join(self, hidden, tokens):
        embedded = self.linear(self.norm(self.model.get_input_embeddings()(tokens), "enorm"), "e_proj")
        return self.linear(self.norm(hidden, "hnorm"), "h_proj") + embedded[:, None]


class DraftSpy:
    """Records the drafts of a runner without graphs, or of `ThreadRanks`. It tells requests apart by their seeds."""

    def __init__(self, runner):
        self.ranks = [self._watch(each.head.sampler) for each in getattr(runner, "runners", [runner])]

    def take(self, seed):
        """The request's rounds since the last call, with the ranks' logits joined."""
        rounds = []
        for first, *others in zip(*(rank.pop(seed, []) for rank in self.ranks), strict=True):
            assert all(other[:2] == first[:2] for other in others)
            shares = zip(first.logits, *(other.logits for other in others), strict=True)
            rounds.append(first._replace(logits=list(map(torch.cat, shares))))
        return rounds

    @staticmethod
    def _watch(sampler):
        admit, propose, seeds, rounds = sampler.admit, sampler.propose, {}, defaultdict(list)

        def admitting(admission):
            seeds[admission.slot] = admission.sampling.seed
            admit(admission)

        def proposing(logits, slots, positions, depths, draft):
            tokens = propose(logits, slots, positions, depths, draft)
            rows = logits.to("cpu", copy=True)
            for row, slot, position, token in zip(
                rows, slots.tolist(), positions.tolist(), tokens.tolist(), strict=True
            ):
                if slot:  # the rest is padding
                    own = rounds[seeds[slot]]
                    if draft == 1:
                        own.append(Round(position, [], []))
                    assert position == own[-1].known + len(own[-1].drafts)
                    own[-1].drafts.append(token)
                    own[-1].logits.append(row)
            return tokens

        sampler.admit, sampler.propose = admitting, proposing
        return rounds
