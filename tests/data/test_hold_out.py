import numpy as np
import pytest

from densenet_cli.data.hold_out import assign_groups, restore_missing_classes, select_hold_out


@pytest.mark.parametrize(
    ("class_sizes", "target_count", "expected_counts"),
    [
        ([57, 4], 8, [7, 1]),
        ([500, 2, 1], 10, [9, 1, 0]),
        ([60, 30, 10], 20, [12, 6, 2]),
        ([5, 3], 6, [4, 2]),
    ],
)
def test_the_hold_out_is_stratified(class_sizes, target_count, expected_counts):
    class_count = len(class_sizes)
    labels = np.random.RandomState(0).permutation(np.repeat(range(class_count), class_sizes))
    selections = set()
    for seed in range(4):
        indices = select_hold_out(labels, np.arange(len(labels)), target_count, seed)
        assert np.bincount(labels[indices], minlength=class_count).tolist() == expected_counts
        selections.add(indices.tobytes())
    assert len(selections) > 1


@pytest.mark.parametrize("seed", range(5))
def test_groups_of_any_size_stay_whole_and_stratified(seed):
    random = np.random.RandomState(seed)
    groups = random.permutation(np.repeat(np.arange(400), random.geometric(0.3, 400)))
    labels = random.choice(3, 400, p=[0.7, 0.25, 0.05])[groups]
    target_count = len(labels) // 5
    indices = select_hold_out(labels, groups, target_count, seed)
    assert np.isin(groups, groups[indices]).sum() == len(indices)
    assert len(indices) == pytest.approx(target_count, abs=4)
    assert np.bincount(labels[indices]) == pytest.approx(np.bincount(labels) / 5, abs=10)


def test_a_dominant_group_stays_in_training():
    groups = np.array([0] * 70 + list(range(1, 31)))
    labels = np.arange(100) % 2
    for seed in range(10):
        indices = select_hold_out(labels, groups, 20, seed)
        assert len(indices) == 20
        assert indices.min() >= 70


def test_identical_images_join_groups_transitively():
    digests = np.array([1, 2, 2, 3, 3, 4, 5, 6], np.uint64)
    group_ids = np.array([10, 10, 20, 20, 30, 30, 40, 40])
    groups = assign_groups(digests, group_ids)
    assert len(set(groups[:6])) == len(set(groups[6:])) == 1
    assert sorted(set(groups)) == [0, 1]
    assert assign_groups(digests, None).tolist() == [0, 1, 1, 2, 2, 3, 4, 5]


def test_every_class_keeps_a_training_image():
    labels = np.array([[1, 0, 1], [1, 0, 0], [0, 1, 1], [0, 1, -1], [0, 0, 0]])
    indices = restore_missing_classes(labels, np.arange(5), np.array([0, 2, 4]))
    assert indices.tolist() == [2, 4]
