"""The nodes' process: an executor thread for each node, the runner on the main thread, and exit."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Event, Thread
from typing import NoReturn, Protocol

import rclpy
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions

from pt3_perception.core.errors import InputError, is_keyboard_interrupt
from pt3_perception.io.output_files import require_writable
from pt3_perception.nodes.lifecycle import create_lifecycle_node

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SWITCH_INTERVAL = 2e-4
"""Seconds that an IMU message may wait for the GIL, each time. The default is 5 ms."""
_shutdown_event = Event()


class Runner(Protocol):
    def run(self) -> None: ...


def run_nodes(
    names: Sequence[str], create_runner: Callable[[dict[str, Node]], Runner], *, has_lifecycle: bool
) -> NoReturn:
    """Create the nodes `names` and run them until the runner returns or a signal arrives.

    The exit status is then 0. It is 2 for an InputError, such as a bad setting, and otherwise 1.
    """
    log_arguments = () if _can_write_log() else ("--ros-args", "--disable-external-lib-logs", "--")
    arguments = [sys.argv[0], *log_arguments, *sys.argv[1:]]
    sys.setswitchinterval(_SWITCH_INTERVAL)
    rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, _raise_keyboard_interrupt)
    nodes, threads, exit_status = {}, {}, 0
    try:
        for name in names:
            nodes[name] = create_lifecycle_node(name) if has_lifecycle else Node(name)
        runner = create_runner(nodes)
        # An executor's cost per message grows with its entities, so each node has its own.
        for node in nodes.values():
            (executor := SingleThreadedExecutor()).add_node(node)
            threads[executor] = Thread(target=_spin_executor, args=(executor, node), daemon=True)
            threads[executor].start()
        runner.run()
    except InputError as error:
        nodes[names[0]].get_logger().fatal(str(error))
        exit_status = 2
    except BaseException as error:  # noqa: BLE001 (it is printed, and sets the status)
        if not is_keyboard_interrupt(error):
            traceback.print_exc()
            exit_status = 1
    _shutdown_event.set()
    for executor, thread in threads.items():
        executor.shutdown(timeout_sec=0.3)
        thread.join(0.3)
    for node in nodes.values():
        node.destroy_node()
    rclpy.try_shutdown()
    sys.stdout.flush()
    # A network or a search may still be running, and finalization would abort on its thread.
    os._exit(exit_status)


def _can_write_log() -> bool:
    """Whether rcl can create its log file, without which `rclpy.init` fails."""
    ros_home = Path(os.environ.get("ROS_HOME") or "~/.ros")
    try:
        directory = Path(os.environ.get("ROS_LOG_DIR") or ros_home / "log")
        if directory.parts[0] == "~" and not os.environ.get("HOME"):  # rcl reads only HOME
            return False
        require_writable(directory.expanduser())
    except (InputError, OSError, RuntimeError):
        return False
    return True


def _spin_executor(executor: SingleThreadedExecutor, node: Node) -> None:
    while not _shutdown_event.is_set():
        try:
            executor.spin_once()
        except Exception:  # noqa: BLE001 (one failing callback must not stop the executor)
            if not _shutdown_event.is_set():
                node.get_logger().error(traceback.format_exc(), throttle_duration_sec=5)


def _raise_keyboard_interrupt(*_: object) -> None:
    for stop_signal in _STOP_SIGNALS:  # the terminal and `ros2 launch` each send one
        signal.signal(stop_signal, signal.SIG_IGN)
    raise KeyboardInterrupt
