"""Instruction data in each of the field's forms, as the model sees it. The replies are in «»."""

import json

import pytest

import jaxformer as jf
from jaxformer.data import chats
from jaxformer.data.columns import Columns
from jaxformer.data.examples import read_table
from jaxformer.data.instructions import Instruction, holds_instructions, read_instructions
from jaxformer.data.preview import show_example
from tests.data.samples import FORMATS, TEMPLATE, jsonl, sentencepiece_like, write
from tests.support import tiny_config


def seen(tmp_path, record, template=TEMPLATE, form="jsonl"):
    tokenizer = jf.load_tokenizer(sentencepiece_like(tmp_path / "tokenizer", template=template))
    data = jf.DataConfig(path=write(tmp_path / f"a.{form}", FORMATS[form]([record])))
    assert holds_instructions(data)
    (row,) = read_instructions(data.path, data)
    spelt = [
        ("".join(map(tokenizer._parsing.id_to_token, ids)), reply)
        for ids, reply in chats.encode_instruction(tokenizer, row)
    ]
    return "".join(f"«{text}»" if reply else text for text, reply in spelt).replace("▁", " ").replace("»«", "")


def chat(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[turn % 2], text), strict=True)) for turn, text in enumerate(texts)]


SHARED = {"keys": ("from", "value"), "roles": ("human", "gpt")}
CALL = {"name": "look", "arguments": {"at": 1}}
SPELT_CALL = {"id": "1", "type": "function", "function": CALL | {"arguments": '{"at":1}'}}
ASK, ANSWER = chat("a")[0], [{"role": "tool", "content": "c"}, {"role": "assistant", "content": "d"}]
TWO_TURNS = "<s>user:a</s>assistant:«b</s>»user:c</s>assistant:«d</s>»"
LAST_TURN = "<s>user:a</s>assistant:b</s>user:c</s>assistant:«d</s>»"
WITH_TOOL = '<s>[look]user:a</s>assistant:«look{"at": 1}</s>»tool:c</s>assistant:«d</s>»'


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": chat(*"abcd")}, TWO_TURNS),
        ({"messages": json.dumps(chat(*"abcde"))}, TWO_TURNS),
        ({"conversations": chat(*"abcd", **SHARED)}, TWO_TURNS),
        ({"messages": chat([{"type": "text", "text": "a"}], *"bcd")}, TWO_TURNS),
        ({"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}, TWO_TURNS),
        ({"messages": [m | {"weight": int(m["content"] != "b")} for m in chat(*"abcd")]}, LAST_TURN),
        ({"prompt": chat(*"abc"), "completion": chat(*"cd")[1:]}, LAST_TURN),
        ({"Instruction": "a", "input": "b", "output": 4, "text": "x"}, "<s>user:a\n\nb</s>assistant:«4</s>»"),
        (
            {"messages": [{"role": "developer", "content": "s"}, *chat(*"ab")]},
            "<s>system:s</s>user:a</s>assistant:«b</s>»",
        ),
        ({"system": "s", "conversations": chat(*"ab", **SHARED)}, "<s>system:s</s>user:a</s>assistant:«b</s>»"),
        ({"prompt": "a", "input": "", "context": "b", "output": "c"}, "<s> a\n\nb«c</s>»"),
        ({"prompt": "c d", "response": "d", "messages": chat(*"abcd")}, TWO_TURNS),
        ({"prompt": "a", "completion": chat(*"ab")[1:]}, "<s>user:a</s>assistant:«b</s>»"),
        (
            {"system_prompt": "s", "instruction": "a", "output": "b", "prompt": "a, answered by b"},
            "<s>system:s</s>user:a</s>assistant:«b</s>»",
        ),
        ({"messages": chat(*"abc"), "response": "d"}, TWO_TURNS),
        ({"prompt": "c", "response": "d", "history": [["a", "b"]]}, TWO_TURNS),
        (
            {"system": "s", "messages": [{"role": "system", "content": ""}, *chat(*"ab")]},
            "<s>system:s</s>user:a</s>assistant:«b</s>»",
        ),
        ({"messages": [ASK, {"role": "assistant", "content": "", "refusal": "b"}]}, "<s>user:a</s>assistant:«b</s>»"),
        *(
            (
                {"messages": [ASK, {"role": "assistant", "tool_calls": [call]}, *ANSWER], "tools": [CALL]},
                WITH_TOOL,
            )
            for call in ({"name": "look", name: {"at": 1}} for name in ("args", "parameters", "input"))
        ),
        ({"prompt": "2+2=", "completion": "4"}, "<s> 2+2=«4</s>»"),
        (
            {
                "messages": [ASK, {"role": "assistant", "content": None, "tool_calls": [SPELT_CALL]}, *ANSWER],
                "tools": [{"type": "function", "function": {"name": "look"}}],
            },
            WITH_TOOL,
        ),
        ({"messages": [ASK, {"role": "assistant", "function_call": CALL}, *ANSWER], "functions": [CALL]}, WITH_TOOL),
        (
            {
                "conversations": chat("a", json.dumps(CALL), **SHARED | {"roles": ("human", "function_call")})
                + chat(*"cd", **SHARED | {"roles": ("observation", "gpt")}),
                "tools": json.dumps([CALL]),
            },
            WITH_TOOL,
        ),
    ],
)
def test_each_form_of_record_gives_its_conversation(tmp_path, record, expected):
    assert seen(tmp_path, record) == expected


