"""SNR estimation, and the hypothesis test that separates channel estimates from noise.

A channel's energy lies within a short range of delays, whereas noise is spread evenly over all of
them. Only measured subcarriers are used, because interpolation makes noise look like a channel.
"""

import math
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.chunks import map_chunks
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex, Complex64, Float, Float32, Integer

SNR_RANGE_DB = (-15.0, 60.0)

# Receivers' DC filters distort the innermost subcarriers, which is not noise.
_DC_FILTER_HALF_WIDTH = 3
# The channel is assumed to lie within this many samples (50 ns each) of its mean delay.
_DELAY_HALF_WIDTH = 8
# The noise subspace excludes directions into which such a channel leaks more than this.
_MAX_LEAKAGE = 1e-3
_MIN_NOISE_RANK, _MAX_NOISE_RANK = 3, 16
_SLOPE_COUNT = 128
_FRAMES_PER_CHUNK, _WEAK_FRAMES_PER_CHUNK = 4000, 512
_MAX_SINGLE_THREADED_PRODUCT = 1 << 15
# Probabilities that white noise is classified as a high-SNR frame, and as a channel at all.
_HIGH_SNR_SIGNIFICANCE = 1e-7
_CHANNEL_SIGNIFICANCE = 1e-3
_MIN_HIGH_SNR_COHERENCE = 0.6
# Delay spreads that the low-SNR test tries, in samples, and the number of offsets for each.
_DELAY_WINDOWS = ((0, 128), (2, 64), (6, 32), (14, 16))
_SAFE_ENERGY_RANGE = (1e-20, 1e30)


class FrameQuality(NamedTuple):
    """Per-frame results of `assess_frames`.

    Attributes:
        is_finite: Whether the frame is free of NaN and infinite values.
        is_nonzero: Whether the frame has a value other than zero.
        is_channel: Whether the frame is distinguishable from noise on at least one antenna.
        has_high_snr: Whether the frame is a channel estimate beyond any chance result.
        snr_db: The SNR per subcarrier on the strongest antenna, clipped to `SNR_RANGE_DB`.
    """

    is_finite: Bool[np.ndarray, " frames"]
    is_nonzero: Bool[np.ndarray, " frames"]
    is_channel: Bool[np.ndarray, " frames"]
    has_high_snr: Bool[np.ndarray, " frames"]
    snr_db: Float32[np.ndarray, " frames"]


def assess_frames(
    csi: Complex64[np.ndarray, "frames antennas 52"], measured: Bool[np.ndarray, " 52"]
) -> FrameQuality:
    """Estimates each frame's SNR, and tests whether it can be a channel estimate.

    Args:
        csi: Frames at any scale. They may contain zeros and non-finite values.
        measured: The subcarriers that were not interpolated.

    Returns:
        The results, each of which depends on its own frame only.
    """
    csi = np.ascontiguousarray(csi)
    with np.errstate(all="ignore"):
        chunks = map_chunks(
            lambda frames: _assess_chunk(csi[frames], measured), len(csi), _FRAMES_PER_CHUNK
        )
    if len(chunks) == 1:
        return chunks[0]
    return FrameQuality(*map(np.concatenate, zip(*chunks, strict=True)))


def _assess_chunk(
    csi: Complex64[np.ndarray, "frames antennas 52"], measured: Bool[np.ndarray, " 52"]
) -> FrameQuality:
    csi, energy, max_energy = _rescale_extreme_frames(csi)
    is_finite, is_nonzero = np.isfinite(max_energy), max_energy != 0
    strongest = select_strongest_antenna(csi, energy)
    correlation = compute_adjacent_correlation(strongest)
    subspace = _build_noise_subspace(measured.tobytes())
    noise_fraction = _measure_noise_fraction(strongest, correlation, subspace)
    snr = subspace.white_noise_fraction / noise_fraction - 1
    snr_db = np.fmin(np.fmax(10 * np.log10(snr), SNR_RANGE_DB[0]), SNR_RANGE_DB[1])
    # An impulse at the band edge has no energy in the noise subspace, and no coherence.
    has_high_snr = (noise_fraction < subspace.max_high_snr_fraction) & (
        np.abs(correlation) > _MIN_HIGH_SNR_COHERENCE * max_energy
    )
    is_channel = has_high_snr.copy()
    (undecided,) = (~has_high_snr & is_finite & is_nonzero).nonzero()
    for start in range(0, len(undecided), _WEAK_FRAMES_PER_CHUNK):
        rows = undecided[start : start + _WEAK_FRAMES_PER_CHUNK]
        is_channel[rows] = _detect_weak_channels(csi[rows].compress(measured, axis=2), measured)
    return FrameQuality(is_finite, is_nonzero, is_channel, has_high_snr, snr_db)


