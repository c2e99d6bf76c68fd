"""The application of a model to frames and to windows of frames, in batches."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from csi2q_jax.inference.cascade import compute_estimator_statistics, is_network_optional
from csi2q_jax.inference.execution import select_execution
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.inference.scoring import compute_sample_statistics
from csi2q_jax.models.architecture import Architecture
from csi2q_jax.models.network import Variables
from csi2q_jax.openset.decision import OpenSetState
from csi2q_jax.openset.scorer import Scorer, SufficientStatistics
from csi2q_jax.openset.sequential import (
    MAX_WINDOW_LENGTH,
    MIXTURE_WINDOW_LENGTH,
    REFERENCE_COUNT,
    screen_suspects,
    select_suspect_frames,
    verify_windows,
)
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.watching.scales import ClaimScale
from csi2q_jax.watching.windows import Rows, sum_rows

NO_CLAIM = -1
# Below this effective frame count, a frame hardly affects the score of a window.
_MIN_FRAME_STRENGTH = 0.1
# The columns of a row that follow the scorer's statistics.
_RSSI_COLUMN, _HAS_RSSI_COLUMN, _SCORE_COLUMN = -3, -2, -1


class ClaimTest(NamedTuple):
    """The test of pooled frames against a claimed device, or without one, against the best match.

    Attributes:
        margin: See `WindowTest`.
        drift_margin: See `WindowTest`.
        accepted_device: The device that identification accepts the frames as, or "unknown".
        nearest_device: The best match.
        is_confirmed: See `WindowTest`.
        effective_frame_count: See `WindowTest`.
        acceptance_margin: The claim score minus the acceptance threshold.
        confirmation_margin: The claim score minus the stricter threshold.
        median_margin: The claim score minus the median of unknown devices.
        rssi_dbm: The frames' mean signal strength, or NaN.
    """

    margin: float
    drift_margin: float
    accepted_device: str
    nearest_device: str
    is_confirmed: bool
    effective_frame_count: float
    acceptance_margin: float
    confirmation_margin: float
    median_margin: float
    rssi_dbm: float


class EvidenceTester:
    """Applies a model's scorer to flat rows, each of which starts with a frame's statistics.

    Args:
        model: The trained model.
    """

    def __init__(self, model: Fingerprinter) -> None:
        self.model, self.scale = model, ClaimScale(model.scorer, model.open_set)
        self._weights, self._open_set = jax.device_put((model.weights, model.open_set))
        self._omits_network = is_network_optional(model.scorer, model.open_set, MAX_WINDOW_LENGTH)
        self._names = np.array([*model.devices, UNKNOWN], object)
        self._template: SufficientStatistics | None = None

    def observe_frames(
        self,
        csi: Complex[np.ndarray, "frames antennas width"],
        rssi_dbm: Float[np.ndarray, " frames"],
        claims: Int[np.ndarray, " frames"],
    ) -> tuple[Rows, Bool[np.ndarray, " frames"], Bool[np.ndarray, " frames"]]:
        """Scores frames.

        Args:
            csi: One or more frames.
            rssi_dbm: Their signal strength, or NaN.
            claims: The claimed class of each frame, or `NO_CLAIM`.

        Returns:
            One row per frame, whether the frame is usable, and whether a claimed one is too weak to
            affect a test.
        """
        model, function = self.model, select_execution(measure_frames, len(csi))
        arguments = (
            model.architecture,
            model.scorer,
            self._omits_network,
            self._weights,
            self._open_set,
        )
        statistics, scores, strengths = map_rows(
            lambda batch: function(*arguments, *batch), (model.prepare_samples(csi), claims)
        )
        self._template = jax.tree.map(lambda leaf: np.zeros_like(leaf[0]), statistics)
        has_rssi = np.isfinite(rssi_dbm)
        extras = np.stack([np.where(has_rssi, rssi_dbm, 0), has_rssi, scores], 1, dtype=np.float32)
        columns = [leaf.reshape(len(csi), -1) for leaf in jax.tree.leaves(statistics)]
        is_weak = (strengths < _MIN_FRAME_STRENGTH) & (claims != NO_CLAIM)
        return np.concatenate([*columns, extras], 1), mask_usable_frames(statistics), is_weak

    def verify_claims(
        self,
        table: Rows,
        indices: Int[np.ndarray, "windows 100"],
        claims: Int[np.ndarray, " windows"],
    ) -> list[tuple[ClaimTest, ...]]:
        """Tests windows against their claimed classes.

        Args:
            table: Rows of `observe_frames`.
            indices: The rows of each window, padded on the left with -1.
            claims: The claimed class of each window.

        Returns:
            The test of each window. If it may hold a second transmitter, that is followed by the
            tests of the recent frames that fit the claim worst, and of those that fit it best.
        """
        tests: list[tuple[ClaimTest, ...]] = [
            *zip(self.test_sums(sum_rows(table, indices), claims))
        ]
        recent = indices[:, -MIXTURE_WINDOW_LENGTH:]
        if not len(selected := np.flatnonzero(recent[:, 0] >= 0)):
            return tests
        recent, claims = recent[selected], claims[selected]
        scores = table[:, _SCORE_COLUMN].real.copy()[recent]
        suspects = sum_rows(table, np.take_along_axis(recent, select_suspect_frames(scores), 1))
        # Most windows are far below the thresholds, which their claim scores alone show.
        suspect_margins = self._test_rows(screen_suspects, suspects, claims)
        window_margins = np.array([tests[index][0].margin for index in selected])
        rows = np.flatnonzero((suspect_margins > 0) | (window_margins > 0))
        best = np.take_along_axis(recent[rows], np.argsort(scores[rows])[:, :REFERENCE_COUNT], 1)
        for index, *subsets in zip(
            selected[rows],
            self.test_sums(suspects[rows], claims[rows], is_suspect_subset=True),
            self.test_sums(sum_rows(table, best), claims[rows]),
            strict=True,
        ):
            tests[index] += tuple(subsets)
        return tests

    def test_sums(
        self, sums: Rows, claims: Int[np.ndarray, " rows"], is_suspect_subset: bool = False
    ) -> list[ClaimTest]:
        """Tests pooled frames.

        Args:
            sums: Sums of rows of `observe_frames`.
            claims: The claimed class of each, or `NO_CLAIM`.
            is_suspect_subset: See `verify_windows`.

        Returns:
            The test of each row.
        """
        if not len(sums):
            return []
        tests = self._test_rows(verify_windows, sums, claims, np.full(len(sums), is_suspect_subset))
        with np.errstate(invalid="ignore"):
            rssi_dbm = sums[:, _RSSI_COLUMN].real / sums[:, _HAS_RSSI_COLUMN].real
        columns = (
            tests.margin,
            tests.drift_margin,
            *(self._names[np.maximum(x, -1)] for x in (tests.accepted_class, tests.nearest_class)),
            tests.is_confirmed,
            tests.effective_frame_count,
            *(tests.claim_score - self.scale.compute_levels(tests.effective_frame_count)),
            rssi_dbm,
        )
        return [*map(ClaimTest, *(column.tolist() for column in columns))]

    def _test_rows(self, function: Callable[..., Any], sums: Rows, *columns: np.ndarray) -> Any:
        function = select_execution(function, len(sums))
        return map_rows(
            lambda batch: function(self.model.scorer, self._open_set, *batch),
            (self._unflatten(sums), *columns),
        )

    def _unflatten(self, rows: Rows) -> SufficientStatistics:
        templates, structure = jax.tree.flatten(self._template)
        columns = np.split(rows, np.cumsum([leaf.size for leaf in templates]), axis=1)
        leaves = [
            (x if np.iscomplexobj(leaf) else x.real).astype(leaf.dtype).reshape(-1, *leaf.shape)
            for x, leaf in zip(columns, templates, strict=False)
        ]
        return jax.tree.unflatten(structure, leaves)


def mask_usable_frames(statistics: SufficientStatistics) -> Bool[np.ndarray, " frames"]:
    """Returns which single frames of `statistics` can be tested."""
    is_usable = np.asarray(statistics.frame_count) >= 1
    return (
        is_usable if statistics.noise_count is None else is_usable & (statistics.noise_count == 0)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def measure_frames(
    architecture: Architecture,
    scorer: Scorer,
    omits_network: bool,
    weights: Variables,
    open_set: OpenSetState,
    samples: Complex[Array, "frames antennas width"],
    claims: Int[Array, " frames"],
) -> tuple[SufficientStatistics, Float[Array, " frames"], Float[Array, " frames"]]:
    """Returns each frame's statistics, `Scorer.rank_frames` and effective frame count."""
    function = compute_estimator_statistics if omits_network else compute_sample_statistics
    statistics = function(architecture, scorer, weights, open_set, samples)
    ranks = scorer.rank_frames(open_set.scorer, statistics, jnp.maximum(claims, 0))
    return (
        statistics,
        ranks,
        scorer.compute_scores(open_set.scorer, statistics).count_frames(statistics),
    )
