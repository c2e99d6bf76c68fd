"""The data sets that experiments run on, each with its evaluation protocol."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from csi2q_jax import InputError
from csi2q_jax.datasets.catalog import DATASETS, TASKS
from experiments.framework.scales import Overrides


class NotApplicableError(Exception):
    """The experiment cannot be run on this data set. The report shows the message."""


_WITHOUT_CIM = {"transform.jitter": 0, "transform.division": 0}
_WITHOUT_TDSG = {"transform.synthesis": 0}
_CSI_INPUTS: dict[str, Overrides] = {
    "raw CSI": _WITHOUT_CIM | _WITHOUT_TDSG,
    "CIM": _WITHOUT_TDSG,
    "TDSG": _WITHOUT_CIM,
    "CIM + TDSG": {},
}
_IQ_INPUTS = {"IQ": {"data.estimator": "none"}, **_CSI_INPUTS}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """A data set and its splits.

    Attributes:
        name: The name in reports.
        overrides: The settings that select and split the data.
        inputs: The settings for each network input that the data can provide.
        counterpart: The paper's most similar data set: "synthetic", "in-lab" or "in-the-wild".
        is_paper_data: Whether this is that data set.
        open_set_counts: The numbers of enrolled and of unknown devices in open-set experiments.
        open_set_overrides: Further settings for open-set experiments.
    """

    name: str
    overrides: Overrides
    inputs: Mapping[str, Overrides] = dataclasses.field(default_factory=_CSI_INPUTS.copy)
    counterpart: str = "in-lab"
    is_paper_data: bool = False
    open_set_counts: tuple[int, int] | None = None
    open_set_overrides: Overrides = dataclasses.field(default_factory=dict)

    def require_input(self, input_name: str) -> None:
        """Raises `NotApplicableError` unless `input_name` is in `inputs`."""
        if input_name not in self.inputs:
            raise NotApplicableError(f"it does not provide {input_name}")

    def split_devices(self, devices: Sequence[str], seed: int) -> tuple[list[str], list[str]]:
        """Draws `open_set_counts` devices if there are enough, or else holds out every third.

        Args:
            devices: The sorted device names.
            seed: Seed of the draw.

        Returns:
            The enrolled and the unknown devices.

        Raises:
            NotApplicableError: There are fewer than three devices.
        """
        if self.open_set_counts and sum(self.open_set_counts) <= len(devices):
            shuffled = np.random.default_rng(seed).permutation(devices).tolist()
            enrolled_count, unknown_count = self.open_set_counts
            unknown = shuffled[enrolled_count : enrolled_count + unknown_count]
            return sorted(shuffled[:enrolled_count]), sorted(unknown)
        if len(devices) < 3:
            raise NotApplicableError("it has too few devices to hold one out as unknown")
        unknown = list(devices[2::3])
        return [name for name in devices if name not in unknown], unknown


def _create_paper_protocol(
    name: str, counterpart: str, open_set_counts: tuple[int, int], test_fraction: float
) -> Protocol:
    """Section IV of the paper: frames are split at random, and WiSig is the auxiliary IQ."""
    overrides = {
        "data.dataset": name,
        "data.split": "random",
        "data.test_fraction": test_fraction,
        "auxiliary.dataset": "wisig_iq",
    }
    inputs: dict[str, Overrides] = {"TDSG": {"data.dataset": f"{name}/no_cim"}, "CIM + TDSG": {}}
    if name == "wisig_csi":
        inputs = {"IQ": {"data.dataset": "wisig_iq"}, **_CSI_INPUTS}
    return Protocol(
        name, overrides, inputs, counterpart, True, open_set_counts, {"data.test_fraction": 0.2}
    )


SIMULATOR = Protocol(
    "simulator",
    {"simulator.strangers": 0, "data.estimator": "mmse", "data.split": "random"},
    _IQ_INPUTS,
    "synthetic",
    open_set_counts=(45, 5),
)
# The paper's synthetic protocol, with SMoRFFI's IQ in the role of WiSig's.
_SMORFFI = Protocol(
    "smorffi_csi",
    {"data.dataset": "smorffi_csi/mmse", "data.split": "random"},
    {"IQ": {"data.dataset": "smorffi_iq"}, **_CSI_INPUTS},
    "synthetic",
    open_set_counts=(45, 5),
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        SIMULATOR,
        _SMORFFI,
        _create_paper_protocol("wisig_csi", "synthetic", (45, 5), 0.2),
        _create_paper_protocol("csi2q_wisig", "synthetic", (45, 5), 0.2),
        _create_paper_protocol("csi2q_lab", "in-lab", (8, 2), 0.3),
        _create_paper_protocol("csi2q_wild", "in-the-wild", (20, 5), 0.2),
    )
}


def resolve_protocol(source: str) -> Protocol:
    """Interprets an argument of `--data`.

    Args:
        source: A directory of captures, with or without train/ and test/, or a data set's name.

    Returns:
        The protocol.

    Raises:
        InputError: `source` is neither.
    """
    directory = Path(source).expanduser()
    if source in PROTOCOLS:
        return PROTOCOLS[source]
    if directory.is_dir():
        name, overrides = directory.resolve().name, _find_splits(directory, "data.path")
        name = f"{directory.resolve().parent.name}/train" if name == "train" else name
    elif source in DATASETS:
        name, overrides = source, {"data.dataset": source}
    else:
        names = ", ".join([*PROTOCOLS, *TASKS])
        raise InputError(f"{source}: there is no such directory. Give one, or one of {names}.")
    is_campus = name in ("campus", "campus/sampled", "campus/all")
    return Protocol(name, overrides, counterpart="in-the-wild" if is_campus else "in-lab")


def create_iq_protocol(directory: Path) -> Protocol:
    """Returns the paper's synthetic protocol, with CSI estimated from the IQ in `directory`."""
    overrides = _find_splits(directory.expanduser(), "data.iq_path") | {"data.estimator": "mmse"}
    name = directory.resolve().name
    return Protocol(name, overrides, _IQ_INPUTS, "synthetic", open_set_counts=(45, 5))


def _find_splits(directory: Path, setting: str) -> dict[str, str]:
    train, test = directory / "train", directory / "test"
    if not train.is_dir():
        return {setting: str(directory)}
    return {setting: str(train), "data.test_path": str(test) if test.is_dir() else ""}
