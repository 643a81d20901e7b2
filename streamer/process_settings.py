"""The settings of the processes that this package starts. The Python API does not apply them to its caller."""

import gc
import os

_YOUNG_GENERATION_THRESHOLD = 30_000
"""A frame event holds thousands of lists and tuples. At the default of 2,000, each event causes several collections."""


def configure_process() -> None:
    """Call this before NumPy is imported."""
    gc.set_threshold(_YOUNG_GENERATION_THRESHOLD)
    # After each matrix product, OpenBLAS's threads busy-wait on the cores that the other frames need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
