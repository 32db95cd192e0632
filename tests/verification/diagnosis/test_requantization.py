"""The causes that `densenet compare` names in int8 blocks."""

import numpy as np
import pytest

from benchmarks.implementations import convolve_direct

LAYER_COUNT = 3
LAST_LAYER = LAYER_COUNT - 1


def saturate(values):
    return np.clip(values, -128, 127)


def round_half_up(sums, multiplier, shift):
    return (sums * multiplier + (1 << (shift - 1))) >> shift


def requantize_correctly(sums, multiplier, shift):
    return saturate(round_half_up(sums, multiplier, shift))


def round_twice(sums, multiplier, shift):
    high_half = (sums * multiplier + (1 << 30)) >> 31
    magnitudes = (np.abs(high_half) + (1 << (shift - 32))) >> (shift - 31)
    return saturate(np.sign(high_half) * magnitudes)


def create_biased_rule(bias):
    return lambda sums, multiplier, shift: requantize_correctly(sums + bias, multiplier, shift)


def run_int8_block(requantize=requantize_correctly, change_kernel=np.asarray):
    """Compute the block in the directory g, with the arguments applied to its last layer only."""
    x = np.load("g/input.npz")["input"].astype(np.int64)
    arrays = np.load("g/kernels.npz")
    for layer_index in range(LAYER_COUNT):
        kernel, multiplier, shift = (
            arrays[f"layer{layer_index}.conv1.{name}"].astype(np.int64)
            for name in ("weight", "multiplier", "shift")
        )
        padded = np.pad(np.maximum(x, 0), [(0, 0), (1, 1), (1, 1), (0, 0)])
        if layer_index == LAST_LAYER:
            outputs = requantize(convolve_direct(padded, change_kernel(kernel)), multiplier, shift)
        else:
            outputs = requantize_correctly(convolve_direct(padded, kernel), multiplier, shift)
        x = np.concatenate([x, outputs], axis=3)
    return x.astype(np.int8)


@pytest.fixture
def compare_output(densenet):
    """Generate the directory g, and return a function that gives a wrong output's report."""
    densenet.ok(
        f"generate --c0 8 --k 4 --layers {LAYER_COUNT} --size 32 --batch 2 --dtype int8 -o g"
    )

    def run_compare(output, expected="g"):
        np.save("actual.npy", output)
        report = densenet.json(f"compare actual.npy {expected}", code=1)
        assert report["first_bad_layer"] == LAST_LAYER
        return report

    return run_compare


@pytest.mark.parametrize(
    ("requantize", "code", "phrase"),
    [
        (lambda sums, multiplier, shift: saturate(sums * multiplier >> shift), "rounding", "trunc"),
        (round_twice, "rounding", "done twice"),
        (round_half_up, "saturation", "wrap around"),
        (lambda *arguments: np.clip(round_half_up(*arguments), -127, 127), "saturation", "−127"),
        (create_biased_rule(100), "added_bias", "a bias of 100 is added to every sum"),
        (create_biased_rule(-30_000), "added_bias", "a bias of -30000 is added to every sum"),
        (create_biased_rule(np.array([50, -200, 90, 0])), "added_bias", "-200 in channel 17"),
    ],
)
def test_a_rule_that_reproduces_the_output_is_named(compare_output, requantize, code, phrase):
    report = compare_output(run_int8_block(requantize))
    assert report["mistake"] == code
    assert phrase in report["cause"]


@pytest.mark.parametrize(
    ("round_values", "phrase"),
    [
        (np.rint, "to the even neighbor"),
        (lambda values: np.sign(values) * np.floor(np.abs(values) + 0.5), "away from zero"),
        (np.trunc, "towards zero"),
    ],
)
def test_a_rule_for_ties_is_named(compare_output, round_values, phrase):
    """A scale of 2⁻⁸ makes one sum in 256 a tie."""
    arrays = dict(np.load("g/kernels.npz"))
    arrays[f"layer{LAST_LAYER}.conv1.multiplier"][:] = 2**30
    arrays[f"layer{LAST_LAYER}.conv1.shift"][:] = 38
    np.savez("kernels.npz", **arrays)
    output = run_int8_block(lambda sums, *_: saturate(round_values(sums / 256)))
    report = compare_output(output, "g/input.npz --kernels kernels.npz")
    assert report["mistake"] == "rounding"
    assert phrase in report["cause"]


@pytest.mark.parametrize("fraction", [0.001, 0.05, 0.5])
def test_random_errors_of_one_step_get_no_cause(compare_output, fraction):
    def add_random_steps(*arguments):
        outputs = requantize_correctly(*arguments)
        return saturate(outputs + (np.random.default_rng(0).random(outputs.shape) < fraction))

    assert compare_output(run_int8_block(add_random_steps))["cause"] is None


def test_a_zeroed_column_is_named_beside_another_rounding(compare_output):
    output = run_int8_block(round_twice)
    output[:, :, -1, -4:] = 0
    cause = compare_output(output)["cause"]
    assert cause.startswith("column 31 is left at zero, and elsewhere the rounding is done twice")


@pytest.mark.parametrize("magnitude", [2, 100])
def test_a_dropped_weight_is_named(compare_output, magnitude):
    kernel = np.load("g/kernels.npz")[f"layer{LAST_LAYER}.conv1.weight"]
    index = np.argwhere(np.abs(kernel) == magnitude)[0].tolist()
    mask = np.ones(kernel.shape, int)
    mask[*index] = 0
    report = compare_output(run_int8_block(change_kernel=lambda kernel: kernel * mask))
    assert report["weights"] == [{"index": index, "expected": kernel[*index], "acts_as": 0}]


@pytest.mark.parametrize(
    ("change_kernel", "code"),
    [
        (lambda kernel: kernel[::-1, ::-1], "flipped_kernel"),
        (lambda kernel: kernel * (np.arange(16) < 12)[:, None], "ignored_inputs"),
        (lambda kernel: 2 * kernel, "scaled_kernel"),
    ],
)
def test_a_changed_kernel_is_named(compare_output, change_kernel, code):
    assert compare_output(run_int8_block(change_kernel=change_kernel))["mistake"] == code
