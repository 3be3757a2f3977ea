"""Keeping a second process out of a run folder."""

import errno
import logging
from pathlib import Path

import filelock

log = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


def acquire(path: Path) -> filelock.BaseFileLock:
    """The operating system's lock, or a lease where the file system has none, as Lustre and NFS may not.

    The holder keeps renewing a lease. So it outlives a killed run only briefly, even if that ran on another host,
    whereas the marker file that filelock would fall back to stays until someone deletes it.

    Raises:
        filelock.Timeout: if another process holds it.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = filelock.SoftFileLease(path.with_name(".lease"), lease_duration=LEASE_SECONDS)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info(f"another process has a lease on {path.parent}; waiting {LEASE_SECONDS:.0f} s for it to lapse.")
            lock.acquire(timeout=1.25 * LEASE_SECONDS)
    return lock
