"""Translation of models, source extractors and checkpoints of format version 1 to version 2.

This is the only module that knows the old field names.
"""

from typing import Any

import numpy as np

from csi2q_jax.captures.component_order import compute_order_evidence, decide_component_order
from csi2q_jax.config.schema import FIELDS
from csi2q_jax.inference.card import has_ambiguous_order, pack_precision
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.storage import Tree

# The settings whose default was different when runs had format 1.
_FORMAT_1_DEFAULTS = {
    "data.max_examples": 0,
    "model.extractor": "tcn",
    "auxiliary.weight": 0.3,
    "openmax.space": "signature",
    "openmax.prototypes": 3,
    "openmax.false_refusal_rate": 0.05,
    "openmax.hold_out_days": False,
}
_FORMAT_1_FAST_PRESET = {"train.epochs": 4, "train.min_steps": 400}
_ALERT_FACTOR, _MIN_ALERT_DISTANCE = 1.5, 0.6
_ORDER_SAMPLE_COUNT = 256


def migrate_model(header: dict[str, Any], arrays: Tree) -> tuple[dict[str, Any], Tree]:
    """Translates a stored model or source extractor.

    Args:
        header: The content of model.json.
        arrays: The content of the weights checkpoint.

    Returns:
        Both in the current format. The header keeps its stored "format_version".
    """
    if header["format_version"] > 1:
        return header, arrays
    if header["kind"] == "source":
        extractor = {"name": header["extractor"], "kwargs": {"channels": header["channels"]}}
        arrays = {"weights": {"params": arrays["extractor"]}, "curves": arrays["curves"]}
        return header | {"extractor": extractor}, arrays
    card, openmax = dict(header["card"]), arrays["openmax"]
    card["subcarriers"], card["sample_width"] = card.pop("tones"), card.pop("width")
    if has_ambiguous_order(card["receiver"]):
        card |= _infer_order_fields(arrays["weights"])
    scorer, scorer_state = _migrate_scorer(openmax, arrays.get("projections", {}))
    header = header | {
        "card": card,
        "architecture": _migrate_architecture(header["architecture"]),
        "logit_indices": openmax["logit"].tolist(),
        "scorer": scorer,
    }
    return header, {
        "weights": _migrate_weights(arrays["weights"]),
        "open_set": {"scorer": scorer_state, **_migrate_thresholds(openmax, scorer["name"])},
    }


