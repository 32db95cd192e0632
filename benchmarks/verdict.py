"""Score `densenet compare` on injected bugs and on correct implementations.

docs/diagnosis.md describes the method. The exit code is 1 if a whole-layer bug or an overflow is
missed, a wrong cause is named, or a correct implementation fails.
"""

import argparse
import contextlib
import io
import itertools
import json
import re
import secrets
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from enum import StrEnum
from functools import partial

import numpy as np

from benchmarks.bugs import BN_BLOCK_TYPES, BUG_KINDS, NOISE, WHOLE_LAYER_BUG_KINDS, Bug, BugSite
from benchmarks.implementations import LayerImplementation, run_block
from benchmarks.random_blocks import generate_random_block
from densenet_cli.cli.app import run_command
from densenet_cli.data.block_files.kernels import serialize_block

#: A bug is within rounding if it changes no value by more than this fraction of its layer's
#: largest magnitude.
ROUNDING_FRACTIONS = {"float32": 5e-5, "float16": 4e-3, "bfloat16": 3.2e-2}
PRECISION_NAMES = tuple(ROUNDING_FRACTIONS)
FLOAT16_MAX = float(np.finfo(np.float16).max)


class Outcome(StrEnum):
    WITHIN_ROUNDING = "Within rounding"
    MISSED = "Missed"
    WRONG_CAUSE = "Wrong cause"
    TRUE_CAUSE = "True cause"
    LOCATED = "Located"
    DETECTED = "Only detected"


def run_compare(output, x, block, precision):
    """Run the real command on files in the current directory, and return its JSON report."""
    np.save("out.npy", output)
    np.save("input.npy", x)
    np.savez("kernels.npz", **serialize_block(block))
    line = f"compare out.npy input.npy --kernels kernels.npz --precision {precision} --json"
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        exit_code = run_command(line.split())
    report = json.loads(stdout.getvalue())
    assert exit_code == (0 if report["match"] else 1), f"`{line}` exited with {exit_code}"
    return report


def classify_report(report, bug, layer_index, exceeds_rounding):
    if report["first_bad_layer"] != layer_index:
        is_harmless = report["match"] and not exceeds_rounding
        return Outcome.WITHIN_ROUNDING if is_harmless else Outcome.MISSED
    if report["cause"]:
        return Outcome.TRUE_CAUSE if bug.is_true_cause(report["cause"]) else Outcome.WRONG_CAUSE
    is_located = bug.location and bug.location.items() <= report["where"].items()
    return Outcome.LOCATED if is_located else Outcome.DETECTED


def run_bug_trial(rng, precision, bug_kind, from_one_pixel=False):
    """Inject one bug into a random layer of a random block, and return the `Outcome`."""
    block_type = rng.choice(bug_kind.block_types)
    block, x = generate_random_block(rng, block_type, from_one_pixel=from_one_pixel)
    layer_index = int(rng.integers(block.shape.layer_count))
    bug = bug_kind.inject(BugSite(rng, block, layer_index, x.shape, precision))
    implementation = LayerImplementation(precision)
    output = run_block(
        x, block, implementation, {layer_index: replace(implementation, **bug.changes)}
    )
    channels = block.shape.get_output_slice(layer_index)
    correct_values = run_block(x, block.take_layers(layer_index + 1), implementation)[..., channels]
    max_rounding = ROUNDING_FRACTIONS[precision] * np.abs(correct_values).max()
    exceeds_rounding = not np.abs(output[..., channels] - correct_values).max() <= max_rounding
    report = run_compare(output, x, block, precision)
    if any(entry["layer"] != layer_index for entry in report["mismatches"]):
        return Outcome.WRONG_CAUSE  # The report blames a correct layer.
    return classify_report(report, bug, layer_index, exceeds_rounding)


def run_overflow_trial(rng):
    """Run a BN block in float16 on an input near float16's limit, and return the `Outcome`."""
    while True:
        block, x = generate_random_block(rng, rng.choice(BN_BLOCK_TYPES), from_one_pixel=True)
        x *= FLOAT16_MAX * rng.uniform(0.5, 1)
        output = run_block(x, block, LayerImplementation("float16"))
        overflowed_channels = np.flatnonzero(~np.isfinite(output).all(axis=(0, 1, 2)))
        if len(overflowed_channels):
            break
    layer_index = (overflowed_channels[0] - block.shape.c0) // block.shape.k
    bug = Bug({}, re.compile("float16 overflows").search)
    report = run_compare(output, x, block, "float16")
    return classify_report(report, bug, layer_index, exceeds_rounding=True)


def count_outcomes(run_trial, trial_count, seed, label):
    """Count the results of `run_trial(rng)`. Each `label` has its own random sequence."""
    rng = np.random.default_rng([seed, *label.encode()])
    return Counter(run_trial(rng) for _ in range(trial_count))


