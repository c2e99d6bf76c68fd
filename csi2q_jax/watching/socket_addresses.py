"""Parses the network addresses of sources and outputs."""

from urllib.parse import urlsplit


def parse_socket_address(text: str) -> tuple[str, int] | None:
    """Parses HOST:PORT, where an IPv6 address is in brackets.

    Args:
        text: The address.

    Returns:
        The host and the port, or None unless `text` states both and nothing else.
    """
    try:
        url = urlsplit(f"//{text}")
        host, port = url.hostname, url.port
        # The resolver raises UnicodeError for an empty or overlong label.
        (host or "").encode("idna")
    except ValueError:
        return None
    return (host, port) if host and port and url.netloc == text and "@" not in text else None
