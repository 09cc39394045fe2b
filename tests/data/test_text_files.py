import gzip
import os
import random
import threading

import pytest

import modeling
import run_squad
import tokenization
from bertlib.data import text_files
from bertlib.errors import UserError

LINES = ["Crème brûlée", "", "上海 \U0001f600 x", "  ", "a\u2028b\x0cc\x85d", "the end"]
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "file.txt").write_bytes(content)
        return tmp_path / "file.txt"

    return save


def lines_of(path, **options):
    return list(text_files.read_lines(path, **options))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_encodings_line_ends_and_gzip(saved, encoding, mark, end):
    for last in ("", end):
        content = (mark + end.join(LINES) + last).encode(encoding)
        for path in map(saved, (content, gzip.compress(content))):
            assert lines_of(path) == LINES
            assert text_files.read_text(path) == "\n".join(LINES) + "\n" * bool(last)


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (b"", []),
        (b"\n", [""]),
        (b"a\r", ["a"]),
        (b"a\r\r", ["a", ""]),
        (b"a\rb\nc\n", ["a\rb", "c"]),
        (b"a\r\r\nb\r\r\n", ["a", "b"]),
        (b"a\0bc def\nghi\n", ["a\0bc def", "ghi"]),
        (b"ab\0\0c\nd\n\0e\n", ["ab\0\0c", "d", "\0e"]),
    ],
)
def test_edges(saved, content, lines):
    assert lines_of(saved(content)) == lines


def test_lines_survive_any_block_boundary(saved, monkeypatch):
    rng = random.Random(1)
    for _ in range(300):
        monkeypatch.setattr(text_files, "_BLOCK_SIZE", rng.randint(44, 80))  # a line at least
        monkeypatch.setattr(text_files, "_CHARACTERS_AT_ONCE", rng.randint(1, 20))
        lines = [
            "".join(rng.choices("ab é上\U0001f600\u2028", k=rng.randrange(9))) for _ in range(9)
        ]
        end = rng.choice(["\n", "\r\n", "\r"])
        content = ("\ufeff" + end.join(lines) + end).encode(rng.choice(ENCODINGS))
        assert lines_of(saved(rng.choice([bytes, gzip.compress])(content))) == lines


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[gzip.compress(b"a\nb\n")])
    writer.start()
    assert lines_of(pipe) == ["a", "b"]
    writer.join()


def test_a_legacy_encoding_needs_its_flag(saved):
    path = saved("tea\ncafé\n".encode("cp1252"))
    for read in (lines_of, text_files.read_text):
        with pytest.raises(UserError, match=r"file.txt, line 2: .*'caf'.*--encoding"):
            read(path)
    assert lines_of(path, encoding="cp1252") == ["tea", "café"]
    with pytest.raises(UserError, match="--encoding=klingon"):
        lines_of(path, encoding="klingon")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("図書館", "shift_jis"), ("图书馆", "gbk"), ("도서관", "euc-kr"), ("мир", "koi8-r")],
)
def test_no_encoding_is_advised_that_would_garble_the_file(saved, text, encoding):
    path = saved(text.encode(encoding))
    with pytest.raises(UserError, match="--encoding") as refusal:
        lines_of(path)
    assert "cp1252" not in str(refusal.value)
    assert lines_of(path, encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("lines", [["Привет", "мир"], ["图书馆", "下雨"]])
def test_line_ends_show_utf16_without_a_mark(saved, encoding, lines):
    path = saved("".join(f"{line}\n" for line in lines).encode(encoding))
    assert lines_of(path) == lines_of(path, encoding=encoding[:6]) == lines


def test_the_flag_does_not_garble_a_utf8_file(saved, capsys):
    assert lines_of(saved("café\n".encode()), encoding="cp1252") == ["café"]
    assert "valid UTF-8" in capsys.readouterr().err


def test_a_text_is_not_skipped_for_its_encoding(saved):
    with pytest.raises(UserError, match="line 2: .*--encoding"):
        lines_of(saved(("ok\n" + "Привет, мир\n" * 20).encode("cp1251")), skip_bad_bytes=True)


def test_skipped_bytes_are_counted_once(saved, capsys):
    assert lines_of(saved(b"a\nb\xff\xfec\nd\xc3"), skip_bad_bytes=True) == ["a", "bc", "d"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "3 undecodable bytes, the first in line 2" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"some text\n" * 50)[:-9], "file.txt: the gzip data is damaged"),
        (b"PK\x03\x04rest", "file.txt is a zip archive"),
        (b"a\n" + b"x" * (text_files.MAX_LINE_LENGTH + 1), "line 2: .* 10,000,000 characters"),
    ],
    ids=["gzip", "workbook", "long line"],
)
def test_refusals(saved, content, message):
    with pytest.raises(UserError, match=message):
        lines_of(saved(content))


def test_json(saved):
    assert text_files.read_json(saved('{"a":\r\n"é"}'.encode("utf-16"))) == {"a": "é"}
    with pytest.raises(UserError, match="file.txt, line 2, column 6"):
        text_files.read_json(saved(b'{"a": 1,\r "b" 2}'))
    with pytest.raises(UserError, match="is empty"):
        text_files.read_json(saved(b"\n"))


@pytest.mark.parametrize(
    ("read", "megabytes"),
    [
        (modeling.BertConfig.from_json_file, 16),
        (tokenization.load_vocab, 64),
        (lambda path: run_squad.read_squad_examples(str(path), False), 2048),
    ],
    ids=["config", "vocabulary", "squad"],
)
def test_huge_files_and_gzip_bombs_are_refused(saved, read, megabytes):
    os.truncate(path := saved(b""), (megabytes << 20) + 1)
    with pytest.raises(UserError, match=f"holds more than {megabytes:,} MB"):
        read(path)
    bomb = gzip.compress((b" " * 1023 + b"\n") * 1024) * 4096
    with pytest.raises(UserError, match="unpacks to more than (16 MB|200 times)"):
        read(saved(bomb))


def test_a_large_file_that_packs_as_text_does_is_read(saved):
    lines = "".join(f"{number} is the number of this line\n" for number in range(30_000))
    assert text_files.read_text(saved(gzip.compress(lines.encode()) * 40)) == lines * 40
