"""Captures from different receiver types."""

from collections.abc import Iterable

from csi2q_jax.datasets.checks.problems import Problem


def find_mixed_receivers(captures: Iterable[tuple[str, str]]) -> list[Problem]:
    """Finds captures whose receiver types differ.

    Args:
        captures: The name and the receiver type of each capture.

    Returns:
        At most one error, which names one capture of each type.
    """
    examples = {receiver: name for name, receiver in captures}
    if len(examples) < 2:
        return []
    listed = ", ".join(f"{name} is from {receiver}" for receiver, name in examples.items())
    message = (
        f"The captures come from different receiver kinds ({listed}), so a model would learn the "
        "receivers instead of the transmitters. Use captures from one kind."
    )
    return [Problem("error", "mixed-receivers", message, tuple(examples.values()))]
