"""Prometheus metrics. Label values come from the model and the command line, never from frames."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from wsgiref.simple_server import WSGIServer

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.watching.health import OutputHealth, SourceHealth
from csi2q_jax.watching.udp import DROPPED, MALFORMED
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict
from csi2q_jax.watching.watcher import Watcher

_log = logging.getLogger(__name__)
_VERDICTS = (GENUINE, IMPOSTOR, UNKNOWN)
_BIND_RETRY_SECONDS = 5

type _Samples = Iterable[tuple[Sequence[str], float]]


class WatchMetrics(Collector):
    """Computes a watch's metrics at each scrape. Every counter exists from the start, at zero.

    Args:
        watcher: Gives the devices, their restored verdicts, and the counts of frames.
        sources: The health of each source.
        outputs: The health of each optional output.
        get_drift: Returns the drift of each device that has a baseline.
    """

    def __init__(
        self,
        watcher: Watcher,
        sources: Sequence[SourceHealth],
        outputs: Sequence[OutputHealth],
        get_drift: Callable[[], Mapping[str, float]],
    ) -> None:
        self._watcher, self._get_drift = watcher, get_drift
        self._sources, self._outputs = sources, outputs
        # No key is added later, so the server's threads can iterate without a lock.
        devices = sorted(set(watcher.macs.values()))
        self._verdict_counts = {(x, verdict): 0 for x in devices for verdict in _VERDICTS}
        self._verdict_counts[UNKNOWN, UNKNOWN] = 0
        self._alert_counts = dict.fromkeys(devices, 0)
        self._alert_times = dict.fromkeys(devices, 0.0)
        self._latest_verdicts = dict.fromkeys(watcher.macs, UNKNOWN) | {
            x.mac: x.verdict for x in watcher.get_verdicts() if x.mac in watcher.macs
        }

    def record_verdict(self, verdict: Verdict, is_new_alert: bool) -> None:
        """Counts a `verdict` that has been printed."""
        self._verdict_counts[verdict.device, verdict.verdict] += 1
        if verdict.mac in self._latest_verdicts:
            self._latest_verdicts[verdict.mac] = verdict.verdict
        if is_new_alert:
            self._alert_counts[verdict.device] += 1
        if verdict.verdict == IMPOSTOR:
            self._alert_times[verdict.device] = time.time()

    def collect(self) -> Iterator[Metric]:
        """Yields the current values."""
        yield from self._collect_source_metrics()
        yield from self._collect_device_metrics()
        yield _build_metric(
            "output_up",
            "Whether the output's latest operation succeeded.",
            ["output"],
            (([output.name], output.is_up) for output in self._outputs),
        )
        yield _build_metric(
            "evicted_addresses_total",
            "Unenrolled addresses that were evicted before their first verdict.",
            [],
            [([], self._watcher.eviction_count)],
        )

    def _collect_source_metrics(self) -> Iterator[Metric]:
        sources, now = self._sources, time.monotonic()
        yield _build_metric(
            "frames_total",
            "Frames that were decoded.",
            ["source"],
            (([x.name], x.frame_count) for x in sources),
        )
        yield _build_metric(
            "skipped_frames_total",
            "Frames and datagrams that gave no evidence.",
            ["source", "reason"],
            (([x.name, key], n) for x in sources for key, n in self._count_skipped(x).items()),
        )
        yield _build_metric(
            "source_last_frame_age_seconds",
            "Time since the source's last frame, or since the start if it has given none.",
            ["source"],
            (([x.name], max(now - x.last_frame_time, 0)) for x in sources),
        )
        yield _build_metric(
            "source_up",
            "Whether the source is being read. It is 0 after the source has ended or failed.",
            ["source"],
            (([x.name], x.is_up) for x in sources),
        )

    def _collect_device_metrics(self) -> Iterator[Metric]:
        macs = self._watcher.macs
        address_counts = Counter((macs[mac], x) for mac, x in self._latest_verdicts.items())
        yield _build_metric(
            "verdicts_total",
            "Verdicts that were printed, by claimed device.",
            ["device", "verdict"],
            self._verdict_counts.items(),
        )
        yield _build_metric(
            "addresses",
            "Enrolled MAC addresses, by their latest verdict.",
            ["device", "verdict"],
            ((key, address_counts[key]) for key in self._verdict_counts if key[0] != UNKNOWN),
        )
        for name, description, values in (
            ("alerts_total", "Changes of a verdict to impostor.", self._alert_counts),
            (
                "last_impostor_timestamp_seconds",
                "Unix time at which the latest impostor verdict was printed, or 0.",
                self._alert_times,
            ),
            (
                "drift_ratio",
                "Fraction of the way from the device's baseline score to its threshold.",
                self._get_drift(),
            ),
        ):
            samples = (([device], value) for device, value in values.items())
            yield _build_metric(name, description, ["device"], samples)

    def _count_skipped(self, source: SourceHealth) -> dict[str, int]:
        skipped, counts = dict(source.skipped), self._watcher.source_counts[source.name]
        return {
            "malformed": skipped.pop(MALFORMED, 0),
            "dropped": skipped.pop(DROPPED, 0),
            "invalid": sum(skipped.values()),
            "unaddressed": counts.unaddressed_count,
            "unsupported": counts.unsupported_count,
            "unusable": counts.unusable_count,
        }


def _build_metric(name: str, description: str, labels: list[str], samples: _Samples) -> Metric:
    family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = family(f"csi2q_{name}", description, labels=labels)
    for values, value in samples:
        metric.add_metric([*map(escape_control_characters, values)], value)
    return metric


class MetricsServer:
    """Serves metrics over HTTP from a thread, as soon as its port is free.

    Args:
        metrics: What to serve, beside the memory and CPU time of the process.
        address: The local address to bind.
        port: The TCP port.
    """

    def __init__(self, metrics: Collector, address: str, port: int) -> None:
        self._address, self._port, self._health = address, port, OutputHealth("metrics")
        self._registry = CollectorRegistry()
        self._registry.register(metrics)
        ProcessCollector(registry=self._registry)
        self._server: WSGIServer | None = None
        self._next_attempt_time = 0.0

    def bind_port(self) -> None:
        """Starts the server, unless it is running or the last attempt was under 5 seconds ago."""
        if self._server or time.monotonic() < self._next_attempt_time:
            return
        self._next_attempt_time = time.monotonic() + _BIND_RETRY_SECONDS
        try:
            self._server, _ = start_http_server(self._port, self._address, self._registry)
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "the address is invalid"
            self._health.record_failure(
                f"--metrics-port {self._port}: cannot listen on {self._address}: {cause}. "
                "Watching continues, and metrics are served once the port can be bound."
            )
        else:
            self._server.handle_error = _log_request_error  # type: ignore[method-assign]
            self._health.record_success()

    def close(self) -> None:
        """Stops the server."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()


def _log_request_error(request: object, client_address: object) -> None:
    """By default, a client that resets its connection causes a traceback on standard error."""
    _log.debug("A metrics request from %s failed: %s", client_address, sys.exception())
