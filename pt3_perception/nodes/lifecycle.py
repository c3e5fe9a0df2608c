"""Lifecycle nodes that reject an invalid transition, as rclcpp's do; and activation callbacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lifecycle_msgs.srv import ChangeState
from rclpy.lifecycle import LifecycleNode, ManagedEntity, TransitionCallbackReturn


class ActivationCallback(ManagedEntity):  # type: ignore[misc]
    """Calls `set_active(is_active=...)` when its node is activated, deactivated or shut down."""

    def __init__(self, set_active: Callable[..., None]) -> None:
        self._set_active = set_active

    def on_activate(self, _: Any) -> Any:
        self._set_active(is_active=True)
        return TransitionCallbackReturn.SUCCESS

    def on_deactivate(self, _: Any) -> Any:
        self._set_active(is_active=False)
        return TransitionCallbackReturn.SUCCESS

    on_shutdown = on_deactivate


def create_lifecycle_node(name: str) -> LifecycleNode:
    """rclpy raises on an invalid transition id, as on activating an active node, with no reply."""
    node = LifecycleNode(name)
    (service,) = (service for service in node.services if service.srv_type is ChangeState)
    change_state = service.callback

    def try_change_state(request: Any, response: Any) -> Any:
        try:
            return change_state(request, response)
        except RuntimeError:  # rclpy's RCLError, which has no public name
            node.get_logger().warning(
                f"lifecycle transition id={request.transition.id} is invalid in the current state"
            )
            response.success = False
            return response

    service.callback = try_change_state
    return node
