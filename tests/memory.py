"""The memory that a call takes."""

import tracemalloc


def peak(call):
    """Return the most bytes that a call holds at once in arrays and Python objects."""
    tracemalloc.start()
    call()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most
