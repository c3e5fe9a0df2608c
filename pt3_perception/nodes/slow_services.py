"""Lets a node's executor go on with its other callbacks while a parameter request is prepared."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rcl_interfaces.srv import SetParameters, SetParametersAtomically
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from rclpy.node import Node
from rclpy.task import Future

_WORKER = ThreadPoolExecutor(1, "parameters")
"""One thread for all nodes of the process, so that their requests are applied in order."""


def set_parameters_in_background(node: Node) -> None:
    """Run `node`'s set-parameter services on a worker thread, and reply when they have finished.

    Loading a map takes seconds, in which the executor must keep receiving clouds.
    """
    group = MutuallyExclusiveCallbackGroup()
    for service in node.services:
        if service.srv_type in (SetParameters, SetParametersAtomically):
            service.callback_group = group
            group.add_entity(service)
            service.callback = _make_coroutine(node, service.callback)


def _make_coroutine(node: Node, callback: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    async def respond(request: Any, response: Any) -> Any:
        finished, executor = Future(executor=node.executor), node.executor

        def on_finished(_: object) -> None:
            finished.set_result(None)
            executor.wake()

        (work := _WORKER.submit(callback, request, response)).add_done_callback(on_finished)
        await finished
        return work.result()

    return respond
