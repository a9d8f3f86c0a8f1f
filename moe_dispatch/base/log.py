"""Holds the library's logger."""

import functools
import logging

logger = logging.getLogger("moe_dispatch")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning("%s", message)
