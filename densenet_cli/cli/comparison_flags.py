"""The flags that select a comparison's criterion."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from densenet_cli.cli.options import create_choice_option, create_flag_option, create_float_option
from densenet_cli.errors import DenseNetError
from densenet_cli.verification.comparison.options import ComparisonOptions, Tolerance


@dataclass
class ComparisonFlags:
    precision: Annotated[
        Any,
        create_choice_option(
            "--precision",
            "float64|float32|tf32|float16|bfloat16",
            "The arithmetic under test. Default: the coarser data type of the two outputs.",
        ),
    ] = None
    isolate: Annotated[
        bool | None,
        create_flag_option(
            "--isolate/--no-isolate",
            "Check each layer on its own inputs, or compare end to end. "
            "Default: --isolate if the kernels are known.",
        ),
    ] = None
    rtol: Annotated[
        float | None,
        create_float_option("Compare as numpy.isclose does, with this relative tolerance."),
    ] = None
    atol: Annotated[
        float | None,
        create_float_option("Compare as numpy.isclose does, with this absolute tolerance."),
    ] = None

    @property
    def options(self) -> ComparisonOptions:
        for flag, value in [("--rtol", self.rtol), ("--atol", self.atol)]:
            if value is not None and not 0 <= value < math.inf:
                raise DenseNetError(f"{flag} is {value}, but must be finite and not negative.")
        tolerance = None
        if self.rtol is not None or self.atol is not None:
            tolerance = Tolerance(self.rtol or 0, self.atol or 0)
        return ComparisonOptions(self.precision, self.isolate, tolerance)
