import gzip
import json
import os
import pickle

import numpy as np
import pytest

import jaxformer as jf
from jaxformer.data import datasets, reading, token_files
from jaxformer.data.token_files import load_tokens, prepare
from jaxformer.tokenization.tokenizers import END, PieceTokenizer

TEXT = "Café “crème” costs 3 €.\nA second line\n" * 5


def load(path, tokenizer="byte", **fields):
    return load_tokens(jf.DataConfig(path=path, tokenizer=tokenizer, **fields))


def texts(path, **fields):
    data = load(path, **fields)
    return data.tokenizer.decode(data.train), data.tokenizer.decode(data.valid)


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        TEXT.replace("\n", "\r\n").encode(),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
    ids=range(9),
)
def test_a_single_text_is_split_by_characters_in_any_encoding(tmp_path, monkeypatch, content):
    monkeypatch.setattr(reading, "BLOCK", 25)  # so that characters and line ends straddle blocks
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mon café.txt").write_bytes(content)
    assert texts("~/mon café.txt") == (TEXT[:171], TEXT[171:])


def test_a_guessed_encoding_is_reported_and_can_be_overruled(tmp_path, messages):
    (path := tmp_path / "a.txt").write_bytes("ação \x81".encode("latin-1"))
    assert "".join(texts(path)) == "ação \x81" and "reading it as latin-1" in messages[0]
    assert "".join(texts(path, encoding="cp437")) == "ação \x81".encode("latin-1").decode("cp437")


@pytest.mark.parametrize("form", ["folder", "jsonl", "json", "csv"])
def test_documents_end_in_the_end_token_and_one_in_ten_is_held_out(tmp_path, form):
    documents = [f"document {number:02}" for number in range(21)]
    path = tmp_path / f"corpus.{form}"
    if form == "folder":
        (path / "deeper").mkdir(parents=True)
        for number, text in enumerate(documents):
            (path / ("deeper" if number > 5 else "") / f"{number:02}.txt").write_text(text)
        for name, content in {".hidden": b"secret", "empty.txt": b"", "picture.png": bytes(range(256))}.items():
            (path / name).write_bytes(content)
    else:
        records = [{"id": number, "text": text} for number, text in enumerate(documents)]
        forms = {"jsonl": "\n\n".join(map(json.dumps, records)), "json": json.dumps(records, indent=1)}
        path.write_text(forms.get(form, "\n".join(["text", *documents])))
    train, valid = (text.split(END) for text in texts(path))
    assert train.pop() == valid.pop() == "" and [text[-2] for text in valid] == ["0", "1"]
    assert train == [text for text in documents if text not in valid]


def test_text_is_tokenised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_text("abcdefghij")
    assert texts(path) == ("abcdefghi", "j")
    with monkeypatch.context() as patch:
        patch.delattr(token_files, "encode_stream")
        assert texts(path) == ("abcdefghi", "j")
    before = path.stat()
    path.write_text("Abcdefghij")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert texts(path) == ("Abcdefghi", "j")


@pytest.mark.parametrize(("offset", "dtype"), [(0, "uint16"), (70_000, "uint32")])
def test_prepared_files_record_their_width_and_tokenizer(tmp_path, offset, dtype):
    PieceTokenizer("char", "mine", {b"a": offset, b"b": offset + 1}, {END: offset + 2}).save(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text("ab" * 10)
    description = prepare(jf.DataConfig(path=tmp_path / "a.txt", tokenizer=tmp_path / "tokenizer"), tmp_path / "out")
    assert (description["dtype"], description["tokenizer"]) == (dtype, "mine")
    assert np.fromfile(tmp_path / "out/val.bin", dtype).tolist() == [offset, offset + 1]
    assert texts(tmp_path / "out", tokenizer="bpe") == ("ab" * 9, "ab")


@pytest.mark.parametrize("valid", ["val.bin", "valid.bin"])
def test_nanogpts_bare_files_are_read(tmp_path, valid):
    np.array([1, 0, 1], np.uint16).tofile(tmp_path / "train.bin")
    np.array([0, 0], np.uint16).tofile(tmp_path / valid)
    assert texts(tmp_path) == texts(tmp_path / "train.bin") == ("\1\0\1", "\0\0")
    with pytest.raises(jf.InputError, match="does not say which tokenizer"):
        load(tmp_path, "bpe")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": {0: "x", 1: "y"}}))
    assert texts(tmp_path, tokenizer="char") == ("yxy", "xx")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": os.getcwd}))
    with pytest.raises(jf.InputError, match="would run"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.txt", b" \n", "is empty"),
        ("a.txt", bytes(range(256)), "is not text"),
        ("a.txt", "é\né\n".encode() + b"\xff", "line 3, is not valid utf-8"),
        ("a.txt.gz", gzip.compress(b"abc" * 99, mtime=0)[:-9], "cannot read"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "line 3, is not valid JSON"),
        ("a.jsonl", b'{"x": "a", "y": "b"}', "no obvious text column; it has x, y"),
        ("a.csv", b"prompt,completion\nwhat is it,a cat\n", "no obvious text column"),
        ("train.bin", b"\1\0\2", "cut short"),
        ("train.bin", np.array([1, 257], np.uint16).tobytes(), "the id 257"),
        ("train.bin", np.arange(99, dtype=np.uint32).tobytes(), "wider than uint16"),
    ],
    ids=range(11),
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jf.InputError, match=message):
        load(tmp_path / name)


def test_prepared_files_that_are_cut_short_newer_or_of_another_tokenizer_are_refused(tmp_path, files):
    prepare(jf.DataConfig(path=files / "text.txt", tokenizer="char"), tmp_path)
    with pytest.raises(jf.InputError, match="another tokenizer"):
        load_tokens(jf.DataConfig(path=tmp_path), jf.load_tokenizer("byte"))
    os.truncate(tmp_path / "train.bin", 100)
    with pytest.raises(jf.InputError, match="cut short"):
        load(tmp_path)
    (tmp_path / "tokens.json").write_text('{"format_version": 99}')
    with pytest.raises(jf.InputError, match="format_version 99"):
        load(tmp_path)


def test_the_standard_library_is_sorted_source_without_tests():
    files = datasets.files_at("python_stdlib")
    assert len(files) > 400 and files == sorted(files) and {file.suffix for file in files} == {".py"}
    root = os.path.commonpath(files)
    assert not {"test", "tests", "site-packages"} & {part for file in files for part in file.relative_to(root).parts}


@pytest.mark.parametrize("damage", ["zeros", "cut", "no description"])
def test_a_damaged_cache_is_made_again_and_a_damaged_token_folder_is_refused(
    files, tmp_path, monkeypatch, messages, damage
):
    monkeypatch.setenv("JAXFORMER_CACHE", str(tmp_path / "cache"))
    data = jf.DataConfig(path=files / "text.txt", tokenizer="byte")
    wanted = load_tokens(data).train.copy()
    prepare(data, tmp_path / "tokens")
    for path in tmp_path.rglob("train.bin"):
        content = path.read_bytes()
        path.write_bytes({"zeros": content[:100].ljust(len(content), b"\0"), "cut": content[:100]}.get(damage, b""))
    if damage == "no description":
        next((tmp_path / "cache").rglob("tokens.json")).unlink()
    np.testing.assert_array_equal(load_tokens(data).train, wanted)
    assert "damaged; making them again" in messages[-1]
    with pytest.raises(jf.InputError, match=r"checksum is wrong|cut short"):
        load_tokens(jf.DataConfig(path=tmp_path / "tokens", tokenizer="byte"))
