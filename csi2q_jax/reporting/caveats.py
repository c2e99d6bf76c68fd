"""The limits of what a run's test metrics show."""

import numpy as np

from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets.sampling import SAMPLING_REASON
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.openset.calibration import DEFAULT_FALSE_ACCEPTANCE_RATE
from csi2q_jax.openset.scorer import build_scorer
from csi2q_jax.training.components import resolve_components
from csi2q_jax.training.data import SEPARATE_TEST_SET, Task
from csi2q_jax.utils.grouping import encode_labels


def list_caveats(task: Task, settings: Settings) -> list[str]:
    """Describes the test protocol of a run and its limits.

    Args:
        task: The run's frames and splits.
        settings: The run's settings.

    Returns:
        The sentences of "trust" in metrics.json.
    """
    notes = _describe_protocol(task, settings)
    if any(SAMPLING_REASON in note for note in task.notes):
        notes.append("A directory exceeds data.max_examples, so the run used a sample of it.")
    return notes


def _describe_protocol(task: Task, settings: Settings) -> list[str]:
    frames, test = task.enrolled, task.test
    if len(test) == 0:
        return [
            "There is no test set, so this run has no test metrics.",
            _describe_calibration(task, settings),
        ]
    notes = [_describe_test_set(task, settings)]
    if task.is_simulated:
        notes.append("The devices are simulated, so the metrics do not apply to real devices.")
    if len(frames.names) == 1:
        notes.append("With one enrolled device, closed-set accuracy is trivial. Use FAR and FRR.")
    first_rows = np.unique(encode_streams(frames), return_index=True)[1]
    capture_counts = np.bincount(encode_labels(frames.device)[first_rows])
    if single_capture_count := int(np.sum(capture_counts == 1)):
        subject = f"{single_capture_count} of {len(capture_counts)} devices each have"
        if single_capture_count == len(capture_counts):
            subject = "Each device has"
        elif single_capture_count == 1:
            subject = f"1 of {len(capture_counts)} devices has"
        notes.append(
            f"{subject} one training capture, from one location. The model may have learned the "
            "location's channel instead of the device, which only test captures from other "
            "locations can reveal."
        )
    elif not task.is_simulated:
        notes.append(
            "The metrics apply to new locations and days only if the test captures come from "
            "other locations and days than the training captures."
        )
    notes.append(_describe_calibration(task, settings))
    if set(test.names) <= set(frames.names):
        notes.append(
            "The test set has no unknown devices, so the false acceptance rate (FAR) is not "
            "measured."
        )
    if untested := sorted(set(frames.names) - set(test.names)):
        notes.append(
            f"The test set lacks {len(untested)} of the enrolled devices, such as {untested[0]}."
        )
    return notes


def _describe_calibration(task: Task, settings: Settings) -> str:
    far, frr = settings.openmax.false_acceptance_rate, settings.openmax.false_refusal_rate
    is_held_out = task.validation_mask.any()
    if far is None and frr is None:
        scorer = build_scorer(resolve_components(settings, task.enrolled.is_csi).scorer)
        if scorer.is_probabilistic and not is_held_out:
            return (
                f"The rejection threshold is fixed at {settings.openmax.threshold:g}, on scores "
                "fitted to training frames, so it bounds neither error rate on new captures."
            )
        far = DEFAULT_FALSE_ACCEPTANCE_RATE
    targets = []
    if far is not None:
        impostors = "each enrolled device left out in turn"
        if len(task.enrolled.names) == 1:
            impostors = "simulated devices"
        targets.append(f"a false acceptance rate (FAR) of {100 * far:g}% on {impostors}")
    if frr is not None:
        genuine = task.validation_split if is_held_out else "training frames, which is optimistic"
        targets.append(f"a false rejection rate (FRR) of {100 * frr:g}% on {genuine}")
    suffix = "; the stricter one applies" if len(targets) == 2 else ""
    return f"The rejection threshold was calibrated for {' and for '.join(targets)}{suffix}."


def _describe_test_set(task: Task, settings: Settings) -> str:
    if task.test_split == SEPARATE_TEST_SET:
        count = len(set(task.test.capture))
        captures = f"{count:,} capture{'s' * (count != 1)}"
        source = " from data.test_path" if settings.data.test_path else ""
        return f"Test set: {captures}{source}, disjoint from training."
    hint = "" if task.is_simulated else " data.test_fraction=0 trains on all frames."
    return f"Test set: {task.test_split}, held out from training.{hint}"
