"""The result of a check, and its conversion to an exception."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from csi2q_jax.errors import InputError

_MAX_LISTED_ITEMS = 6
_MAX_RAISED_ERRORS = 5


class Problem(NamedTuple):
    """One finding of a check.

    Attributes:
        severity: An error stops a run. A warning does not.
        code: Stable identifier of the check, such as "shared-mac".
        message: The cause and the remedy, in one line.
        files: Every path concerned. `message` may abbreviate this list.
    """

    severity: Literal["error", "warning"]
    code: str
    message: str
    files: tuple[str, ...] = ()


def format_list(items: Iterable[object]) -> str:
    """Joins items with commas, abbreviating a long list.

    Args:
        items: Paths, names or other values.

    Returns:
        The first few items, and the number of the others.
    """
    texts = [str(item) for item in items]
    listed = ", ".join(texts[:_MAX_LISTED_ITEMS])
    omitted_count = len(texts) - _MAX_LISTED_ITEMS
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def require_no_errors(problems: Sequence[Problem]) -> list[str]:
    """Raises the errors among `problems`.

    Args:
        problems: The results of checks.

    Returns:
        The messages of the warnings.

    Raises:
        InputError: There is at least one error. The message joins the first few.
    """
    errors = [problem.message for problem in problems if problem.severity == "error"]
    if len(errors) > _MAX_RAISED_ERRORS:
        errors[_MAX_RAISED_ERRORS:] = [f"`csi2q check` lists all {len(errors):,} errors."]
    if errors:
        raise InputError(" ".join(errors))
    return [problem.message for problem in problems]
