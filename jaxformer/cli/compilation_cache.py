"""JAX's persistent compilation cache, with entries that are whole or absent. Its own are written in place."""

import contextlib
import hashlib
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from jaxformer.util.files import staged


class WholeEntries(CacheInterface):
    """A file for each program, which begins with the hash of the rest. No failure here stops a run."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def get(self, key: str) -> bytes | None:
        try:
            content = (self._path / key).read_bytes()
        except OSError:
            return None
        return content[32:] if content[:32] == hashlib.sha256(content[32:]).digest() else None

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError), staged(self._path / key) as draft:
            draft.write_bytes(hashlib.sha256(value).digest() + value)


def enable(folder: Path) -> None:
    """Call it before anything is compiled."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA writes those itself
    compilation_cache.get_file_cache = lambda path: (WholeEntries(Path(path)), path)
