"""The result of a comparison."""

from dataclasses import dataclass, field

import numpy as np

from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import reorder_to_layout, to_nhwc_shape
from densenet_cli.io.npy import Shape
from densenet_cli.verification.comparison.criteria import Criterion
from densenet_cli.verification.comparison.error_statistics import ErrorStatistics
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.diagnosis.cause import Cause


@dataclass
class ComparisonResult:
    """`shapes` are those of the actual and the expected array, as they are stored."""

    shapes: tuple[Shape, Shape]
    criterion: Criterion
    groups: ChannelGroups | None = None  # None if the shapes differ.
    statistics: ErrorStatistics | None = None  # None also for arrays without values.
    causes: dict[int, Cause] = field(default_factory=dict)  # By group index.
    layout: Layout = "nhwc"
    kernel_layout: Layout = "nhwc"
    shape_hint: str | None = None  # Why the shapes may differ.
    #: The only layer that the actual array holds, if it lacks the channels before it.
    selected_layer: int | None = None

    @property
    def match(self) -> bool:
        return self.groups is not None and not (self.statistics and self.statistics.mismatches)

    def convert_to_stored_index(self, nhwc_index: Shape) -> Shape:
        """Return the index of a value in the actual array's own axes."""
        shape = self.shapes[0]
        if self.selected_layer is not None and self.groups:
            first_channel = self.groups.get_channels(self.selected_layer + 1).start
            nhwc_index = (*nhwc_index[:3], max(0, nhwc_index[3] - first_channel))
        if len(shape) in (3, 4):
            return reorder_to_layout(nhwc_index, self.layout)[-len(shape) :]
        flat_index = np.ravel_multi_index(nhwc_index, to_nhwc_shape(shape, self.layout))
        return tuple(map(int, np.unravel_index(flat_index, shape)))
