"""Mixed traffic, much of it ill-behaved, through a real server with a tiny hybrid model and too small a cache."""

import asyncio
import json
import random
import re
import time
from collections import Counter
from itertools import takewhile

import aiohttp
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine.checkpoints import random_tokens, tiny_glm, write_checkpoint
from tests.engine.test_grammar import EOS, tokenizer  # noqa: F401
from tests.server.client import CHAT, COMPLETIONS, eventually
from tests.server.process import pronk_serve

POISON = 510  # its embedding is NaN
SLOTS, PLACES, PAGES, CONTEXT = 8, 20, 16, 256
ROUND, BURST, CLIENTS = 200, 32, 8  # a round begins with so many requests at once, and goes on with so many clients
PREFIXES = [random_tokens(length, seed=length) for length in (0, 16, 33, 50)]
REPEATED = [prefix + random_tokens(length, seed=length) for prefix in PREFIXES for length in (1, 14, 30)]
BOOLEAN = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "boolean"}}}
BAD = [
    {"prompt": []},
    {"prompt": [511]},
    {"prompt": [5] * (CONTEXT + 1)},
    {"temperature": -1},
    {"max_tokens": "many"},
    {"n": PLACES + 1},
    {"model": "another"},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "none", "schema": {"$ref": "#/absent"}}}},
]
KINDS = {"repeated": 20, "sampled": 25, "chat": 8, "scored": 5, "json": 4, "poisoned": 5, "bad": 15, "abandoned": 18}


@pytest.fixture
def server(tokenizer, tmp_path):  # noqa: F811
    folder = write_checkpoint(tmp_path / "glm", tiny_glm(layers=4, eos_token_id=[EOS]))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors["model.language_model.embed_tokens.weight"][POISON] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    flags = f"--max-num-seqs {SLOTS} --max-num-queued-reqs {PLACES} --num-gpu-blocks-override {PAGES} "
    flags += f"--max-model-len {CONTEXT} --max-num-batched-tokens 64"
    with pronk_serve(tmp_path, folder, *flags.split()) as server:
        yield server.wait_until_ready()


def draw(rng, kind):
    """A route and a body."""
    body = {"stream": rng.random() < 0.5, "max_tokens": rng.randint(1, 4), "logit_bias": {POISON: -100}}
    body |= {"return_token_ids": True, "ignore_eos": True, "priority": rng.randint(0, 1), "seed": rng.getrandbits(32)}
    prompt = rng.choice(PREFIXES) + [rng.randrange(2, 500) for _ in range(rng.randint(1, 20))]
    if kind == "chat":
        return CHAT, body | {"messages": [{"role": "user", "content": f"Say {rng.random()}"}], "logprobs": True}
    fields = {
        "growing": {"prompt": [rng.randrange(2, 500)] * 15, "max_tokens": 20},  # from one page to three
        "repeated": {"prompt": rng.choice(REPEATED), "temperature": 0, "max_tokens": 4},
        "sampled": {"n": rng.choice([1, 1, 2]), "top_p": 0.9, "top_k": rng.choice([0, 5]), "presence_penalty": 0.5},
        "scored": {"echo": True, "logprobs": 2},
        "json": {"response_format": BOOLEAN, "ignore_eos": False, "max_tokens": 16},
        "poisoned": {"prompt": [*prompt, POISON]},
        "bad": rng.choice(BAD),
        "abandoned": {"prompt": prompt + [POISON] * (rng.random() < 0.1), "max_tokens": 150},
    }
    return COMPLETIONS, body | {"prompt": prompt} | fields[kind]


