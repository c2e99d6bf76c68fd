"""The methods of a trained model that work under `jit`, `vmap` and `grad`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex, Float, Inexact, Int

from csi2q_jax.captures.capture import Capture
from csi2q_jax.captures.formats.arrays import MAX_ANTENNAS
from csi2q_jax.datasets.frames import select_strongest_antenna
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import ModelCard
from csi2q_jax.inference.scoring import (
    compute_window_statistics,
    extract_features,
    score_best_matches,
)
from csi2q_jax.inference.transform_params import (
    Overrides,
    Params,
    apply_transform,
    get_transform_params,
    override_transform,
)
from csi2q_jax.models.architecture import Architecture
from csi2q_jax.models.network import Variables
from csi2q_jax.openset.decision import OpenSetState, decide
from csi2q_jax.openset.scorer import (
    AnyArray,
    FrameFeatures,
    Scorer,
    SufficientStatistics,
    build_scorer,
    compute_claim_scores,
)
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.registry import Component


class DifferentiableModel:
    """The base class of `Fingerprinter`, which documents the attributes."""

    devices: tuple[str, ...]
    card: ModelCard
    architecture: Architecture
    weights: Variables
    scorer_component: Component
    open_set: OpenSetState

    @property
    def scorer(self) -> Scorer:
        """The open-set scorer."""
        return build_scorer(self.scorer_component)

    @property
    def transform_params(self) -> Params:
        """The model's own transform, fixed or learned, as arrays to differentiate.

        They are `TransformParams` if an extractor reads the preamble, as in the paper preset, and
        otherwise `ResidualParams`.
        """
        self._require_csi_model()
        return get_transform_params(self.architecture, self.weights)

    def transform(
        self, csi: Complex[ArrayLike, "*frames 52"]
    ) -> tuple[Inexact[Array, "frames antennas _"], Bool[Array, "frames antennas"]]:
        """Applies the model's own transform, where `csi2q_jax.transform` applies the paper's.

        Args:
            csi: As for `compute_logits`.

        Returns:
            The complex preambles if `transform_params` are `TransformParams`, or else the 312
            whitened residual features; and whether the transform accepts each antenna.
        """
        self._require_csi_model()
        samples = self._prepare_traced_samples(csi)
        return apply_transform(self.architecture, self._device_weights, samples)

    def compute_logits(
        self,
        csi: Complex[ArrayLike, "*frames 52"],
        *,
        weights: Variables | None = None,
        params: Overrides | None = None,
    ) -> Float[Array, "frames logits"]:
        """Computes the classifier's logits. The method works under `jit`, `vmap` and `grad`.

        Args:
            csi: Shape `[frames, antennas, 52]`, `[frames, 52]` or `[52]`. An absent antenna is all
                zeros. Unlike `identify`, the method does not detect exchanged components.
            weights: Replaces `self.weights`.
            params: Replaces `self.transform_params`. A dict replaces the fields that it names.

        Returns:
            The antennas' mean, weighted by amplitude. `logit_indices` gives each device's column.

        Raises:
            InputError: The shape is invalid, or `params` cannot have any effect on this model.
        """
        return jnp.asarray(self._extract_traced_features(csi, weights, params).logits)

    def compute_embeddings(
        self,
        csi: Complex[ArrayLike, "*frames 52"],
        *,
        weights: Variables | None = None,
        params: Overrides | None = None,
    ) -> Float[Array, "frames embedding"]:
        """Computes the classifier's hidden layer. The method works under `jit`, `vmap` and `grad`.

        Args:
            csi: As for `compute_logits`.
            weights: As for `compute_logits`.
            params: As for `compute_logits`.

        Returns:
            The antennas' mean, weighted by amplitude.
        """
        return jnp.asarray(self._extract_traced_features(csi, weights, params).mean_embedding)

    def compute_unknown_scores(
        self,
        csi: Complex[ArrayLike, "*frames 52"],
        window: int = 1,
        *,
        normalize: bool = True,
        weights: Variables | None = None,
        params: Overrides | None = None,
    ) -> Float[Array, " windows"]:
        """Scores frames or windows as unknown. The method works under `jit`, `vmap` and `grad`.

        Args:
            csi: One transmitter's frames, as for `compute_logits`.
            window: Number of consecutive frames per score. The last window may be shorter.
            normalize: If false, the result is the claim score of the best match. It does not
                saturate, whereas OpenMax's probability has no gradient near 0 and 1.
            weights: As for `compute_logits`.
            params: As for `compute_logits`.

        Returns:
            By default, the `unknown_score` of `identify`, from 0 to 1.
        """
        statistics = self._compute_traced_statistics(csi, window, weights, params)
        if not normalize:
            return score_best_matches(self.scorer, self._device_open_set, statistics)
        return decide(self.scorer, self._device_open_set, statistics).probabilities[:, -1]

    def compute_claim_scores(
        self,
        csi: Complex[ArrayLike, "*frames 52"],
        claims: str | Int[ArrayLike, "*windows"],
        window: int = 1,
        *,
        weights: Variables | None = None,
        params: Overrides | None = None,
    ) -> Float[Array, " windows"]:
        """Scores frames or windows against a claimed identity, under `jit`, `vmap` and `grad` too.

        Args:
            csi: One transmitter's frames, as for `compute_logits`.
            claims: A device's name, or an index into `devices`, or one index per window.
            window: Number of consecutive frames per score. The last window may be shorter.
            weights: As for `compute_logits`.
            params: As for `compute_logits`.

        Returns:
            The scores that `watch` uses, on a logarithmic scale that is higher for a worse match.
            The score is NaN for an index outside `devices`.

        Raises:
            InputError: `claims` is the name of no enrolled device.
        """
        if isinstance(claims, str):
            if claims not in self.devices:
                raise InputError(f"claims must be a name in model.devices, got {claims!r}.")
            claims = self.devices.index(claims)
        statistics = self._compute_traced_statistics(csi, window, weights, params)
        if jnp.shape(claims) not in ((), (1,), statistics.frame_count.shape):
            raise InputError(
                f"claims must be one index, or one for each of the {len(statistics.frame_count)} "
                f"windows, got the shape {jnp.shape(claims)}."
            )
        indices = jnp.broadcast_to(jnp.asarray(claims), statistics.frame_count.shape)
        scores = compute_claim_scores(
            self.scorer, self._device_open_set.scorer, statistics, indices
        )
        return jnp.where((indices >= 0) & (indices < len(self.devices)), scores, jnp.nan)

    def _reshape_samples(self, samples: AnyArray) -> Any:
        width = self.card.sample_width
        if samples.shape[-1:] != (width,) or samples.ndim > 3 or not np.iscomplexobj(samples):
            unit = "subcarriers" if width == SUBCARRIER_COUNT else "preamble samples"
            raise InputError(
                f"csi must be complex [frames, antennas, {width}] or [frames, {width}], with "
                f"{width} {unit}, got {samples.dtype} {list(samples.shape)}."
            )
        samples = samples if samples.ndim == 3 else samples.reshape(-1, 1, width)
        if not 1 <= samples.shape[1] <= MAX_ANTENNAS:
            raise InputError(
                f"A frame must have 1 to {MAX_ANTENNAS} antennas, got {samples.shape[1]}. Order "
                f"the axes as [frames, antennas, {width}]."
            )
        return samples

    def _prepare_traced_samples(self, csi: ArrayLike) -> Complex[Array, "frames antennas width"]:
        """Does the work of `prepare_samples` and `orient_array` with JAX operations."""
        if isinstance(csi, Capture):
            raise InputError("csi must be an array, got a Capture. Pass its csi attribute.")
        samples = self._reshape_samples(jnp.asarray(csi))
        if len(samples) == 0:
            raise InputError("csi must have at least 1 frame, got 0.")
        if self.card.antennas == "strongest":
            samples = select_strongest_antenna(samples)
        if self.card.component_order == "imaginary_first":
            samples = jax.lax.complex(samples.imag, samples.real)
        return samples

    def _require_csi_model(self) -> None:
        if self.card.sample_width != SUBCARRIER_COUNT:
            raise InputError(
                "This model reads time-domain preambles, so a transform cannot have any effect on "
                "it. Use a model that was trained on CSI."
            )

    def _extract_traced_features(
        self, csi: ArrayLike, weights: Variables | None, params: Overrides | None
    ) -> FrameFeatures:
        samples = self._prepare_traced_samples(csi)
        weights = self._device_weights if weights is None else weights
        if missing := sorted(x for x in self.weights if self.weights[x] and x not in weights):
            raise InputError(
                f"weights lacks the collection {missing[0]!r}. Pass a tree like model.weights, "
                'such as model.weights | {"params": params}.'
            )
        if params is not None:
            self._require_csi_model()
            weights = override_transform(self.architecture, weights, params)
        return extract_features(self.architecture, self.scorer, weights, samples)

    def _compute_traced_statistics(
        self, csi: ArrayLike, window: int, weights: Variables | None, params: Overrides | None
    ) -> SufficientStatistics:
        require_window(window)
        features = self._extract_traced_features(csi, weights, params)
        return compute_window_statistics(self.scorer, self._device_open_set, features, window)

    @functools.cached_property
    def _device_weights(self) -> Variables:
        return _copy_to_device(self.weights)

    @functools.cached_property
    def _device_open_set(self) -> OpenSetState:
        return _copy_to_device(self.open_set)


def _copy_to_device[Tree](tree: Tree) -> Tree:
    # Under `jax.jit`, the copy would otherwise be a tracer, which must not be cached.
    with jax.ensure_compile_time_eval():
        return jax.device_put(tree)


def require_window(window: int) -> None:
    """Raises an `InputError` if `window` is below 1."""
    if window < 1:
        raise InputError(f"window must be at least 1, got {window}.")
