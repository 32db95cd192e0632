"""Select the training images to hold out for validation: stratified, and in whole groups.

A group is a set of images that must be on one side of the split, such as one patient's images.
Groups are numbered from 0 without gaps.
"""

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.sampling import RandomPurpose, create_random_stream


def assign_strata(labels: Array) -> Array:
    """Return each image's stratum, which is its class.

    A multi-label image belongs to its rarest class, and images without a 1 form the last stratum.
    """
    if labels.ndim == 1:
        return labels
    is_positive = labels > 0
    class_sizes = np.where(is_positive, is_positive.sum(axis=0), len(labels) + 1)
    return np.where(is_positive.any(axis=1), class_sizes.argmin(axis=1), labels.shape[1])


def assign_groups(digests: Array, group_ids: Array | None) -> Array:
    """Return each image's group. An equal digest or an equal id joins the groups of two images."""
    image_indices = np.arange(len(digests))
    groups = image_indices if group_ids is None else np.unique(group_ids, return_inverse=True)[1]
    _, first_indices, digest_indices = np.unique(digests, return_index=True, return_inverse=True)
    original_indices = first_indices[digest_indices]
    duplicate_indices = np.flatnonzero(original_indices != image_indices)

    parents = list(range(int(groups.max()) + 1))  # A union-find forest over the groups.

    def find_root(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    for duplicate_index in duplicate_indices:
        original_root = find_root(int(groups[original_indices[duplicate_index]]))
        parents[find_root(int(groups[duplicate_index]))] = original_root
    roots = np.array([find_root(group) for group in range(len(parents))])
    return np.unique(roots[groups], return_inverse=True)[1]


def select_hold_out(labels: Array, groups: Array, target_count: int, seed: int) -> Array:
    """Return the sorted indices of about `target_count` images, with the strata in proportion.

    The count is exact if each group is one image. The largest group of each stratum is never held
    out, so the result may be empty.
    """
    group_sizes = np.bincount(groups)
    group_strata = _assign_group_strata(assign_strata(labels), groups)
    is_held_out = np.zeros(len(group_sizes), bool)
    remaining_count = target_count
    for group in _order_groups(group_strata, group_sizes, seed).tolist():
        if group_sizes[group] < 2 * remaining_count:  # It brings the total closer to the target.
            is_held_out[group] = True
            remaining_count -= group_sizes[group]
    return np.flatnonzero(is_held_out[groups])


def restore_missing_classes(labels: Array, groups: Array, hold_out_indices: Array) -> Array:
    """Remove a group from `hold_out_indices` for each class that has no training image left.

    That happens to a class whose images all belong to the strata of rarer classes.
    """
    is_held_out = np.zeros(len(labels), bool)
    is_held_out[hold_out_indices] = True
    class_count = int(labels.max()) + 1 if labels.ndim == 1 else labels.shape[1]
    for class_index in range(class_count):
        is_member = labels == class_index if labels.ndim == 1 else labels[:, class_index] > 0
        if is_member.any() and is_held_out[is_member].all():
            is_held_out[groups == groups[is_member.argmax()]] = False
    return np.flatnonzero(is_held_out)


def _assign_group_strata(strata: Array, groups: Array) -> Array:
    """Return the stratum of each group: the smallest one among those of its images."""
    order = np.lexsort((strata, np.bincount(strata)[strata], groups))
    first_positions = np.unique(groups[order], return_index=True)[1]
    return strata[order[first_positions]]


def _order_groups(group_strata: Array, group_sizes: Array, seed: int) -> Array:
    """Return the groups that may be held out, ordered so that every prefix is stratified.

    Each stratum's first group precedes every stratum's second, so rare classes are validated too.
    """
    shuffled = create_random_stream(seed, RandomPurpose.HOLD_OUT).permutation(len(group_sizes))
    shuffled = shuffled[np.argsort(group_strata[shuffled], kind="stable")]
    boundaries = np.flatnonzero(np.diff(group_strata[shuffled])) + 1
    candidates = []
    fractions = []
    stratum_sizes = []
    for members in np.split(shuffled, boundaries):
        stratum_size = group_sizes[members].sum()
        largest_position = np.argsort(group_sizes[members], kind="stable")[-1]
        stratum_candidates = np.delete(members, largest_position)
        sizes = group_sizes[stratum_candidates]
        # The fraction of the stratum that is held out at the midpoint of each group.
        midpoints = (np.cumsum(sizes) - sizes / 2) / stratum_size
        midpoints[:1] = 0
        candidates.append(stratum_candidates)
        fractions.append(midpoints)
        stratum_sizes.append(np.full(len(sizes), stratum_size))
    order = np.lexsort((-np.concatenate(stratum_sizes), np.concatenate(fractions)))
    return np.concatenate(candidates)[order]
