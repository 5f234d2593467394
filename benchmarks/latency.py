"""Start-up time, TTFT and time per token, through HTTP, on random token ids.

Usage: python benchmarks/latency.py MODEL [parts] [flags of pronk serve]

Only the parts that are named run. Naming none means
--prompts 1024 13312 --cached 13312 12288 --long 131072 13312 --batches 1 16 64
"""

import argparse
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median
from typing import Any, NamedTuple

from client import Stream, counters, send_together, serving

PARTS = {"prompts": [1024, 13_312], "cached": [13_312, 12_288], "long": [131_072, 13_312], "batches": [1, 16, 64]}
TOKENS = 384  # timed in each stream
STEADY_TOKENS = 500  # in each stream, while the GPU is watched
LONG_REPEATS = 2
RECORD = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}}}
ENDLESS = {"type": "array", "items": RECORD | {"required": ["name", "age"]}, "minItems": 1000}


class Ttft(NamedTuple):
    """Medians, in milliseconds."""

    measured: float
    links: float  # modelled, under --simulate-tp


class Benchmark:
    def __init__(self, url: str, repeats: int) -> None:
        self._url, self._repeats = url, repeats
        self._rng = random.Random(0)
        self._uncached: dict[int, Ttft] = {}
        self._complete([self._ids(1)], 1)  # a server's first request is slow

    def uncached(self, length: int, repeats: int | None = None) -> Ttft:
        """TTFT with no prefix hit. Each length is measured once."""
        if length not in self._uncached:
            self._uncached[length] = self._ttft([], length, repeats or self._repeats)
        return self._uncached[length]

    def cached(self, length: int, cached: int) -> None:
        """TTFT after a prefix hit, beside that of a prompt with as many tokens to compute."""
        base, prefix = self.uncached(length - cached), self._ids(cached)
        # Slot state is saved at a prompt's last page boundary that leaves a token to compute.
        self._complete([prefix + self._ids(1)], 1)
        hit = self._ttft(prefix, length, self._repeats)
        print(f"  {_ratio(hit, base)} the TTFT of {length - cached} tokens", flush=True)

    def long(self, length: int, base_length: int) -> None:
        """TTFT for each prompt token, beside that of a shorter prompt."""
        base = Ttft(*(ms / base_length for ms in self.uncached(base_length)))
        each = Ttft(*(ms / length for ms in self.uncached(length, min(self._repeats, LONG_REPEATS))))
        print(
            f"  {each.measured * 1e3:.2f} us a token (modelled links {each.links * 1e3:.2f}): {_ratio(each, base)} "
            f"the {base.measured * 1e3:.2f} us of {base_length} tokens",
            flush=True,
        )

    def decode(self, batch: int, context: int, temperature: float) -> None:
        """Time per token, and with drafts also per step. The colder that random weights draw, the fewer they accept."""
        before = counters(self._url)
        ms = self._token_ms(batch, context, temperature=temperature)
        counts = counters(self._url) - before
        line = f"batch {batch}, context {context}, temperature {temperature:g}: {ms:.2f} ms a token"
        if drafted := counts["vllm:spec_decode_num_draft_tokens_total"]:
            accepted = counts["vllm:spec_decode_num_accepted_tokens_total"]
            decoded = counts["vllm:generation_tokens_total"] - batch
            steps = decoded - accepted
            line += (
                f", {ms * decoded / steps:.2f} a step; {drafted / steps:.2f} drafts a step, "
                f"{accepted / drafted:.0%} of them accepted"
            )
        print(line, flush=True)

    def constrained(self, batch: int, context: int) -> None:
        """Time per token with and without a JSON schema on one request of the batch, in turns."""
        schema = {"type": "json_schema", "json_schema": {"schema": ENDLESS}}
        held = {"response_format": schema, "ignore_eos": False}
        pairs = [(self._token_ms(batch, context), self._token_ms(batch, context, held)) for _ in range(self._repeats)]
        (free, beside), ratios = map(median, zip(*pairs, strict=True)), [beside / free for free, beside in pairs]
        print(
            f"batch {batch}, context {context}: {free:.2f} ms a token, and {beside:.2f} with one constrained; "
            f"the pairs' median ratio is {median(ratios):.3f} (range {min(ratios):.3f}-{max(ratios):.3f})",
            flush=True,
        )

    def idle(self, batch: int, context: int) -> None:
        """The share of steady decode in which no kernel runs, by the driver's own count of whole percents."""
        query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
        with subprocess.Popen(query, stdout=subprocess.PIPE) as watcher, ThreadPoolExecutor(1) as pool:
            readings = pool.submit(lambda: [(time.perf_counter(), int(line)) for line in watcher.stdout])
            try:
                streams = self._complete([self._ids(context) for _ in range(batch)], STEADY_TOKENS)
            finally:
                watcher.terminate()
        # A reading covers up to the second before it.
        begin, end = max(s.arrivals[0] for s in streams) + 1, min(s.arrivals[-1] for s in streams)
        idle = [100 - busy for at, busy in readings.result() if begin <= at <= end]
        print(
            f"batch {batch}: the GPU idles {mean(idle):.1f}% (at most {max(idle)}%, in {len(idle)} readings)",
            flush=True,
        )

    def _token_ms(self, batch: int, context: int, first: dict[str, Any] | None = None, **sampling: float) -> float:
        prompts = [self._ids(context) for _ in range(batch)]
        streams = self._complete(prompts, TOKENS + 2 * batch + 8, first=first, **sampling)
        # Time only the steps in which the whole batch decodes: after the last prefill, before the first finish.
        begin, end = max(s.arrivals[4] for s in streams), min(s.arrivals[-1] for s in streams)
        windows = [[at for at in stream.arrivals if begin <= at <= end] for stream in streams]
        return median((window[-1] - window[0]) / (len(window) - 1) for window in windows) * 1e3

    def _ttft(self, prefix: list[int], length: int, repeats: int) -> Ttft:
        cached = len(prefix)
        streams = [self._complete([prefix + self._ids(length - cached)], 2, cached)[0] for _ in range(repeats)]
        times = [stream.ttft_ms for stream in streams]
        parts = {key: median(stream.timings[key] for stream in streams) for key in streams[0].timings}
        ttft = Ttft(median(times), parts.pop("modelled_link_ms", 0.0))
        print(
            f"TTFT, {length} tokens, {cached} cached: {ttft.measured:.1f} ms (first {times[0]:.1f}, "
            f"range {min(times):.1f}-{max(times):.1f}), modelled links {ttft.links:.1f} ms; "
            f"the server's {', '.join(f'{key} {ms:.2f}' for key, ms in parts.items())}",
            flush=True,
        )
        return ttft

    def _ids(self, count: int) -> list[int]:
        return self._rng.choices(range(32_000), k=count)

    def _complete(
        self,
        prompts: list[list[int]],
        max_tokens: int,
        cached: int = 0,
        first: dict[str, Any] | None = None,
        **more: float,
    ) -> list[Stream]:
        """`first` has further fields for the first request."""
        sampling = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 1.0, "top_p": 0.95} | more
        bodies = [{"prompt": prompt, **sampling} for prompt in prompts]
        bodies[0] |= first or {}
        streams = send_together(f"{self._url}/v1/completions", bodies)
        for stream in streams:
            assert len(stream.arrivals) == max_tokens
            found = stream.usage["prompt_tokens_details"]["cached_tokens"]
            assert found == cached, f"{found} tokens were cached, not {cached}"
        return streams


