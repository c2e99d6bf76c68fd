"""The frames of one source, grouped by address, and the schedule on which they are tested."""

import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax.errors import InputError
from csi2q_jax.inference.compatibility import CheckedPart
from csi2q_jax.openset.sequential import (
    MAX_WINDOW_LENGTH,
    MIN_FRAMES_TO_CONFIRM,
    MIXTURE_WINDOW_LENGTH,
    SUSPECT_COUNT,
)
from csi2q_jax.watching.evidence import NO_CLAIM, ClaimTest, EvidenceTester
from csi2q_jax.watching.windows import (
    NO_FRAME,
    BlockWindow,
    FrameInfo,
    Rows,
    SlidingWindow,
    Span,
    collect_rows,
)

# Enrolled addresses are stored separately, so a flood of other addresses cannot evict them.
MAX_UNENROLLED_ADDRESSES = 4096
# An enrolled address is tested after every STRIDE usable frames.
STRIDE = 8
# In a longer stream a marginal rejection must persist anyway, so fewer tests hardly delay an alert.
LONG_STREAM_FRAMES, LONG_STRIDE = 3200, 32
# Each test of an unenrolled address is another chance of a false acceptance, so there are few.
_UNENROLLED_TEST_COUNTS = (STRIDE, MIN_FRAMES_TO_CONFIRM, MAX_WINDOW_LENGTH)
# This many consecutive frames that cannot be tested withdraw a genuine verdict.
MAX_UNTESTED_FRAMES = MIXTURE_WINDOW_LENGTH
# So do this many weak frames among as many recent ones, which could be a noisy impostor's.
_MAX_WEAK_FRAMES, _WEAK_BITS_MASK = SUSPECT_COUNT, (1 << MAX_UNTESTED_FRAMES) - 1
_MAX_FRAMES_WITHOUT_ADDRESS = 1000
_MAX_BATCH_FRAMES = 8192


@dataclasses.dataclass
class SourceCounts:
    """The numbers of frames of one source.

    Attributes:
        frame_count: All that the reader returned.
        unaddressed_count: Those without a transmitter address.
        unsupported_count: Those of another band or bandwidth than the training frames.
        unusable_count: Those that are noise, or unlike any training frame.
    """

    frame_count: int = 0
    unaddressed_count: int = 0
    unsupported_count: int = 0
    unusable_count: int = 0


class Observation(NamedTuple):
    """The window of one address at one source, at the time of a test.

    Attributes:
        mac: The address.
        time: Time of its latest frame.
        start_time: Time of the window's first frame.
        new_frame_count: Number of its frames since the previous observation.
        new_usable_count: Number of those that are usable.
        window_length: Number of frames in the window. With 0, there is no test.
        first_frame: Index in the stream of the window's first frame.
        last_frame: Index of the latest frame.
        frequency_mhz: The latest frame's center frequency, or NaN.
        has_weak_frames: Whether enough recent frames to hide an impostor were too weak to test.
        is_supported: Whether the latest frame has a band and a bandwidth of the training frames.
        arrival_time: The Unix time at which the latest frame was processed.
    """

    mac: str
    time: float
    start_time: float
    new_frame_count: int
    new_usable_count: int
    window_length: int
    first_frame: int
    last_frame: int
    frequency_mhz: float
    has_weak_frames: bool
    is_supported: bool
    arrival_time: float


type TestedObservation = tuple[Observation, tuple[ClaimTest, ...]]


@dataclasses.dataclass(slots=True)
class _Track:
    mac: str
    claimed_class: int
    window: SlidingWindow | BlockWindow
    latest_frame: FrameInfo = NO_FRAME
    new_frame_count: int = 0
    usable_count: int = 0
    tested_usable_count: int = 0
    untested_run_length: int = 0
    weak_bits: int = 0  # one for each recent supported frame
    last_test_time: float | None = None

    @property
    def has_weak_frames(self) -> bool:
        return self.weak_bits.bit_count() >= _MAX_WEAK_FRAMES


