"""Instruction data as tokens, with the replies marked: a prompt and its completion, or a chat under a template."""

import contextlib
import datetime
import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from jaxformer.config import DataConfig
from jaxformer.config.checks import stock
from jaxformer.data.instructions import Instruction, Message, is_trained
from jaxformer.errors import InputError
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)

Piece = tuple[list[int], bool]  # tokens, and whether they are a reply
Render = Callable[[Sequence[Message], bool], str]  # with the invitation to reply, or without
# Private-use characters, put around special tokens that a message merely spells, and around replies.
_ESCAPE, _REPLY = "\U000f0000", "\U000f0001"
_STARTED = datetime.datetime.now()  # one time for all renderings, which have to agree
_GENERATION_TAG = re.compile(r"({%[-+]?\s*)(end)?generation(\s*[-+]?%})")

# For a base model. It needs no new token: the end token closes each reply.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{{ '### Assistant:\\n' if add_generation_prompt else '' }}"
)


def with_template(tokenizer: Tokenizer, data: DataConfig) -> Tokenizer:
    """With the template that `data.chat_template` gives it, if any."""
    template = PLAIN_TEMPLATE if (given := stock(data, "chat_template")) == "plain" else given
    if template in (None, tokenizer.chat_template):
        return tokenizer
    if "messages" not in template or "{" not in template:
        raise InputError(f"data.chat_template={template!r} is not allowed; use plain, or a Jinja template's text.")
    return tokenizer.with_chat_template(template)


@functools.cache
def _compiled(template: str) -> Any:
    """In Jinja's sandbox, with the settings, functions and tags that Transformers gives a template."""
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(
        x: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        return json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    def strftime_now(format: str) -> str:
        return _STARTED.strftime(format)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters |= {"tojson": tojson, "as_reply": lambda text: f"{_REPLY}{text}{_REPLY}"}
    environment.globals |= {"raise_exception": refuse, "strftime_now": strftime_now}
    as_filter = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endfilter" if tag[2] else "filter as_reply") + tag[3], template
    )
    return environment.from_string(as_filter)


def _render(tokenizer: Tokenizer, tools: Any, messages: Sequence[Message], invite_reply: bool) -> str:
    if tokenizer.chat_template is None:
        raise InputError(
            f"the tokenizer {tokenizer.name} has no chat template; use plain text, as in `jaxformer generate` or in "
            "prompts with completions, or train with data.chat_template=plain."
        )
    given = {"tools": tools, "documents": None}
    try:
        template = _compiled(tokenizer.tool_template if tools else tokenizer.chat_template)
        return template.render(messages=messages, add_generation_prompt=invite_reply, **tokenizer.named_tokens, **given)
    except Exception as error:  # a template can fail in any way that its expressions can
        raise InputError(f"the chat template of {tokenizer.name} failed: {error}") from error


@functools.lru_cache(maxsize=4)
def _special_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokenizer.special_tokens, key=len, reverse=True))) or "(?!)")


def _escaped(tokenizer: Tokenizer, value: Any) -> Any:
    """Messages or tools, in which no text can become a special token."""
    if isinstance(value, str):
        return _special_tokens(tokenizer).sub(rf"{_ESCAPE}\g<0>{_ESCAPE}", re.sub(f"[{_ESCAPE}{_REPLY}]", "", value))
    if isinstance(value, dict):
        return {name: item if name == "role" else _escaped(tokenizer, item) for name, item in value.items()}
    return [_escaped(tokenizer, item) for item in value] if isinstance(value, list) else value


def _encode(tokenizer: Tokenizer, marked: str) -> Iterator[Piece]:
    """Each token is the one that it is within the whole text."""
    in_reply = False
    for index, stretch in enumerate(marked.split(_ESCAPE)):
        parts = tokenizer.encode_parts(stretch.split(_REPLY), index % 2 == 0)
        yield from ((ids, in_reply ^ bool(place % 2)) for place, ids in enumerate(parts) if ids)
        in_reply ^= len(parts) % 2 == 0


def chat_prompt(tokenizer: Tokenizer, messages: Sequence[Message], tools: Any = None) -> list[int]:
    """The tokens that ask for the assistant's next reply."""
    text = _render(
        tokenizer, _escaped(tokenizer, tools), _escaped(tokenizer, _fitted(tokenizer, messages)), invite_reply=True
    )
    return [token for ids, _ in _encode(tokenizer, text.replace(_REPLY, "")) for token in ids]


def _fitted(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Message]:
    """OpenAI's `developer` is the system, to a template that does not know it."""
    if "developer" in (tokenizer.chat_template or ""):
        return list(messages)
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def encode_instruction(tokenizer: Tokenizer, row: Instruction) -> list[Piece]:
    """A record's tokens, in pieces."""
    if row.plain and not (row.messages and tokenizer.chat_template):
        if row.tools:
            raise InputError(f"{row.where} has tools, which only a chat template can show; write it as messages.")
        if tokenizer.chat_template:
            _warn_once(
                tokenizer,
                f"a prompt that is text is read as it is, without the chat template of {tokenizer.name}. To make it "
                "a user's message, call its field instruction.",
            )
        (prompt, completion), end = row.plain, [] if tokenizer.eos_id is None else [tokenizer.eos_id]
        reply = tokenizer.encode_after(prompt, completion).tolist()
        # The prompt is encoded alone, as it will be in generation.
        return [(tokenizer.encode(prompt, add_special=True) or end, False), (reply + end, True)]
    try:
        return list(_encode(tokenizer, _marked(tokenizer, row)))
    except InputError as error:
        raise InputError(f"{row.where}: {error}") from error


