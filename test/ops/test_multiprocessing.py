"""Worker processes that start after the parent has used its thread pools."""

import multiprocessing

import numpy as np
import pytest
import torch

import pt3_perception as pt3

TIMEOUT_SECONDS = 90


@pytest.fixture(autouse=True)
def two_threads():
    """With one thread, OpenMP has no pool to lose."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_pool_worker_labels_as_its_parent_does(start_method, segmenter, frames):
    """`spawn` pickles the segmenter as `forkserver` does."""
    scan = pt3.Scan(frames[0].scan.xyz[::2])
    expected = segmenter(scan)
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        actual = pool.apply_async(segmenter, [scan]).get(TIMEOUT_SECONDS)
    np.testing.assert_array_equal(actual.ids, expected.ids)
