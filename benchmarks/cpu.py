"""Pronk beside `transformers serve` with continuous batching, on the CPU in float32: concurrent greedy chats.

Usage: python benchmarks/cpu.py [more flags for transformers serve]
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from client import Stream, send_together, serving

TOPICS = (
    "rivers volcanoes bridges clocks bees glaciers libraries trains deserts telescopes bread maps tides forests "
    "music chess"
)
TASKS = (
    "Write a long essay on the history of {}.",
    "Explain to a child, at length and with examples, everything that matters about {}.",
    "List twenty surprising facts about {}, and say why each is true.",
    "Tell a long story in which {} change the life of a small town.",
    "Write a detailed lesson plan about {} for a class of twelve-year-olds.",
    "Describe in depth how {} may look in a hundred years.",
)


def measure(commands: list[list[str]], args: argparse.Namespace) -> list[list[list[Stream]]]:
    """Each server's rounds of concurrent requests, but for a first that warms it up.

    The servers take turns, so that a change in the machine's speed falls on both.
    """
    options = {"model": args.model, "temperature": 0, "max_tokens": args.max_tokens}
    rounds: dict[str, list[list[Stream]]] = {}
    with ExitStack() as stack:
        for port, (program, *flags) in enumerate(commands, args.port):
            flags += [args.model, "--device", "cpu", "--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
            url = f"http://127.0.0.1:{port}"
            stack.enter_context(serving([str(Path(sys.executable).with_name(program)), *flags], url))
            rounds[url] = []
        for task in TASKS:
            bodies = [{"messages": [{"role": "user", "content": task.format(t)}], **options} for t in TOPICS.split()]
            for url, done in rounds.items():
                done.append(send_together(f"{url}/v1/chat/completions", bodies))
    return [done[1:] for done in rounds.values()]


def tokens_per_second(streams: list[Stream]) -> float:
    seconds = max(stream.arrivals[-1] for stream in streams) - min(stream.sent for stream in streams)
    return sum(stream.usage["completion_tokens"] for stream in streams) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--port", type=int, default=8123, help="and the next one")
    args, peer_flags = parser.parse_known_args()
    commands = [["pronk", "serve"], ["transformers", "serve", "--continuous-batching", *peer_flags]]
    results = measure(commands, args)
    for (name, *_), rounds in zip(commands, results, strict=True):
        speeds = [tokens_per_second(streams) for streams in rounds]
        ttfts = [stream.ttft_ms for streams in rounds for stream in streams]
        print(
            f"{name}: {median(speeds):.0f} tokens/s ({min(speeds):.0f}-{max(speeds):.0f}), "
            f"TTFT median {median(ttfts):.0f} ms, worst {max(ttfts):.0f} ms"
        )
    ours, theirs = ([stream.text for streams in rounds for stream in streams] for rounds in results)
    print(f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)} replies are the same text")


if __name__ == "__main__":
    main()
