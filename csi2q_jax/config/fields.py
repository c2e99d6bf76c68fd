"""The declaration of one setting: its default, description and range."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple


class Constraint(NamedTuple):
    """The valid values of a setting, as text and as a predicate."""

    description: str
    is_satisfied: Callable[[Any], bool]


def require_range(minimum: float, maximum: float) -> Constraint:
    """Returns the constraint to a closed interval."""
    return Constraint(f"from {minimum:,} to {maximum:,}", lambda value: minimum <= value <= maximum)


def require_choice(*choices: str) -> Constraint:
    """Returns the constraint to one of `choices`."""
    return Constraint("one of " + ", ".join(choices), lambda value: value in choices)


_ANY = Constraint("", lambda _: True)


def make_field(default: Any, description: str, constraint: Constraint = _ANY) -> Any:
    """Returns the dataclass field of a setting."""
    metadata = {"description": description, "constraint": constraint}
    return dataclasses.field(default=default, metadata=metadata)
