"""Forwards the library's Python log to a node's logger, and so to /rosout."""

from __future__ import annotations

import logging

from rclpy.node import Node

from pt3_perception.core.escaping import escape_control_characters


def write_log(node: Node, level: int, message: str) -> None:
    """Log `message` at a level of Python's `logging`."""
    logger, message = node.get_logger(), escape_control_characters(message)
    # rclpy allows only one severity for each call site.
    if level >= logging.ERROR:
        logger.error(message)
    elif level >= logging.WARNING:
        logger.warning(message)
    else:
        logger.info(message)


class _NodeHandler(logging.Handler):
    def __init__(self, node: Node) -> None:
        super().__init__()
        self._node = node

    def emit(self, record: logging.LogRecord) -> None:
        write_log(self._node, record.levelno, self.format(record))


def forward_library_log(node: Node) -> None:
    logger = logging.getLogger("pt3_perception")
    logger.addHandler(_NodeHandler(node))
    logger.setLevel(logging.INFO)
    logger.propagate = False
