"""Assign a checkpoint's convolutions and BNs, whatever their names, to a DenseNet's positions.

Modules whose paths differ only in their numbers form a queue, sorted by those numbers. A
depth-first search takes the front of one queue after another, as the grammar allows. If it finds
several parses, the running statistics must favor exactly one.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from densenet_cli.checkpoints.channel_order import detect_channel_order
from densenet_cli.checkpoints.grammar import (
    Assignment,
    Grammar,
    ParseState,
    Symbol,
    WeightedModule,
    split_path,
)
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.model.stages import ConvPosition

# Beyond these limits, the names constrain the order so little that a full search is too slow.
MAX_QUEUE_COUNT = 600
MAX_PARSE_COUNT = 64
MAX_STEPS_PER_MODULE = 40

_Queues = Sequence[Sequence[WeightedModule]]


class _SearchNode(NamedTuple):
    state: ParseState
    queue_offsets: tuple[int, ...]
    conv_count: int = 0
    module: WeightedModule | None = None  # The one that was consumed last.
    parent: "_SearchNode | None" = None


def _have_same_statistics(earlier: WeightedModule, later: WeightedModule) -> bool:
    """Return whether the BN `later` repeats the running statistics of the BN `earlier`."""
    if earlier.statistics is None or later.statistics is None:
        return False
    return detect_channel_order(earlier.statistics, later.statistics) is not None


def _collect_assignment(last_node: _SearchNode) -> Assignment:
    steps = [[(ConvPosition("head"), last_node.state.pending_modules[0])]]
    node: _SearchNode | None = last_node
    while node is not None:
        steps.append(list(node.state.assigned))
        node = node.parent
    return [item for step in reversed(steps) for item in step]


class _Parser:
    def __init__(self, modules: Sequence[WeightedModule]) -> None:
        self._grammar = Grammar(modules)
        self._conv_count = sum(not module.is_norm for module in modules)
        #: Why the partial parse that got furthest could not continue.
        self.error = DenseNetError("holds no DenseNet.")
        self._error_rank = (-1, 0)

    def _record_failure(self, node: _SearchNode, candidates: Sequence[WeightedModule]) -> None:
        """Keep the failure with the most convolutions parsed, then with the nearest candidate."""
        last_module = node.module
        if last_module is None or node.conv_count < self._error_rank[0]:
            return
        common_counts = [
            self._grammar.count_common_tokens(last_module, module) for module in candidates
        ]
        rank = (node.conv_count, max(common_counts, default=0))
        if rank <= self._error_rank:
            return
        if candidates:
            problem = f"{candidates[common_counts.index(rank[1])]} does not fit"
        else:
            problem = "the file ends"
        self._error_rank = rank
        self.error = DenseNetError(
            f"{problem} after {last_module}, where a DenseNet has "
            f"{node.state.expected_symbol.value} on {node.state.input_width} channels.",
            "A weight may be missing, or the network may have another architecture.",
        )

    def _expand_node(self, node: _SearchNode, queues: _Queues) -> Iterator[_SearchNode]:
        state = node.state
        offsets = node.queue_offsets
        fronts = {
            index: queue[offsets[index]]
            for index, queue in enumerate(queues)
            if offsets[index] < len(queue)
        }
        steps = [
            (index, next_state)
            for index, module in fronts.items()
            if state.accepts_module(module)
            for next_state in self._grammar.consume_module(
                state, module, use_nesting=len(queues) > 1
            )
        ]
        if not steps:
            self._record_failure(node, list(fronts.values()))
        if len(steps) > 1 and state.expected_symbol is Symbol.FEATURE_NORM and state.previous_norm:
            confirmed_steps = [
                (index, next_state)
                for index, next_state in steps
                if _have_same_statistics(state.previous_norm, fronts[index])
            ]
            steps = confirmed_steps or steps
        for index, next_state in steps:
            module = fronts[index]
            next_offsets = (*offsets[:index], offsets[index] + 1, *offsets[index + 1 :])
            conv_count = node.conv_count if module.is_norm else node.conv_count + 1
            yield _SearchNode(next_state, next_offsets, conv_count, module, node)

    def find_parses(self, queues: _Queues) -> list[Assignment] | None:
        """Return every parse that uses all convolutions, or None if the search hits a limit."""
        parses: list[Assignment] = []
        stack = [_SearchNode(ParseState(), (0,) * len(queues))]
        remaining_steps = MAX_STEPS_PER_MODULE * (sum(map(len, queues)) + len(queues))
        while stack:
            node = stack.pop()
            if node.conv_count == self._conv_count and node.state.can_end:
                parses.append(_collect_assignment(node))
            else:
                stack.extend(self._expand_node(node, queues))
            remaining_steps -= 1
            if remaining_steps == 0 or len(parses) == MAX_PARSE_COUNT:
                return None
        return parses


def _iterate_consecutive_norms(
    assignment: Assignment,
) -> Iterator[tuple[WeightedModule, WeightedModule]]:
    """Yield each dense layer's first BN with the next BN that reads the same block's features."""
    norms = (item for item in assignment if item[1].is_norm and item[0].conv == 1)
    for (position, earlier), (_, later) in pairwise(norms):
        if position.part == "layer":
            yield earlier, later


def _has_self_contained_stem(assignment: Assignment) -> bool:
    """Return whether the stem's convolution and BN are alone in their parent module."""
    parent_prefix = f"{assignment[0][1].path.rpartition('.')[0]}."
    parts = [
        position.part for position, module in assignment if module.path.startswith(parent_prefix)
    ]
    return parts == ["stem", "stem"]


