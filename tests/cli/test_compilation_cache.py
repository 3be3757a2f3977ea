import os

from jaxformer.cli.compilation_cache import WholeEntries
from tests.support import finish, start


def test_an_entry_that_is_cut_short_is_a_miss_and_is_written_again(tmp_path):
    cache = WholeEntries(tmp_path / "compiled")
    assert cache.get("key") is None
    cache.put("key", b"program")
    os.truncate(tmp_path / "compiled/key", 35)
    assert cache.get("key") is None
    cache.put("key", b"program")
    assert cache.get("key") == b"program"


def test_a_second_command_compiles_nothing_anew(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    command = "-m", "jaxformer", "generate", "tests/fixtures/format_1/lm", "--max-new-tokens=3"
    first = finish(start(*command, env={"JAXFORMER_CACHE": str(tmp_path)}))
    entries = {path: path.stat().st_mtime_ns for path in (tmp_path / "compiled").iterdir()}
    assert finish(start(*command, env={"JAXFORMER_CACHE": str(tmp_path)})) == first
    assert entries and entries == {path: path.stat().st_mtime_ns for path in entries}