def migrate_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Gives settings the meaning that they had in a run of format 1.

    Args:
        values: Every setting by its dotted name.

    Returns:
        `values` with the defaults of that format.
    """
    defaults = {k: v for k, v in _FORMAT_1_DEFAULTS.items() if values[k] == FIELDS[k].default}
    if not values["openmax.validation_fraction"]:
        # Such a run used `openmax.threshold`, which a target rate would now replace.
        defaults["openmax.false_refusal_rate"] = None
    return values | defaults


def restore_preset_values(stored: dict[str, Any], changed_names: frozenset[str]) -> dict[str, Any]:
    """Returns the `stored` values of the former fast preset, except those of `changed_names`."""
    values = _FORMAT_1_FAST_PRESET.items()
    return {k: v for k, v in values if stored[k] == v and k not in changed_names}


def migrate_checkpoint(tree: Tree) -> Tree:
    """Translates a training checkpoint.

    Args:
        tree: The content of a checkpoint of either format.

    Returns:
        The content in the current format.
    """
    if "adam" not in tree:
        return tree
    adam = tree["adam"]
    moments = {name: _migrate_params(adam[name]) for name in ("mu", "nu")}
    # The states of the three transformations that `optax.adamw` chains.
    optimizer_state = {
        "0": {"count": adam["count"], **moments},
        "1": {"inner_state": {}},
        "2": {"count": adam["count"]},
    }
    state = {
        "step": tree["step"],
        "params": _migrate_params(tree["params"]),
        "collections": {},
        "optimizer_state": optimizer_state,
    }
    return {"state": state, "curves": tree["curves"]}


def _infer_order_fields(weights: Tree) -> dict[str, Any]:
    """Format 1 read all captures as real first. The whitener shows whether that was correct."""
    fields: dict[str, Any] = {"component_order": "unknown", "is_order_corrected": False}
    if "view" not in weights:
        return fields
    precision = np.asarray(weights["view"]["whitener"][:, :SUBCARRIER_COUNT], complex)
    # Draws from the covariance have the mean delay profile of the training frames.
    eigenvalues, eigenvectors = np.linalg.eigh(precision.T)
    noise = np.random.RandomState(0).randn(_ORDER_SAMPLE_COUNT, 2 * SUBCARRIER_COUNT).view(complex)
    draws = noise @ (eigenvectors / np.sqrt(eigenvalues[None])).T
    order = decide_component_order(compute_order_evidence(draws[:, None].astype(np.complex64)))
    return fields | {"component_order": order, "packed_precision": pack_precision(precision)}


def _migrate_params(params: Tree) -> Tree:
    if "discriminator" in params:
        return {"params": {"primary": params["extractor"], "classifier": params["discriminator"]}}
    return _migrate_weights(params) | {k: v for k, v in params.items() if k == "auxiliary"}


def _migrate_weights(weights: Tree) -> Tree:
    network = weights["network"]
    params = {"classifier": network["classifier"]}
    if "extractor" in network:
        params["primary"] = network["extractor"]
    if "residual_0" in network:
        params["residual"] = {"Dense_0": network["residual_0"], "Dense_1": network["residual_1"]}
    branch_names = {"transform": "primary", "view": "residual"}
    front_ends = {new: weights[old] for old, new in branch_names.items() if old in weights}
    return {"params": params} | ({"front_ends": front_ends} if front_ends else {})


def _migrate_architecture(fields: dict[str, Any]) -> dict[str, Any]:
    def make_extractor(name: str, channels: int) -> dict[str, Any] | None:
        kwargs = {"channels": channels, "dtype": fields["dtype"]}
        return None if name == "none" else {"name": name, "kwargs": kwargs}

    branches = [
        {
            "name": "primary",
            "front_end": {"name": "preamble", "kwargs": {"transform": fields["transform"]}},
            "extractor": make_extractor(fields["extractor"], fields["channels"]),
        }
    ]
    if fields["residual_width"]:
        branches.append(
            {
                "name": "residual",
                "front_end": {"name": "residual", "kwargs": {}},
                "extractor": make_extractor("dense", fields["residual_width"]),
            }
        )
    return {
        "class_count": fields["devices"],
        "branches": branches,
        "embedding_size": fields["embedding"],
        "cosine": fields["cosine"],
        "dtype": fields["dtype"],
    }


def _migrate_thresholds(openmax: Tree, scorer_name: str) -> Tree:
    """Format 1 has no calibration trials, so the alert thresholds follow from its thresholds."""
    thresholds = openmax["thresholds"]
    hazards = -np.log1p(-np.clip(thresholds.astype(float), 1e-6, 1 - 1e-6))
    limits = _ALERT_FACTOR * hazards ** (1 / openmax["shape"].mean())
    if scorer_name == "prototype":
        limits = np.maximum(limits, _MIN_ALERT_DISTANCE / np.median(openmax["scale"]))
    impostor_thresholds = np.log(limits).astype(np.float32)
    return {
        "thresholds": thresholds,
        "genuine_thresholds": thresholds,
        "impostor_thresholds": impostor_thresholds,
        "mixture_threshold": np.float32(impostor_thresholds[-1] + np.log(_ALERT_FACTOR)),
        "distributions": {},
    }


def _migrate_scorer(openmax: Tree, projections: Tree) -> tuple[dict[str, Any], Tree]:
    kwargs = {"distance_weight": float(openmax["distance_weight"])}
    state = {
        "prototypes": openmax["prototypes"],
        "weibull_shape": openmax["shape"],
        "weibull_scale": openmax["scale"],
        "logit_indices": openmax["logit"],
    }
    if not projections:
        state["prototypes"] = state["prototypes"][:, 0, 0]
        return {"name": "openmax", "kwargs": kwargs}, state
    kwargs["prototype_count"] = state["prototypes"].shape[1]
    kwargs["normalization_exponent"] = float(openmax["contrast"])
    state["projections"] = {"residual" if k == "view" else k: v for k, v in projections.items()}
    return {"name": "prototype", "kwargs": kwargs}, state
