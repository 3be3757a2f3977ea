"""Hub tokenizers, run by the `tokenizers` library, and our own written in that library's format."""

import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

from jaxformer.errors import InputError
from jaxformer.hf.hub import ModelFiles, byte_alphabet
from jaxformer.tokenization.tokenizers import END, MASK, PieceTokenizer, Tokenizer

_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "sep", "cls", "mask")}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


class HubTokenizer(Tokenizer):
    """`spec` is the content of tokenizer.json. `settings` holds the named tokens and the chat template."""

    def __init__(self, name: str, spec: dict[str, Any], settings: dict[str, str]) -> None:
        # A stored truncation or padding would apply to every text, silently.
        self._spec: dict[str, Any] = spec | {"truncation": None, "padding": None}
        self.name, self._settings = name, settings
        self._parsing = self._build(self._spec)
        self.special_tokens = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
        named = {role: self._parsing.token_to_id(token) for role, token in self.named_tokens.items()}
        self._eos_id = named.get("eos_token", named.get("sep_token"))

    def __repr__(self) -> str:
        return f"Tokenizer({self.name}, {self.vocab_size} ids)"

    def _build(self, spec: dict[str, Any]) -> Any:
        try:
            return tokenizers.Tokenizer.from_str(json.dumps(spec))
        except Exception as error:  # the library raises plain Exception
            raise InputError(f"the tokenizer of {self.name} is damaged: {error}") from error

    @functools.cached_property
    def _literal(self) -> Any:
        model = self._spec["model"]
        if isinstance(model["vocab"], list):  # a unigram model would find special tokens among its own pieces
            hidden = [
                [f"\0{piece}" if piece in self.special_tokens else piece, score] for piece, score in model["vocab"]
            ]
            model = model | {"vocab": hidden}
        tokenizer = self._build(self._spec | {"model": model})
        tokenizer.encode_special_tokens = True
        return tokenizer

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return self._parsing.get_vocab()

    @functools.cached_property
    def _known(self) -> set[int]:
        return set(self._ids.values())

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._known) + 1

    @property
    def eos_id(self) -> int | None:
        return self._eos_id

    @property
    def chat_template(self) -> str | None:
        return self._settings.get("chat_template")

    @property
    def named_tokens(self) -> dict[str, str]:
        return {role: self._settings[role] for role in _ROLES if role in self._settings}

    @property
    def joins_spaces(self) -> bool:
        return self._spec["pre_tokenizer"] is not None or self._spec["normalizer"] is not None

    def encode_array(self, text: str, add_special: bool = False, parse_special: bool = False) -> np.ndarray:
        tokenizer = self._parsing if parse_special else self._literal
        try:
            return np.array(tokenizer.encode_batch_fast([text], add_special_tokens=add_special)[0].ids, np.int32)
        except Exception as error:
            raise InputError(f"the tokenizer {self.name} cannot encode {text[:40]!r}: {error}") from error

    def decode(self, ids: Iterable[int]) -> str:
        ids = np.asarray(list(ids)).tolist()
        if unknown := set(ids) - self._known:
            raise InputError(f"the tokenizer {self.name} has no token with the id {min(unknown)}.")
        return self._parsing.decode(ids, skip_special_tokens=False)

    def undecodable_ids(self, vocab_size: int) -> list[int]:
        return sorted(set(range(vocab_size)) - self._known)

    def _last_cut(self, chunk: str) -> int | None:
        """Some tokenizers mark the start of a text, so a cut is used only if it changes nothing around it."""
        cut = super()._last_cut(chunk[:-100])
        if cut is None:
            return None
        before, after = chunk[max(cut - 100, 0) : cut], chunk[cut : cut + 100]
        return cut if self.encode(before) + self.encode(after) == self.encode(before + after) else None

    def with_special(self, token: str) -> "HubTokenizer":
        if token in self.special_tokens:
            return self
        spec = self._spec | {"added_tokens": [*self._spec["added_tokens"], _added(token, self.vocab_size)]}
        return HubTokenizer(self.name, spec, self._settings)

    @functools.cached_property
    def fingerprint(self) -> str:
        spec, alphabet = self._spec, byte_alphabet()
        ordinary = {token: index for token, index in self._ids.items() if token not in self.special_tokens}
        byte_level = _BYTE_LEVEL | (spec["pre_tokenizer"] or {"type": None}) | {"trim_offsets": True} == _BYTE_LEVEL
        if byte_level and spec["normalizer"] is None and set("".join(ordinary)) <= set(alphabet):
            # GPT-2's kind: the same fingerprint as under tiktoken, so that token files serve both.
            pieces = {bytes(map(alphabet.__getitem__, token)): index for token, index in ordinary.items()}
            return PieceTokenizer("bpe", self.name, pieces, {END: self.eos_id or 0}, r50k_pat_str).fingerprint
        rules = [sorted(ordinary.items()), spec["normalizer"], spec["pre_tokenizer"], self.eos_id]
        return hashlib.sha256(json.dumps(rules, sort_keys=True).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        _write(folder, self._spec, self._settings)


def _added(token: str, index: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": token, "special": True, **flags}


def _write(folder: Path, spec: dict[str, Any], settings: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The generic class takes tokenizer.json as it is, whatever the model's family.
    settings = settings | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    if "cls_token" in settings:
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    for name, content in ("tokenizer.json", spec), ("tokenizer_config.json", settings):
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")


def read_tokenizer(files: ModelFiles) -> HubTokenizer | None:
    """A model's tokenizer, or None if it comes without one that can be read."""
    spec, stored = files.json("tokenizer.json"), files.json("tokenizer_config.json")
    stored = files.json("special_tokens_map.json") | stored
    if not (spec := spec or _from_vocabulary_files(files, stored) or {}):
        return None
    if not {"model", "added_tokens"} <= set(spec):
        raise InputError(f"the tokenizer.json of {files.name} is damaged: it has no model or no added_tokens.")
    added = {token["content"] for token in spec["added_tokens"]}
    usual = {"eos_token": "</s>" if "</s>" in added else END, **_BERT_TOKENS}
    settings = {role: token for role, token in usual.items() if token in added}
    for role in _ROLES:
        if token := stored.get(role):
            settings[role] = token["content"] if isinstance(token, dict) else token
    template = stored.get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), None)
    if path := files.find("chat_template.jinja"):
        template = path.read_text(encoding="utf-8")
    if str(stored.get("tokenizer_class")).startswith("T5Tokenizer"):  # Transformers overrules the file in this
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]}
    spec = {"normalizer": None, "pre_tokenizer": None} | spec
    return HubTokenizer(files.name, spec, settings | ({"chat_template": template} if template else {}))


