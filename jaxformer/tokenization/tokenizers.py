"""Text to ids and back: by characters, by bytes, or by byte-pair encoding run by tiktoken."""

import abc
import base64
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tiktoken

from jaxformer.errors import InputError
from jaxformer.util.files import write_description

END = "<|endoftext|>"
START = "<|startoftext|>"
MASK = "[MASK]"
DESCRIPTION = "description.json"
CHECKSUM = "vocabulary.sha256"

# No pattern of tiktoken's matches across these places or looks behind them, so text cut there encodes as if whole.
_SAFE_CUT = re.compile(r"(?s:.*)(?:[^\W_](?=[ \n])|\S\n(?=[^\W_]))")
# The same holds before these marks, which are all that text without spaces offers.
_CUT_AT_PUNCTUATION = re.compile(r"(?s:.*)[^\W_](?=[,.;!?\t\u3001\u3002\uff01\uff0c\uff1b\uff1f\u0964])")
NEAR = 100  # characters; how far the text before a token is taken to bear on it
# tiktoken's regular expressions overflow their stack on far longer runs than this.
_MAX_RUN = 100_000


class Joined(NamedTuple):
    """One or two texts as a model's input. `owners` is 0 or 1 at each text's tokens, and -1 at the added ones."""

    ids: np.ndarray
    types: np.ndarray
    owners: np.ndarray

    def fitting(self, limit: int) -> np.ndarray | slice:
        """The places that stay within `limit`. As in Transformers, the longer text loses its end first."""
        if len(self.ids) <= limit:
            return slice(None)
        added, *texts = (np.flatnonzero(self.owners == owner) for owner in (-1, 0, 1))
        shorter, longer = sorted(texts, key=len)
        room = max(limit - len(added), 0)
        shorter = shorter[: room // 2]
        return np.sort(np.concatenate([added, shorter, longer[: room - len(shorter)]]))[:limit]


class Tokenizer(abc.ABC):
    """What the trainer and the commands need of a tokenizer."""

    name: str
    special_tokens: dict[str, int]

    @property
    def chat_template(self) -> str | None:
        """The Jinja source that turns a conversation into text, if the model has one."""
        return None

    @property
    def tool_template(self) -> str | None:
        """The template for a conversation that comes with tools."""
        return self.chat_template

    @property
    def named_tokens(self) -> dict[str, str]:
        """Special tokens by the names that chat templates use, such as `eos_token`."""
        return {"eos_token": END}

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """One more than the largest id."""

    @abc.abstractmethod
    def encode_array(self, text: str, add_special: bool = False, parse_special: bool = False) -> np.ndarray:
        """`encode`, as an array."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that do not form a whole character become U+FFFD."""

    @abc.abstractmethod
    def save(self, folder: Path) -> None:
        """Write all that is needed to encode and decode offline."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""

    @abc.abstractmethod
    def with_special(self, token: str) -> "Tokenizer":
        """This tokenizer with one of END, START and MASK, which is added after the last id if it is new."""

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both. A base model and its tuned twin may still name different end tokens."""

        def spelt(tokenizer: Tokenizer) -> tuple[int, str]:
            size = tokenizer.vocab_size
            return size, tokenizer.decode(np.setdiff1d(np.arange(size), tokenizer.undecodable_ids(size)))

        return self.fingerprint == other.fingerprint or spelt(self) == spelt(other)

    def with_chat_template(self, template: str) -> "Tokenizer":
        """This tokenizer with another template, which is saved and exported with it."""
        raise InputError(f"the tokenizer {self.name} cannot take a chat template.")

    def encode(self, text: str, add_special: bool = False, parse_special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_special` adds the tokens that the model expects around an input, such as BERT's [CLS]; tokenizers made
        here add none. With `parse_special`, text that spells a special token becomes that token.
        """
        return self.encode_array(text, add_special, parse_special).tolist()

    def encode_after(self, before: str, text: str, parse_special: bool = False) -> np.ndarray:
        """The ids of `text` where it follows `before`, so without any mark of a text's start."""
        return self.encode_array(text, False, parse_special)

    def encode_parts(self, parts: Sequence[str], parse_special: bool = False) -> list[list[int]]:
        """The ids of the joined parts, each with the part in which it ends."""
        return [self.encode(part, False, parse_special) for part in parts]

    def encode_input(self, text: str, pair: str | None = None) -> Joined:
        """A text, or a pair, with the special tokens that the model expects. Here the end token parts a pair."""
        first = self.encode_array(text, add_special=True)
        if pair is None:
            return Joined(first, zeros := np.zeros(len(first), np.int32), zeros)
        parts = [first, np.array([] if self.eos_id is None else [self.eos_id]), self.encode_array(pair)]
        types, owners = np.repeat(np.array([[0, 0, 1], [0, -1, 1]]), [len(part) for part in parts], axis=1)
        return Joined(np.concatenate(parts).astype(np.int32), types, owners)

    def encode_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        """The ids of an input, and each one's (start, end) in `text`. That of an added token is (-1, -1)."""
        raise InputError(f"the tokenizer {self.name} cannot say where in a text its tokens are.")

    @property
    def mask_token(self) -> str | None:
        """The special token that stands for a hidden one, if there is one."""
        return next((t for t in (MASK, self.named_tokens.get("mask_token")) if t in self.special_tokens), None)

    @property
    def decoding_rules(self) -> dict[str, int]:
        """Keywords of `generate` that come with an encoder-decoder."""
        return {}

    @property
    def bos_id(self) -> int | None:
        """The id that the model expects at the start of each text, if there is one."""
        return None

    @property
    def stop_ids(self) -> list[int]:
        """Every id at which generation ends."""
        return [] if self.eos_id is None else [self.eos_id]

    def stop_ids_below(self, vocab_size: int) -> list[int]:
        """Those of `stop_ids` that a model with so many logits can give."""
        return [token for token in self.stop_ids if token < vocab_size]

    @property
    def eos_id(self) -> int | None:
        """The id that ends a document or an answer."""
        return self.special_tokens.get(END)

    @property
    def joins_spaces(self) -> bool:
        """Whether the space before a word belongs to the word's token."""
        return True

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        """The ids below a model's `vocab_size` that stand for nothing."""
        return list(range(self.vocab_size, vocab_size))

    def count_bytes(self, ids: np.ndarray) -> int:
        """The size in UTF-8 of the text that `ids` stand for. Special tokens stand for none."""
        ids = np.asarray(ids)
        return len(self.decode(ids[~np.isin(ids, self._without_text)]).encode())

    @functools.cached_property
    def _without_text(self) -> list[int]:
        return [*self.special_tokens.values(), *self.undecodable_ids(self.vocab_size)]

    def rechunk(self, stream: Iterable[str | None], apart: bool = True) -> Iterator[str | None]:
        """The same text, in pieces that encode to the same ids apart as together. None marks a document's end.

        Without `apart`, they need to do so only under `encode_after`.
        """
        held: list[str] = []
        for chunk in stream:
            if chunk is None:
                yield from ("".join(held), None)
                held = []
            elif held and (cut := self._last_cut(chunk, apart)) is not None:
                yield "".join([*held, chunk[:cut]])
                held = [chunk[cut:]]
            else:
                held.append(chunk)
        yield "".join(held)

    def _last_cut(self, chunk: str, apart: bool = True) -> int | None:
        match = _SAFE_CUT.match(chunk) or _CUT_AT_PUNCTUATION.match(chunk)
        return match.end() if match else None

    def decode_stream(self, ids: Iterable[int], before: Sequence[int] = ()) -> Iterator[str]:
        """The text that `ids` add to `before`, as soon as each character is whole."""
        seen = list(before[-8:])
        shown = len(self.decode(seen))
        for token in ids:
            seen.append(token)
            text = self.decode(seen)
            if not text.endswith("\ufffd"):
                yield text[shown:]
                seen = seen[-8:]  # how a token is spelt can depend on its neighbours
                shown = len(self.decode(seen))
        yield self.decode(seen)[shown:]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PieceTokenizer(Tokenizer):
    """A vocabulary of byte strings. `pattern` is what splits text into words before byte-pair encoding.

    `cuts_at_punctuation` is off only for the runs of the first release, which cut long unspaced text anywhere.
    """

    kind: Literal["char", "byte", "bpe"]
    name: str
    pieces: dict[bytes, int]
    special_tokens: dict[str, int]
    pattern: str | None = None
    cuts_at_punctuation: bool = True
    chat_template: str | None = None

    def __repr__(self) -> str:
        return f"Tokenizer({self.name}, {self.vocab_size} ids)"

    @functools.cached_property
    def _bytes(self) -> dict[int, bytes]:
        specials = {index: token.encode() for token, index in self.special_tokens.items()}
        return {index: piece for piece, index in self.pieces.items()} | specials

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._bytes) + 1

    @property
    def joins_spaces(self) -> bool:
        return self.kind == "bpe"

    @functools.cached_property
    def _encoding(self) -> tiktoken.Encoding:
        assert self.pattern
        unused = {END: self.vocab_size}  # with none, tiktoken's search for special tokens stops at every byte
        return tiktoken.Encoding(self.name, pat_str=self.pattern, mergeable_ranks=self.pieces, special_tokens=unused)

    @functools.cached_property
    def _character_ids(self) -> np.ndarray:
        table = np.full(0x110000, -1, np.int32)
        table[[ord(piece.decode()) for piece in self.pieces]] = list(self.pieces.values())
        return table

    def encode_array(self, text: str, add_special: bool = False, parse_special: bool = False) -> np.ndarray:
        try:
            if not parse_special:
                return self._encode_plain(text)
            parts = re.split(f"({'|'.join(map(re.escape, self.special_tokens))})", text)
            ids = [[self.special_tokens[p]] if i % 2 else self._encode_plain(p) for i, p in enumerate(parts)]
            return np.concatenate(ids).astype(np.int32)
        except UnicodeEncodeError as error:
            raise InputError(f"the text holds {error.object[error.start]!r}, which is not a character.") from None

    def encode_spans(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        ids = self.encode_array(text)
        edges = np.cumsum([0, *(len(self._bytes[token]) for token in ids.tolist())])
        characters = np.cumsum(np.frombuffer(text.encode(), np.uint8) >> 6 != 2)  # up to each byte
        return ids, np.stack([characters[edges[:-1]] - 1, characters[edges[1:] - 1]], axis=-1)

    def _encode_plain(self, text: str) -> np.ndarray:
        if self.kind == "byte":
            return np.frombuffer(text.encode(), np.uint8).astype(np.int32)
        if self.kind == "bpe":
            parts = [self._encoding.encode_to_numpy(part, disallowed_special=()) for part in self._short_runs(text)]
            return np.concatenate(parts).view(np.int32)
        ids = self._character_ids[np.frombuffer(text.encode("utf-32-le"), np.uint32)]
        if unknown := [repr(text[index]) for index in np.flatnonzero(ids < 0)[:1000]]:
            named = ", ".join(list(dict.fromkeys(unknown))[:10])
            raise InputError(f"the character vocabulary lacks {named}; leave that out, or train with bytes or a BPE.")
        return ids

    def _last_cut(self, chunk: str, apart: bool = True) -> int | None:
        if not self.cuts_at_punctuation:
            return match.end() if (match := _SAFE_CUT.match(chunk)) else None
        cut = super()._last_cut(chunk)
        # Characters and bytes can be cut anywhere, and `_short_runs` would cut so long a word anyway.
        return len(chunk) if cut is None and len(chunk) > _MAX_RUN // 2 else cut

    def _short_runs(self, text: str) -> Iterator[str]:
        """`text` in parts of bounded length, cut unsafely only where there is no word's end for a long way."""
        start = 0
        while len(text) - start > _MAX_RUN:
            end = start + (self._last_cut(text[start : start + _MAX_RUN]) or _MAX_RUN)
            yield text[start:end]
            start = end
        yield text[start:]

    def decode(self, ids: Iterable[int]) -> str:
        try:
            return b"".join([self._bytes[index] for index in np.asarray(list(ids)).tolist()]).decode(errors="replace")
        except KeyError as error:
            raise InputError(f"the tokenizer {self.name} has no token with the id {error}.") from None

    def count_bytes(self, ids: np.ndarray) -> int:
        return int(self._sizes[np.asarray(ids)].sum())

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.zeros(self.vocab_size, np.int64)
        sizes[list(self.pieces.values())] = list(map(len, self.pieces))
        return sizes

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        return [index for index in range(vocab_size) if index not in self._bytes]

    def with_special(self, token: str) -> "PieceTokenizer":
        if token in self.special_tokens:
            return self
        return dataclasses.replace(self, special_tokens=self.special_tokens | {token: self.vocab_size})

    def with_chat_template(self, template: str) -> "PieceTokenizer":
        return dataclasses.replace(self, chat_template=template)

    @functools.cached_property
    def _vocabulary(self) -> bytes:
        """In tiktoken's file format: a piece in base 64 and its id on each line."""
        in_order = sorted(self.pieces.items(), key=lambda item: item[1])
        return b"".join(b"%s %d\n" % (base64.b64encode(piece), index) for piece, index in in_order)

    @functools.cached_property
    def fingerprint(self) -> str:
        rules = json.dumps([self.kind, self.pattern, self.eos_id])
        return hashlib.sha256(rules.encode() + self._vocabulary).hexdigest()

    def save(self, folder: Path) -> None:
        fields = {"kind": self.kind, "name": self.name, "special_tokens": self.special_tokens, "pattern": self.pattern}
        write_description(
            folder / DESCRIPTION, fields | ({"chat_template": self.chat_template} if self.chat_template else {})
        )
        (folder / "vocabulary.tiktoken").write_bytes(self._vocabulary)
        (folder / CHECKSUM).write_text(hashlib.sha256(self._vocabulary).hexdigest() + "\n")

    @classmethod
    def load(cls, folder: Path, description: dict) -> "PieceTokenizer":
        """Read what `save` wrote."""
        try:
            lines = map(bytes.split, (folder / "vocabulary.tiktoken").read_bytes().splitlines())
            tokenizer = cls(pieces={base64.b64decode(piece): int(index) for piece, index in lines}, **description)
            if not tokenizer._is_whole(folder / CHECKSUM):
                raise ValueError("its vocabulary.tiktoken is cut short or changed; restore it")
            return tokenizer
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"the tokenizer in {folder} is damaged: {error}") from error

    def _is_whole(self, checksum: Path) -> bool:
        """A folder of the first release has no checksum. There, the ordinary ids must reach the first special one."""
        if checksum.exists():
            return checksum.read_text().strip() == hashlib.sha256(self._vocabulary).hexdigest()
        unassigned = int(self.name in ("cl100k_base", "o200k_base"))
        return len(self.pieces) + unassigned >= min(self.special_tokens.values())