class Traffic:
    """Checks each reply as it comes, and notes how it ended."""

    def __init__(self, server, seed):
        self.url, self.rng = str(server.http.base_url), random.Random(seed)
        self.endings, self.greedy = {}, {}

    async def play_round(self):
        kinds = ["growing"] * BURST + self.rng.choices(list(KINDS), list(KINDS.values()), k=ROUND - BURST)
        requests = [
            (str(number), kind, *draw(self.rng, kind), self.rng.random() / 4 if kind == "abandoned" else None)
            for number, kind in enumerate(kinds, len(self.endings))
        ]
        rest = iter(requests[BURST:])

        async def client(own):
            for name, *request, patience in own:
                try:
                    self.endings[name] = await asyncio.wait_for(self.ask(session, name, *request), patience)
                except TimeoutError:
                    assert patience is not None, f"request {name} never ended"
                    self.endings[name] = "abandoned"

        async with aiohttp.ClientSession(self.url) as session:
            await asyncio.gather(*(client([request]) for request in requests[:BURST]))
            await asyncio.gather(*(client(rest) for _ in range(CLIENTS)))

    async def ask(self, session, name, kind, route, body):
        async with session.post(route, json=body, headers={"X-Request-Id": name}) as response:
            status, text = response.status, await response.text()
        if status == 200 and body["stream"]:
            *events, last = re.findall(r"^data: (.*)$", text, re.MULTILINE)
            chunks, error = list(map(json.loads, events)), None if last == "[DONE]" else json.loads(last)["error"]
        else:
            chunks, error = ([json.loads(text)], None) if status == 200 else ([], json.loads(text)["error"])
        if error and error["code"] == "queue_full":
            assert status == 503
            return "shed"
        if kind == "bad":
            assert status in (400, 404) and error["param"], text
            return "invalid"
        if POISON in body.get("prompt", ()):
            assert not chunks and error and "not finite" in error["message"], text
            return "failed"
        assert error is None, text
        self.check(kind, body, [choice for chunk in chunks for choice in chunk["choices"]])
        return "finished"

    def check(self, kind, body, pieces):
        assert {piece["index"] for piece in pieces} == set(range(body.get("n", 1)))
        for index in range(body.get("n", 1)):
            own = [piece for piece in pieces if piece["index"] == index]
            *earlier, reason = (piece["finish_reason"] for piece in own)
            tokens = [token for piece in own for token in piece.get("token_ids") or ()]
            assert reason and not any(earlier)
            if kind != "json":
                assert (reason, len(tokens)) == ("length", body["max_tokens"])
            elif reason == "stop":
                assert json.loads("".join(piece["text"] for piece in own)) in (True, False)
            if kind == "repeated":
                assert tokens == self.greedy.setdefault(tuple(body["prompt"]), tokens)


def most_at_once(server):
    """How many of a request's choices have begun when the first of them ends."""
    chunks = server.chunks(COMPLETIONS, prompt=[5], n=SLOTS, max_tokens=12, ignore_eos=True, logit_bias={POISON: -100})
    early = takewhile(lambda choice: not choice["finish_reason"], (chunk["choices"][0] for chunk in chunks))
    return len({choice["index"] for choice in early})


@pytest.mark.parametrize(
    "requests", [ROUND, pytest.param(20_000, marks=[pytest.mark.slow, pytest.mark.timeout(2 * 3600)])]
)
def test_every_request_ends_once_and_nothing_is_left(server, requests):
    traffic, parent, started = Traffic(server, seed=0), psutil.Process(server.process.pid), time.monotonic()
    processes = {child.cmdline()[3]: child for child in parent.children()} | {"HTTP": parent}
    memory, descriptors = {name: [] for name in processes}, parent.num_fds()

    for _ in range(requests // ROUND):
        asyncio.run(traffic.play_round())
        assert eventually(lambda: server.load() == (0, 0, 0))
        for name, process in processes.items():
            info = process.memory_info()  # pages of files come and go with the machine's load
            memory[name].append((info.rss - info.shared) / 2**20)

    endings, preemptions = Counter(traffic.endings.values()), server.metric("vllm:num_preemptions_total")
    print(f"{time.monotonic() - started:.0f} s, {dict(endings)}, {preemptions:.0f} preemptions")
    for name, sizes in memory.items():
        print(name, "MiB:", *(f"{size:.1f}" for size in sizes[::-10][::-1]))
    assert endings.total() == requests and set(endings) == {"finished", "shed", "invalid", "failed", "abandoned"}
    assert preemptions and server.metric("vllm:prefix_cache_hits_total")
    for sizes in memory.values():  # in the long run, 4 MiB is 260 bytes a request
        assert sizes[-1] - sizes[len(sizes) // 5] < 4
    assert eventually(lambda: parent.num_fds() <= descriptors + 1)

    # Every slot, and then every page, can still be had.
    assert eventually(lambda: most_at_once(server) == SLOTS)
    assert server.complete([5] * (CONTEXT - 1), max_tokens=1).usage.total_tokens == CONTEXT

    log = server.log.read_text()
    logged = re.findall(r"Request '(\d{1,5})' (\w+):", log)
    assert len(logged) == len(outcomes := dict(logged)) and "Traceback" not in log
    for name, ending in traffic.endings.items():
        assert ending == "abandoned" or outcomes.get(name) == (ending if ending in ("finished", "failed") else None)