def diagnose_invalid_frames(csi: Complex64[np.ndarray, "frames antennas n"]) -> str:
    """Names the likely reason why frames are not channel estimates.

    Args:
        csi: The measured subcarriers of finite frames that `assess_frames` rejected.

    Returns:
        A clause for an error message.
    """
    amplitude = np.abs(select_strongest_antenna(csi.astype(np.complex128, order="C")))
    deviation = amplitude / amplitude.mean(axis=1, keepdims=True).clip(min=1e-300) - 1
    power = np.vecdot(deviation, deviation)
    adjacent = compute_adjacent_correlation(deviation)
    # The amplitudes of noise have a variance of 0.27 times their squared mean.
    if np.mean((adjacent > 0.6 * power) | (power < 0.05 * csi.shape[2])) > 0.5:
        return (
            "the amplitudes are smooth across subcarriers but the phases are not, as when phases "
            "are in degrees, the training sequence was not removed, or subcarriers are reordered"
        )
    if len(csi) > 1 and np.mean(np.vecdot(deviation[1:], deviation[:-1]) > 0.6 * power[1:]) > 0.5:
        return (
            "the frames resemble each other but adjacent subcarriers do not, as when subcarriers "
            "are in the wrong order, or mixed with antennas, or with amplitudes and phases"
        )
    return (
        "the values look like noise, as when the receiver is on another channel or records "
        "802.11b frames, or the values are raw IQ samples or have the wrong data type"
    )


def compute_energy(csi: Complex[np.ndarray, "*batch n"]) -> Float[np.ndarray, "*batch"]:
    """Sums squared magnitudes over the last axis.

    Args:
        csi: Complex values whose last axis is contiguous.

    Returns:
        The energy of each row.
    """
    components = csi.view(csi.real.dtype)
    return np.asarray(np.vecdot(components, components))


def compute_adjacent_correlation(csi: np.ndarray) -> np.ndarray:
    """Sums `csi[k + 1] * conj(csi[k])` over the last axis.

    Args:
        csi: Values on ascending subcarriers.

    Returns:
        The lag-1 autocorrelation of each row. Its angle is the mean phase slope per subcarrier.
    """
    # mypy takes minutes to resolve NumPy's overloads if these expressions are nested.
    lower: np.ndarray = csi[..., :-1]
    upper: np.ndarray = csi[..., 1:]
    products: np.ndarray = np.vecdot(lower, upper)
    return np.asarray(products)


def select_strongest_antenna(
    csi: Complex[np.ndarray, "frames antennas n"],
    energy: Float[np.ndarray, "frames antennas"] | None = None,
) -> Complex[np.ndarray, "frames n"]:
    """Selects the antenna with the most energy in each frame.

    Args:
        csi: Frames whose last axis is contiguous.
        energy: `compute_energy(csi)`, if it is already known.

    Returns:
        One row per frame.
    """
    if csi.shape[1] == 1:
        return csi[:, 0]
    energy = compute_energy(csi) if energy is None else energy
    rows = np.arange(0, energy.size, csi.shape[1]) + energy.argmax(axis=1)
    return csi.reshape(-1, csi.shape[2]).take(rows, axis=0)


def make_delay_phasors(
    delays: Float[np.ndarray, " delays"], subcarriers: Integer[np.ndarray, " n"] = SUBCARRIERS
) -> Complex[np.ndarray, "delays n"]:
    """Builds the frequency responses of single paths.

    Args:
        delays: Path delays in samples at 20 MHz.
        subcarriers: Subcarrier indices.

    Returns:
        `exp(-2j * pi * delay * subcarrier / 64)`.
    """
    return np.asarray(np.exp(-2j * np.pi / FFT_SIZE * np.outer(delays, subcarriers)))


