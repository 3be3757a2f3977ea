"""On a file system without flock."""

import errno
import fcntl
import os

import pytest

import jaxformer as jf
from jaxformer.storage.run_folder import RunFolder
from jaxformer.util import lock
from tests.support import start

HOLDER = """
import errno, fcntl, socket, sys
from jaxformer.storage import run_folder
from jaxformer.util import lock
def flock(*_): raise OSError(errno.ENOSYS, "no flock")
fcntl.flock, lock.LEASE_SECONDS, socket.gethostname = flock, 1.5, lambda: "another-node"
with run_folder.RunFolder(sys.argv[1]).locked(): input("held\\n")
"""


def without_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_lease_stands_in_and_leaves_no_trace(tmp_path, monkeypatch, code):
    without_flock(monkeypatch, code)
    with RunFolder(tmp_path / "run").locked():
        assert (tmp_path / "run/.lease").exists()
    assert not (tmp_path / "run").exists()


def test_a_lease_keeps_a_second_process_out_and_lapses_after_a_kill_on_another_host(tmp_path, monkeypatch):
    without_flock(monkeypatch, errno.ENOLCK)
    with start("-c", HOLDER, tmp_path, stdin=-1) as holder:
        assert holder.stdout.readline() == "held\n"
        with pytest.raises(jf.InputError, match="another process"), RunFolder(tmp_path).locked():
            pass
        holder.kill()
    assert "another-node" in (tmp_path / ".lease").read_text()
    with RunFolder(tmp_path).locked():
        assert "another-node" not in (tmp_path / ".lease").read_text()
