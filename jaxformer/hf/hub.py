"""A model's files, in a local folder or on the hub."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from jaxformer.errors import InputError
from jaxformer.util.files import user_path

GPT2 = "openai-community/gpt2"
TIMEOUT = 15
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_hub_id(name: str) -> bool:
    """Whether `name` is taken for a model on the hub. A mistyped run folder, `runs/typo`, is not."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists() and not name.startswith("runs/")


class ModelFiles:
    """Fetches only the files that are asked for, and nothing that is in the hub's cache already."""

    def __init__(self, name: str) -> None:
        self.name, self._in_cache = name, False
        self._folder = user_path(name) if user_path(name).is_dir() else None
        if self._folder is None and not is_hub_id(name):
            raise InputError(f"{name} is not a folder, nor a hub id such as {GPT2}.")

    def find(self, file: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        if Path(file).name != file:
            raise InputError(f"{self.name} names the file {file}, which is outside its folder.")
        if self._folder is not None:
            return self._folder / file if (self._folder / file).is_file() else None
        import huggingface_hub

        if isinstance(cached := huggingface_hub.try_to_load_from_cache(self.name, file), str):
            self._in_cache = True
            return Path(cached)
        if file not in self._listing:
            return None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
            raise self._unavailable(error) from error

    @functools.cached_property
    def _listing(self) -> set[str]:
        """One request without retries, so that a missing network shows at once."""
        import huggingface_hub

        try:
            return {file.rfilename for file in huggingface_hub.model_info(self.name, timeout=TIMEOUT).siblings or []}
        except Exception as error:
            if self._in_cache:  # offline: what an earlier load fetched is all there is
                return set()
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> InputError:
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            return InputError(
                f"{self.name} is not a folder here, and the hub has no such model that you may read; "
                "check the name, or run `hf auth login` for a private or gated one."
            )
        return InputError(
            f"{self.name} is not a folder here, and the hub cannot be reached ({type(error).__name__}). On another "
            f"machine run `hf download {self.name} --local-dir DIR`, then give that local folder."
        )

    def json(self, file: str) -> dict[str, Any]:
        """A JSON file's object; empty if there is no such file."""
        if (path := self.find(file)) is None:
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot read {path} as a JSON object: {error}") from error


def byte_alphabet() -> dict[str, int]:
    """GPT-2's printable stand-in for each byte: itself if it is printable, else the next character from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def gpt2_pieces() -> dict[bytes, int]:
    """GPT-2's 50,256 ordinary tokens. Their ids are also their merge order, as tiktoken needs."""
    alphabet, vocabulary = byte_alphabet(), ModelFiles(GPT2).json("vocab.json")
    if len(vocabulary) != 50257:
        raise InputError(f"{GPT2}'s vocab.json has {len(vocabulary):,} tokens, not 50,257; clear the hub's cache.")
    return {bytes(map(alphabet.__getitem__, token)): index for token, index in vocabulary.items() if index < 50256}