def _ratio(ttft: Ttft, base: Ttft) -> str:
    return f"{ttft.measured / base.measured:.2f} times ({sum(ttft) / sum(base):.2f} with modelled links)"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--prompts", type=int, nargs="+", metavar="LENGTH", help="TTFT with no prefix hit")
    parser.add_argument("--cached", type=int, nargs=2, metavar=("LENGTH", "CACHED"), help="TTFT, whole pages cached")
    parser.add_argument("--long", type=int, nargs=2, metavar=("LENGTH", "BASE"), help="TTFT for each prompt token")
    parser.add_argument("--batches", type=int, nargs="+", metavar="SIZE", help="time per generated token")
    parser.add_argument("--constrained", type=int, nargs="+", metavar="SIZE", help="the same, beside a JSON schema")
    parser.add_argument("--idle", type=int, nargs="+", metavar="SIZE", help="how much of decode the GPU idles for")
    parser.add_argument("--context", type=int, nargs="+", default=[2048], help="prompt lengths for those three")
    parser.add_argument("--temperatures", type=float, nargs="+", default=[1.0], help="for --batches")
    parser.add_argument(
        "--repeats", type=int, default=7, help=f"of each TTFT or pair; at most {LONG_REPEATS} for --long"
    )
    parser.add_argument("--port", default="8123")
    args, flags = parser.parse_known_args()
    parts = {name: sizes for name in (*PARTS, "constrained", "idle") if (sizes := getattr(args, name))} or PARTS
    url = f"http://127.0.0.1:{args.port}"

    with serving([sys.executable, "-m", "pronk_server", "serve", "--port", args.port, *flags], url) as seconds:
        print(f"ready in {seconds:.1f} s", flush=True)
        benchmark = Benchmark(url, args.repeats)
        for length in parts.get("prompts", []):
            benchmark.uncached(length)
        if "cached" in parts:
            benchmark.cached(*parts["cached"])
        if "long" in parts:
            benchmark.long(*parts["long"])
        for context in args.context:
            for batch in parts.get("batches", []):
                for temperature in args.temperatures:
                    benchmark.decode(batch, context, temperature)
            for batch in parts.get("constrained", []):
                benchmark.constrained(batch, context)
            for batch in parts.get("idle", []):
                benchmark.idle(batch, context)


if __name__ == "__main__":
    main()
