"""Prometheus metrics, under vLLM's names where it has them, since routers and dashboards assume those."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pronk_engine import Engine, FinishReason
from pronk_server.timings import Timings

# From 1 ms to 750 s.
_BUCKETS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5))


class Metrics:
    def __init__(self, model_name: str, engine: Engine) -> None:
        labels = {"model_name": model_name, "engine": "0"}
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine, labels))

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, labels, registry=registry, buckets=_BUCKETS).labels(**labels)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, labels, registry=registry).labels(**labels)

        self._ttft = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self._tokenize = histogram("pronk:request_tokenize_time_seconds", "From arrival to the engine's queue.")
        self._queue = histogram("vllm:request_queue_time_seconds", "From the queue to the start of the prefill.")
        self._prefill = histogram("vllm:request_prefill_time_seconds", "From the start of the prefill to its token.")
        self._deliver = histogram("pronk:request_deliver_time_seconds", "From the first token to its text.")
        self.inter_token = histogram("vllm:inter_token_latency_seconds", "Between the tokens of a choice.")
        self.decode = histogram("vllm:request_decode_time_seconds", "From the first token to the last.")
        self.end_to_end = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens read, cached ones included.")
        self.generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        finished = Counter("vllm:request_success", "Choices finished.", [*labels, "finished_reason"], registry=registry)
        self.finished = {reason: finished.labels(*labels.values(), reason) for reason in get_args(FinishReason)}
        refused = Counter("pronk:request_refused", "Requests shed under load.", [*labels, "code"], registry=registry)
        self.refused = {code: refused.labels(*labels.values(), code) for code in ("queue_full", "ttft_slo")}

    def observe_first_token(self, timings: Timings) -> None:
        self._ttft.observe(timings.ttft_ms / 1e3)
        self._tokenize.observe(timings.tokenize_ms / 1e3)
        self._queue.observe(timings.queue_ms / 1e3)
        self._prefill.observe(timings.prefill_ms / 1e3)
        self._deliver.observe(timings.deliver_ms / 1e3)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _EngineCollector(Collector):
    """Reads the engine's own counts at each scrape, so that they are current even when it is idle."""

    def __init__(self, engine: Engine, labels: dict[str, str]) -> None:
        self._engine = engine
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        stats, capacity = self._engine.stats, self._engine.capacity
        usage = stats.pages_in_use / capacity.pages
        cache = {"block_size": str(capacity.page_size), "num_gpu_blocks": str(capacity.pages)}
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield self._metric(gauge, "num_requests_running", "Choices being computed.", stats.running)
        yield self._metric(gauge, "num_requests_waiting", "Choices in the queue.", stats.waiting)
        yield self._metric(gauge, "kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", usage)
        yield self._metric(gauge, "gpu_cache_usage_perc", "The older name of kv_cache_usage_perc.", usage)
        yield self._metric(gauge, "cache_config_info", "The size and number of pages.", 1, **cache)
        yield self._metric(counter, "num_preemptions", "Choices sent back to the queue.", stats.preemptions)
        yield self._metric(counter, "prefix_cache_queries", "Tokens looked up.", stats.prefix_queries)
        yield self._metric(counter, "prefix_cache_hits", "Tokens found.", stats.prefix_hits)
        if not capacity.drafts:
            return
        yield self._metric(counter, "spec_decode_num_drafts", "Checks of a choice's drafts.", stats.draft_checks)
        yield self._metric(counter, "spec_decode_num_draft_tokens", "Drafts checked.", stats.draft_tokens)
        yield self._metric(counter, "spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens)
        name, labels = "vllm:spec_decode_num_accepted_tokens_per_pos", [*self._labels, "position"]
        by_position = counter(name, "Drafts accepted, by their place in the check.", labels=labels)
        for position, count in enumerate(stats.accepted_by_position or [0] * capacity.drafts):
            by_position.add_metric([*self._labels.values(), str(position)], count)
        yield by_position

    def _metric(
        self, kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, value: float, **extra: str
    ) -> Metric:
        labels = self._labels | extra
        metric = kind(f"vllm:{name}", meaning, labels=list(labels))
        metric.add_metric(list(labels.values()), value)
        return metric
