"""Files from the model hub."""

import json
from pathlib import Path

from jaxformer.errors import InputError

GPT2 = "openai-community/gpt2"


def fetch(repository: str, name: str) -> Path:
    """A hub file's path in the hub's cache. The network is used only if it is not there yet."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(repository, name)
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the HTTP client's errors differ between releases of huggingface_hub
        raise InputError(f"cannot get {name} of {repository} from the hub ({type(error).__name__}).") from error


def byte_alphabet() -> dict[str, int]:
    """GPT-2's printable stand-in for each byte: itself if it is printable, else the next character from U+0100."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}


def gpt2_pieces() -> dict[bytes, int]:
    """GPT-2's 50,256 ordinary tokens. Their ids are also their merge order, as tiktoken needs."""
    alphabet = byte_alphabet()
    vocabulary = json.loads(fetch(GPT2, "vocab.json").read_bytes())
    del vocabulary["<|endoftext|>"]
    return {bytes(alphabet[character] for character in token): index for token, index in vocabulary.items()}
