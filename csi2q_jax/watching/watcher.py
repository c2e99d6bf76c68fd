"""A verdict on each MAC address from the recent frames of all sources, in bounded memory."""

import dataclasses
import heapq
import itertools
import math
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.clock import is_unix_time
from csi2q_jax.errors import InputError
from csi2q_jax.inference.compatibility import CheckedPart, CompatibilityFilter
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.utils.mac_addresses import normalize_mac
from csi2q_jax.watching.address import Address, Contribution
from csi2q_jax.watching.evidence import EvidenceTester
from csi2q_jax.watching.fusion import combine_tests
from csi2q_jax.watching.scales import ClaimScale
from csi2q_jax.watching.tracker import (
    MAX_UNENROLLED_ADDRESSES,
    SourceCounts,
    SourceTracker,
    TestedObservation,
)
from csi2q_jax.watching.verdicts import IMPOSTOR, Verdict

DEFAULT_INTERVAL_SECONDS = 60
# A change to one of these is reported. The others come and go while a test is under way.
_REPORTED_REASONS = (
    *("unverifiable", "low_quality", "unsupported_frames"),
    *("not_enrolled", "recognized"),
)
# A weak transmitter alternates between these.
_ADJACENT_REASONS, _MIN_FRAMES_BETWEEN_ADJACENT_REASONS = {"unverifiable", "low_quality"}, 1000


