"""The conditions under which a setting cannot affect a run."""

import fnmatch
import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from csi2q_jax.config.schema import FIELDS, Settings
from csi2q_jax.config.selection import select_extractor, select_scorer
from csi2q_jax.errors import InputError

_log = logging.getLogger(__name__)
# The indices of the 12 subcarriers of the L-STF, among the 52.
_STF_INDICES = (*range(2, 26, 4), *range(29, 52, 4))


class Rule(NamedTuple):
    """One cause for settings to have no effect.

    Attributes:
        patterns: Space-separated glob patterns of the settings' names.
        applies: Whether the cause is present.
        cause: Completes "NAME has no effect, because".
        remedy: Completes "Remove it, or".
    """

    patterns: str
    applies: Callable[[Settings], object]
    cause: str
    remedy: str


def find_ineffective_settings(settings: Settings) -> dict[str, Rule]:
    """Finds the settings whose values cannot affect a run, whatever its data.

    Args:
        settings: The settings of a run.

    Returns:
        The first rule that applies to each such setting, by its name.
    """
    found: dict[str, Rule] = {}
    for rule in RULES:
        if rule.applies(settings):
            for pattern in rule.patterns.split():
                found = dict.fromkeys(fnmatch.filter(FIELDS, pattern), rule) | found
    return {name: found[name] for name in FIELDS if name in found}


def require_effective_changes(all_settings: Iterable[Settings]) -> None:
    """Checks that each value that a user has changed can affect at least one run.

    Args:
        all_settings: The settings of one run, or of each run of a sweep.

    Raises:
        InputError: A changed setting has no effect in any of the runs that change it.
    """
    rules: dict[str, Rule] = {}
    effective_names: set[str] = set()
    for settings in all_settings:
        ineffective = find_ineffective_settings(settings)
        rules |= {k: v for k, v in ineffective.items() if k in settings.changed_names}
        effective_names |= settings.changed_names - ineffective.keys()
    names_by_rule: dict[Rule, list[str]] = {}
    for name, rule in rules.items():
        if name not in effective_names:
            names_by_rule.setdefault(rule, []).append(name)
    if names_by_rule:
        raise InputError(" ".join(_describe_rule(*item) for item in names_by_rule.items()))


def warn_of_overruled_epochs(settings: Settings, row_count: int) -> None:
    """Logs a warning if a preset's `train.min_steps` outlasts the user's epochs of `row_count`."""
    train = settings.train
    is_chosen = settings.changed_names & {"train.epochs", "train.min_steps"} == {"train.epochs"}
    if is_chosen and train.epochs * row_count < train.min_steps * train.batch_size:
        _log.warning(
            "train.epochs=%d has no effect on this data, because train.min_steps=%d is longer. "
            "Set train.min_steps=0 to train for that many epochs.",
            train.epochs,
            train.min_steps,
        )


def _describe_rule(rule: Rule, names: list[str]) -> str:
    verb, pronoun = ("has", "it") if len(names) == 1 else ("have", "them")
    return (
        f"{', '.join(names)} {verb} no effect, because {rule.cause}. Remove {pronoun}, or "
        f"{rule.remedy}."
    )


def _has_source(x: Settings) -> bool:
    return bool(x.data.path or x.data.iq_path or x.data.dataset)


def _has_preambles(x: Settings) -> bool:
    """Whether the frames are time-domain samples instead of CSI."""
    if x.data.dataset:
        return x.data.dataset.partition("/")[0].endswith("_iq")
    return x.data.estimator == "none" and not x.data.path


def _simulates_test_set(x: Settings) -> bool:
    return not _has_source(x) and x.simulator.days * x.simulator.receivers > 1


def _has_no_split(x: Settings) -> bool:
    has_test_split = x.data.test_fraction and not (x.data.test_path or _simulates_test_set(x))
    return not has_test_split and not x.openmax.validation_fraction


def _get_extractor(x: Settings) -> str:
    return select_extractor(x, not _has_preambles(x))


def _get_scorer(x: Settings) -> str:
    return select_scorer(x, not _has_preambles(x))


def _has_plugin_extractor(x: Settings) -> bool:
    # The registry imports JAX, which listing the settings of a preset does not need.
    if _get_extractor(x) in ("none", "tcn"):
        return False
    from csi2q_jax.models.extractors import BUILT_IN_EXTRACTORS

    return _get_extractor(x) not in BUILT_IN_EXTRACTORS


def _ignores_front_end(x: Settings) -> bool:
    """A plugin's scorer or loss, or an initial model's extractor, may also read its output."""
    has_plugin = x.openmax.scorer or x.train.pretraining_loss or x.train.loss != "cross_entropy"
    return _get_extractor(x) == "none" and not has_plugin and not x.train.initial_model


def _is_fixed(x: Settings, **values: float) -> bool:
    """Whether the transform has `values` throughout training."""
    is_equal = all(getattr(x.transform, name) == value for name, value in values.items())
    return is_equal and not x.train.learn_transform


