"""Hold out complete groups of rows, such as a clip's frames, so that no group is in two splits."""

from collections import Counter
from collections.abc import Iterable

from poseadapter.io.fingerprints import hash_json


def select_holdout_groups(groups: Iterable[str], row_count: int, seed: int | None = None) -> set[str]:
    """Select groups that total about `row_count` rows. `groups` has each row's group, in any order.

    With `seed`, select a test split, leaving at least one group for training. Without it, select a training run's
    validation rows, excluding any group that has more than half of the rows.
    """
    sizes = Counter(groups)
    if seed is None:
        max_group_size = sizes.total() / 2
        candidates = [group for group in sorted(sizes, key=hash_json) if sizes[group] <= max_group_size]
    else:
        candidates = sorted(sizes, key=lambda group: hash_json([seed, "split", group]))[1:]
    selected = set()
    for group in candidates:
        if row_count <= 0:
            break
        selected.add(group)
        row_count -= sizes[group]
    return selected
