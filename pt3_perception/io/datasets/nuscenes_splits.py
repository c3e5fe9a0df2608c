"""nuScenes' official splits of its scenes."""

from __future__ import annotations

import re

# Inclusive ranges of the number in `scene-NNNN`. Every scene outside `val` and `test` is `train`.
_SCENE_RANGES = {
    "val": "3 12-18 35-36 38-39 92-110 221 268-278 329-332 344-346 519-524 552-565 625-627 629-630 "
    "632-638 770-771 775 777-778 780-784 794-800 802 904-917 919-931 962-963 966-969 971-972 "
    "1059-1073",
    "test": "77-91 111-119 140 142-148 265-266 279-282 307-314 333-343 481-498 547-551 601-604 "
    "606-624 827-831 833-842 844-846 932-933 935-943 1026-1043",
    "mini_train": "61 553 655 757 796 1077 1094 1100",
    "mini_val": "103 916",
}
_SCENE_NUMBERS = {
    split: {
        scene_number
        for bounds in (text.split("-") for text in ranges.split())
        for scene_number in range(int(bounds[0]), int(bounds[-1]) + 1)
    }
    for split, ranges in _SCENE_RANGES.items()
}


def get_splits(scene_name: str) -> list[str]:
    """Return `train`, `val` or `test`, then any mini split; nothing for another kind of name."""
    if not (match := re.fullmatch(r"scene-(\d{4})", scene_name)):
        return []
    splits = [split for split, numbers in _SCENE_NUMBERS.items() if int(match[1]) in numbers]
    return splits if {"val", "test"}.intersection(splits) else ["train", *splits]
