"""Keeping a second process out of a folder that is being written."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxformer.errors import InputError
from jaxformer.util.files import require_free, require_writable

log = logging.getLogger(__name__)

LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


@contextlib.contextmanager
def holding(path: Path, result: Path | None, flag: str = "--workdir") -> Iterator[None]:
    """Lock `path`, in a folder that is made for it. Both go again, unless the file `result` has come of it."""
    require_writable(path)
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = acquire(path)
    except filelock.Timeout:
        raise InputError(f"another process is at work in {path.parent}; stop it, or choose another {flag}.") from None
    except OSError as error:
        raise InputError(f"cannot write to {path.parent} ({error.strerror}); choose another {flag}.") from error
    try:
        yield
    finally:
        if is_left_over := not (result and result.exists()):
            path.unlink(missing_ok=True)  # while it is held, or it could be another's by then
        held.release()
        if is_left_over:
            for folder in made:
                with contextlib.suppress(OSError):
                    folder.rmdir()


@contextlib.contextmanager
def new_folder(out: Path) -> Iterator[None]:
    """Have a folder that is empty or absent to oneself."""
    require_free(out)
    with holding(out / ".lock.partial", None, "--out"):
        require_free(out)  # another process may have finished meanwhile
        yield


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
        lock = filelock.SoftFileLease(path.with_name(path.name.replace("lock", "lease")), lease_duration=LEASE_SECONDS)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info(f"another process has a lease on {path.parent}; waiting {LEASE_SECONDS:.0f} s for it to lapse.")
            lock.acquire(timeout=1.25 * LEASE_SECONDS)
    return lock
