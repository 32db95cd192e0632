"""The options that select a comparison's criterion. This module does not import NumPy."""

from typing import NamedTuple

from densenet_cli.errors import DenseNetError


class Tolerance(NamedTuple):
    """The relative and absolute tolerances of `numpy.isclose`."""

    rtol: float
    atol: float


class ComparisonOptions(NamedTuple):
    precision: str | None = None  # None selects the coarser type of the two outputs.
    isolate: bool | None = None  # None isolates layers if there are kernels and no tolerance.
    isclose: Tolerance | None = None

    def should_isolate(self, *, has_kernels: bool) -> bool:
        """Return whether each layer is checked on its own inputs. Raise if options conflict."""
        if self.isolate and not has_kernels:
            raise DenseNetError(
                "--isolate recomputes each layer, but no kernels were given.",
                "Add --kernels, or pass a golden directory as EXPECTED.",
            )
        if self.isclose and self.precision:
            raise DenseNetError(
                f"--precision {self.precision} has no effect, because --rtol and --atol replace "
                "the error bounds.",
                "Pass either --precision or the tolerances.",
            )
        return has_kernels and not self.isclose and self.isolate is not False
