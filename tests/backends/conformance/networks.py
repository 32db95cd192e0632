"""Conformance of `Backend.compile_network`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from densenet_cli.model.lowering import EMBEDDING, LOGITS
from densenet_cli.model.stages import ConvPosition
from densenet_cli.reference.inputs import normalize_images
from densenet_cli.reference.network import compute_network_outputs
from tests.backends.conformance.cases import (
    NORMALIZATION,
    STANDARD_NETWORK_CASES,
    ConformanceSuite,
    NetworkCase,
    assert_close,
    assert_same_nonfinite_values,
)
from tests.support import create_pixels

DEFAULT = NetworkCase()


def list_output_names(network):
    block_names = [f"block{index + 1}" for index in range(len(network.shape.blocks))]
    return [*block_names, EMBEDDING, LOGITS]


def compute_logits(executor, images):
    return executor.compute_outputs(images, [LOGITS])[LOGITS]


class NetworkConformance(ConformanceSuite):
    def list_cases(self):
        single_pixel_block = NetworkCase(image_count=1, height=2, width=3, class_count=1)
        return [*STANDARD_NETWORK_CASES, single_pixel_block, *self.spec.network_cases]

    def assert_matches_reference(self, executor, network, images, names=(LOGITS,)):
        actual = executor.compute_outputs(images, names)
        expected = compute_network_outputs(network, normalize_images(images, NORMALIZATION))
        assert sorted(actual) == sorted(names)
        for name in names:
            assert actual[name].dtype == np.float32, f"{name} is {actual[name].dtype}"
            assert_close(actual[name], expected[name], self.spec.network_tolerance, name)

    def test_outputs_match_reference(self, backend, case):
        network = case.create_network()
        images = case.create_images()
        images.flags.writeable = False
        executor = backend.compile_network(network, None)
        self.assert_matches_reference(executor, network, images, list_output_names(network))

    @pytest.mark.parametrize("name", [LOGITS, EMBEDDING, "block1", "block2"])
    def test_each_output_can_be_requested_alone(self, backend, name):
        network = DEFAULT.create_network()
        executor = backend.compile_network(network, None)
        self.assert_matches_reference(executor, network, DEFAULT.create_images(), [name])

    @pytest.mark.parametrize("stem", ["cifar", "imagenet"])
    def test_pixels_are_normalized_before_padding(self, backend, stem):
        network = NetworkCase(stem=stem).create_network()
        executor = backend.compile_network(network, NORMALIZATION)
        pixels = create_pixels(2, 13, 9, 3)
        self.assert_matches_reference(executor, network, pixels, ["block1", LOGITS])

    def test_float_images_are_not_normalized_again(self, backend):
        network = DEFAULT.create_network()
        executor = backend.compile_network(network, NORMALIZATION)
        images = np.asfortranarray(DEFAULT.create_images())[::-1]
        self.assert_matches_reference(executor, network, images)

    def test_eps_of_network_is_used(self, backend):
        network = replace(NetworkCase(stem="cifar with BN").create_network(), eps=0.3)
        executor = backend.compile_network(network, None)
        self.assert_matches_reference(executor, network, DEFAULT.create_images())

    def test_network_without_classifier_gives_embedding(self, backend):
        network = DEFAULT.create_network()
        network = network.replace_classifier(network.head.kernel[0, 0, :, :0], network.bias[:0])
        executor = backend.compile_network(network, None)
        self.assert_matches_reference(executor, network, DEFAULT.create_images(), [EMBEDDING])

    def test_empty_batch_gives_empty_outputs(self, backend):
        executor = backend.compile_network(DEFAULT.create_network(), None)
        outputs = executor.compute_outputs(DEFAULT.create_images()[:0], [LOGITS, "block1"])
        assert outputs[LOGITS].shape == (0, DEFAULT.class_count)
        assert outputs["block1"].shape == (0, DEFAULT.height, DEFAULT.width, 11)

    def test_earlier_calls_leave_no_state_and_keep_their_results(self, backend):
        network = DEFAULT.create_network()
        executor = backend.compile_network(network, None)
        images = DEFAULT.create_images()
        first_outputs = executor.compute_outputs(images, list_output_names(network))
        saved_outputs = {name: output.copy() for name, output in first_outputs.items()}
        larger = replace(DEFAULT, image_count=4, height=9).create_images()
        for invalid_images in (larger * np.nan, images * np.nan):
            executor.compute_outputs(invalid_images, list_output_names(network))
        np.testing.assert_equal(first_outputs, saved_outputs)
        self.assert_matches_reference(executor, network, images[:2])

    @pytest.mark.parametrize("stem", ["cifar", "imagenet"])
    def test_nan_image_affects_only_its_own_logits(self, backend, stem):
        executor = backend.compile_network(NetworkCase(stem=stem).create_network(), None)
        images = DEFAULT.create_images()
        expected = compute_logits(executor, images)
        expected[1] = np.nan
        images[1] = np.nan
        np.testing.assert_array_equal(compute_logits(executor, images), expected)

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_nonfinite_weight_is_multiplied_with_padding(self, backend, value):
        """The last block has one pixel, so the weight meets only padding."""
        network_case = NetworkCase(height=2, width=2)
        network = network_case.create_network()
        network.convs[ConvPosition("layer", block=1)].kernel[0, 0, 0, 1] = value
        images = network_case.create_images()
        actual = backend.compile_network(network, None).compute_outputs(images, ["block2", LOGITS])
        expected = compute_network_outputs(network, images)
        assert np.isnan(expected[LOGITS]).all()
        for name, output in actual.items():
            assert_same_nonfinite_values(output, expected[name], name)

    def test_reproducible_executors_give_identical_bits(self, backend):
        network = DEFAULT.create_network()
        images = DEFAULT.create_images()
        executor = backend.compile_network(network, None, reproducible=True)
        other = self.spec.create_backend().compile_network(network, None, reproducible=True)
        assert executor.choose_batch_size((DEFAULT.height, DEFAULT.width)) >= 1
        self.assert_matches_reference(executor, network, images)
        assert compute_logits(executor, images).tobytes() == compute_logits(other, images).tobytes()

    def test_concurrent_calls_match_reference(self, backend):
        network = DEFAULT.create_network()
        executor = backend.compile_network(network, None)
        batches = [DEFAULT.create_images(seed=seed) for seed in range(4)]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda x: self.assert_matches_reference(executor, network, x), batches))
