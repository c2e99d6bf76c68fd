"""Maps the subcarriers that a receiver reports to the 52 legacy subcarriers of a 20 MHz channel."""

from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.chunks import map_chunks
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIER_COUNT, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float, Integer, Real

# The positive pilot indices of HT and VHT frames by bandwidth, and of HE frames on their own grid.
_PILOTS = {20: (7, 21), 40: (11, 25, 53), 80: (11, 39, 75, 103)}
_HE_PILOTS = {
    20: (22, 48, 90, 116),
    40: (10, 36, 78, 104, 144, 170, 212, 238),
    80: (24, 92, 158, 226, 266, 334, 400, 468),
}
# The innermost and outermost occupied subcarrier of each half of the band.
_EDGES = {20: (1, 28), 40: (2, 58), 80: (2, 122)}
_HE_EDGES = {20: (2, 122), 40: (3, 244), 80: (3, 500)}
GROUPED_SUBCARRIERS = {20: np.r_[-28:0:2, -1:28:2, 28], 40: np.r_[-58:59:4]}
"""The 30 subcarriers of 802.11n grouping, which the Intel 5300 reports, by bandwidth."""
HE_OVERSAMPLING = 4
"""HE subcarriers per legacy subcarrier."""

_TAP_COUNT = 4
_MAX_GAP = 4
_ROWS_PER_CHUNK = 4000
# NumPy copies broadcast operands into a buffer if their rows are shorter than it.
_UFUNC_BUFFER_SIZE = 256


class SubcarrierEstimates(NamedTuple):
    """CSI on the 52 legacy subcarriers, and a mask of those that were not interpolated."""

    csi: Complex64[np.ndarray, "frames antennas 52"]
    measured: Bool[np.ndarray, " 52"]


def get_occupied_subcarriers(bandwidth: int, he: bool = False) -> Integer[np.ndarray, " occupied"]:
    """Lists the data and pilot subcarriers of an HT, VHT or HE frame.

    Args:
        bandwidth: 20, 40, 80 or 160 MHz.
        he: Whether the frame is HE, whose indices count its own narrower subcarriers.

    Returns:
        Ascending indices, relative to the frame's center.
    """
    if bandwidth == 160:
        return _duplicate_80_mhz_segment(get_occupied_subcarriers(80, he), he)
    inner, outer = (_HE_EDGES if he else _EDGES)[bandwidth]
    return _mirror_indices(np.arange(inner, outer + 1))


def get_pilot_subcarriers(bandwidth: int, he: bool = False) -> Integer[np.ndarray, " pilots"]:
    """Lists the pilot subcarriers of an HT, VHT or HE frame.

    Args:
        bandwidth: 20, 40, 80 or 160 MHz.
        he: Whether the frame is HE, whose indices count its own narrower subcarriers.

    Returns:
        Ascending indices, relative to the frame's center.
    """
    if bandwidth == 160:
        return _duplicate_80_mhz_segment(get_pilot_subcarriers(80, he), he)
    return _mirror_indices(np.array((_HE_PILOTS if he else _PILOTS)[bandwidth]))


def _mirror_indices(positive: np.ndarray) -> np.ndarray:
    return np.concatenate([-positive[::-1], positive])


def _duplicate_80_mhz_segment(indices: np.ndarray, he: bool) -> np.ndarray:
    center = 2 * FFT_SIZE * (HE_OVERSAMPLING if he else 1)
    return np.concatenate([indices - center, indices + center])


def get_subband_center(bandwidth: int, index: int) -> int:
    """Locates a 20 MHz sub-band in a channel.

    Args:
        bandwidth: The channel's width in MHz.
        index: The sub-band, counted from the lowest. Channels nest, so it may count within a wider
            channel that contains this one.

    Returns:
        The subcarrier index of the sub-band's center, relative to the channel's center.
    """
    subband_count = bandwidth // 20
    return FFT_SIZE * (index % subband_count) - FFT_SIZE * (subband_count - 1) // 2


def make_complex(
    real: Real[np.ndarray, "*shape"], imag: Real[np.ndarray, "*shape"]
) -> Complex64[np.ndarray, "*shape"]:
    """Combines real and imaginary parts without a complex128 temporary.

    Args:
        real: The real parts.
        imag: The imaginary parts.

    Returns:
        A new C-contiguous array.
    """
    values = np.empty(real.shape, np.complex64)
    values.real, values.imag = real, imag
    return values


