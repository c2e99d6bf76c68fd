"""Open-set identification of WiFi transmitters by the hardware fingerprint in their CSI."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from csi2q_jax.captures import Capture as Capture
    from csi2q_jax.captures import read_capture as read_capture
    from csi2q_jax.cross_validation import cross_validate as cross_validate
    from csi2q_jax.datasets.directory import load_folder as load_folder
    from csi2q_jax.errors import InputError as InputError
    from csi2q_jax.evaluation.explanation.analysis import explain_capture as explain_capture
    from csi2q_jax.evaluation.metrics import evaluate as evaluate
    from csi2q_jax.features.augmentation import Augmentation as Augmentation
    from csi2q_jax.features.front_end import FrontEnd as FrontEnd
    from csi2q_jax.features.residual_params import ResidualParams as ResidualParams
    from csi2q_jax.inference.adaptation import adapt as adapt
    from csi2q_jax.inference.enrollment import enrol as enrol
    from csi2q_jax.inference.enrollment import remove_device as remove_device
    from csi2q_jax.inference.fingerprinter import Fingerprinter as Fingerprinter
    from csi2q_jax.inference.identification import Identification as Identification
    from csi2q_jax.inference.operating_point import calibrate as calibrate
    from csi2q_jax.losses import Batch as Batch
    from csi2q_jax.models.network import Outputs as Outputs
    from csi2q_jax.openset.scorer import FrameFeatures as FrameFeatures
    from csi2q_jax.openset.scorer import Scorer as Scorer
    from csi2q_jax.openset.scorer import Scores as Scores
    from csi2q_jax.openset.scorer import SufficientStatistics as SufficientStatistics
    from csi2q_jax.phy.preamble import synthesize_preamble as synthesize_preamble
    from csi2q_jax.phy.transform import TransformParams as TransformParams
    from csi2q_jax.phy.transform import transform as transform
    from csi2q_jax.pipeline import train_and_evaluate as train_and_evaluate
    from csi2q_jax.pipeline import train_together as train_together
    from csi2q_jax.registry import register_augmentation as register_augmentation
    from csi2q_jax.registry import register_extractor as register_extractor
    from csi2q_jax.registry import register_front_end as register_front_end
    from csi2q_jax.registry import register_loss as register_loss
    from csi2q_jax.registry import register_scorer as register_scorer
    from csi2q_jax.reporting.explanation_page import write_explanation as write_explanation
    from csi2q_jax.sweep import run_sweep as run_sweep
    from csi2q_jax.training.settings import load_config as load_config
    from csi2q_jax.watching.maintenance import refresh_device as refresh_device
    from csi2q_jax.watching.watcher import Watcher as Watcher

# Names are imported on first use, since importing JAX takes longer than `csi2q --help` may.
_MODULES = {
    "load_config": "training.settings",
    "train_and_evaluate": "pipeline",
    "train_together": "pipeline",
    "run_sweep": "sweep",
    "cross_validate": "cross_validation",
    "evaluate": "evaluation.metrics",
    "Fingerprinter": "inference.fingerprinter",
    "Identification": "inference.identification",
    "enrol": "inference.enrollment",
    "remove_device": "inference.enrollment",
    "adapt": "inference.adaptation",
    "calibrate": "inference.operating_point",
    "Watcher": "watching.watcher",
    "explain_capture": "evaluation.explanation.analysis",
    "write_explanation": "reporting.explanation_page",
    "refresh_device": "watching.maintenance",
    "read_capture": "captures",
    "Capture": "captures",
    "load_folder": "datasets.directory",
    "transform": "phy.transform",
    "TransformParams": "phy.transform",
    "ResidualParams": "features.residual_params",
    "synthesize_preamble": "phy.preamble",
    "register_extractor": "registry",
    "register_front_end": "registry",
    "register_augmentation": "registry",
    "register_loss": "registry",
    "register_scorer": "registry",
    "FrontEnd": "features.front_end",
    "Augmentation": "features.augmentation",
    "Outputs": "models.network",
    "Batch": "losses",
    "Scorer": "openset.scorer",
    "FrameFeatures": "openset.scorer",
    "SufficientStatistics": "openset.scorer",
    "Scores": "openset.scorer",
    "InputError": "errors",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