def _score_parse(assignment: Assignment) -> tuple[int, bool, bool]:
    """Return a sort key for plausibility.

    It is the number of BNs that confirm the parse, then whether all or none of its blocks have
    bottlenecks, then whether the paths confirm a BN in its stem.
    """
    confirmed_count = sum(
        _have_same_statistics(earlier, later)
        for earlier, later in _iterate_consecutive_norms(assignment)
    )
    convs_per_layer = {
        position.block: position.conv for position, _ in assignment if position.part == "layer"
    }
    has_uniform_blocks = len(set(convs_per_layer.values())) == 1
    return confirmed_count, has_uniform_blocks, _has_self_contained_stem(assignment)


def _check_norm_order(assignment: Assignment) -> None:
    """Refuse a parse whose statistics break at a BN where another BN would continue them."""
    modules_by_shape = defaultdict(list)
    for _, module in assignment:
        modules_by_shape[module.shape].append(module)
    for earlier, later in _iterate_consecutive_norms(assignment):
        if _have_same_statistics(earlier, later):
            continue
        alternatives = [
            *(
                norm
                for norm in modules_by_shape[later.shape]
                if _have_same_statistics(earlier, norm)
            ),
            *(
                norm
                for norm in modules_by_shape[earlier.shape]
                if _have_same_statistics(norm, later)
            ),
        ]
        if alternatives:
            raise DenseNetError(
                f"{later.path} follows {earlier.path} by their names, "
                f"but the running statistics put {alternatives[0].path} there."
            )


def _compute_natural_sort_key(module: WeightedModule) -> list[tuple[int, str]]:
    """Compare numbers by value, so that denselayer2 precedes denselayer10."""
    return [
        (len(token.lstrip("0")) if token.isdecimal() else -1, token.lstrip("0"))
        for token in split_path(module.path)
    ]


def _iterate_orderings(
    modules: Sequence[WeightedModule], *, use_file_order: bool
) -> Iterator[_Queues]:
    """Yield the ways to arrange `modules` in queues, the most reliable first."""
    sorted_modules = sorted(modules, key=_compute_natural_sort_key)
    queues_by_pattern = defaultdict(list)
    for module in sorted_modules:
        queues_by_pattern[re.sub(r"\d+", "#", module.path)].append(module)
    if len(queues_by_pattern) <= MAX_QUEUE_COUNT:
        yield list(queues_by_pattern.values())
    if use_file_order:
        yield [modules]
    yield [sorted_modules]


def _list_differing_paths(first: Assignment, second: Assignment) -> list[str]:
    return [
        module.path
        for (position, module), (other_position, other_module) in zip(first, second, strict=False)
        if position != other_position or module is not other_module
    ]


def parse_topology(modules: Sequence[WeightedModule], *, use_file_order: bool) -> Assignment:
    """Assign a position to every convolution in `modules`. BNs may remain unassigned."""
    parser = _Parser(modules)
    ambiguous_modules = ""
    for queues in _iterate_orderings(modules, use_file_order=use_file_order):
        parses = parser.find_parses(queues)
        if parses is None:
            ambiguous_modules = ambiguous_modules or f"its {len(modules)} convolutions and BNs"
            continue
        if len(parses) > 1:
            parses.sort(key=_score_parse, reverse=True)
            if _score_parse(parses[0]) == _score_parse(parses[1]):
                paths = _list_differing_paths(parses[0], parses[1])
                ambiguous_modules = ambiguous_modules or format_list(paths)
                continue
        if parses:
            _check_norm_order(parses[0])
            return parses[0]
    if ambiguous_modules:
        raise DenseNetError(
            f"the order of {ambiguous_modules} is ambiguous.",
            "Number the layers in their names, in the order in which they run.",
        )
    raise parser.error