@pytest.mark.parametrize("form", ["list.json", "wrapped.json", "csv", "parquet", "xlsx"])
def test_alpaca_records_get_its_headings_where_there_is_no_template(tmp_path, form):
    found = seen(tmp_path, {"instruction": "Add.", "input": "1, 2", "output": "3"}, None, form)
    assert found == "<s> ### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n«3</s>»"


def test_a_first_record_with_a_gap_and_an_unknown_role_are_reported(tmp_path, messages):
    records = [{"instruction": None, "output": "a"}, {"messages": [*chat(*"ab"), {"role": "Bot", "content": "c"}]}]
    data = jf.DataConfig(path=write(tmp_path / "a.jsonl", jsonl(records)))
    assert holds_instructions(data) and len(read_instructions(data.path, data)) == 1
    assert "the role 'bot'" in messages[0] and "skipped 1 row" in messages[-1]


def test_text_that_is_not_read_is_named(tmp_path, messages):
    seen(tmp_path, {"instruction": "a", "output": "b", "source": "wiki", "reasoning": "first this, then that"})
    assert [message.partition(": ")[2] for message in messages[:-1]] == ["the text in reasoning is not read."]


@pytest.mark.parametrize(
    ("record", "name"),
    [
        ({"prompt": "a", "response": "b", "system": "请用文言文回答"}, "system"),
        ({"prompt": "a", "response": "b", "note": "请用文言文回答所有的问题"}, "note"),
        ({"prompt": "a", "response": "b", "steps": [{"first": "add the two numbers up"}]}, "steps"),
        ({"instruction": "a", "output": "b", "input": {"who": "Ada"}}, "input.who"),
        ({"instruction": "a", "output": "b", "input": "c", "context": "Ada"}, "context"),
        ({"messages": chat(*"ab"), "prompt": "Arr", "response": "b"}, "prompt"),
        ({"messages": chat(*"ab"), "tools": {"name": "look"}}, "tools.name"),
    ],
)
def test_a_field_that_the_model_does_not_see_is_named_whatever_its_shape(tmp_path, messages, record, name):
    seen(tmp_path, record)
    assert [line.partition(": ")[2] for line in messages if "not read" in line] == [f"the text in {name} is not read."]


@pytest.mark.parametrize(
    ("shown", "part"),
    [
        ("{{ m.content if m.role != 'tool' }}", "the content of some tool turns"),
        ("{{ m.content if not m.tool_calls }}", "the content of some assistant turns"),
        ("{{ m.content | tojson | upper }}", None),
    ],
)
def test_what_a_template_leaves_out_is_named(tmp_path, messages, shown, part):
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}"
    turns = [ASK, {"role": "assistant", "content": "b", "tool_calls": [CALL, CALL]}, *ANSWER]

    def left_out(turns, each):
        messages.clear()
        seen(tmp_path, {"messages": turns}, "{% for m in messages %}" + each + ";{% endfor %}")
        return [line.partition("leaves out ")[2][:-1] for line in messages if "leaves out" in line]

    assert left_out(turns, shown + calls) == [part] * bool(part)
    assert "some tool calls" in left_out(turns, shown + "{{ m.tool_calls[0].function.name if m.tool_calls }}")
    for field in "reasoning", "reasoning_content":
        thinks = [ASK, {"role": "assistant", "content": "b", field: "c"}]
        assert left_out(thinks, shown) == [f"the {field} of some assistant turns"]


def test_a_prompt_says_that_it_takes_no_template_and_under_one_it_keeps_its_system(tmp_path, messages):
    seen(tmp_path, record := {"system": "s", "prompt": "a", "completion": "b"})
    assert "without the chat template" in messages[-1]
    data = jf.DataConfig(path=write(tmp_path / "b.jsonl", jsonl([record])), chat_template="plain")
    assert read_instructions(data.path, data)[0].messages == [{"role": "system", "content": "s"}, *chat(*"ab")]


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [
        ("a.json", json.dumps(chat(*"ab"), indent=1), 1),
        ("a.json", json.dumps([chat(*"ab")] * 3) + "\n", 3),
        ("a.jsonl", jsonl([chat(*"ab")]), 1),
        ("a.jsonl", jsonl([chat(*"ab")] * 3), 3),
        ("a.csv", 'messages\n"' + json.dumps(chat(*"ab"), indent=1).replace('"', '""') + '"\n', 1),
    ],
    ids=["one", "a list", "one line", "lines", "indented in a cell"],
)
def test_a_bare_list_of_turns_is_a_chat(tmp_path, name, content, count):
    assert holds_instructions(data := jf.DataConfig(path=write(tmp_path / name, content)))
    assert [row.messages for row in read_instructions(data.path, data)] == [chat(*"ab")] * count


