import os

from jaxformer.cli.compilation_cache import WholeEntries
from tests.support import config_file, finish, start, tiny_config


def test_an_entry_that_is_cut_short_is_a_miss_and_is_written_again(tmp_path):
    cache = WholeEntries(tmp_path / "compiled")
    assert cache.get("key") is None
    cache.put("key", b"program")
    os.truncate(tmp_path / "compiled/key", 35)
    assert cache.get("key") is None
    cache.put("key", b"program")
    assert cache.get("key") == b"program"


def test_a_run_with_another_seed_and_rate_compiles_nothing_anew(files, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    config = config_file(tiny_config("lm", files, train__steps=2), tmp_path / "config.py")

    def entries_after(*flags):
        finish(start("train.py", f"--config={config}", *flags, env={"JAXFORMER_CACHE": str(tmp_path)}))
        return {path.name: path.stat().st_mtime_ns for path in (tmp_path / "compiled").glob("jit_train-*")}

    first = entries_after(f"--workdir={tmp_path}/a")
    assert first and first == entries_after(
        f"--workdir={tmp_path}/b", "--config.seed=1", "--config.optimizer.learning_rate=0.1"
    )
