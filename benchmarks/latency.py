"""Start-up time, TTFT and time per token, through HTTP, on random token ids.

Usage: python benchmarks/latency.py MODEL [flags of pronk serve]
"""

import argparse
import random
import sys
from statistics import median

from client import Stream, send_together, serving

TOKENS = 128  # timed in each stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--prompts", type=int, nargs="*", default=[1024, 13_312], help="lengths for TTFT")
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 16, 64], help="sizes for time per token")
    parser.add_argument("--context", type=int, default=2048, help="prompt length for time per token")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--port", default="8123")
    args, flags = parser.parse_known_args()
    url, rng = f"http://127.0.0.1:{args.port}", random.Random(0)

    def complete(batch: int, length: int, max_tokens: int) -> list[Stream]:
        sampling = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95}
        bodies = [{"prompt": rng.choices(range(32_000), k=length), **sampling} for _ in range(batch)]
        streams = send_together(f"{url}/v1/completions", bodies)
        assert all(len(stream.arrivals) == max_tokens for stream in streams)
        assert not any(stream.usage["prompt_tokens_details"]["cached_tokens"] for stream in streams)
        return streams

    with serving([sys.executable, "-m", "pronk_server", "serve", "--port", args.port, *flags], url) as seconds:
        print(f"ready in {seconds:.1f} s", flush=True)
        complete(1, 1, 1)  # the HTTP client's first request is slow
        for length in args.prompts:
            streams = [complete(1, length, 2)[0] for _ in range(args.repeats)]
            times = [stream.ttft_ms for stream in streams]
            parts = ", ".join(f"{key} {median(s.timings[key] for s in streams):.1f}" for key in streams[0].timings)
            spread = f"first {times[0]:.1f}, range {min(times):.1f}-{max(times):.1f}"
            print(f"TTFT, {length} tokens: {median(times):.1f} ms ({spread}); the server's {parts}", flush=True)
        for batch in args.batches:
            streams = complete(batch, args.context, TOKENS + 2 * batch + 8)
            # Time only the steps in which the whole batch decodes: after the last prefill, before the first finish.
            begin, end = max(s.arrivals[4] for s in streams), min(s.arrivals[-1] for s in streams)
            windows = [[at for at in stream.arrivals if begin <= at <= end] for stream in streams]
            step = median((window[-1] - window[0]) / (len(window) - 1) for window in windows)
            print(f"batch {batch}, context {args.context}: {step * 1e3:.2f} ms a token", flush=True)


if __name__ == "__main__":
    main()
