"""Device names that are reserved, or that are variant spellings of one name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from csi2q_jax.datasets.checks.problems import Problem

RESERVED_NAMES = ("unknown", "unusable")
"""The predictions that are not devices."""


def find_reserved_names(source: Path | str, names: Collection[str]) -> list[Problem]:
    """Finds training devices whose names are those of predictions.

    Args:
        source: The origin of the devices, for the message.
        names: The device names.

    Returns:
        One error for each reserved name.
    """
    return [
        Problem(
            "error",
            "reserved-name",
            f"{source}: '{name}' is reserved for predictions, and cannot be a device name in "
            "training. Rename it, move it to the test set, or withhold it with data.strangers.",
            (str(source),),
        )
        for name in RESERVED_NAMES
        if name in names
    ]


def normalize_device_name(name: str) -> str:
    """Removes differences of letter case, spacing and Unicode form.

    Hyphens and underscores count as spacing. Spacing between two digits is kept as one space,
    because "1-11" and "11-1" are different nodes of a testbed.

    Args:
        name: A device name.

    Returns:
        A key that is equal for variant spellings of one name.
    """
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    visible = "".join(character for character in folded if unicodedata.category(character) != "Cf")
    spaced = re.sub(r"[\s_\u2010-\u2015-]+", " ", visible)
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def find_name_conflicts(sources: Mapping[str, str]) -> list[Problem]:
    """Finds names that differ only in letter case, spacing or Unicode form.

    Args:
        sources: Maps each device name to the directory, file or argument that it comes from.

    Returns:
        One error for each group of variant spellings.
    """
    variants = defaultdict(list)
    for name in sources:
        variants[normalize_device_name(name)].append(name)
    return [
        Problem(
            "error",
            "name-conflict",
            # `ascii` makes a combining accent or a no-break space visible.
            f"The device names {' and '.join(f'{name!a} ({sources[name]})' for name in names)} "
            "differ only in letter case, spacing or Unicode form. Use one spelling if they are "
            "one device; otherwise rename one of them.",
            tuple(sources[name] for name in names),
        )
        for names in variants.values()
        if len(names) > 1
    ]
