"""Fuzzing of bag storage. `python test/bag_fuzzing.py SECONDS` runs it under a memory cap."""

import logging
import resource
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from mcap.reader import make_reader
from mcap.writer import CompressionType, Writer
from rosbags import rosbag1, rosbag2

import pt3_perception as pt3
from pt3_perception.io.bags.reader import decode_record, open_bag
from pt3_perception.io.clouds.cloud import Cloud
from pt3_perception.io.ros.message_types import build_rosbags_message, get_type_store

CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
SCAN_COUNT = 4
MEMORY_HEADROOM_BYTES = 2**29


def write_seed_files(directory):
    """Write a small bag of each storage format and compression, and return their files."""
    store, files = get_type_store(), []
    xyz = np.random.default_rng(0).random((20, 3), np.float32)
    values = (Cloud.from_scan(pt3.Scan(xyz, stamp_ns=i)).to_message() for i in range(SCAN_COUNT))
    clouds = [store.serialize_cdr(build_rosbags_message(CLOUD_TYPE, v), CLOUD_TYPE) for v in values]

    def write_clouds(writer, convert=bytes):
        with writer:
            connection = writer.add_connection("/points", CLOUD_TYPE, typestore=store)
            for time_ns, cloud in enumerate(clouds):
                writer.write(connection, time_ns, convert(cloud))

    for plugin in rosbag2.StoragePlugin:
        for mode in ("NONE", "FILE", "MESSAGE"):
            path = directory / f"{plugin.name}_{mode}"
            writer = rosbag2.Writer(path, version=8, storage_plugin=plugin)
            writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
            write_clouds(writer)
            files += path.glob(f"{path.name}.*")
    for compression in (None, *rosbag1.Writer.CompressionFormat):
        files.append(directory / f"ros1_{compression}.bag")
        writer = rosbag1.Writer(files[-1])
        if compression:
            writer.set_compression(compression)
        write_clouds(writer, lambda cloud: store.cdr_to_ros1(cloud, CLOUD_TYPE))
    with (directory / "MCAP_NONE/MCAP_NONE.mcap").open("rb") as file:
        (schema,) = make_reader(file).get_summary().schemas.values()
    for compression in CompressionType:
        files.append(directory / f"{compression.name}.mcap")
        with files[-1].open("wb") as file:
            is_chunked = compression != CompressionType.NONE
            writer = Writer(file, chunk_size=600, compression=compression, use_chunking=is_chunked)
            writer.start()
            schema_id = writer.register_schema(schema.name, schema.encoding, schema.data)
            channel_id = writer.register_channel("/points", "cdr", schema_id)
            for time_ns, cloud in enumerate(clouds):
                writer.add_message(channel_id, time_ns, bytes(cloud), time_ns)
            writer.finish()
    return files


def mutate_content(content, rng):
    """Overwrite or truncate near bytes that are not padding."""
    content = bytearray(content)
    offsets = np.flatnonzero(~np.isin(np.frombuffer(content, np.uint8), (0, ord(" "))))
    for offset in rng.choice(offsets, rng.integers(1, 4)) + rng.integers(4):
        length = rng.choice([1, 1, 2, 4, 8, 200])
        filler = bytes([rng.choice([0, 0x7F, 0xFF, ord("9")])]) * length
        content[offset : offset + length] = filler if rng.random() < 0.5 else rng.bytes(length)
    return content[: rng.integers(len(content))] if rng.random() < 0.2 else content


def count_scans(path):
    """Raises InputError if the bag is rejected. Any other exception is a fault."""
    scan_count = record_count = 0
    with open_bag(path) as bag:
        for record in bag.read_records([bag.select_cloud_topic(None)]):
            assert isinstance(record.time_ns, int)
            record_count += 1
            with suppress(pt3.InputError):
                scan_count += len(Cloud.from_message(decode_record(record)).scan) > 0
    assert record_count >= SCAN_COUNT or bag.problems, "messages were lost silently"
    return scan_count


def run_trial(files, seed):
    source = files[seed % len(files)]
    path = source.with_name(f"mutated_{source.name}")
    path.write_bytes(mutate_content(source.read_bytes(), np.random.default_rng(seed)))
    with suppress(pt3.InputError):
        count_scans(path)


def main(seconds):
    logging.disable()
    with TemporaryDirectory() as directory:
        files = write_seed_files(Path(directory))
        address_space = (
            int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        )
        resource.setrlimit(resource.RLIMIT_AS, (address_space + MEMORY_HEADROOM_BYTES,) * 2)
        slowest = 0.0, 0
        for seed in count():
            if (start := time.process_time()) > seconds:
                break
            try:
                run_trial(files, seed)
            except Exception as error:
                raise AssertionError(f"seed={seed}") from error
            slowest = max(slowest, (time.process_time() - start, seed))
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{seed} trials; slowest (seconds, seed): {slowest}; peak memory {peak_megabytes} MB")


if __name__ == "__main__":
    main(float(sys.argv[1]))
