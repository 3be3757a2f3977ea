"""Instruction data in the forms that the field writes: prompt and completion, Alpaca, ShareGPT and OpenAI's."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jaxformer.config import DataConfig
from jaxformer.config.checks import stock
from jaxformer.data.columns import as_text, with_input
from jaxformer.data.datasets import DATA_SETS, STDLIB
from jaxformer.data.grids import OVERFLOW, column_key, count_words
from jaxformer.data.reader import Reader, Skipped
from jaxformer.data.reading import NotData
from jaxformer.data.records import records
from jaxformer.data.sources import ARROW, Source
from jaxformer.errors import InputError

Message = dict[str, Any]
_FIELDS = {"response": "completion", "output": "completion", "context": "input", "functions": "tools"}
_FIELDS |= {"conversations": "messages", "conversation": "messages", "system_prompt": "system"}
_USUAL_FIELDS = {*_FIELDS, *_FIELDS.values(), "prompt", "instruction", "history"}
_ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_call": "assistant"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "model", "bard", "bing"), "assistant")
_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_ARGUMENTS = ("arguments", "args", "parameters", "input")  # OpenAI's, LangChain's, Llama's and Anthropic's
_UNREAD = "the text in {} is not read."


class Instruction(NamedTuple):
    """One record. It has `messages`, a `plain` prompt and completion, or both; a chat template prefers the first."""

    where: str
    messages: list[Message] | None = None
    plain: tuple[str, str] | None = None
    tools: list[Any] | None = None

    @property
    def texts(self) -> list[str]:
        """What a tokenizer is learned from."""
        return list(self.plain or [message["content"] for message in self.messages or ()])

    @property
    def content(self) -> list[str]:
        """What its copies share."""
        calls = [repr(message["tool_calls"]) for message in self.messages or () if message.get("tool_calls")]
        return self.texts + calls


def named_fields(record: dict[str, Any]) -> dict[str, Any]:
    """Under one spelling each. Of several that mean the same, the name itself comes first, unless it is empty."""
    given = {column_key(name): value for name, value in record.items() if value is not None}
    fields = {name: value for name, value in given.items() if name not in _FIELDS}
    for name in (name for name in _FIELDS if name in given):
        fields[name if fields.get(_FIELDS[name], "") != "" else _FIELDS[name]] = given[name]
    return fields


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_instruction(fields: dict[str, Any]) -> bool:
    messages = fields.get("messages")
    is_chat = isinstance(messages, list) or (isinstance(messages, str) and bool(re.match(r"\s*\[\s*\{", messages)))
    return is_chat or ("completion" in fields and not {"prompt", "instruction"}.isdisjoint(fields))


def _is_header(cells: Iterable[str]) -> bool:
    return _is_instruction(named_fields(dict.fromkeys(cells, "[{")))


def _is_chat(value: Any) -> bool:
    """Whether it is a bare list of turns, with a reply. A table of mail has `from` and `content` too."""
    return isinstance(value, list) and any(map(is_reply, value))


def holds_instructions(data: DataConfig) -> bool:
    """Whether `data.path` is records of one of those forms, rather than running text."""
    if data.text_column is not None or data.path in (STDLIB, *DATA_SETS):
        return False
    reader = Reader(data.path, data, quiet=True)
    tables = [source for source in reader.kept if source.is_table and source.path.is_file()] if reader.of_tables else []
    by_size = sorted(tables, key=lambda source: -source.path.stat().st_size)
    for source in by_size[:2]:  # so that a manifest does not decide
        with contextlib.suppress(InputError):  # whichever reading follows will tell
            first = itertools.islice(records(source, _is_header, is_chat=_is_chat), 10)
            if any(_is_instruction(named_fields(record)) for _, record in first):
                return True
    return False


def read_instructions(name: str, data: DataConfig) -> list[Instruction]:
    """Every record that has a reply."""
    return Reader(name, data).tables_only().rows(_instructions)


def _instructions(source: Source) -> Iterator[Instruction | Skipped]:
    for index, (number, record) in enumerate(records(source, _is_header, is_chat=_is_chat)):
        where, fields = f"{source.path}, line {number}", named_fields(record)
        if source.ending in ARROW:
            fields = without_nulls(fields)
        if {"messages", "prompt", "instruction", "completion"}.isdisjoint(fields):
            raise (NotData if index == 0 and source.ending == ".json" else InputError)(
                f"{where}, needs messages, conversations, prompt and completion, or instruction and output."
            )
        if OVERFLOW in record:
            yield record[OVERFLOW]
        elif instruction := instruction_from(fields, source, number):
            for name in _unread(fields, instruction):
                source.warn(_UNREAD.format(name))
            yield instruction
        else:
            yield Skipped(number, "without a prompt or a reply", empty=not any(record.values()))


def _unread(fields: dict[str, Any], instruction: Instruction) -> Iterator[str]:
    """The fields with text that is nowhere in `instruction`. Of a field that no form has, only sentences count."""
    said = "\n".join([message["content"] for message in instruction.messages or ()] or instruction.texts)
    for name, value in fields.items():
        if name in ("messages", "tools") or (name in ("prompt", "completion") and isinstance(value, list)):
            continue  # these are read whole, or refused
        texts = [text.strip() for text in _texts_in(from_json(value) if name == "history" else value)]
        is_usual = name.partition(".")[0] in _USUAL_FIELDS
        if any(text not in said and (is_usual or count_words(text) > 3) for text in texts):
            yield name


def _texts_in(value: Any) -> Iterator[str]:
    pending = [value]
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif isinstance(item, str):
            yield item


def instruction_from(fields: dict[str, Any], source: Source, number: int) -> Instruction | None:
    """None if the record lacks a prompt or a reply."""
    where = f"{source.path}, line {number}"

    def text(name: str) -> str:
        return as_text(fields.get(name), source, number, name)

    def as_turns(name: str, role: str) -> list[Any]:
        return fields[name] if isinstance(fields.get(name), list) else [_turn(role, text(name))] * bool(text(name))

    plain = None
    if fields.get("messages") not in (None, ""):
        turns = _as_list(fields["messages"], where, "messages")
        if all(isinstance(fields.get(name), str) for name in ("prompt", "completion")):
            plain = text("prompt"), text("completion")
    elif any(isinstance(fields.get(name), list) for name in ("prompt", "completion")):  # TRL's form
        turns = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in as_turns("prompt", "user")]
        turns += as_turns("completion", "assistant")
    elif not text("completion"):
        return None
    elif "prompt" in fields and not text("instruction").strip() and not from_json(fields.get("history")):
        prompt = with_input(text("prompt"), text("input")) if text("input").strip() else text("prompt")
        plain, turns = (prompt, text("completion")), [_turn("user", prompt), _turn("assistant", text("completion"))]
        if not stock(source.data, "chat_template"):
            if text("system").strip():
                source.warn(_UNREAD.format("system"))
            return Instruction(where, None, plain, _tools(fields, where))
    else:
        history = _as_list(fields.get("history"), where, "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise InputError(f"{where}: history has to be pairs of an instruction and its response.")
        asked = text("instruction").strip() or text("prompt").strip()
        given, answer = text("input").strip("\n"), text("completion")
        if not with_input(asked, given):
            return None
        exchanges = [*history, [with_input(asked, given), answer]]
        turns = [
            _turn(role, said) for pair in exchanges for role, said in zip(("user", "assistant"), pair, strict=True)
        ]
        plain = _alpaca_prompt(text("system"), history, asked, given), answer
    messages = [_message(turn, where) for turn in turns]
    if messages and messages[-1]["role"] == "user" and isinstance(fields.get("completion"), str):
        messages += as_turns("completion", "assistant")  # the last reply is kept apart
    for role in sorted({message["role"] for message in messages} - _USUAL_ROLES):
        source.note(f"the role {role!r} goes to the chat template as it is, and its turns are not trained on.")
    if text("system").strip():
        messages = messages[1:] if messages[:1] == [_turn("system", "")] else messages
        if messages and messages[0]["role"] != "system":
            messages.insert(0, _turn("system", text("system")))
    if not any(map(is_trained, messages[1:])):
        return None
    return Instruction(where, messages, plain, _tools(fields, where))


def _tools(fields: dict[str, Any], where: str) -> list[Any] | None:
    return [
        {"type": "function", "function": tool} if isinstance(tool, dict) and "type" not in tool else tool
        for tool in _as_list(fields.get("tools"), where, "tools")
    ] or None


def _alpaca_prompt(system: str, history: list[list[Any]], instruction: str, given: str) -> str:
    """Under Alpaca's headings, for a model without a chat template."""
    sections = [system] if system.strip() else []
    for asked, answered in history:
        sections += [f"### Instruction:\n{asked}", f"### Response:\n{answered}"]
    sections += [f"### Instruction:\n{instruction}", *([f"### Input:\n{given}"] if given.strip() else [])]
    return "\n\n".join([*sections, "### Response:\n"])


