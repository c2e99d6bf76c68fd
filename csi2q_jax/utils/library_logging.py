"""Calling libraries that log through absl (Orbax, TFDS) without changing the caller's logging."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def silence_library_logging(min_level: int = logging.ERROR) -> Iterator[None]:
    """Drops absl records below `min_level`, and keeps absl from configuring the root logger.

    absl calls `logging.basicConfig` whenever it logs while the root logger has no handler, so a
    temporary handler is installed. Each context adds and removes its own filter and handler, so
    contexts may overlap across threads. Wait for a library's background threads inside the context.
    """
    from absl.logging import get_absl_logger

    def is_reported(record: logging.LogRecord) -> bool:
        return record.levelno >= min_level

    absl_logger, root_handler = get_absl_logger(), logging.NullHandler()
    absl_logger.addFilter(is_reported)
    logging.root.addHandler(root_handler)
    try:
        yield
    finally:
        logging.root.removeHandler(root_handler)
        absl_logger.removeFilter(is_reported)