def _spec(model: dict[str, Any], special: dict[str, int], **stages: Any) -> dict[str, Any]:
    added = [_added(token, index) for token, index in sorted(special.items(), key=lambda item: item[1])]
    empty = dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"version": "1.0", "added_tokens": added, **empty, **stages, "model": model}


def _from_vocabulary_files(files: ModelFiles, stored: dict[str, Any]) -> dict[str, Any] | None:
    """Older checkpoints have BERT's vocab.txt, or GPT-2's vocab.json and merges.txt, and no tokenizer.json."""
    if path := files.find("vocab.txt"):
        lines = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        vocab = {token: index for index, token in enumerate(lines)}
        if not {"[CLS]", "[SEP]", "[UNK]"} <= set(vocab):
            return None
        return _spec(
            {"type": "WordPiece", "vocab": vocab, "unk_token": "[UNK]"}
            | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            {token: vocab[token] for token in _BERT_TOKENS.values() if token in vocab},
            normalizer={"type": "BertNormalizer", "clean_text": True, "strip_accents": stored.get("strip_accents")}
            | {"handle_chinese_chars": stored.get("tokenize_chinese_chars", True)}
            | {"lowercase": stored.get("do_lower_case", True)},
            pre_tokenizer={"type": "BertPreTokenizer"},
            post_processor={
                "type": "BertProcessing",
                "sep": ["[SEP]", vocab["[SEP]"]],
                "cls": ["[CLS]", vocab["[CLS]"]],
            },
            decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        )
    if (path := files.find("merges.txt")) and (vocab := files.json("vocab.json")):
        lines = path.read_text(encoding="utf-8").split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        special = {token["content"]: int(index) for index, token in stored.get("added_tokens_decoder", {}).items()}
        return _spec(
            {"type": "BPE", "vocab": vocab, "merges": merges},
            ({END: vocab[END]} if END in vocab else {}) | files.json("added_tokens.json") | special,
            pre_tokenizer=_BYTE_LEVEL | {"add_prefix_space": bool(stored.get("add_prefix_space"))},
            decoder=_BYTE_LEVEL,
        )
    return None


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Files from which `AutoTokenizer` gives the same ids."""
    if not isinstance(tokenizer, PieceTokenizer):
        tokenizer.save(folder)
        return
    pieces, special = tokenizer.pieces, tokenizer.special_tokens
    if tokenizer.kind == "char":
        # An unknown token that is not in the vocabulary: an unknown character is then an error, not left out.
        model: dict[str, Any] = {
            "vocab": {piece.decode(): index for piece, index in pieces.items()},
            "merges": [],
            "unk_token": "<unk>",
        }
        stages: dict[str, Any] = {"decoder": {"type": "Fuse"}}
    else:
        letters = {byte: letter for letter, byte in byte_alphabet().items()}
        spelt = {piece: "".join(map(letters.__getitem__, piece)) for piece in pieces}
        # tiktoken merges any two pieces that spell a third, the third with the lowest id first.
        splits = [
            (piece[:cut], piece[cut:])
            for piece in sorted(pieces, key=pieces.__getitem__)
            for cut in range(1, len(piece))
        ]
        merges = [[spelt[left], spelt[right]] for left, right in splits if left in pieces and right in pieces]
        model = {
            "vocab": {spelt[piece]: index for piece, index in pieces.items()},
            "merges": merges,
            "ignore_merges": True,
        }
        stages = {"pre_tokenizer": _pre_tokenizer(tokenizer.pattern), "decoder": _BYTE_LEVEL}
    model |= {"type": "BPE", "vocab": model["vocab"] | special}
    _write(
        folder, _spec(model, special, **stages), {"eos_token": END} | ({"mask_token": MASK} if MASK in special else {})
    )


def _pre_tokenizer(pattern: str | None) -> dict[str, Any]:
    if pattern in (None, r50k_pat_str):
        return _BYTE_LEVEL
    # In that library's regular expressions, {1,3}+ repeats a group and $ ends a line.
    regex = str(pattern).replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, _BYTE_LEVEL | {"use_regex": False}]}
