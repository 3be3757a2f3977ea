"""Instruction data as tokens, with the replies marked: prompts and completions, or conversations under a template."""

import datetime
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jaxformer.config import DataConfig
from jaxformer.data.datasets import DATA_SETS, STDLIB, files_at
from jaxformer.data.reading import suffix
from jaxformer.data.records import STRUCTURED, column_key, records
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import Tokenizer

Message = dict[str, Any]
Piece = tuple[list[int], bool]  # tokens, and whether they are a reply
_ALIASES = {"response": "completion"}
_ESCAPE = "\U000f0000"  # a private-use character, put around special tokens that a message merely spells


def _records(name: str, data: DataConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in files_at(name):
        for number, record in records(file, data, lambda cells: False) if suffix(file) in STRUCTURED else ():
            yield f"{file}, line {number}", {_ALIASES.get(column_key(k), column_key(k)): v for k, v in record.items()}


def holds_instructions(data: DataConfig) -> bool:
    """Whether `data.path` is records with `messages`, or with `prompt` and `completion`, rather than running text."""
    if data.text_column is not None or data.path in (STDLIB, *DATA_SETS):
        return False
    if not (files := files_at(data.path)) or not all(file.is_file() and suffix(file) in STRUCTURED for file in files):
        return False
    _, first = next(_records(data.path, data), ("", {}))
    return "messages" in first or {"prompt", "completion"} <= set(first)


def read_instructions(name: str, data: DataConfig) -> list[tuple[Any, ...]]:
    """A (prompt, completion) pair of texts, or a tuple of messages, for each record."""
    rows: list[tuple[Any, ...]] = []
    for where, record in _records(name, data):
        prompt, completion, messages = (record.get(key) for key in ("prompt", "completion", "messages"))
        if isinstance(prompt, str) and isinstance(completion, str):
            rows.append((prompt, completion))
            continue
        fits = isinstance(messages, list) and all(
            isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
            for m in messages
        )
        if not (fits and messages and any(message["role"] == "assistant" for message in messages[1:])):
            raise InputError(
                f"{where}, needs the texts prompt and completion, or messages: objects with the texts role and "
                "content, with a reply whose role is assistant."
            )
        rows.append(tuple(messages))
    if not rows:
        raise InputError(f"{name} holds no records in {', '.join(STRUCTURED)} files.")
    return rows


@functools.cache
def _compiled(template: str) -> Any:
    """In Jinja's sandbox, with the settings and functions that Transformers gives a template."""
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": refuse, "strftime_now": datetime.date.today().strftime}
    # Transformers' own tag for marking replies. They are found another way here.
    return environment.from_string(re.sub(r"({%-?\s*)(end)?generation(\s*-?%})", r"\1\2with\3", template))


def _render(tokenizer: Tokenizer, messages: Sequence[Message], invite_reply: bool) -> str:
    if tokenizer.chat_template is None:
        raise InputError(f"the tokenizer {tokenizer.name} has no chat template; use plain prompts and completions.")
    special = re.compile("|".join(map(re.escape, sorted(tokenizer.special_tokens, key=len, reverse=True))) or "(?!)")
    escaped = [
        message | {"content": special.sub(rf"{_ESCAPE}\g<0>{_ESCAPE}", message["content"].replace(_ESCAPE, ""))}
        for message in messages
    ]
    try:
        template = _compiled(tokenizer.chat_template)
        return template.render(messages=escaped, add_generation_prompt=invite_reply, **tokenizer.named_tokens)
    except Exception as error:  # a template can fail in any way that its expressions can
        raise InputError(f"the chat template of {tokenizer.name} failed: {error}") from error


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    parts = enumerate(text.split(_ESCAPE))
    return [token for index, part in parts for token in tokenizer.encode(part, parse_special=index % 2 == 0)]


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """The tokens that ask for the assistant's next reply."""
    return _encode(tokenizer, _render(tokenizer, messages, invite_reply=True))


def encode_instruction(tokenizer: Tokenizer, row: tuple[Any, ...]) -> Iterator[Piece]:
    """A row of `read_instructions` in pieces. Each prompt is encoded alone, as it will be in generation."""
    if isinstance(row[0], str):
        end = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        yield tokenizer.encode(row[0], add_special=True) or end, False
        yield tokenizer.encode(row[1]) + end, True
        return
    done = ""
    for turn in (turn for turn in range(1, len(row)) if row[turn]["role"] == "assistant"):
        for text, is_reply in (
            (_render(tokenizer, row[:turn], True), False),
            (_render(tokenizer, row[: turn + 1], False), True),
        ):
            if not text.startswith(done):
                raise InputError(
                    f"the chat template of {tokenizer.name} rewrites earlier turns, so the replies cannot be marked; "
                    "give the text as prompt and completion."
                )
            yield _encode(tokenizer, text[len(done) :]), is_reply
            done = text