def _has_common_weight(x: Settings, indices: Iterable[int]) -> bool:
    """Whether the subcarrier weights are not the default, but are equal at `indices`."""
    weights = x.transform.tone_weights
    first, *others = {weights[index] for index in indices}
    return not others and first > 0 and set(weights) != {1}


def _replace_by_keyword(name: str, component: str, keyword: str) -> Rule:
    """Returns the rule that the `keyword` argument of `component` takes precedence over `name`."""
    kwargs_name = f"{component}_kwargs"
    return Rule(
        name,
        lambda x: keyword in x.to_flat_dict()[kwargs_name],
        f"{kwargs_name}.{keyword} takes precedence",
        f"remove {kwargs_name}.{keyword}",
    )


_SOURCE_PHASE = "auxiliary.devices auxiliary.places auxiliary.frames auxiliary.epochs"
_SOURCE_PHASE += " auxiliary.learning_rate auxiliary.cache_dir"
_TRANSFORM = "transform.* train.learn_transform"

RULES = (
    Rule(
        "simulator.*",
        _has_source,
        "the frames come from data.path, data.iq_path or data.dataset",
        "remove that source to train on simulated devices",
    ),
    Rule(
        "simulator.antennas",
        _has_preambles,
        "simulated IQ has one antenna",
        "set data.estimator to ls or mmse",
    ),
    Rule(
        "data.estimator",
        lambda x: x.data.path or x.data.dataset,
        "no channel is estimated for data.path or data.dataset",
        "give IQ recordings as data.iq_path",
    ),
    Rule(
        "data.sample_rate data.equalise",
        lambda x: not x.data.iq_path and not (x.auxiliary.path and x.auxiliary_weight),
        "the run reads no IQ recordings",
        "set data.iq_path or auxiliary.path",
    ),
    Rule(
        "data.component_order",
        lambda x: x.data.iq_path,
        "data.iq_path holds no Nexmon captures",
        "give Nexmon captures as data.path",
    ),
    Rule(
        "data.max_examples",
        lambda x: not x.data.path,
        "only data.path and data.test_path are sampled",
        "limit each device's frames with data.max_frames",
    ),
    Rule(
        "data.dataset_dir data.manual_dir",
        lambda x: not x.data.dataset and not (x.auxiliary.dataset and x.auxiliary_weight),
        "the run uses no published data set",
        "set data.dataset or auxiliary.dataset. A directory of captures is data.path",
    ),
    Rule(
        "data.test_fraction",
        # A fraction of 0 states what happens.
        lambda x: x.data.test_path and x.data.test_fraction,
        "the test set is data.test_path",
        "remove data.test_path",
    ),
    Rule(
        "data.test_fraction",
        lambda x: _simulates_test_set(x) and x.data.test_fraction,
        "the test set is the last simulated day or receiver",
        "set simulator.days=1 and simulator.receivers=1",
    ),
    Rule(
        "data.split",
        _has_no_split,
        "no frames are held out for testing or validation",
        "set openmax.validation_fraction above 0",
    ),
    Rule(
        "data.seed",
        lambda x: _has_no_split(x) and _has_source(x),
        "no frames are simulated or held out",
        "set seed, which seeds the training",
    ),
    Rule(
        f"{_TRANSFORM} model.residual_width train.echoes",
        _has_preambles,
        "the frames are IQ preambles, and not CSI",
        "train on CSI",
    ),
    Rule(
        "model.channels",
        lambda x: _get_extractor(x) == "none",
        "model.extractor is none",
        "set model.extractor=tcn",
    ),
    Rule(
        f"{_TRANSFORM} model.front_end model.front_end_kwargs",
        _ignores_front_end,
        "model.extractor is none, so no layer reads the front end's output",
        "set model.extractor=tcn",
    ),
    Rule(
        "model.channels",
        _has_plugin_extractor,
        "only the built-in extractors receive it",
        "set the extractor's width in model.extractor_kwargs",
    ),
    _replace_by_keyword("model.channels", "model.extractor", "channels"),
    Rule(
        "transform.*",
        lambda x: x.model.front_end != "preamble",
        "only the preamble front end applies the transform",
        "set model.front_end=preamble",
    ),
    _replace_by_keyword("transform.*", "model.front_end", "transform"),
    _replace_by_keyword("train.learn_transform", "model.front_end", "trainable"),
    Rule(
        "transform.unwrapping transform.jitter_softness",
        lambda x: not x.transform.jitter,
        "transform.jitter=0 skips jitter correction",
        "set transform.jitter above 0",
    ),
    Rule(
        "transform.clipping",
        lambda x: _is_fixed(x, division=0),
        "transform.division=0 leaves no ratios to clip",
        "set transform.division above 0",
    ),
    Rule(
        "transform.stf_weight transform.ltf_weight transform.window",
        lambda x: _is_fixed(x, synthesis=0),
        "transform.synthesis=0 synthesizes no fields",
        "set transform.synthesis above 0",
    ),
    Rule(
        "transform.stf_weight",
        lambda x: _is_fixed(x, synthesis=1, ltf_weight=0) and x.transform.stf_weight,
        "with transform.ltf_weight=0, the normalization to unit power cancels it",
        "set transform.ltf_weight above 0",
    ),
    Rule(
        "transform.ltf_weight",
        lambda x: _is_fixed(x, synthesis=1, stf_weight=0) and x.transform.ltf_weight,
        "with transform.stf_weight=0, the normalization to unit power cancels it",
        "set transform.stf_weight above 0",
    ),
    Rule(
        "transform.tone_weights",
        lambda x: _is_fixed(x) and _has_common_weight(x, range(52)),
        "the normalization to unit power cancels a common weight",
        "give the subcarriers different weights",
    ),
    Rule(
        "transform.tone_weights",
        lambda x: _is_fixed(x, synthesis=1, ltf_weight=0) and _has_common_weight(x, _STF_INDICES),
        "transform.ltf_weight=0 leaves only the L-STF, whose 12 subcarriers have equal weights",
        "set transform.ltf_weight above 0",
    ),
    Rule(
        "train.frozen",
        lambda x: not x.train.initial_model,
        "training starts from random weights",
        "set train.initial_model",
    ),
    Rule(
        "train.pretraining_learning_rate",
        lambda x: not x.train.pretraining_loss,
        "there is no pretraining phase",
        "set train.pretraining_loss",
    ),
    Rule(
        f"{_SOURCE_PHASE} auxiliary.path auxiliary.dataset auxiliary.pretrained",
        lambda x: not x.auxiliary_weight,
        "an auxiliary.weight of 0 skips the source phase",
        "set auxiliary.weight above 0, such as 0.3, with a model.extractor other than none",
    ),
    Rule(
        _SOURCE_PHASE,
        lambda x: x.auxiliary.pretrained,
        "auxiliary.pretrained replaces the source phase",
        "remove auxiliary.pretrained",
    ),
    Rule(
        "auxiliary.places auxiliary.frames",
        lambda x: x.auxiliary.path or x.auxiliary.dataset,
        "the auxiliary IQ is not simulated",
        "remove auxiliary.path and auxiliary.dataset",
    ),
    Rule(
        "openmax.space",
        lambda x: x.openmax.scorer,
        "openmax.scorer replaces the built-in scorer",
        "remove openmax.scorer",
    ),
    Rule(
        "openmax.prototypes",
        lambda x: _get_scorer(x) not in ("fingerprint", "prototype"),
        "this run's scorer has no prototypes",
        "use the built-in scorer with openmax.space=fingerprint or signature",
    ),
    Rule(
        "openmax.contrast",
        lambda x: _get_scorer(x) != "prototype",
        "only the scorer of the signature space has this exponent",
        "use the built-in scorer with openmax.space=signature",
    ),
    Rule(
        "openmax.distance_weight openmax.tail",
        lambda x: _get_scorer(x) not in ("prototype", "openmax"),
        "this run's scorer has no Weibull model",
        "use the built-in scorer with openmax.space=signature or logits",
    ),
    _replace_by_keyword("openmax.prototypes", "openmax.scorer", "prototype_count"),
    _replace_by_keyword("openmax.contrast", "openmax.scorer", "normalization_exponent"),
    _replace_by_keyword("openmax.distance_weight", "openmax.scorer", "distance_weight"),
    _replace_by_keyword("openmax.tail", "openmax.scorer", "tail_size"),
    Rule(
        "openmax.threshold",
        lambda x: _get_scorer(x) == "fingerprint",
        "the fingerprint scorer's threshold is always calibrated",
        "set openmax.space=logits and openmax.validation_fraction=0. "
        "openmax.false_acceptance_rate moves a calibrated threshold",
    ),
    Rule(
        "openmax.tail openmax.threshold",
        lambda x: x.openmax.validation_fraction,
        "the scorer is calibrated on validation frames",
        "set openmax.validation_fraction=0",
    ),
    Rule(
        "openmax.threshold",
        lambda x: (x.openmax.false_acceptance_rate, x.openmax.false_refusal_rate) != (None, None),
        "a target error rate sets the threshold",
        "set openmax.false_acceptance_rate and openmax.false_refusal_rate to None",
    ),
    Rule(
        "openmax.drift",
        # A drift of 0 states what happens, and also applies to a later calibration.
        lambda x: x.openmax.false_refusal_rate is None and x.openmax.drift,
        "it only widens the threshold of a target false rejection rate",
        "set openmax.false_refusal_rate",
    ),
    Rule(
        "openmax.refit openmax.hold_out_days",
        lambda x: not x.openmax.validation_fraction,
        "no frames are held out for validation",
        "set openmax.validation_fraction above 0",
    ),
    Rule(
        "openmax.hold_out_days",
        lambda x: x.data.split == "random",
        "data.split=random holds out single frames",
        "set data.split=captures",
    ),
)
"""Every rule. The first one that applies to a setting explains it."""
