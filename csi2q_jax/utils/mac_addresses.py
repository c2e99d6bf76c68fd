"""Parsing and classifying MAC addresses."""

import re

from csi2q_jax.errors import InputError

MAC_PATTERN = re.compile(r"(?:[0-9a-f]{2}[:.-]?){5}[0-9a-f]{2}", re.IGNORECASE)


def normalize_mac(text: str, source: str = "") -> str:
    """Converts a MAC address to lower case with colons.

    Args:
        text: Six bytes in hexadecimal, separated by colons, hyphens, periods or nothing.
        source: The file or argument that `text` comes from, for the error message.

    Returns:
        An address such as "00:11:22:aa:bb:cc".

    Raises:
        InputError: `text` is not a MAC address.
    """
    if not MAC_PATTERN.fullmatch(text.strip()):
        prefix = f"{source}: " if source else ""
        raise InputError(f"{prefix}{text[:40]!r} is not a MAC. Write it as 00:11:22:aa:bb:cc.")
    return ":".join(re.findall("[0-9a-f]{2}", text.lower()))


def is_locally_administered(mac: str) -> bool:
    """Tests the U/L bit, which is set in randomized addresses and clear in burned-in ones.

    Args:
        mac: A normalized address.

    Returns:
        Whether software assigned the address.
    """
    return bool(int(mac[:2], 16) & 0b10)


def are_distinct_burned_in_addresses(first: str, second: str) -> bool:
    """Tests whether two addresses imply two radios.

    Args:
        first: A normalized address.
        second: Another one.

    Returns:
        Whether both are burned in and differ before the last hexadecimal digit, which an access
        point varies between its BSSIDs.
    """
    is_local = is_locally_administered(first) or is_locally_administered(second)
    return not is_local and first[:-1] != second[:-1]
