"""Users' text never controls the terminal."""

import logging
import os
import pty
import subprocess
import sys

from pt3_perception.cli.terminal import escape_output, print_scores
from pt3_perception.core.escaping import configure_logging

NAME, ESCAPED_NAME = "é\x1b]0;x\a\r\x9b\u202e\udcff", r"é\x1b]0;x\x07\r\x9b\u202e\udcff"
PRINT_UNDER_PROGRESS_BAR = r"""
from pt3_perception.cli.terminal import escape_output, show_progress

with escape_output():
    for _ in show_progress(range(2), 2, "bags"):
        print("name\x1b[38;5;201m")
"""


def test_errors_and_scores_are_escaped(run_pt3, tmp_path):
    with escape_output():
        print_scores({NAME: {"AP": 1.0}})
    status, output = run_pt3("inspect", tmp_path / NAME)
    assert (status, output.count(ESCAPED_NAME)) == (2, 2)
    assert "\x1b" not in run_pt3("run", f"--{NAME}")[1]


def test_log_is_escaped(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    configure_logging()
    logging.getLogger("pt3_perception.test").info("%s", NAME)
    assert capsys.readouterr().err == f"INFO: {ESCAPED_NAME}\n"


def test_terminal_shows_progress_bar_and_escaped_text():
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb", buffering=0) as reader, os.fdopen(terminal, "wb") as writer:
        command = sys.executable, "-c", PRINT_UNDER_PROGRESS_BAR
        environment = os.environ | {"TERM": "xterm"}
        subprocess.run(command, stdout=writer, stderr=writer, env=environment, check=True)
        output = reader.read(2**16)
    assert rb"name\x1b[38;5;201m" in output
    assert b"\x1b[?25l" in output  # the bar hides the cursor
