"""Escaping of user-provided text for terminals, reports and spreadsheets."""

import re

# Control characters, line separators, bidirectional overrides and unpaired surrogates.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replaces control characters with their backslash escapes.

    Args:
        text: Untrusted text, such as a device name or a path.

    Returns:
        Text that cannot emit a terminal escape sequence or reorder the text after it.
    """
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_csv_cell(text: str) -> str:
    """Escapes control characters, and prefixes a spreadsheet formula with an apostrophe.

    Args:
        text: Untrusted text.

    Returns:
        Text that a spreadsheet and a terminal display literally.
    """
    escaped = escape_control_characters(text)
    return f"'{escaped}" if text.lstrip()[:1] in ("=", "+", "-", "@") else escaped