def is_trained(message: Message) -> bool:
    """Whether the loss counts this turn. OpenAI's `weight` of 0 makes a reply mere context."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def is_reply(turn: Any) -> bool:
    """Whether a turn, as a file spells it, is the assistant's."""
    return isinstance(turn, dict) and usual_role(str(turn.get("role", turn.get("from")))) == "assistant"


def usual_role(role: str) -> str:
    """As chat templates spell it."""
    return _ROLES.get(role.strip().lower(), role.strip().lower())


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def from_json(value: Any) -> Any:
    """Tables, and OpenAI's arguments, hold JSON as text."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _as_list(value: Any, where: str, name: str) -> list[Any]:
    if not isinstance(items := from_json(value or []), list):
        raise InputError(f"{where}: {name} has to be a list.")
    return items


def _message(turn: Any, where: str) -> Message:
    """As chat templates take it: text as content, and each tool call's arguments as an object."""
    message = {name: value for name, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    role, content = message.pop("role", message.pop("from", None)), message.pop("content", message.pop("value", None))
    calls = [*_as_list(message.pop("tool_calls", None), where, "tool_calls")]
    if "function_call" in message:
        calls.append(message.pop("function_call"))
    if role == "function_call":  # ShareGPT's role for a turn that is one call, or a list of them
        parsed, content = from_json(content), ""
        calls += parsed if isinstance(parsed, list) else [parsed]
    if isinstance(content, list):
        content = "".join(_part_text(part, where) for part in content)
    elif content in (None, ""):
        content = message.get("refusal", "" if calls else content)
    if not (isinstance(role, str) and isinstance(content, str)):
        raise InputError(f"{where}, has a message without the texts role and content (or from and value).")
    role = usual_role(role)
    message |= _turn(role, content.encode("utf-8", "replace").decode())
    return message | ({"tool_calls": [_tool_call(call, where) for call in calls]} if calls else {})


def _part_text(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    text = part.get("refusal" if kind == "refusal" else "text") if kind else part
    if not isinstance(text, str):
        raise InputError(f"{where}, has content of the type {kind}; only text is read.")
    return text


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    if isinstance(call, dict) and call.get("type") == "custom":
        raise InputError(f"{where}, calls a tool of the type custom; chat templates show only calls of functions.")
    call = {"function": call} if isinstance(call, dict) and "function" not in call else call
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"{where}, has a tool call without a function's name.")
    arguments: Any = next((function[name] for name in _ARGUMENTS if name in function), {})
    return {"type": "function"} | call | {"function": function | {"arguments": from_json(arguments)}}
