"""The callback through which a long-running job reports its progress."""

from collections.abc import Callable

#: Called with a description, the completed item count and the total item count.
ProgressCallback = Callable[[str, int, int], None]
