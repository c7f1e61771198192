"""Returns freed memory to the system, which glibc otherwise keeps after a large fan-out."""

import sys
from contextlib import suppress

WORTH_TRIMMING_KB = 150_000  # a process whose peak is lower has too little to give back


def trim_heap() -> None:
    if sys.platform == "linux":
        import resource

        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > WORTH_TRIMMING_KB:
            import ctypes

            with suppress(AttributeError):  # musl has no such function
                ctypes.CDLL(None).malloc_trim(0)
