"""The estimate of missing scans from stamps."""

import numpy as np
import pytest

from pt3_perception.core.scan_clock import count_missing_scans


@pytest.mark.parametrize(
    ("stamps", "options", "expected"),
    [
        ([], {}, 0),
        ([5, 5, 5], {}, 0),
        ([0, 1, 2, 5, 6, 7], {}, 2),
        ([0, 1.1, 1.9, 3, 0, 1], {}, 0),  # jitter, and a backward jump
        ([0, 1, 2, 102, 103], {}, 99),
        ([0, 1, 2, 102, 103], {"max_per_interval": 3}, 3),
        ([0, 1, 3, 5, 6, 8, 10], {"period_percentile": 15}, 4),
    ],
)
def test_count_missing_scans(stamps, options, expected):
    assert count_missing_scans(np.array(stamps) * 1e8, **options) == expected
