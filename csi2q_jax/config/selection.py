"""The names of the components that the settings select without naming them."""

from csi2q_jax.config.schema import Settings


def select_extractor(settings: Settings, is_csi: bool) -> str:
    """Returns `model.extractor` with "auto" resolved. `is_csi` is false for preambles."""
    if settings.model.extractor != "auto":
        return settings.model.extractor
    return "tcn" if _needs_extractor(settings) or not is_csi else "none"


def select_scorer(settings: Settings, is_csi: bool) -> str:
    """Returns `openmax.scorer`, or else that of `openmax.space`. `is_csi` is as above."""
    names = {"fingerprint": "fingerprint" if is_csi else "prototype", "signature": "prototype"}
    return settings.openmax.scorer or names.get(settings.openmax.space, "openmax")


def _needs_extractor(settings: Settings) -> bool:
    """Whether a setting would have no effect, or leave no network, without the primary branch."""
    model, defaults = settings.model, Settings()
    return bool(
        settings.auxiliary_weight
        or settings.train.learn_transform
        or settings.transform != defaults.transform
        or (model.front_end, model.channels) != (defaults.model.front_end, defaults.model.channels)
        or model.front_end_kwargs
        or not model.residual_width
    )