def encode_prompt(tokenizer: Tokenizer, row: Instruction) -> list[int]:
    """The tokens before a record's last reply."""
    if row.messages and (tokenizer.chat_template or not row.plain):
        return chat_prompt(tokenizer, row.messages[:-1], row.tools)
    return encode_instruction(tokenizer, row._replace(plain=row.plain and (row.plain[0], "")))[0][0]


def _marked(tokenizer: Tokenizer, row: Instruction) -> str:
    """The conversation up to its last reply, with a mark before and after each reply that is trained on."""
    assert row.messages
    messages = _escaped(tokenizer, _fitted(tokenizer, row.messages))
    turns = [turn for turn in range(1, len(messages)) if messages[turn]["role"] == "assistant"]
    trained = [is_trained(messages[turn]) for turn in turns]
    render = functools.partial(_render, tokenizer, _escaped(tokenizer, row.tools))
    whole = render(messages[: turns[-1] + 1], False)
    _require_shown(tokenizer, row)
    for part in _left_out(render, messages[: turns[-1] + 1]):
        _warn_once(tokenizer, f"the chat template of {tokenizer.name} leaves out {part}.")
    if _REPLY in whole and all(trained):  # the template's own generation tags
        return whole

    def unmarked(messages: Sequence[Message], invite_reply: bool) -> str:
        return render(messages, invite_reply).replace(_REPLY, "")

    whole, parts, done = whole.replace(_REPLY, ""), [], 0
    for (start, end), counts in zip(_reply_spans(tokenizer, unmarked, messages, turns, whole), trained, strict=True):
        if counts:
            parts += [whole[done:start], whole[start:end]]
            done = end
    return _REPLY.join([*parts, ""])


def _require_shown(tokenizer: Tokenizer, row: Instruction) -> None:
    """A template shows only the fields that it names."""
    needed = {"tools": row.tools, "tool_calls": any("tool_calls" in message for message in row.messages or ())}
    template = str(tokenizer.tool_template if row.tools else tokenizer.chat_template)
    if unshown := [field for field, given in needed.items() if given and field not in template]:
        raise InputError(
            f"it has {' and '.join(unshown)}, which the chat template of {tokenizer.name} would leave out; "
            "use a model whose template shows them, or write them into the messages' content."
        )


def _left_out(render: Render, messages: list[Message]) -> list[str]:
    """The parts of a conversation that a template does not show. It may reword them, so each is replaced by a mark."""
    parts: list[str] = []

    def mark(part: str) -> str:
        parts.append(part)
        return f"part{len(parts) - 1}mark"

    marked = [dict(message) for message in messages]
    for message in marked:
        for field in filter(message.get, ("content", "reasoning", "reasoning_content", "thinking")):
            message[field] = mark(f"the {field} of some {message['role']} turns")
        if calls := message.get("tool_calls"):
            named = (call["function"] | {"name": mark("some tool calls")} for call in calls)
            message["tool_calls"] = [call | {"function": each} for call, each in zip(calls, named, strict=True)]
    with contextlib.suppress(InputError):  # it may insist on certain texts
        shown = set(re.findall(r"part(\d+)mark", render(marked, False), re.IGNORECASE))
        return [part for number, part in enumerate(parts) if str(number) not in shown]
    return []


@functools.lru_cache(maxsize=64)
def _warn_once(tokenizer: Tokenizer, message: str) -> None:
    log.warning(message)


def _reply_spans(
    tokenizer: Tokenizer, render: Render, messages: list[Message], turns: list[int], whole: str
) -> Iterator[tuple[int, int]]:
    """Where in `whole` each reply lies: it is what the template adds for that turn, after its invitation to reply."""
    closing = tokenizer.named_tokens.get("eos_token", "")  # some templates end any conversation with one more
    done = 0
    for previous, turn in itertools.pairwise([-1, *turns]):
        between = messages[previous + 1 : turn]
        for earlier in _stand_ins(messages, turns[0], previous):
            asked, answered = render(earlier + between, True), render([*earlier, *between, messages[turn]], False)
            seen = render(earlier, False) if earlier else ""
            seen = seen if asked.startswith(seen) else seen.removesuffix(closing)
            added = answered[len(seen) :]
            added = added if whole.startswith(added, done) else added.removesuffix(closing)
            if asked.startswith(seen) and answered.startswith(asked) and whole.startswith(added, done):
                break
        else:
            raise InputError(
                f"the chat template of {tokenizer.name} rewrites earlier turns, so the replies cannot be marked; "
                "give the text as prompt and completion, or put generation tags in the template."
            )
        yield done + len(asked) - len(seen), done + len(added)
        done += len(added)


def _stand_ins(messages: list[Message], first: int, last: int) -> Iterator[list[Message]]:
    """The conversation up to its reply `last`: without the middle, which keeps long chats linear; else whole."""
    if last > first:
        yield [*messages[:first], messages[last]]
    yield messages[: last + 1]