class _Stencil(NamedTuple):
    """Evenly spaced missing subcarriers that lie at the same distances from their four neighbors.

    Attributes:
        targets: Their indices among the 52.
        taps: Their first neighbors, then their second ones and so on, in `SubcarrierMap.columns`.
        distance_indices: For each neighbor, an index into `SubcarrierMap.distances`.
        weights: The cubic's coefficients.
    """

    targets: slice
    taps: list[slice]
    distance_indices: Integer[np.ndarray, " 4"]
    weights: Complex64[np.ndarray, "4 1"]


class SubcarrierMap(NamedTuple):
    """Selects and interpolates the 52 legacy subcarriers from a frame's values.

    A missing subcarrier is a cubic through its four nearest neighbors. Phase rotates by up to a
    radian per subcarrier, which no polynomial follows, so the neighbors are first rotated along
    the frame's mean phase slope. Measured subcarriers are copied unchanged.

    Attributes:
        columns: The indices of the frame's values that are needed. Readers decode only these.
        measured: The legacy subcarriers that are among them.
        nearest: For each legacy subcarrier, the nearest of `columns`.
        irregular_gaps: The values that are not one `spacing` from the next. The slope omits them.
        spacing: The median spacing of the values, in legacy subcarriers.
        distances: The distinct offsets from a neighbor to a missing subcarrier.
        stencils: The missing subcarriers, grouped by those offsets.
    """

    columns: Integer[np.ndarray, " used"]
    measured: Bool[np.ndarray, " 52"]
    nearest: Integer[np.ndarray, " 52"]
    irregular_gaps: Integer[np.ndarray, " gaps"]
    spacing: float
    distances: Float[np.ndarray, "distances 1"]
    stencils: list[_Stencil]

    def apply(self, values: Complex64[np.ndarray, "frames antennas used"]) -> SubcarrierEstimates:
        """Maps decoded values.

        Args:
            values: Each frame's values at `columns`.

        Returns:
            The CSI on the 52 legacy subcarriers.
        """
        if not self.stencils:
            return SubcarrierEstimates(values, self.measured)
        csi = np.empty((*values.shape[:2], SUBCARRIER_COUNT), np.complex64)
        self.apply_in_chunks(values.__getitem__, csi)
        return SubcarrierEstimates(csi, self.measured)

    def apply_in_chunks(
        self,
        decode_chunk: Callable[[slice], Complex64[np.ndarray, "chunk chains used"]],
        output: Complex64[np.ndarray, "output_frames antennas 52"],
        output_rows: Integer[np.ndarray, "frames chains"] | None = None,
    ) -> None:
        """Maps values that are decoded on demand, so that intermediate arrays stay in the cache.

        Args:
            decode_chunk: Returns the values at `columns` for a slice of the frames.
            output: A C-contiguous array that receives the CSI on the 52 legacy subcarriers.
            output_rows: For each chain of each frame, its index in the first two axes of `output`,
                flattened. By default, `output` is filled in order.
        """

        def map_chunk(chunk: slice) -> None:
            values = decode_chunk(chunk).T
            if self.stencils:
                known = np.ascontiguousarray(values).reshape(len(values), -1)
                values = self._interpolate(known).reshape(SUBCARRIER_COUNT, *values.shape[1:])
            if output_rows is None:
                output[chunk] = values.T
            else:
                output.reshape(-1, SUBCARRIER_COUNT)[output_rows[chunk]] = values.T

        frame_count, chain_count = (output if output_rows is None else output_rows).shape[:2]
        # Leaving `errstate` restores the buffer size.
        with np.errstate():
            np.setbufsize(_UFUNC_BUFFER_SIZE)
            map_chunks(map_chunk, frame_count, _ROWS_PER_CHUNK // chain_count)

    def _interpolate(self, known: Complex64[np.ndarray, "used n"]) -> Complex64[np.ndarray, "52 n"]:
        """With subcarriers on the first axis, every step vectorizes over long contiguous rows."""
        if known.shape[1] == 1:
            # NumPy rounds differently on a single column, and results must not depend on chunking.
            return self._interpolate(known.repeat(2, axis=1))[:, :1]
        angle = self.distances * self._estimate_slope(known)
        rotations = make_complex(np.cos(angle), np.sin(angle))
        csi = known.take(self.nearest, axis=0)
        for targets, taps, distance_indices, weights in self.stencils:
            factors = rotations.take(distance_indices, axis=0) * weights
            estimates = np.multiply(known[taps[0]], factors[0], out=csi[targets])
            for index in range(1, _TAP_COUNT):
                estimates += known[taps[index]] * factors[index]
        return csi

    def _estimate_slope(self, known: Complex64[np.ndarray, "used n"]) -> Float[np.ndarray, " n"]:
        """Returns the mean phase rotation per subcarrier, in radians."""
        products = known[:-1].conj()
        np.multiply(known[1:], products, out=products)
        products[self.irregular_gaps] = 0
        return np.asarray(np.angle(products.sum(axis=0)) / np.float32(self.spacing))


def build_subband_map(
    indices: Real[np.ndarray, " values"], bandwidth: int, subband: int
) -> SubcarrierMap:
    """Builds the map for one sub-band of a layout that is known to cover it.

    Args:
        indices: As for `build_subcarrier_map`, but relative to the center of the whole channel.
        bandwidth: The channel's width in MHz.
        subband: The 20 MHz sub-band, counted from the lowest.

    Returns:
        The map.
    """
    subcarrier_map = build_subcarrier_map(indices - get_subband_center(bandwidth, subband))
    assert subcarrier_map is not None
    return subcarrier_map


def build_subcarrier_map(indices: Real[np.ndarray, " values"]) -> SubcarrierMap | None:
    """Builds the map for values at given subcarrier indices.

    Args:
        indices: The position of each value, in legacy subcarriers from the center of the 20 MHz
            channel. Infinity marks a value to ignore.

    Returns:
        The map, or None if the values do not cover the channel.
    """
    return _build_cached_map(indices.astype(float).tobytes())


@lru_cache(maxsize=256)
def _build_cached_map(packed_indices: bytes) -> SubcarrierMap | None:
    indices = np.frombuffer(packed_indices)
    # The standard rotates the phase of whole sub-bands, so no neighbor is taken from the next one.
    inside = np.flatnonzero(np.abs(indices) < FFT_SIZE // 2 - 1)
    # An HE subcarrier between two legacy ones is needed only next to a missing one.
    missing = np.setdiff1d(SUBCARRIERS, indices[inside])
    is_next_to_missing = (np.abs(indices[inside, None] - missing) < 1).any(axis=1)
    inside = inside[(indices[inside] % 1 == 0) | is_next_to_missing]
    known, first = np.unique(indices[inside], return_index=True)
    if len(known) < _TAP_COUNT or known[0] > SUBCARRIERS[0] + 1 or known[-1] < SUBCARRIERS[-1] - 1:
        return None
    gaps = np.diff(known)
    if gaps.max() > _MAX_GAP:
        return None
    nearest = np.abs(np.subtract.outer(SUBCARRIERS, known)).argmin(axis=1)
    spacing = float(np.median(gaps))
    distances, stencils = _build_stencils(known, missing)
    return SubcarrierMap(
        columns=inside[first] if len(missing) else inside[first][nearest],
        measured=known[nearest] == SUBCARRIERS,
        nearest=nearest,
        irregular_gaps=np.flatnonzero(gaps != spacing),
        spacing=spacing,
        distances=distances.astype(np.float32)[:, None],
        stencils=stencils,
    )


def _build_stencils(
    known: Float[np.ndarray, " used"], missing: Integer[np.ndarray, " missing"]
) -> tuple[Float[np.ndarray, " distances"], list[_Stencil]]:
    first_taps = (known.searchsorted(missing) - _TAP_COUNT // 2).clip(0, len(known) - _TAP_COUNT)
    offsets = missing[:, None] - known[first_taps[:, None] + np.arange(_TAP_COUNT)]
    distances = np.array(sorted(set(offsets.flat)))
    # Each row is a target and its first tap.
    positions = np.stack([SUBCARRIERS.searchsorted(missing), first_taps], axis=1)
    steps = np.diff(positions, axis=0, append=[[0, 0]]).clip(min=1)
    stencils, start = [], 0
    while start < len(missing):
        counts = np.arange(len(missing) - start)[:, None]
        is_in_run = (offsets[start:] == offsets[start]).all(axis=1)
        is_in_run &= (positions[start:] == positions[start] + counts * steps[start]).all(axis=1)
        length = int(is_in_run.cumprod().sum())
        (target, tap), (target_step, tap_step) = positions[start].tolist(), steps[start].tolist()
        weights = np.linalg.inv(offsets[start] ** np.arange(_TAP_COUNT)[:, None])[:, :1].round(9)
        stencils.append(
            _Stencil(
                slice(target, target + length * target_step, target_step),
                [slice(x, x + length * tap_step, tap_step) for x in range(tap, tap + _TAP_COUNT)],
                distances.searchsorted(offsets[start]),
                weights.astype(np.complex64),
            )
        )
        start += length
    return distances, stencils
