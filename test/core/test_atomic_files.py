import errno
import signal
import subprocess
import sys

import pytest

from pt3_perception.core.atomic_files import create_temporary_directory, write_atomically
from pt3_perception.core.errors import InputError
from pt3_perception.io.output_files import prepare_output_directory

KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from pt3_perception.core.atomic_files import create_temporary_directory, write_atomically

parent = Path(sys.argv[1])
with create_temporary_directory("test", parent) as directory, write_atomically(parent / "a"):
    (directory / "keyframe").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write_file(directory):
    with write_atomically(directory / "download.part"):
        pass


@pytest.mark.parametrize("use_directory", [prepare_output_directory, write_file])
def test_killed_process_leaves_nothing_after_next_use(use_directory, tmp_path):
    (tmp_path / "download.part").touch()
    process = subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path], check=False)
    assert process.returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 4
    use_directory(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["download.part"]


def test_cleanup_keeps_files_in_use(tmp_path):
    with (
        create_temporary_directory("test", tmp_path) as directory,
        write_atomically(tmp_path / "result") as file,
    ):
        file.write(b"content")
        prepare_output_directory(tmp_path)
        assert directory.is_dir()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"result": b"content"}


def test_failed_write_names_the_target_and_keeps_it(tmp_path):
    (path := tmp_path / "result").write_bytes(b"old")
    with pytest.raises(OSError, match=r"No space.*result'"), write_atomically(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"result": b"old"}


def test_unwritable_output_directory_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"cannot write to .*file/output: Not a directory"):
        prepare_output_directory(tmp_path / "file/output")
    with pytest.raises(InputError, match="MB are required"):
        prepare_output_directory(tmp_path, required_bytes=2**60)
