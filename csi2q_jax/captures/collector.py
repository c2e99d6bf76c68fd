"""Validates the frames that a reader decodes, and merges groups of them back into file order."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from csi2q_jax.captures.capture import METADATA_FILL_VALUES, Capture
from csi2q_jax.captures.quality import FrameQuality, assess_frames, diagnose_invalid_frames
from csi2q_jax.captures.subcarriers import SubcarrierEstimates
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float, Integer, Shaped

NO_MAC = -1
NOT_FINITE = "NaN or infinite CSI"
NOT_A_CHANNEL = "not a channel estimate"

# Above this fraction of invalid frames, the low-SNR frames that pass are taken for chance results.
_MAX_INVALID_FRACTION = 0.8
_MAX_ISOLATED_FRACTION = 0.01
_DIAGNOSIS_FRAME_COUNT = 64


class _FrameGroup(NamedTuple):
    """Frames of one layout. `columns` holds the per-frame fields of `Capture` other than `csi`."""

    positions: Integer[np.ndarray, " frames"]
    estimates: SubcarrierEstimates
    columns: dict[str, np.ndarray]
    quality: FrameQuality
    keeps_isolated_noise: bool

    def select_frames(self, mask: Bool[np.ndarray, " frames"]) -> Self:
        if mask.all():
            return self
        return self._replace(
            positions=self.positions[mask],
            estimates=self.estimates._replace(csi=self.estimates.csi[mask]),
            columns={name: values[mask] for name, values in self.columns.items()},
            quality=FrameQuality(*(values[mask] for values in self.quality)),
        )


class Collector:
    """Buffers decoded frames and counts of skipped ones until `build_capture` returns them.

    Every reader passes its frames through one collector per file or stream, which estimates their
    SNR and skips those that cannot be channel estimates.
    """

    def __init__(self) -> None:
        self.receiver = ""
        self.skipped: Counter[str] = Counter()
        self._has_ambiguous_header = False
        self._groups: list[_FrameGroup] = []
        self._assessed_count = 0
        self._invalid_count = 0
        self._invalid_sample: Complex64[np.ndarray, "frames antennas n"] | None = None

    def count_skipped(self, reason: str, count: int = 1) -> None:
        """Records frames that could not be used.

        Args:
            reason: A short phrase that users will see.
            count: The number of frames.
        """
        if count:
            self.skipped[reason] += count

    def count_rejected(
        self, is_accepted: Bool[np.ndarray, " n"], reason: str
    ) -> Bool[np.ndarray, " n"]:
        """Records the frames that a mask excludes as skipped.

        Args:
            is_accepted: False for each frame to skip.
            reason: A short phrase that users will see.

        Returns:
            `is_accepted`.
        """
        self.count_skipped(reason, len(is_accepted) - int(np.count_nonzero(is_accepted)))
        return is_accepted

    def add_frames(
        self,
        receiver: str,
        positions: Integer[np.ndarray, " frames"],
        estimates: SubcarrierEstimates,
        mac: Integer[np.ndarray, " frames"],
        time: Float[np.ndarray, " frames"],
        *,
        has_ambiguous_header: bool = False,
        keep_isolated_noise: bool = False,
        **metadata: ArrayLike,
    ) -> None:
        """Adds frames that share one layout.

        Args:
            receiver: The receiver type. Frames of any type but the first are skipped.
            positions: Ascending sort keys that order these frames among those of other layouts.
            estimates: The CSI.
            mac: Transmitter addresses as 48-bit integers, or `NO_MAC`.
            time: Timestamps in seconds.
            has_ambiguous_header: Whether the order of real and imaginary parts is undetermined.
            keep_isolated_noise: Whether to keep frames that are not channel estimates while they
                are at most 1% of the capture.
            **metadata: Keys of `METADATA_FILL_VALUES`, each with a scalar or one value per frame.
                `snr_db` is always estimated from the CSI.
        """
        if not len(positions):
            return
        if not self.receiver:
            self.receiver, self._has_ambiguous_header = receiver, has_ambiguous_header
        if receiver != self.receiver:
            self.count_skipped(f"from a second receiver, {receiver}", len(positions))
            return
        if has_ambiguous_header != self._has_ambiguous_header:
            self.count_skipped("from a second firmware version", len(positions))
            return
        estimates = estimates._replace(csi=np.ascontiguousarray(estimates.csi))
        quality = assess_frames(*estimates)
        metadata["snr_db"] = quality.snr_db
        columns = {"mac": mac, "time": time}
        for name, fill_value in METADATA_FILL_VALUES.items():
            values = np.asarray(metadata.get(name, fill_value), type(fill_value))
            columns[name] = values if values.shape == positions.shape else values.repeat(len(mac))
        group = _FrameGroup(positions, estimates, columns, quality, keep_isolated_noise)
        is_finite = self.count_rejected(quality.is_finite, NOT_FINITE)
        is_nonzero = self.count_rejected(quality.is_nonzero, "all-zero CSI")
        self._groups.append(group.select_frames(is_finite & is_nonzero))

    def build_capture(self, format: str) -> Capture | None:
        """Returns the valid frames added since the last call.

        Args:
            format: The capture tool or file type.

        Returns:
            The frames in order of position, with the skipped counts. None if there is no valid
            frame, in which case the counts are kept for the next call.
        """
        groups, self._groups = self._remove_invalid_frames(self._groups), []
        if not groups:
            return None
        if len(groups) == 1:
            csi, columns = groups[0].estimates.csi, groups[0].columns
        else:
            order = np.argsort(np.concatenate([group.positions for group in groups]), kind="stable")
            csi = _interleave_frames([group.estimates.csi for group in groups], order)
            columns = {
                name: np.concatenate([group.columns[name] for group in groups])[order]
                for name in groups[0].columns
            }
        skipped, self.skipped = self.skipped, Counter()
        return Capture(
            csi=csi,
            mac=_format_macs(columns["mac"]),
            time=columns["time"].astype(np.float64),
            format=format,
            receiver=self.receiver,
            measured=np.all([group.estimates.measured for group in groups], axis=0),
            skipped=dict(skipped),
            component_order="unknown" if self._has_ambiguous_header else "real_first",
            has_ambiguous_header=self._has_ambiguous_header,
            **{name: columns[name] for name in METADATA_FILL_VALUES},
        )

    def make_no_frames_error(self, name: str, format: str, remedy: str) -> InputError:
        """Builds the error for a file in which no frame was usable.

        Args:
            name: The file name.
            format: The capture tool or file type.
            remedy: A sentence that tells the user what to do.

        Returns:
            An error that lists the most frequent reasons for skipping.
        """
        most_frequent = self.skipped.most_common(3)
        reasons = "; ".join(f"{reason}: {count}" for reason, count in most_frequent)
        diagnosis = ""
        if self._invalid_sample is not None and NOT_A_CHANNEL in dict(most_frequent):
            diagnosis = f": {diagnose_invalid_frames(self._invalid_sample)}"
        return InputError(
            f"{name}: this {format} file contains no usable frame "
            f"({reasons or 'it has no records'}){diagnosis}. {remedy}"
        )

    def _remove_invalid_frames(self, groups: list[_FrameGroup]) -> list[_FrameGroup]:
        for group in groups:
            is_channel = group.quality.is_channel
            self._assessed_count += len(is_channel)
            self._invalid_count += len(is_channel) - int(np.count_nonzero(is_channel))
            if self._invalid_sample is None and not is_channel.all():
                csi, measured = group.estimates
                self._invalid_sample = csi[~is_channel][:_DIAGNOSIS_FRAME_COUNT, :, measured]
        invalid_fraction = self._invalid_count / max(self._assessed_count, 1)
        valid_groups = []
        for group in groups:
            if invalid_fraction > _MAX_INVALID_FRACTION:
                is_valid = group.quality.has_high_snr
            else:
                is_isolated = invalid_fraction <= _MAX_ISOLATED_FRACTION
                is_valid = group.quality.is_channel | (group.keeps_isolated_noise and is_isolated)
            if self.count_rejected(is_valid, NOT_A_CHANNEL).any():
                valid_groups.append(group.select_frames(is_valid))
        return valid_groups


def _interleave_frames(
    blocks: list[Complex64[np.ndarray, "_ _ 52"]], order: Integer[np.ndarray, " frames"]
) -> Complex64[np.ndarray, "frames antennas 52"]:
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    antenna_count = max(block.shape[1] for block in blocks)
    csi = np.zeros((len(order), antenna_count, SUBCARRIER_COUNT), np.complex64)
    start = 0
    for block in blocks:
        csi[destinations[start : start + len(block)], : block.shape[1]] = block
        start += len(block)
    return csi


def _format_macs(addresses: Integer[np.ndarray, " frames"]) -> Shaped[np.ndarray, " frames"]:
    distinct = np.unique(addresses) if (addresses != addresses[0]).any() else addresses[:1]
    texts = ["" if mac == NO_MAC else mac.to_bytes(6).hex(":") for mac in distinct.tolist()]
    return np.array(texts, "U17").take(distinct.searchsorted(addresses))
