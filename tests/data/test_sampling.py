from itertools import product

import numpy as np

from densenet_cli.data.sampling import BatchSampler, compute_batch_sizes
from densenet_cli.reference.inputs import augment_images
from tests.support import create_normal_array


def test_augmentation_draws_exactly_the_mirrored_and_shifted_crops():
    image = create_normal_array(10, 12, 3)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 10, left : left + 12] for top in range(9) for left in range(9)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    draws = BatchSampler(np.arange(3000), 3000, seed=0).draw_augmentation(0, 0, 3000)
    augmented = augment_images(np.tile(image, (3000, 1, 1, 1)), draws)
    assert {crop.tobytes() for crop in augmented} == expected


def test_augmentation_depends_only_on_the_seed_the_epoch_and_the_step():
    sampler = BatchSampler(np.arange(8), 8, seed=5)
    sampler.draw_augmentation(epoch=0, step=0, image_count=8)
    expected = np.random.RandomState([5, 3, 1, 2]).randint(0, [2, 9, 9], (8, 3))
    np.testing.assert_array_equal(sampler.draw_augmentation(1, 2, 8), expected)


def test_batches_cover_all_images_in_nearly_equal_sizes():
    assert compute_batch_sizes(33, 16) == [11, 11, 11]
    assert compute_batch_sizes(3, 2) == [3]
    for image_count, max_size in product(range(1, 140), [1, 2, 3, 16, 64]):
        sizes = compute_batch_sizes(image_count, max_size)
        assert sum(sizes) == image_count
        assert min(sizes) >= min(image_count, max_size // 2)
        assert max(sizes) <= (3 if max_size == 2 else max_size)
        # A resumed run divides the rest of its epoch in this way.
        assert compute_batch_sizes(image_count - sizes[0], max_size) == sizes[1:]
