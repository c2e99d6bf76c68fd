"""A model's expected performance and its limits as text, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from csi2q_jax.datasets.splits import NO_SPLIT
from csi2q_jax.reporting.labels import format_score, format_window_length

EXPECTED_LABELS = {"accuracy": "Accuracy", "far": "FAR", "frr": "FRR", "ccr": "CCR"}
"""Column headings, by key of each window length's entry in "expected"."""
EXPECTED_TITLE = "Expected performance, estimated from the training captures"


def format_expectations(about: Mapping[str, Any]) -> Iterator[str]:
    """Formats the expected error rates and the limits of a model.

    Args:
        about: A model card's `about`. That of a format-1 model has no expectations.

    Yields:
        Lines, whose device names are not escaped.
    """
    if not about.get("expected"):
        yield "Expected performance: none is stored. Train the model again to estimate it."
        return
    yield EXPECTED_TITLE
    yield "".join(f"{heading:>10}" for heading in ("Frames", *EXPECTED_LABELS.values()))
    for length, rates in about["expected"].items():
        cells = (format_score(name, rates[name]) for name in EXPECTED_LABELS)
        yield "".join(f"{cell:>10}" for cell in (length, *cells))
    yield from (f"  {x}" for x in (*describe_estimation(about), describe_required_frames(about)))
    if pairs := about["confusable_pairs"]:
        yield "Confusable devices"
        for pair in pairs:
            device, other = pair["devices"]
            yield f"  {device} can be accepted as {other} ({pair['rate']:.0%} of its windows)."
    if recommendations := about["recommendations"]:
        yield "What to capture next"
        yield from (f"  {text}" for text in recommendations)


def describe_estimation(about: Mapping[str, Any]) -> list[str]:
    """Describes the trials behind the expected error rates.

    Args:
        about: A model card's `about`, with expectations.

    Returns:
        Sentences.
    """
    sentences = [
        f"Accuracy, FRR and CCR come from held-out training data: {about['validation']}.",
        "Expect worse rates on other days, in other locations and with other receivers.",
    ]
    if about["validation"] == NO_SPLIT:
        sentences[0] = "No frames were held out, so accuracy, FRR and CCR are far too optimistic."
    sentences.append(
        "FAR comes from left-out or simulated devices. More similar ones can exceed it."
    )
    changes = about.get("changes", [])
    if any(not change.startswith("calibrated ") for change in changes):
        sentences.append("All of this describes the devices at training, which have since changed.")
    return sentences


def describe_required_frames(about: Mapping[str, Any]) -> str:
    """Returns a sentence on the window length that the model with the card's `about` needs."""
    if (length := about["frames_for_decision"]) is None:
        longest = format_window_length(max(map(int, about["expected"])))
        return f"No window of up to {longest} reaches a CCR of 80%, so expect few genuine verdicts."
    return (
        f"A CCR of 80% needs {format_window_length(length)} per window, and a genuine verdict "
        f"needs {format_window_length(about['frames_for_verdict'])} or more."
    )
