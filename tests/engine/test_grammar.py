"""Constrained decoding: through real processes with random weights, and in the scheduler alone."""

import json
import re
from queue import SimpleQueue

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pronk_engine import Engine, EngineConfig, InvalidRequest, SamplingParams
from tests import releases
from tests.engine.simulation import Simulation
from tests.engine.test_engine import TINY_LLAMA

EOS, MARK = 256, 257
PHONE = "[0-9]{3}-[a-f]{2,9}"


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>", "<mark>"])
    return tokenizer


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, tokenizer, tmp_path_factory):
    """Its vocabulary is larger than the tokenizer's, and no multiple of 32. On the CPU it has two ranks."""
    folder, on_cpu = tmp_path_factory.mktemp("model"), request.param == "cpu"
    raw = TINY_LLAMA | {"vocab_size": 301} if on_cpu else releases.GRANITE | {"num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(raw | {"eos_token_id": EOS}))
    limits = {"tensor_parallel_size": 2 if on_cpu else 1, "max_num_seqs": 40, "num_gpu_blocks_override": 2000}
    config = EngineConfig(str(folder), request.param, load_format="dummy", **limits)
    with Engine(config) as engine:
        with pytest.raises(InvalidRequest, match="use_tokenizer"):
            engine.generate([[1]], SamplingParams(grammar='start: "a"'))
        assert {EOS, MARK} <= engine.use_tokenizer(tokenizer.to_str())
        yield engine
        assert engine.failure is None


def test_replies_follow_their_own_grammars_and_leave_a_batch_mate_alone(engine, tokenizer):
    free = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    grammars = [
        f"start: /{PHONE}/",
        f'start: <[{MARK}]> "é"',
        "start: %json " + json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}}),
    ]
    [alone] = engine.generate([[5, 6]], free)

    mate, *replies = engine.generate([[5, 6]] * 4, [free, *(SamplingParams(grammar=each) for each in grammars)])

    phone, marked, pair = (tokenizer.decode(reply.tokens[:-1], skip_special_tokens=False) for reply in replies)
    assert re.fullmatch(PHONE, phone)
    assert marked == "<mark>é"
    assert list(map(type, json.loads(pair))) == [bool, bool]
    assert {(reply.tokens[-1], reply.finish_reason) for reply in replies} == {(EOS, "stop")}
    assert mate.tokens == alone.tokens


def test_log_probabilities_are_the_models_own(engine):
    [forced] = engine.generate([[5]], SamplingParams(grammar='start: "abc"', logprobs=0))

    [scored] = engine.generate([[5, *forced.tokens]], SamplingParams(max_tokens=0, prompt_logprobs=0))

    got, want = ([entry.logprob for entry in entries] for entries in (forced.logprobs, scored.prompt_logprobs))
    torch.testing.assert_close(got, want, atol=0.05 if "bfloat16" in engine.capacity.device else 1e-4, rtol=0)


@pytest.mark.parametrize(
    "extreme", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.01}, {"min_p": 1}, {"logit_bias": {7: 100, 64: -100}}]
)
def test_the_grammar_outranks_other_sampling_parameters(engine, tokenizer, extreme):
    [reply] = engine.generate([[5]], SamplingParams(grammar='start: "aa"', repetition_penalty=1e5, **extreme))

    assert tokenizer.decode(reply.tokens) == "aa"


def test_a_bad_grammar_fails_alone(engine):
    bad = SamplingParams(grammar="start: missing")

    for call in (lambda: engine.check([1], bad), lambda: engine.generate([[1]], bad)):
        with pytest.raises(InvalidRequest, match="missing") as caught:
            call()
        assert caught.value.param == "grammar"
    with pytest.raises(InvalidRequest, match="ignore_eos"):
        engine.check([1], SamplingParams(grammar='start: "a"', ignore_eos=True))


def test_a_grammar_too_deep_for_an_ordinary_stack_does_not_kill_the_scheduler(engine):
    links = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}]} for i in range(3000)} | {"d3000": {"const": 1}}
    grammar = "start: %json " + json.dumps({"$defs": links, "$ref": "#/$defs/d0"})

    [reply] = engine.generate([[1]], SamplingParams(grammar=grammar))

    assert reply.finish_reason == "stop"


def test_requests_aborted_while_they_compile_leave_nothing(engine):
    outputs = SimpleQueue()
    for count in range(300):
        engine.abort(engine.submit([1], SamplingParams(grammar=f"start: /a{{{count + 99}}}/"), outputs.put))

    engine.generate([[1]], SamplingParams(grammar='start: "a"'))

    assert (engine.stats.running, engine.stats.waiting, engine.stats.pages_in_use) == (0, 0, 0)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_a_request_with_slow_masks_rests_while_others_run(steps_in_flight):
    sim = Simulation(pages=64, steps_in_flight=steps_in_flight)
    slow = sim.add([1], max_tokens=30, grammar="shift", mask_seconds=0.4)  # which earns ten steps of rest
    quick = sim.add([2], max_tokens=30, grammar="shift", mask_seconds=0.001)

    sim.advance(30)
    assert quick.ended and len(slow.tokens) <= 3 * steps_in_flight

    sim.advance(30 - len(slow.tokens))
    assert slow.ended
