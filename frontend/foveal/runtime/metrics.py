"""What `/metrics` reports. Where vLLM has the same series, the name after the prefix is vLLM's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeVar, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from foveal.runtime.trace import Stage
from foveal_shared.messages import Direction, EntryKind, Fault

M = TypeVar("M", Counter, Gauge, Histogram)

# From a cached prompt on a GPU to a long clip on a CPU.
_SECONDS = (*(round(step * 10.0**power, 5) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)), 1000)


@dataclass
class CacheUse:
    """A cache's size and its counts of look-ups, which its owner updates."""

    capacity: Callable[[], float]  # in bytes
    held: Callable[[], float]
    queries: int = 0
    hits: int = 0

    def count(self, hits: int, queries: int = 1) -> None:
        self.hits += hits
        self.queries += queries


class Metrics(Collector):
    """Every series but `requests` exists from the start, so that Prometheus sees its first increase."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(self)
        self.caches: dict[str, CacheUse] = {}
        make, traffic = self._make, {"kind": get_args(EntryKind), "direction": get_args(Direction)}

        self.requests = make(Counter, "requests", "Requests that have ended.", route=(), status=())
        self.first_token = make(
            Histogram, "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.inter_token = make(Histogram, "inter_token_latency_seconds", "Between two tokens of a choice.")
        self.end_to_end = make(Histogram, "e2e_request_latency_seconds", "Whole requests that got an answer.")
        self.stages = make(Histogram, "stage_seconds", "A request's time in a stage.", stage=get_args(Stage))
        self.prompt_tokens = make(Counter, "prompt_tokens", "Tokens of the prompts that have run.")
        self.generation_tokens = make(Counter, "generation_tokens", "Tokens of answers.")
        self.drafts = make(Counter, "spec_decode_num_draft_tokens", "Drafts that were checked.")
        self.accepted_drafts = make(Counter, "spec_decode_num_accepted_tokens", "Those that were right.")

        self.queued_choices = make(Gauge, "queued_choices", "Open choices, of --max-num-queued-reqs.")
        self.queued_bytes = make(Gauge, "queued_bytes", "What open requests hold, of --max-queued-mb.")
        self.running = make(Gauge, "num_requests_running", "Choices that have a slot in an engine.")
        self.waiting = make(Gauge, "num_requests_waiting", "Choices that wait for a slot, or for an engine.")
        self.kv_usage = make(Gauge, "kv_cache_usage_perc", "The share of the KV cache that choices hold.")
        self.preemptions = make(Counter, "num_preemptions", "Times that a choice gave up its KV blocks.")

        self.live_connections = make(Gauge, "live_connections", "Open connections to /v1/realtime.")
        outcomes = "read", "unchanged", "dropped"
        self.live_frames = make(
            Counter, "live_frames", "Their frames, by what became of them.", outcome=outcomes
        )

        self.serving = make(Gauge, "engines_serving", "Local engines or remote workers that can serve now.")
        self.engine_restarts = make(Counter, "engine_restarts", "Engines that replaced a lost one.")
        self.interruptions = make(Counter, "interruptions", "Times that a request lost its engine or worker.")
        self.quarantines = make(Counter, "quarantines", "Requests that were failed for killing engines.")

        self.store_entries = make(
            Counter, "store_entries", "Entries read from the store, or written.", **traffic
        )
        self.store_bytes = make(Counter, "store_bytes", "The bytes of those entries.", **traffic)
        self.store_faults = make(Counter, "store_faults", "What went wrong there.", fault=get_args(Fault))

    def collect(self) -> Iterable[Metric]:
        """Report the series of the caches."""
        queries = CounterMetricFamily("foveal_cache_queries", "Look-ups in a cache.", labels=["cache"])
        hits = CounterMetricFamily("foveal_cache_hits", "Those that spared work.", labels=["cache"])
        held = GaugeMetricFamily("foveal_cache_bytes", "What a cache holds.", labels=["cache"])
        capacity = GaugeMetricFamily("foveal_cache_capacity_bytes", "What it may hold.", labels=["cache"])
        for name, use in self.caches.items():
            queries.add_metric([name], use.queries)
            hits.add_metric([name], use.hits)
            held.add_metric([name], use.held())
            capacity.add_metric([name], use.capacity())
        return queries, hits, held, capacity

    def _make(self, kind: type[M], name: str, meaning: str, /, **labels: tuple[str, ...]) -> M:
        more: dict[str, Any] = {"buckets": _SECONDS} if kind is Histogram else {}
        metric = kind(name, meaning, list(labels), namespace="foveal", registry=self.registry, **more)
        for values in filter(None, product(*labels.values())):
            metric.labels(*values)
        return metric
