"""The loop of `csi2q watch`: passes the frames of all sources to a watcher, and its verdicts on."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import ModelCard, require_compatible
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.utils.system_errors import format_error
from csi2q_jax.watching.buffers import Batch
from csi2q_jax.watching.drift import DriftMonitor, compute_template_ids
from csi2q_jax.watching.health import SourceHealth
from csi2q_jax.watching.multiplexing import Event, Multiplexer, SourceEnd
from csi2q_jax.watching.outputs import OutputOptions, Outputs
from csi2q_jax.watching.tracker import MAX_UNENROLLED_ADDRESSES
from csi2q_jax.watching.udp import MALFORMED, UDP_PREFIX
from csi2q_jax.watching.watcher import Watcher

_log = logging.getLogger(__name__)
_OTHER_RECEIVER = "from another kind of receiver"
# Enough for the frames that were queued, being decoded or buffered when the stop was requested.
_DRAIN_POLL_COUNT = 3


@dataclasses.dataclass(frozen=True)
class ServiceOptions:
    """The settings of a watch.

    Attributes:
        every: See `Watcher`.
        any_receiver: See `Watcher`.
        component_order: See `Watcher`.
        silence_timeout: The seconds without a frame after which a live source is reported.
        model_path: The path of the default model, for messages.
        outputs: The outputs beside standard output.
    """

    every: float = 60
    any_receiver: bool = False
    component_order: ComponentOrder = "unknown"
    silence_timeout: float = 60
    model_path: str = "MODEL"
    outputs: OutputOptions = dataclasses.field(default_factory=OutputOptions)


class Service:
    """One run of a watch. The failure of a source ends that source only.

    Args:
        multiplexer: Reads the sources.
        model: The default model.
        source_models: The models of the sources that have their own, by source name.
        macs: Device names of additional addresses.
        print_lines: Writes lines to standard output, and flushes it.
        options: The settings.

    Raises:
        InputError: As for `Watcher` and `Outputs`.
    """

    def __init__(
        self,
        multiplexer: Multiplexer,
        model: Fingerprinter,
        source_models: Mapping[str, Fingerprinter],
        macs: Mapping[str, str],
        print_lines: Callable[[Sequence[str]], None],
        options: ServiceOptions,
    ) -> None:
        self._multiplexer, self._options = multiplexer, options
        self.watcher = Watcher(
            model,
            macs,
            every=options.every,
            any_receiver=options.any_receiver,
            component_order=options.component_order,
        )
        self._sources: dict[str, SourceHealth] = {}
        self._cards: dict[str, ModelCard] = {}
        for name, is_live, _ in multiplexer.sources:
            self.watcher.add_source(name, source_models.get(name), is_live)
            self._sources[name] = SourceHealth(name, is_live, time.monotonic())
            self._cards[name] = source_models.get(name, model).card
        directory = options.outputs.state_directory
        monitor = DriftMonitor(
            compute_template_ids(model, *source_models.values()),
            options.model_path,
            str(directory or "DIRECTORY"),
        )
        sources = list(self._sources.values())
        self._outputs = Outputs(self.watcher, monitor, sources, print_lines, options.outputs)
        self._has_failed_source = False

    @property
    def has_reported_impostor(self) -> bool:
        """Whether a verdict of this run was "impostor"."""
        return self._outputs.has_reported_impostor

    @property
    def has_failed(self) -> bool:
        """Whether an error has ended a source, or a requested file is still unwritten."""
        return self._has_failed_source or self._outputs.has_unwritten_files

    def watch_sources(self, should_stop: Callable[[], bool]) -> None:
        """Processes frames until all sources have ended, and then publishes the final verdicts.

        Args:
            should_stop: Is called after each batch, and every 50 ms while idle.

        Raises:
            OSError: Standard output cannot be written.
        """
        with self._outputs:
            while self._multiplexer.has_open_sources and not should_stop():
                self._process_events(self._multiplexer.poll_events())
                self._outputs.run_periodic_tasks()
            self._drain_live_sources()
            for source in self._sources.values():
                self._end_source(source)
            self._outputs.publish_verdicts(self.watcher.finish())

    def iter_summary_lines(self) -> Iterator[str]:
        """Yields a line for each reason for which frames or addresses got no verdict."""
        for name, source in self._sources.items():
            skipped, counts = source.skipped.copy(), self.watcher.source_counts[name]
            skipped["no transmitter address"] = counts.unaddressed_count
            skipped["another band or bandwidth"] = counts.unsupported_count
            # The first one has had its own line.
            if skipped[MALFORMED] == 1:
                del skipped[MALFORMED]
            origin = f" of {name}" if len(self._sources) > 1 else ""
            for reason, count in (+skipped).most_common():
                yield f"Skipped {count:,} frames{origin}: {reason}."
        if eviction_count := self.watcher.eviction_count:
            yield (
                f"{eviction_count:,} times, an unenrolled address was evicted before its verdict: "
                f"only the latest {MAX_UNENROLLED_ADDRESSES:,} of them are kept."
            )

    def _drain_live_sources(self) -> None:
        """Unlike a file's, their frames cannot be read again."""
        for source in self._sources.values():
            if not source.is_live:
                self._multiplexer.close_source(source.name)
        for _ in range(_DRAIN_POLL_COUNT):
            if self._multiplexer.has_open_sources:
                self._process_events(self._multiplexer.poll_events())

    def _process_events(self, events: Sequence[Event]) -> None:
        # Processing can take seconds, during which the frames of other sources are queued unseen.
        now = time.monotonic()
        for name, item in events:
            source = self._sources[name]
            if isinstance(item, SourceEnd):
                self._end_source(source, item.error)
                self._report_end(source, item.error)
            else:
                self._process_batch(source, item, now)
        self._outputs.publish_verdicts(self.watcher.collect_verdicts())
        for source in self._sources.values():
            source.report_silence(now, self._options.silence_timeout)

    def _process_batch(self, source: SourceHealth, batch: Batch, now: float) -> None:
        source.record_skipped(batch.skipped)
        if not batch.part or self._skip_foreign_datagrams(source, batch.part):
            return
        source.record_frames(len(batch.part), now)
        self._outputs.add_frames(batch.part, source.name)
        try:
            self.watcher.add_frames(batch.part, source.name)
        except InputError as error:
            self._end_source(source, error)

    def _skip_foreign_datagrams(self, source: SourceHealth, part: Capture) -> bool:
        """A file from another receiver is an error, but one datagram must not end a source."""
        if not source.name.startswith(UDP_PREFIX) or self._options.any_receiver:
            return False
        try:
            require_compatible(self._cards[source.name], part, f"{source.name}: a skipped datagram")
        except InputError as error:
            if not source.skipped[_OTHER_RECEIVER]:
                _log.warning("%s", error)
            source.record_skipped({_OTHER_RECEIVER: len(part)})
            return True
        return False

    def _end_source(self, source: SourceHealth, error: Exception | None = None) -> None:
        if not source.is_up:
            return
        source.is_up = False
        self._multiplexer.close_source(source.name)
        # After a corrupt record too, the earlier frames get their verdicts.
        try:
            self._outputs.publish_verdicts(self.watcher.end_source(source.name))
        except InputError as end_error:
            error = error or end_error
        if isinstance(error, OSError) and not error.filename:
            error = InputError(f"{source.name}: it could not be read: {error.strerror}.")
        if error:
            if (message := format_error(error)) is None:
                raise error
            self._has_failed_source = True
            _log.error("%s", message)

    def _report_end(self, source: SourceHealth, error: Exception | None) -> None:
        if source.is_live and not error and self._multiplexer.has_open_sources:
            _log.warning("%s has ended. The other sources are still watched.", source.name)
