"""Mutated cloud files give a scan or an InputError, in bounded memory.

For a longer run under a memory cap: `(ulimit -v 4000000; python test/io/test_cloud_fuzzing.py 60)`,
with the CPU seconds for each format.
"""

import io
import itertools
import random
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from pypcd4 import Encoding, PointCloud

import pt3_perception as pt3
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.clouds.files import read_cloud
from pt3_perception.io.ros import topics
from pt3_perception.io.ros.message_types import build_rosbags_message, get_type_store

SUFFIXES = (".cdr", ".pcd", ".ply", ".csv", ".npy", ".bin")
TOKENS = (
    *(b"", b"0", b"1", b"8", b"-1", b"4999999", b"9" * 30, b"1e400", b"nan", b"inf", b"x", b"time"),
    *(b"\n", b"\r", b" ", b"\t", b",", b";", b'"', b"#", b"(", b"list", b"\0", b"\xff\xff\xff\x7f"),
)


def build_samples(suffix):
    rows = np.random.default_rng(0).normal(0, (9, 9, 1, 1, 1), (120, 5)).astype("f4").round(2)
    rows[:, 3], rows[:, 4] = np.abs(rows[:, 3]), np.linspace(0, 0.1, len(rows))
    names = ("x", "y", "z", "intensity", "time")
    cloud = Cloud.from_columns(dict(zip(names, rows.T, strict=True)))
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)

    def save(write):
        write(file := io.BytesIO())
        return file.getvalue()

    if suffix == ".cdr":
        message = build_rosbags_message(topics.INPUT.message_type, cloud.to_message())
        return [bytes(get_type_store().serialize_cdr(message, topics.INPUT.message_type))]
    if suffix == ".pcd":
        pcd = PointCloud.from_points(rows, names, [np.float32] * 5)
        encodings = Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED
        samples = [save(lambda file, e=encoding: pcd.save(file, e)) for encoding in encodings]
        return [*samples, re.sub(rb"VIEWPOINT.*", b"VIEWPOINT 5 2 1 0.6 0 0 0.8", samples[1])]
    if suffix == ".ply":
        properties = "".join(f"property float {name}\n" for name in names)
        faces = "element face 1\nproperty list uchar int indices\n"
        header = f"ply\nformat ascii 1.0\n{faces}element vertex 120\n{properties}end_header\n"
        binary_header = header.replace("ascii", "binary_little_endian").encode()
        return [f"{header}1 7\n{text}".encode(), binary_header + b"\1\7\0\0\0" + rows.tobytes()]
    if suffix == ".csv":
        table = f"x y z intensity time\n{text}".replace(" ", ",")
        return [text.encode(), table.encode(), table.replace(",", ";").encode("utf-16")]
    if suffix == ".npy":
        arrays = rows, rows.reshape(4, -1, 5), cloud.points
        return [save(lambda file, a=array: np.save(file, a)) for array in arrays]
    return [rows.tobytes(), rows[:, :3].astype("f8").tobytes()]


def mutate(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(min(len(content), rng.choice([260, 260, 10**6])) + 1)
        word = re.compile(rb"[\w.]+").search(content, start)
        match rng.randrange(6):
            case 0 | 1 if word:
                content[word.start() : word.end()] = rng.choice(TOKENS)
            case 2:
                content[start : start + 1] = bytes(
                    [rng.choice([0, 1, 2, 8, 10, rng.randrange(256)])]
                )
            case 3:
                token = rng.choice(TOKENS)
                content[start : start + len(token)] = token
            case 4:
                content[start : start + rng.randrange(9)] = rng.randbytes(rng.randrange(5))
            case _:
                content[start:] = bytes(rng.choice([0, len(content) - start]))
    return content


def use_file(path):
    """Read, label and publish the cloud, as a run does. Returns whether it was accepted."""
    try:
        cloud = read_cloud(path).to_sensor_frame()
        scan = cloud.scan
    except pt3.InputError as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        return False
    assert scan.time is None or np.isfinite(scan.time).all()
    if len(scan):
        labeled = cloud.with_fields(label=np.zeros(len(scan), np.uint8))
        assert labeled.select(scan.valid).to_message()["width"] == scan.valid.sum()
    return True


def fuzz_format(directory, suffix, seed):
    """Yield, without end, whether each mutated file was accepted."""
    rng, samples, path = random.Random(seed), build_samples(suffix), directory / f"scan{suffix}"
    for sample in samples:
        path.write_bytes(sample)
        assert len(read_cloud(path).scan) == 120
    while True:
        path.write_bytes(mutate(rng.choice(samples), rng))
        yield use_file(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_mutated_file_gives_a_scan_or_an_input_error(tmp_path, suffix):
    assert set(itertools.islice(fuzz_format(tmp_path, suffix, 0), 200)) == {False, True}


if __name__ == "__main__":
    for fuzzed_suffix in sys.argv[2:] or SUFFIXES:
        deadline = time.process_time() + float(sys.argv[1])
        with tempfile.TemporaryDirectory() as temporary_directory:
            results = fuzz_format(Path(temporary_directory), fuzzed_suffix, 1)
            count = sum(
                1
                for _ in itertools.takewhile(
                    lambda _, end=deadline: time.process_time() < end, results
                )
            )
        print(f"{fuzzed_suffix}: {count:,} files")
