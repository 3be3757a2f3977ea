"""Where tokenizers come from: built from the training text, fetched by name, or loaded from a folder."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tiktoken_ext import openai_public

from jaxformer.errors import InputError, suggest
from jaxformer.tokenization.tokenizers import DESCRIPTION, END, PieceTokenizer, Tokenizer
from jaxformer.util.files import read_description, user_path

ENCODINGS = ("gpt2", "r50k_base", "p50k_base", "p50k_edit", "cl100k_base", "o200k_base")
LEARNED = ("char", "bpe")
TIMEOUT = 60
BPE_SAMPLE = 200_000_000  # characters; more text hardly changes the merges, and costs memory
_BYTES = {bytes([value]): value for value in range(256)}


def learn_tokenizer(
    name: str, train: Iterable[str | None], valid: Iterable[str | None], bpe_vocab_size: int
) -> Tokenizer:
    """The tokenizer called `name`. The texts are read only for `char` and `bpe`."""
    if name == "char":
        # The validation text too: its characters must have ids, even if nothing is learned about them.
        characters: set[str] = set()
        for text in filter(None, itertools.chain(train, valid)):
            characters.update(text)
        return character_tokenizer(sorted(characters))
    return _train_bpe(filter(None, train), bpe_vocab_size) if name == "bpe" else load_tokenizer(name)


def character_tokenizer(characters: list[str]) -> Tokenizer:
    """One id for each character, in the given order, and then the end token."""
    pieces = {character.encode(): index for index, character in enumerate(characters)}
    return PieceTokenizer("char", "char", pieces, {END: len(pieces)})


def _train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    import rustbpe

    if vocab_size < 257:
        raise InputError(f"data.bpe_vocab_size={vocab_size} has no room for 256 bytes and an end token; raise it.")
    failures: list[BaseException] = []

    def sample() -> Iterator[str]:
        size = 0
        try:
            for text in texts:
                # Short pieces: a long run of one character would take the trainer quadratic time.
                yield from (text[start : start + 20_000] for start in range(0, len(text), 20_000))
                if (size := size + len(text)) > BPE_SAMPLE:
                    return
        except BaseException as error:  # it must not depend on the extension whether this reaches the user
            failures.append(error)

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(sample(), vocab_size - 1, buffer_size=1024)
    if failures:
        raise failures[0]
    # Two merges can spell the same bytes; each piece gets one id, in the order of its first merge.
    merged = dict.fromkeys(bytes(piece) for piece, _ in sorted(trainer.get_mergeable_ranks(), key=lambda x: x[1]))
    pieces = {piece: index for index, piece in enumerate(merged)}
    return PieceTokenizer("bpe", "bpe", pieces, {END: len(pieces)}, trainer.get_pattern())


def load_tokenizer(name: str | Path) -> Tokenizer:
    """`byte`, one of tiktoken's encodings, a hub id, or a folder: a tokenizer's, a model's or a token folder."""
    if name == "byte":
        return PieceTokenizer("byte", "byte", _BYTES, {END: 256})
    if name in ENCODINGS:
        spec = _gpt2() if name in ("gpt2", "r50k_base") else _from_tiktoken(str(name))
        return PieceTokenizer("bpe", str(name), spec["mergeable_ranks"], spec["special_tokens"], spec["pat_str"])
    if name in LEARNED:
        raise InputError(f"the {name} tokenizer is learned from text; give the folder of a run that has it.")
    from jaxformer.hf.hub import ModelFiles
    from jaxformer.hf.tokenizer import read_tokenizer

    path = user_path(name)
    if not path.exists() and "/" not in str(name):
        known = [*LEARNED, "byte", *ENCODINGS]
        raise InputError(f"{name} is not a tokenizer's name, a folder or a hub id; {suggest(str(name), known)}")
    folder = path / "tokenizer" if (path / "tokenizer").is_dir() else path
    if (folder / DESCRIPTION).is_file():
        return PieceTokenizer.load(folder, read_description(folder / DESCRIPTION))
    if tokenizer := read_tokenizer(ModelFiles(str(folder) if folder.exists() else str(name))):
        return tokenizer
    raise InputError(f"{name} holds no tokenizer: it has no {DESCRIPTION} and no tokenizer.json.")


def _gpt2() -> dict[str, Any]:
    """From the model hub, which more networks allow than tiktoken's own host; else from there."""
    from jaxformer.hf.hub import gpt2_pieces

    try:
        pieces = gpt2_pieces()
    except InputError as hub_error:
        try:
            return _from_tiktoken("gpt2")
        except InputError:
            raise hub_error from None
    return {"mergeable_ranks": pieces, "special_tokens": {END: len(pieces)}, "pat_str": openai_public.r50k_pat_str}


def _from_tiktoken(name: str) -> dict[str, Any]:
    outcome: list[Any] = []

    def fetch() -> None:
        try:
            outcome.append(openai_public.ENCODING_CONSTRUCTORS[name]())
        except Exception as error:
            outcome.append(type(error).__name__)

    # tiktoken downloads without a timeout, so it gets a thread that can be abandoned.
    thread = threading.Thread(target=fetch, daemon=True)
    thread.start()
    thread.join(TIMEOUT)
    if not outcome or isinstance(outcome[0], str):
        raise InputError(
            f"tiktoken could not download the vocabulary {name} ({outcome[0] if outcome else 'timed out'}); "
            "check the network, point TIKTOKEN_CACHE_DIR at a filled cache, or use the tokenizer bpe."
        )
    return outcome[0]
