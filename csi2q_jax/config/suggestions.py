"""The setting that a misspelled or abbreviated name stands for."""

import difflib
import re
from collections.abc import Iterable

from csi2q_jax.config.schema import FIELDS

# The names that other libraries and the paper use, by the last part of a setting's name.
_SYNONYMS = {
    "learning_rate": "lr base_lr init_lr initial_lr peak_lr step_size eta",
    "pretraining_learning_rate": "pretraining_lr pretrain_lr",
    "weight_decay": "wd l2 regularization",
    "batch_size": "bs batch minibatch global_batch_size",
    "epochs": "max_epochs train_epochs",
    "min_steps": "steps max_steps total_steps train_steps iterations iters",
    "echoes": "multipath",
    "initial_model": "init init_from finetune fine_tune",
    "frozen": "freeze",
    "checkpoint_seconds": "checkpoint_every checkpoint_interval save_interval",
    "weight": "lambda lam aux_weight auxiliary_weight",
    "false_acceptance_rate": "far fpr fmr",
    "false_refusal_rate": "frr fnr fnmr false_rejection_rate",
    "threshold": "delta",
    "tail": "tail_size",
    "strangers": "unknown unknown_devices impostors",
    "places": "locations",
    "devices": "classes transmitters",
    "tone_weights": "subcarrier_weights",
    "extractor": "arch architecture backbone encoder network",
    "channels": "width filters",
    "embedding": "embedding_size embedding_dim embed_dim hidden_size hidden_dim",
    "dtype": "precision",
    "validation_fraction": "val_fraction val_split validation_split",
    "test_fraction": "test_size test_split",
    "path": "dir directory data_dir train_path train_dir",
    "test_path": "test_dir",
    "sample_rate": "fs sampling_rate",
    "seed": "rng random_seed random_state",
}
_COUNT_AFFIX = re.compile(r"^(n|num|nb)_|_count$")
_MISSPELLING_SIMILARITY, _SUGGESTION_SIMILARITY = 0.8, 0.7


def suggest_setting(name: str, custom_names: Iterable[str] = ()) -> str:
    """Advises on a name that is not a setting.

    Args:
        name: The dotted name.
        custom_names: The config's own keys, which may be meant too.

    Returns:
        A sentence that names the closest setting, if one is close.
    """
    section, _, key = _normalize_name(name).rpartition(".")

    def score_setting(candidate: str) -> float:
        other_section, _, other_key = candidate.rpartition(".")
        similarity = _compare_keys(key, other_key)
        # A whole word, as `smoothing` in `label_smoothing`, is weaker evidence than a synonym.
        if {*key.split("_")} <= {*other_key.split("_")}:
            similarity = max(similarity, _MISSPELLING_SIMILARITY)
        if similarity < _SUGGESTION_SIMILARITY:
            return 0
        return similarity + _is_same_section(section, other_section) / 5

    best = max([*FIELDS, *custom_names], key=score_setting)
    return f"Did you mean {best}?" if score_setting(best) else "See csi2q train --settings."


def is_misspelled_setting(name: str) -> bool:
    """Returns whether the key `name` of a config is too close to a setting to be a user's own."""
    section, _, key = _normalize_name(name).rpartition(".")
    for candidate in FIELDS:
        other_section, _, other_key = candidate.rpartition(".")
        if (not section or _is_same_section(section, other_section)) and (
            _compare_keys(key, other_key) >= _MISSPELLING_SIMILARITY
        ):
            return True
    return False


def _is_same_section(section: str, other: str) -> bool:
    is_abbreviation = bool(section) and other.startswith(section)
    return is_abbreviation or _compare_text(section, other) >= _SUGGESTION_SIMILARITY


def _normalize_name(name: str) -> str:
    return name[-200:].lower().replace("-", "_").replace(" ", "")


def _compare_keys(key: str, setting_key: str) -> float:
    key = _COUNT_AFFIX.sub("", key)
    synonyms = _SYNONYMS.get(setting_key, "").split()
    return 1 if {key, f"{key}s"} & {*synonyms} else _compare_text(key, setting_key)


def _compare_text(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()
