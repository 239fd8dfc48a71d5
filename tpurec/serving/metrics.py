"""A server's Prometheus metrics."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tpurec.serving.requests import Request
from tpurec.training.notes import escaped

Counts = Mapping[str, Mapping[str, tuple[int, int]]]
"""By version and sparse column, the values scored and those unseen."""

_SECONDS = [step * 10**power / 1e4 for power in range(1, 5) for step in (1, 2, 3, 5, 7)]
_SIZES = [2**power for power in range(15)]


class Metrics:
    """The metrics of one server, in a registry of their own. No label holds a client's text."""

    def __init__(self, counts: Callable[[], Counts]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Columns(counts))
        counter = functools.partial(Counter, namespace="tpurec", registry=registry)
        gauge = functools.partial(Gauge, namespace="tpurec", registry=registry)
        histogram = functools.partial(Histogram, namespace="tpurec", registry=registry)
        self.queue_requests = gauge("queue_requests", "Requests that wait for a batch.")
        self.queue_rows = gauge("queue_rows", "Rows that wait for a batch.")
        self.loads = counter("model_loads", "Versions that were tried.", ["outcome"])
        requests = counter("requests", "Inference requests, by HTTP status.", ["protocol", "code"])
        seconds = histogram(
            "request_seconds", "Latency of requests that succeed.", ["protocol"], buckets=_SECONDS
        )
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)
        self._waited = histogram("queue_seconds", "A batch's longest wait.", buckets=_SECONDS)
        self._scored = histogram("batch_seconds", "Time to score a batch.", buckets=_SECONDS)
        self._batch_rows = histogram("batch_rows", "Rows in a batch.", buckets=_SIZES)
        self._batch_requests = histogram("batch_requests", "Requests in a batch.", buckets=_SIZES)

    def count_request(self, protocol: str, status: int, seconds: float = 0) -> None:
        self._requests(protocol, int(status)).inc()
        if status == 200:  # quick refusals would make an overloaded server look fast
            self._seconds(protocol).observe(seconds)

    def count_batch(self, requests: Sequence[Request], waited: float, scored: float) -> None:
        self._waited.observe(waited)
        self._scored.observe(scored)
        self._batch_requests.observe(len(requests))
        self._batch_rows.observe(sum(request.rows for request in requests))


class _Columns(Collector):
    """The served version and its counts, which are read when they are asked for."""

    def __init__(self, counts: Callable[[], Counts]) -> None:
        self._counts = counts

    def collect(self) -> Iterator[Metric]:
        labels = ["version", "column"]
        served = GaugeMetricFamily("tpurec_model_info", "The served version.", labels=labels[:1])
        values = CounterMetricFamily("tpurec_values", "Sparse values scored.", labels=labels)
        unseen = CounterMetricFamily("tpurec_unseen_values", "Those unseen.", labels=labels)
        share = GaugeMetricFamily("tpurec_unseen_ratio", "Their share.", labels=labels)
        for version, columns in self._counts().items():
            served.add_metric([version], 1)
            for column, (total, new) in columns.items():
                own = [version, escaped(column)]
                values.add_metric(own, total)
                unseen.add_metric(own, new)
                share.add_metric(own, new / max(total, 1))
        yield from (served, values, unseen, share)
