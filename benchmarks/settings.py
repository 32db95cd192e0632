"""The settings that every section of the speed benchmark receives."""

import re
from typing import NamedTuple


class Settings(NamedTuple):
    thread_count: int
    seed: int
    row_pattern: re.Pattern

    def selects_row(self, label):
        """Return whether the row with this `label` is to be measured."""
        return self.row_pattern.search(label) is not None