@dataclasses.dataclass(slots=True)
class _Source:
    name: str
    is_live: bool
    checker: CompatibilityFilter
    tracker: SourceTracker
    scale: ClaimScale
    has_ended: bool = False
    arrival_time: float = 0
    results: list[TestedObservation] = dataclasses.field(default_factory=list)

    def test_parts(self, parts: Iterable[CheckedPart]) -> None:
        for part in parts:
            self.results += self.tracker.add_part(part, self.arrival_time)

    def end_stream(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.test_parts(self.checker.finish())
            self.tracker.require_addresses()


class Watcher:
    """Detects MAC spoofing: verifies that each enrolled address is used by its device's hardware.

    Args:
        model: The trained model, with the addresses of its devices.
        macs: Device names of additional addresses.
        every: Interval in seconds at which an unchanged verdict is repeated. With 0, every test of
            the default interval is reported.
        any_receiver: Accept frames that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.
        name: The name of the source that `update` assumes by default.

    Raises:
        InputError: `macs` names a device that is not enrolled.
    """

    def __init__(
        self,
        model: Fingerprinter,
        macs: Mapping[str, str] | None = None,
        *,
        every: float = DEFAULT_INTERVAL_SECONDS,
        any_receiver: bool = False,
        component_order: ComponentOrder = "unknown",
        name: str = "The capture",
    ) -> None:
        self._interval, self._default_source = every, name
        self._filter_options = any_receiver, component_order
        self._tester = EvidenceTester(model)
        self._sources: dict[str, _Source] = {}
        self._unenrolled: OrderedDict[str, Address] = OrderedDict()
        self.macs: dict[str, str] = {}
        for mac, device in {**model.card.macs, **(macs or {})}.items():
            if device not in model.devices:
                raise InputError(f"{mac} is assigned to {device}, which is not enrolled. Check it.")
            self.macs[normalize_mac(mac)] = device
        self.addresses = {mac: Address(mac, device) for mac, device in self.macs.items()}

    @property
    def source_counts(self) -> dict[str, SourceCounts]:
        """The numbers of frames of each source."""
        return {name: source.tracker.counts for name, source in self._sources.items()}

    @property
    def frame_count(self) -> int:
        """The number of frames of all sources."""
        return sum(counts.frame_count for counts in self.source_counts.values())

    @property
    def eviction_count(self) -> int:
        """The number of unenrolled addresses that were forgotten before their first verdict."""
        return sum(source.tracker.eviction_count for source in self._sources.values())

    def add_source(
        self, name: str, model: Fingerprinter | None = None, is_live: bool = False
    ) -> None:
        """Adds a receiver, whose evidence is fused with that of the others.

        Args:
            name: The name that `update` and the verdicts use.
            model: The receiver's own or adapted model. Its devices are matched by name, and its
                addresses are added to those that are not assigned yet.
            is_live: Whether frames arrive as they are received. Evidence is then aligned by its
                time of arrival, so that the receivers' clocks need not agree.

        Raises:
            InputError: A source has this name already.
        """
        if name in self._sources:
            raise InputError(f"The source {name} is given twice. Give each source once.")
        tester = EvidenceTester(model) if model else self._tester
        for mac, device in tester.model.card.macs.items():
            self.addresses.setdefault(mac, Address(mac, self.macs.setdefault(mac, device)))
        checker = CompatibilityFilter(tester.model.card, name, *self._filter_options)
        tracker = SourceTracker(name, tester, self.macs, self._interval or DEFAULT_INTERVAL_SECONDS)
        self._sources[name] = _Source(name, is_live, checker, tracker, tester.scale)

    def update(self, capture: Capture, source: str | None = None) -> list[Verdict]:
        """Processes the next frames. One source's verdicts do not depend on how it is divided.

        Args:
            capture: As for `add_frames`.
            source: As for `add_frames`.

        Returns:
            The result of `collect_verdicts`.
        """
        self.add_frames(capture, source)
        return self.collect_verdicts()

    def add_frames(self, capture: Capture, source: str | None = None) -> None:
        """Tests the next frames of one source. `collect_verdicts` then fuses the results.

        Args:
            capture: The frames received since the last call.
            source: Their source. A new name adds a source with the watcher's model.

        Raises:
            InputError: The frames are incompatible with the model, or carry no addresses.
        """
        if (name := source or self._default_source) not in self._sources:
            self.add_source(name)
        state = self._sources[name]
        state.has_ended, state.arrival_time = False, time.time()
        state.test_parts(state.checker.update(capture))

    def collect_verdicts(self) -> list[Verdict]:
        """Fuses the frames that were added since the last call, which should cover the same period.

        Returns:
            The verdicts that changed or are due to be repeated.
        """
        return self._report_due_verdicts(self._add_results(self._sources.values()))

    def end_source(self, name: str) -> list[Verdict]:
        """Ends the stream of one source.

        Args:
            name: The source.

        Returns:
            The verdicts on the frames that were still buffered.

        Raises:
            InputError: No frame carried an address, or the buffered frames are incompatible.
        """
        self._sources[name].end_stream()
        verdicts = self.collect_verdicts()
        # While other sources continue, `finish` can be weeks away.
        if not all(x.has_ended for x in self._sources.values()):
            verdicts += self._report_due_verdicts(self._add_final_results([self._sources[name]]))
        return verdicts

    def finish(self) -> list[Verdict]:
        """Ends all streams.

        Returns:
            A final verdict on each address that has sent frames since its last one.

        Raises:
            InputError: As for `end_source`.
        """
        for source in self._sources.values():
            source.end_stream()
        verdicts = self.collect_verdicts()
        # The next source's result could replace the evidence of a new alert.
        addresses = self._add_final_results(self._sources.values())
        final = self._report_due_verdicts(filter(_has_new_alert, addresses))
        final += [
            verdict
            for address in self._iter_addresses()
            if address.frame_count > (address.reported.frames if address.reported else 0)
            and (verdict := address.report_verdict())
        ]
        return verdicts + sorted(final, key=lambda x: x.time)

    def get_verdicts(self) -> list[Verdict]:
        """Lists the current state.

        Returns:
            The latest verdict on each address that has one.
        """
        return [*filter(None, map(Address.build_verdict, self._iter_addresses()))]

    def _add_results(self, sources: Iterable[_Source], is_final: bool = False) -> Iterator[Address]:
        """Yields the address of each result, before the next result is added."""
        add_contribution = Address.add_final_contribution if is_final else Address.add_contribution
        for source, (observation, tests) in _merge_results(sources):
            address = self.addresses.get(observation.mac) or self._get_unenrolled(observation.mac)
            counts = observation.window_length, observation.has_weak_frames
            evidence = combine_tests(address.device, *counts, *tests) if tests else None
            has_clock, arrival_time = is_unix_time(observation.time), observation.arrival_time
            wall_time = observation.time if has_clock else arrival_time
            common_time = arrival_time if source.is_live else wall_time if has_clock else math.nan
            fields = source.name, source.scale, observation, evidence, wall_time, common_time
            add_contribution(address, Contribution(*fields))
            yield address

    def _add_final_results(self, sources: Collection[_Source]) -> Iterator[Address]:
        for source in sources:
            source.results += source.tracker.test_remaining_frames()
        return self._add_results(sources, is_final=True)

    def _report_due_verdicts(self, addresses: Iterable[Address]) -> list[Verdict]:
        return [*filter(None, (x.report_verdict() for x in addresses if self._is_due(x)))]

    def _is_due(self, address: Address) -> bool:
        return _has_changed(address) or address.measure_time_since_report() >= self._interval

    def _iter_addresses(self) -> Iterator[Address]:
        yield from self.addresses.values()
        yield from self._unenrolled.values()

    def _get_unenrolled(self, mac: str) -> Address:
        address = self._unenrolled.pop(mac, None) or Address(mac, UNKNOWN)
        self._unenrolled[mac] = address
        if len(self._unenrolled) > MAX_UNENROLLED_ADDRESSES:
            self._unenrolled.popitem(last=False)
        return address


def _merge_results(sources: Iterable[_Source]) -> Iterator[tuple[_Source, TestedObservation]]:
    """Removes the sources' results, and orders them by time if their clocks are comparable."""
    sources = [x for x in sources if x.results]
    has_clock = all(not x.is_live and is_unix_time(x.results[0][0].time) for x in sources)
    streams = []
    for source in sources:
        results, source.results = source.results, []
        keys = (x.time if has_clock else i / len(results) for i, (x, _) in enumerate(results, 1))
        streams.append([*zip(keys, itertools.repeat(source), results)])
    return (item[1:] for item in heapq.merge(*streams, key=lambda item: item[0]))


def _has_new_alert(address: Address) -> bool:
    return address.assessment.verdict == IMPOSTOR and _has_changed(address)


def _has_changed(address: Address) -> bool:
    (verdict, reason, *_), reported = address.assessment, address.reported
    if reported is None:
        return verdict != UNKNOWN or reason in _REPORTED_REASONS
    if verdict != reported.verdict:
        return True
    if {reason, reported.reason} == _ADJACENT_REASONS:
        return address.frame_count - reported.frames >= _MIN_FRAMES_BETWEEN_ADJACENT_REASONS
    return reason != reported.reason and reason in _REPORTED_REASONS
