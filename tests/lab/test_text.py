"""Text in archives, in JSON lines, and behind links."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import pytest

from optax_mup._lab.data import text
from optax_mup._lab.errors import UserError

DOCUMENTS = ['Größe\u2028und "Maß"', "two\nlines"] * 20
PLAIN = "".join(f"{document}\n" for document in DOCUMENTS).encode()
LINES = "".join(json.dumps({"id": 1, "text": d}, ensure_ascii=False) + "\n" for d in DOCUMENTS)


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(source):
    return text.load(source, 8).tokens[:].tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt.gz", gzip.compress(PLAIN)),
        ("a.BZ2", bz2.compress(PLAIN)),
        ("a.xz", lzma.compress(PLAIN)),
        ("a.jsonl", LINES.encode()),
        ("windows.jsonl", f"\n{LINES}\n".replace("\n", "\r\n").encode("utf-8-sig")),
        ("c4-train.00000-of-01024.json.gz", gzip.compress(LINES.encode("utf-8-sig"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_format_gives_its_text(name, content):
    Path(name).write_bytes(content)
    assert read(name) == read(".") == read("*.*") == PLAIN


def test_json_with_no_text_field_is_plain_text_and_the_user_is_told():
    Path("chat.jsonl").write_text('{"question": "why"}\n' * 10)
    assert read("chat.jsonl") == Path("chat.jsonl").read_bytes()
    assert 'no "text" field' in text.load("chat.jsonl", 8).notices[0]


def test_a_link_to_a_folder_is_followed_once():
    for folder, letter in (("data/own", "b"), ("elsewhere", "a")):
        Path(folder).mkdir(parents=True)
        Path(folder, "x.txt").write_text(letter * 90)
    links = {"data/link": "../elsewhere", "data/twice": "../elsewhere", "data/again": "own"}
    for link, target in (links | {"elsewhere/loop": "../data", "data/broken": "absent"}).items():
        Path(link).symlink_to(target)
    assert read("data") == b"a" * 90 + b"b" * 90
    assert text.load("data", 8).notices == (
        "Links and folders skipped as unreadable: 1, such as data/broken",
    )


def test_a_file_that_turns_out_not_to_be_text_leaves_none_of_itself():
    Path("a.pdf").write_bytes(b"a" * 2**21 + b"\xff")
    Path("b.txt").write_bytes(b"b" * 90)
    assert read(".") == b"b" * 90


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"one\ntwo\0", "line 2 of a.txt has a NUL byte"),
        ("a.TXT.gz", gzip.compress("Maß".encode("cp1252")), "a.TXT.gz is not UTF-8 text"),
        ("a.tex", "Maß".encode("utf-16"), "a.tex is not UTF-8 text"),
    ],
    ids=["NUL", "cp1252", "utf-16"],
)
def test_no_text_file_is_left_out(name, content, message):
    Path("b.tex").write_bytes(b"b" * 90)
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(".")


def test_memory_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(text, "_IN_MEMORY", 2**20)
    Path("a.gz").write_bytes(gzip.compress(b"0123456789abcdef" * 2**22, 1))
    tracemalloc.start()
    corpus = text.load("a.gz", 8)
    assert corpus.checksum
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(corpus.tokens), corpus.tokens[-3:].tobytes()) == (2**26, b"def")
    assert peak < 2**24


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.gz", gzip.compress(PLAIN)[:-9], "cannot read the data cut.gz"),
        ("not.gz", PLAIN, "Not a gzipped file"),
        ("not.xz", PLAIN, "cannot read the data not.xz"),
        ("large.gz", gzip.compress(b"a" * 2**21), "the limit is"),
        ("cut.jsonl", LINES[:-5].encode(), "line 40 of cut.jsonl"),
        ("a.jsonl.zst", b"\x28\xb5\x2f\xfd", "Unpack the .zst file"),
        ("a.tar.gz", gzip.compress(bytes(512)), "Unpack the .tar file"),
        ("a.parquet", b"PAR1\0", "Export the .parquet file as .jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(name, content, message, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**20)
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read(name)