def test_a_table_of_mail_is_no_chat(tmp_path):
    rows = [{"from": "ann", "content": "Hi", "label": "ham"}, {"from": "bo", "content": "Win", "label": "spam"}]
    assert not holds_instructions(data := jf.DataConfig(path=write(tmp_path / "a.json", json.dumps(rows))))
    assert read_table(data.path, Columns("text", "label"), data) == [("Hi", "ham"), ("Win", "spam")]


def test_parquets_empty_fields_are_absent_ones(tmp_path):
    messages = [ASK | {"tool_calls": None}, {"role": "assistant", "content": None, "tool_calls": [SPELT_CALL]}, *ANSWER]
    assert seen(tmp_path, {"messages": messages}, form="parquet") == WITH_TOOL.replace("[look]", "")


TURN = "{{ m.role[0] }}:{{ m.content }}<|end|>"
INVITE = "{% if add_generation_prompt %}a:{% endif %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% for m in messages %}{{ loop.index }}"
            + TURN
            + "{% endfor %}{% if add_generation_prompt %}{{ messages | length + 1 }}a:{% endif %}",
            " 1u:a<|end|>2a:«b<|end|>»3u:c<|end|>4a:«d<|end|>»5u:e<|end|>6a:«f<|end|>»",
        ),
        (
            "{% for m in messages %}" + TURN + "{% endfor %}{{ 'a:' if add_generation_prompt else eos_token }}",
            " u:a<|end|>a:«b<|end|>»u:c<|end|>a:«d<|end|>»u:e<|end|>a:«f<|end|></s>»",
        ),
        (
            "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }}{% else %}"
            "{%- generation %}{{ m.content }}{% endgeneration -%};{% endif %}{% endfor %}",
            " a«b»;c«d»;e«f»;",
        ),
        (
            "{{ tools is none }}{{ strftime_now('%H%M%S%f') | int > 0 }}{% for m in messages[:2] %}"
            + TURN
            + "{% endfor %}",
            " TrueTrueu:a<|end|>«a:b<|end|>»",
        ),
    ],
    ids=["numbered", "closed by an end token", "generation tags", "functions"],
)
def test_replies_are_found_under_any_template(tmp_path, template, expected):
    assert seen(tmp_path, {"messages": chat(*"abcdef")}, template) == expected


@pytest.mark.parametrize(
    ("record", "template", "message"),
    [
        ({"messages": chat(*"ab"), "tools": [CALL]}, "{{ messages }}", "it has tools, which the chat template"),
        ({"messages": [ASK, {"role": "assistant", "tool_calls": [CALL]}]}, "{{ messages }}", "it has tool_calls"),
        ({"messages": chat([{"type": "image_url"}], "b")}, TEMPLATE, "content of the type image_url"),
        ({"messages": chat(*"abcd")}, "{{ messages[-1].content }}", "line 1: the chat template .* rewrites earlier"),
        ({"prompt": "a", "completion": "b", "tools": [CALL]}, TEMPLATE, "has tools, which only a chat template"),
        ({"instruction": "a", "output": "b", "tools": [CALL]}, None, "has tools, which only a chat template"),
        ({"messages": [ASK, {"role": "assistant", "tool_calls": [{"type": "custom"}]}]}, TEMPLATE, "the type custom"),
        ({"messages": chat("a")}, TEMPLATE, "only rows without a prompt or a reply"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, record, template, message):
    with pytest.raises(jf.InputError, match=message):
        seen(tmp_path, record, template)


def test_the_work_on_a_chat_grows_with_its_length(tmp_path, monkeypatch):
    tokenizer, rendered, render = jf.load_tokenizer(sentencepiece_like(tmp_path)), [], chats._render
    monkeypatch.setattr(chats, "_render", lambda *args: rendered.append(len(args[2])) or render(*args))
    pieces = chats.encode_instruction(tokenizer, Instruction("", chat(*"ab" * 200)))
    assert sum(is_reply for _, is_reply in pieces) == 200 and sum(rendered) < 10 * 400


def test_the_log_counts_what_was_skipped_and_shows_the_first_example(tmp_path, messages):
    records = [{"messages": chat("a\x1b", "b")}, {"messages": chat("a")}, {"messages": chat(*"cd")}]
    fields = {"data__path": write(tmp_path / "a.jsonl", jsonl(records)), "model__max_length": 40}
    config = tiny_config("lm", tmp_path, data__tokenizer=sentencepiece_like(tmp_path / "t", "\x1b"), **fields)
    jf.LanguageModeling().setup(config, None)
    assert messages[0].endswith("read 2 records from 1 file.")
    assert messages[1].endswith("skipped 1 row without a prompt or a reply (lines 2).")
    assert messages[-2].endswith(r"«»: <s>user:a\x1b</s>assistant:«b</s>»")


def test_a_long_example_is_shown_in_one_short_line(messages):
    show_example(jf.load_tokenizer("byte"), *[(b"word\n" * 999, True)] * 99)
    assert len(messages[0]) < 4000 and "\n" not in messages[0]