class _Request(NamedTuple):
    """A snapshot of an address, which is tested later in a batch."""

    observation: Observation
    claimed_class: int
    snapshot: Span | np.ndarray | None


class SourceTracker:
    """Tests the recent frames of each address of one source, in bounded memory.

    Args:
        name: The source's name, for error messages.
        tester: Applies the source's model.
        macs: The device of each enrolled address. The frames of a device that the model lacks are
            ignored.
        interval: Seconds after which an active address is tested again.
    """

    def __init__(
        self, name: str, tester: EvidenceTester, macs: Mapping[str, str], interval: float
    ) -> None:
        self._name, self._tester, self._macs = name, tester, macs
        self._interval = interval
        self._classes = {device: index for index, device in enumerate(tester.model.devices)}
        self._enrolled: dict[str, _Track] = {}
        self._unenrolled: OrderedDict[str, _Track] = OrderedDict()
        self._rows: Rows = np.zeros((0, 0))
        self.counts = SourceCounts()
        self.eviction_count = 0  # of addresses that had no test yet

    def add_part(self, part: CheckedPart, arrival_time: float) -> list[TestedObservation]:
        """Processes the next frames.

        Args:
            part: Frames that passed the compatibility checks.
            arrival_time: The Unix time at which they are processed.

        Returns:
            The tests that became due, which do not depend on how the stream is divided.

        Raises:
            InputError: The first 1,000 frames carry no address.
        """
        capture, is_supported = part
        indices, offset = np.flatnonzero(capture.mac != ""), self.counts.frame_count
        self.counts.unsupported_count += int((~is_supported[indices]).sum())
        self.counts.frame_count += len(capture)
        self.counts.unaddressed_count += len(capture) - len(indices)
        if self.counts.frame_count >= _MAX_FRAMES_WITHOUT_ADDRESS:
            self.require_addresses()
        results = []
        for start in range(0, len(indices), _MAX_BATCH_FRAMES):
            batch = indices[start : start + _MAX_BATCH_FRAMES]
            macs = capture.mac[batch].tolist()
            tracks = {
                x: self._get_enrolled_track(x) for x in dict.fromkeys(macs) if x in self._macs
            }
            classes = {mac: track.claimed_class for mac, track in tracks.items() if track}
            claims = np.array([classes.get(mac, NO_CLAIM) for mac in macs], np.int32)
            self._rows, usable, weak = self._tester.observe_frames(
                capture.csi[batch], capture.rssi_dbm[batch], claims
            )
            self.counts.unusable_count += int((is_supported[batch] & ~usable).sum())
            metadata = capture.time[batch], offset + batch, capture.frequency_mhz[batch]
            fields = [x.tolist() for x in (*metadata, is_supported[batch])]
            frames = zip(*fields, [arrival_time] * len(batch), strict=True)
            columns = macs, range(len(batch)), frames, usable.tolist(), weak.tolist()
            requests = [*filter(None, map(self._add_frame, *columns))]
            results += self._run_tests(requests, [*filter(None, tracks.values())])
        return results

    def test_remaining_frames(self) -> list[TestedObservation]:
        """Returns a test of each address that has sent frames since its last one."""
        tracks = [*self._enrolled.values(), *self._unenrolled.values()]
        tracks = sorted((x for x in tracks if x.new_frame_count), key=lambda x: x.latest_frame)
        return self._run_tests([*map(_request_test, tracks)], tracks)

    def require_addresses(self) -> None:
        """Raises `InputError` if there have been frames, and none carried an address."""
        if 0 < self.counts.frame_count == self.counts.unaddressed_count:
            raise InputError(
                f"{self._name}: its frames carry no transmitter address, so there is no identity "
                "to verify. Log MAC headers or payloads with the CSI, or use `csi2q identify`."
            )

    def _add_frame(
        self,
        mac: str,
        batch_index: int,
        frame: FrameInfo,
        is_usable: bool,
        is_weak: bool,
    ) -> _Request | None:
        track = self._enrolled.get(mac) or self._get_unenrolled_track(mac)
        if track is None:
            return None
        time, _, _, is_supported, _ = frame
        track.untested_run_length = 0 if is_usable else track.untested_run_length + 1
        if is_supported or track.untested_run_length >= MAX_UNTESTED_FRAMES:
            track.latest_frame = frame
            track.new_frame_count += 1
        had_weak_frames = not is_usable and track.has_weak_frames
        if is_supported:
            track.weak_bits = (track.weak_bits << 1 | is_weak) & _WEAK_BITS_MASK
        last_test_time = track.last_test_time
        is_due = last_test_time is not None and abs(time - last_test_time) >= self._interval
        if is_usable:
            track.window.add_frame(self._rows, batch_index, frame)
            track.usable_count = count = track.usable_count + 1
            if track.claimed_class == NO_CLAIM:
                is_due |= count in _UNENROLLED_TEST_COUNTS
            elif count % (STRIDE if count <= LONG_STREAM_FRAMES else LONG_STRIDE) == 0:
                is_due = True
        elif track.untested_run_length >= MAX_UNTESTED_FRAMES:
            # A verdict on earlier frames must not be repeated for frames that cannot be verified.
            track.window.clear()
            is_due |= track.untested_run_length == MAX_UNTESTED_FRAMES
        else:
            is_due = track.has_weak_frames and not had_weak_frames
        return _request_test(track) if is_due else None

    def _run_tests(
        self, requests: Sequence[_Request], tracks: Sequence[_Track]
    ) -> list[TestedObservation]:
        windows = [x.window for x in tracks if isinstance(x.window, SlidingWindow)]
        spans = [x.snapshot for x in requests if isinstance(x.snapshot, Span)]
        claims = np.array([x.claimed_class for x in requests if isinstance(x.snapshot, Span)], "i4")
        sums = np.array([x.snapshot for x in requests if isinstance(x.snapshot, np.ndarray)])
        table, indices = collect_rows(self._rows, windows, spans)
        self._rows = self._rows[:0].copy()
        claim_tests = iter(self._tester.verify_claims(table, indices, claims) if spans else ())
        match_tests = zip(self._tester.test_sums(sums, np.full(len(sums), NO_CLAIM, np.int32)))
        return [
            (observation, next(match_tests if claim == NO_CLAIM else claim_tests))
            if snapshot is not None
            else (observation, ())
            for observation, claim, snapshot in requests
        ]

    def _get_enrolled_track(self, mac: str) -> _Track | None:
        if mac not in self._enrolled and (device := self._macs[mac]) in self._classes:
            self._enrolled[mac] = _Track(mac, self._classes[device], SlidingWindow())
        return self._enrolled.get(mac)

    def _get_unenrolled_track(self, mac: str) -> _Track | None:
        if mac in self._macs:
            return None
        track = self._unenrolled.pop(mac, None) or _Track(mac, NO_CLAIM, BlockWindow())
        self._unenrolled[mac] = track
        if len(self._unenrolled) > MAX_UNENROLLED_ADDRESSES:
            self.eviction_count += self._unenrolled.popitem(last=False)[1].last_test_time is None
        return track


def _request_test(track: _Track) -> _Request:
    time, frame_index, frequency_mhz, is_supported, arrival_time = track.latest_frame
    window, length = track.window, len(track.window)
    start_time, first_frame, *_ = window.first_frame if length else track.latest_frame
    observation = Observation(
        track.mac,
        time,
        start_time,
        track.new_frame_count,
        track.usable_count - track.tested_usable_count,
        length,
        first_frame,
        frame_index,
        frequency_mhz,
        track.has_weak_frames,
        is_supported,
        arrival_time,
    )
    track.last_test_time, track.new_frame_count = time, 0
    track.tested_usable_count = track.usable_count
    return _Request(observation, track.claimed_class, window.take_snapshot() if length else None)