def project_rows(
    values: Complex[np.ndarray, "rows n"], matrix: Complex[np.ndarray, "n m"]
) -> Complex[np.ndarray, "rows m"]:
    """Computes `values @ matrix` in blocks too small for BLAS to start its threads.

    At these sizes, and on a busy machine, the threads cost up to 15 times the arithmetic.

    Args:
        values: The left operand.
        matrix: The right operand.

    Returns:
        The matrix product.
    """
    # A block of one row would be a matrix-vector product, which has a lower threshold.
    if len(values) == 1:
        return (values.repeat(2, axis=0) @ matrix)[:1]
    block_size = max(min(_MAX_SINGLE_THREADED_PRODUCT // matrix.size, len(values), 32), 2)
    product = np.empty((len(values), matrix.shape[1]), np.result_type(values, matrix))
    end = len(values) - len(values) % block_size
    blocks = values[:end].reshape(-1, block_size, len(matrix))
    np.matmul(blocks, matrix, out=product[:end].reshape(-1, block_size, matrix.shape[1]))
    if end < len(values):
        np.matmul(values[-block_size:], matrix, out=product[-block_size:])
    return product


def _rescale_extreme_frames(
    csi: Complex64[np.ndarray, "frames antennas 52"],
) -> tuple[
    Complex64[np.ndarray, "frames antennas 52"],
    Float32[np.ndarray, "frames antennas"],
    Float32[np.ndarray, " frames"],
]:
    """Normalizes frames whose energy would overflow or underflow.

    Returns the frames, the energy of each antenna, and the largest energy in each frame.
    """
    energy = compute_energy(csi)
    # NumPy reduces a short last axis ten times more slowly than a first axis.
    max_energy = energy.T.copy().max(axis=0)
    is_extreme = (max_energy < _SAFE_ENERGY_RANGE[0]) | (max_energy > _SAFE_ENERGY_RANGE[1])
    if not is_extreme.any():
        return csi, energy, max_energy
    components = csi.view(np.float32).copy()
    peak = np.abs(components[is_extreme]).max(axis=(1, 2), keepdims=True)
    components[is_extreme] /= np.where(peak > 0, peak, 1)
    csi = components.view(np.complex64)
    energy = compute_energy(csi)
    return csi, energy, energy.max(axis=1)


def _compute_slepian_basis(
    subcarriers: Integer[np.ndarray, " n"], delay_width: float
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n n"]]:
    """Ascending energies within a delay window centered on 0, and their orthonormal columns."""
    lags = np.subtract.outer(subcarriers, subcarriers)
    energies, vectors = np.linalg.eigh(np.sinc(lags * delay_width / FFT_SIZE))
    return energies, vectors


class _NoiseSubspace(NamedTuple):
    # Phasors that remove each quantized phase slope; zero on the unused subcarriers.
    derotations: Complex64[np.ndarray, "slopes 52"]
    basis: Complex64[np.ndarray, "52 rank"]
    white_noise_fraction: float
    max_high_snr_fraction: float


@lru_cache(maxsize=64)
def _build_noise_subspace(packed_measured: bytes) -> _NoiseSubspace:
    is_used = np.frombuffer(packed_measured, bool) & (np.abs(SUBCARRIERS) > _DC_FILTER_HALF_WIDTH)
    subcarriers = SUBCARRIERS[is_used]
    # Sparse subcarriers alias delays, so the window covers at most half of the unambiguous range.
    unambiguous_range = FFT_SIZE / np.median(np.diff(subcarriers))
    delay_width = min(2 * _DELAY_HALF_WIDTH, unambiguous_range / 2)
    leakage, vectors = _compute_slepian_basis(subcarriers, delay_width)
    rank = int(np.clip(np.sum(leakage < _MAX_LEAKAGE), _MIN_NOISE_RANK, _MAX_NOISE_RANK))
    basis = np.zeros((len(SUBCARRIERS), rank), np.complex64)
    basis[is_used] = vectors[:, :rank]
    derotations = make_delay_phasors(np.arange(_SLOPE_COUNT) * FFT_SIZE / _SLOPE_COUNT) * is_used
    # For white noise, P(fraction < x) is at most C(n - 1, rank) * x ** rank.
    max_fraction = (_HIGH_SNR_SIGNIFICANCE / math.comb(len(subcarriers) - 1, rank)) ** (1 / rank)
    return _NoiseSubspace(
        derotations.astype(np.complex64), basis, rank / len(subcarriers), max_fraction
    )


def _measure_noise_fraction(
    csi: Complex64[np.ndarray, "frames 52"],
    correlation: Complex64[np.ndarray, " frames"],
    subspace: _NoiseSubspace,
) -> Float32[np.ndarray, " frames"]:
    """The fraction of each frame's energy that lies far from its mean delay."""
    slopes = np.rint(np.angle(correlation) * (_SLOPE_COUNT / (2 * np.pi))).astype(np.int32)
    centered = subspace.derotations.take(slopes % _SLOPE_COUNT, axis=0)
    centered *= csi
    return compute_energy(project_rows(centered, subspace.basis)) / compute_energy(centered)


class _DelayWindow(NamedTuple):
    projections: Complex64[np.ndarray, "n rank*offsets"]
    rank: int


@lru_cache(maxsize=64)
def _build_delay_windows(packed_measured: bytes) -> list[_DelayWindow]:
    subcarriers = SUBCARRIERS[np.frombuffer(packed_measured, bool)]
    windows = []
    for delay_width, offset_count in _DELAY_WINDOWS:
        rank = delay_width + 1
        if rank > len(subcarriers) / 2:
            break
        basis = _compute_slepian_basis(subcarriers, delay_width)[1][:, -rank:]
        shifts = make_delay_phasors(np.arange(offset_count) * FFT_SIZE / offset_count, subcarriers)
        projections = (basis[:, :, None] * shifts.T[:, None]).reshape(len(subcarriers), -1)
        windows.append(_DelayWindow(projections.astype(np.complex64), rank))
    return windows


def _detect_weak_channels(
    csi: Complex64[np.ndarray, "frames antennas n"], measured: Bool[np.ndarray, " 52"]
) -> Bool[np.ndarray, " frames"]:
    """Tests whether any delay window holds more of an antenna's energy than noise would give it."""
    _, antenna_count, subcarrier_count = csi.shape
    energy = compute_energy(csi)
    is_channel = np.zeros(len(csi), bool)
    windows = _build_delay_windows(measured.tobytes())
    # With few subcarriers the test has little power, and a strict level would reject real frames.
    total_significance = _CHANNEL_SIGNIFICANCE * (len(SUBCARRIERS) / subcarrier_count) ** 3
    for projections, rank in windows:
        rows = np.flatnonzero(~is_channel)
        if not len(rows):
            break
        offset_count = projections.shape[1] // rank
        coefficients = project_rows(csi[rows].reshape(-1, subcarrier_count), projections)
        squares = np.square(coefficients.view(np.float32))
        power = squares[:, ::2] + squares[:, 1::2]
        window_energy = power.reshape(-1, antenna_count, rank, offset_count).sum(axis=2)
        # The Bonferroni correction for trying every window, offset and antenna.
        significance = total_significance / (len(windows) * offset_count * antenna_count)
        threshold = _compute_beta_threshold(rank, subcarrier_count, significance)
        is_channel[rows] = (window_energy.max(axis=2) > threshold * energy[rows]).any(axis=1)
    return is_channel


@cache
def _compute_beta_threshold(rank: int, dimension: int, significance: float) -> float:
    """The energy fraction that white noise exceeds in a subspace with probability `significance`.

    The fraction follows Beta(rank, dimension - rank), whose tail is a binomial sum. Importing
    SciPy for it would take longer than reading a typical capture.
    """
    fraction = np.linspace(0, 1, 1001)
    tail = sum(
        math.comb(dimension - 1, count)
        * fraction**count
        * (1 - fraction) ** (dimension - 1 - count)
        for count in range(rank)
    )
    return float(fraction[np.argmax(tail < significance)])
