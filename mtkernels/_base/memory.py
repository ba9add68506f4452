"""Refusing, before anything is allocated, a job that cannot fit in memory."""

import os

import jax


class TooLargeError(MemoryError, ValueError):
    """The job needs more memory than the device has."""


def capacity() -> int:
    """Bytes of memory on the default device."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    # Windows has no sysconf, and refuses an allocation that is too large by itself.
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 2**63


def too_large(n_bytes: float, job: str, mend: str) -> TooLargeError:
    return TooLargeError(
        f"{job} needs about {n_bytes / 1e9:,.1f} GB of memory and there is {capacity() / 1e9:,.1f} GB; {mend}"
    )


def refuse_if_too_large(n_bytes: float, job: str, mend: str) -> None:
    if n_bytes > capacity():
        raise too_large(n_bytes, job, mend)
