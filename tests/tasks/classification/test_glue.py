import gzip

import pytest

from bertlib.errors import UserError
from bertlib.tasks.classification import glue

A, B = '"An open quote', 'It says "so".'
# A labelled row and a test row of each task, with | for the tab, and the label that results.
ROWS = {
    "cola": ("src|1|*|A", "0|A", "1"),
    "sst-2": ("A|0", "0|A", "0"),
    "mrpc": ("1|11|12|A|B", "0|11|12|A|B", "1"),
    "sts-b": ("0|g|f|y|1|s|s|A|B|3.800", "0|g|f|y|1|s|s|A|B", 3.8),
    "qqp": ("7|11|12|A|B|0", "0|A|B", "0"),
    "mnli": ("0|1|1n|g|p|p|p|p|A|B|entailment|neutral", "0|1|1n|g|p|p|p|p|A|B", "neutral"),
    "qnli": ("0|A|B|not_entailment", "0|A|B", "not_entailment"),
    "rte": ("0|A|B|entailment", "0|A|B", "entailment"),
    "wnli": ("0|A|B|1", "0|A|B", "1"),
}
SST = "sentence\tlabel\nsweet café\t1\ndull, dull\t0\n"


@pytest.fixture
def read(tmp_path):
    def read_rows(name, kind, content, **options):
        task = glue.find_task(name)
        split = task.splits(kind, tmp_path)[0]
        path = tmp_path / split.file.format(language=options.get("language", "zh"))
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row[:3] for row in task.read(split, tmp_path, **options)]

    return read_rows


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("kind", ["train", "dev", "test"])
@pytest.mark.parametrize("has_header", [True, False])
def test_every_layout_with_and_without_a_header(read, name, kind, has_header):
    labelled, unlabelled, label = ROWS[name]
    pattern = unlabelled if kind == "test" else labelled
    cells = [{"A": A, "B": B}.get(cell, cell) for cell in pattern.split("|")]
    header = ["label" if name == "cola" else "any name"] * len(cells)
    content = "".join("\t".join(row) + "\n" for row in [header] * has_header + [cells] * 2)
    expected = (A, B if "B" in pattern else None, None if kind == "test" else label)
    assert read(name, kind, content) == [expected] * 2


def test_xnli(read):
    train = "premise\thypo\tlabel\na\tb\tcontradictory\n"
    assert read("xnli", "train", train, language="de") == [("a", "b", "contradiction")]
    dev = "language\tgold" + "\tx" * 6 + "\nde\tneutral\t\t\t\t\tc\td\nzh\tentailment\t\t\t\t\te\tf"
    assert read("xnli", "dev", dev) == [("e", "f", "entailment")]
    assert read("xnli", "test", dev, language="de") == [("c", "d", None)]
    with pytest.raises(UserError, match="no rows in the language 'fr'"):
        read("xnli", "dev", dev, language="fr")


def test_mnli_has_further_splits_where_their_files_are(tmp_path):
    mnli, folder = glue.find_task("MNLI"), tmp_path / "MNLI"
    folder.mkdir()
    assert [split.suffix for split in mnli.splits("test", folder)] == [""]
    (folder / "test_mismatched.tsv").touch()
    (tmp_path / "diagnostic").mkdir()
    (tmp_path / "diagnostic" / "diagnostic.tsv").write_text("index\ts1\ts2\n0\ta\tb\n")
    splits = mnli.splits("test", folder)
    assert [split.suffix for split in splits] == ["", "_mismatched", "_diagnostic"]
    assert [row[:2] for row in mnli.read(splits[2], folder)] == [("a", "b")]


FORMS = {
    "spreadsheet UTF-16": SST.replace("\n", "\r\n").encode("utf-16"),
    "BOM and no header": "\ufeff" + SST.partition("\n")[2],
    "CR": SST.replace("\n", "\r"),
    "CR in a text, which the original deletes": SST.replace("sweet", "swe\ret"),
    "blank lines": "\n" + SST.replace("\n", "\n\t\n\n"),
    "gzip": gzip.compress(SST.encode()),
    "title": "My reviews\n\n" + SST,
    "padded title": "My reviews\t\n" + SST,
    "header of one cell": SST.replace("sentence\tlabel", "header"),
    "header of numbers": SST.replace("sentence\tlabel", "0\t1"),
    "loose labels": SST.replace("\t1", "\t 1.0 "),
    "trailing tabs": SST.replace("\n", "\t\t\n"),
    "semicolons": SST.replace("\t", ";"),
    "commas": 'sentence,label\nsweet café,1\n"dull, dull",0',
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_file(read, form):
    assert read("sst2", "dev", FORMS[form]) == [
        ("sweet café", None, "1"),
        ("dull, dull", None, "0"),
    ]


def test_a_decimal_comma(read):
    assert read("stsb", "dev", "\t".join("0abcdefgh") + "\t3,250") == [("g", "h", 3.25)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("sst2", SST + "\nshort\n", "dev.tsv, line 5: the row has 1 of the 2"),
        ("sst2", SST + "odd\t2\n", "line 4: '2' is not a label"),
        ("sst2", "odd\t2\nfine\t1\n", "line 1: '2' is not a label"),
        ("sst2", SST + "odd\t\n", "line 4: the label is empty"),
        ("sst2", "sentence\tlabel\n", "no examples"),
        ("sst2", "", "no examples"),
        ("cola", "src\tyes\t\tA first row.\n", "line 1: 'yes' is not a label"),
        ("stsb", "0\t" * 9 + "nan\n", "line 1: the score 'nan'"),
        ("mnli", "h\t" * 11 + "gold\n" + "0\t" * 10 + "neutral\t\n", "line 2: the label is empty"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, "dev", content)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("index\tsentence\n0\ta\n1\tb\tc\n2\td\n", "line 3: the row does not have the 2 columns"),
        ("sentence\tlabel\nfine\t1\n", "order of the columns"),
        ('index\tsentence\n0\t"a ""b"""\n', "line 2: a spreadsheet"),
        ("index\tsentence\n0\t\n1\ta\n", "line 2: the row has no text"),
        ("x\tThis may well be a row.\ny\tSo is this.\n", "line 1 is taken as the header"),
    ],
)
def test_doubtful_files_are_read_as_the_original_does_with_a_warning(
    read, capsys, content, warning
):
    expected = [line.split("\t")[1] for line in content.splitlines()[1:]]
    assert [row[0] for row in read("sst2", "test", content)] == expected
    assert warning in capsys.readouterr().err


def test_finding_tasks_and_their_files(tmp_path):
    assert [glue.find_task(name).name for name in ("SST2", "sts_b")] == ["sst-2", "sts-b"]
    with pytest.raises(UserError, match="no task 'mprc'.*mrpc"):
        glue.find_task("mprc")
    (tmp_path / "RTE").mkdir()
    (tmp_path / "RTE" / "dev.tsv.gz").touch()
    rte = glue.find_task("rte")
    with pytest.raises(UserError, match="Give --data_dir=.*RTE"):
        rte.read(rte.splits("dev", tmp_path)[0], tmp_path)


def test_read_tsv(tmp_path):
    (tmp_path / "t").write_text('"a\tb"\tc\n\n\t\n')
    assert glue.read_tsv(tmp_path / "t") == [['"a', 'b"', "c"], ["", ""]]
    assert glue.read_tsv(tmp_path / "t", '"') == [["a\tb", "c"], ["", ""]]