def score_bug_kinds(bug_kinds, precision, trial_count, seed, from_one_pixel=False):
    """Return the outcome counts of each of `bug_kinds`, by row label."""
    scores = {}
    for name, bug_kind in bug_kinds.items():
        label = f"{name}, {precision}"
        run_trial = partial(
            run_bug_trial, precision=precision, bug_kind=bug_kind, from_one_pixel=from_one_pixel
        )
        scores[label] = count_outcomes(run_trial, trial_count, seed, label)
    return scores


def score_local_bugs(trial_count, seed, by_kind):
    """Yield the label and outcome counts of each row for `BUG_KINDS` and for noise."""
    for precision in PRECISION_NAMES:
        scores = score_bug_kinds(BUG_KINDS, precision, trial_count, seed)
        if by_kind:
            yield from scores.items()
        yield f"All {len(BUG_KINDS)} kinds, {precision}", sum(scores.values(), Counter())
    zero_weight = BUG_KINDS["A weight is zero"]._replace(block_types=("plain",))
    bug_kinds = {"One zeroed weight in a plain block": zero_weight}
    yield from score_bug_kinds(bug_kinds, "bfloat16", 10 * trial_count, seed).items()
    for precision in PRECISION_NAMES:
        scores = score_bug_kinds({"Random noise": NOISE}, precision, 10 * trial_count, seed)
        yield from scores.items()


def score_whole_layer_bugs(trial_count, seed):
    """Yield the label and outcome counts of each row for BN blocks from 1×1 pixels up."""
    for precision in PRECISION_NAMES:
        yield from score_bug_kinds(
            WHOLE_LAYER_BUG_KINDS, precision, trial_count, seed, from_one_pixel=True
        ).items()
    label = "An overflow, float16"
    yield label, count_outcomes(run_overflow_trial, trial_count, seed, label)


def print_score_table(title, rows):
    """Print a Markdown table of `rows`, and return their total outcome counts."""
    print(f"\n| {title} | Trials | {' | '.join(Outcome)} |\n|---|--:|{'--:|' * len(Outcome)}")
    totals = Counter()
    for label, counts in rows:
        cells = [counts.total(), *(counts[outcome] for outcome in Outcome)]
        print(f"| {label} | {' | '.join(map(str, cells))} |", flush=True)
        totals += counts
    return totals


def score_correct_implementations(case_count, seed):
    """Run the implementations in rotation on random cases. Print and return the failure count."""
    from benchmarks.correct_implementations import CORRECT_IMPLEMENTATIONS  # Imports PyTorch.

    case_counts = Counter()
    failure_counts = Counter()
    max_ratios = dict.fromkeys(CORRECT_IMPLEMENTATIONS, 0.0)
    for case_index, name in zip(range(case_count), itertools.cycle(CORRECT_IMPLEMENTATIONS)):
        rng = np.random.default_rng([seed, case_index])
        block, x = generate_random_block(rng, from_one_pixel=True)
        run_implementation, precision = CORRECT_IMPLEMENTATIONS[name]
        report = run_compare(run_implementation(x, block), x, block, precision)
        case_counts[name] += 1
        ratios = [row["error_over_tolerance"] for row in report["layers"] if row["layer"] >= 0]
        max_ratios[name] = max(max_ratios[name], *ratios)
        if not report["match"]:
            failure_counts[name] += 1
            print(f"{name} fails case {case_index}: {block.shape}, {x.shape}", file=sys.stderr)
    print("\n| Correct implementation | Cases | Failures | Largest error ÷ bound |")
    print("|---|--:|--:|--:|")
    for name, count in case_counts.items():
        print(f"| {name} | {count} | {failure_counts[name]} | {max_ratios[name]:.2f} |")
    return failure_counts.total()


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.verdict", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="by default, a random one"
    )
    parser.add_argument(
        "--trials", type=int, default=10, help="for each kind of local bug and each precision"
    )
    parser.add_argument(
        "--whole-layer-trials",
        type=int,
        default=100,
        help="for each kind of whole-layer bug and each precision",
    )
    parser.add_argument(
        "--peer-cases", type=int, default=1000, help="for all correct implementations together"
    )
    parser.add_argument(
        "--by-kind", action="store_true", help="print a row for each kind of local bug"
    )
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    seed = arguments.seed
    print(f"Seed {seed}")
    failure_count = 0
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        if arguments.trials:
            rows = score_local_bugs(arguments.trials, seed, arguments.by_kind)
            failure_count += print_score_table("Bug", rows)[Outcome.WRONG_CAUSE]
        if arguments.whole_layer_trials:
            rows = score_whole_layer_bugs(arguments.whole_layer_trials, seed)
            totals = print_score_table("Bug in a BN block from 1×1 pixels up", rows)
            failure_count += totals[Outcome.MISSED] + totals[Outcome.WRONG_CAUSE]
        if arguments.peer_cases:
            failure_count += score_correct_implementations(arguments.peer_cases, seed)
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
