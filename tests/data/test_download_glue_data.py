import http.server
import io
import threading
import zipfile

import pytest
from helpers import refusal, run

import download_glue_data
from bertlib.tasks.classification import glue

MRPC_HEADER = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String"
SPLITS = ("train", "dev", "test")
MNLI_SPLITS = ("train", "dev_matched", "dev_mismatched", "test_matched", "test_mismatched")


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def mirror_content():
    content = {
        "/glue/data/AX.tsv": b"index\tsentence1\tsentence2\n0\tIt rains.\tIt is wet.\n",
        "/glue/data/mrpc_dev_ids.tsv": b"3\t4\n",
        "/senteval/senteval_data/msr_paraphrase_train.txt": (
            f'\ufeff{MRPC_HEADER}\r\n1\t1\t2\t"Né\tb\r\n0\t3\t4\tc\td\r\n1\t3\t5\te\tf\r\n'
        ).encode(),
        "/senteval/senteval_data/msr_paraphrase_test.txt": (
            f"\ufeff{MRPC_HEADER}\r\n1\t7\t8\tg\th\r\n"
        ).encode(),
    }
    for name in ("CoLA", "SST-2", "QQP-clean", "STS-B", "MNLI", "QNLIv2", "RTE", "WNLI"):
        folder = name.removesuffix("-clean").removesuffix("v2")
        splits = MNLI_SPLITS if name == "MNLI" else SPLITS
        members = {f"{folder}/{split}.tsv": f"{folder} {split}" for split in splits}
        content[f"/glue/data/{name}.zip"] = zipped({**members, "__MACOSX/._junk": ""})
    return content


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        fault = self.server.faults.pop(0) if self.server.faults else None
        body = self.server.content.get(self.path)
        if body is None or fault == "busy":
            self.send_error(503 if fault else 404)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:9] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download_glue_data.time, "sleep", lambda seconds: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.faults, server.requests = mirror_content(), [], []
        server.data = tmp_path / "glue data"
        server.flags = {
            "base_url": f"http://127.0.0.1:{server.server_port}",
            "data_dir": server.data,
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_everything_is_laid_out_once(mirror):
    run(download_glue_data, **mirror.flags)
    folders = {task.folder for task in glue.GLUE_TASKS} | {"diagnostic"}
    assert {path.name for path in mirror.data.iterdir()} == folders
    assert (mirror.data / "QNLI" / "dev.tsv").read_text() == "QNLI dev"
    assert glue.find_task("mnli").splits("test", mirror.data / "MNLI")[-1].suffix == "_diagnostic"
    mrpc = {split: (mirror.data / "MRPC" / f"{split}.tsv").read_text("utf-8") for split in SPLITS}
    assert mrpc == {
        "train": f'{MRPC_HEADER}\n1\t1\t2\t"Né\tb\n1\t3\t5\te\tf\n',
        "dev": f"{MRPC_HEADER}\n0\t3\t4\tc\td\n",
        "test": "index\t#1 ID\t#2 ID\t#1 String\t#2 String\n0\t7\t8\tg\th\n",
    }
    mirror.requests.clear()
    run(download_glue_data, **mirror.flags)
    assert mirror.requests == []


def test_passing_faults_are_retried(mirror):
    mirror.faults = ["busy", "cut"]
    run(download_glue_data, tasks="rte", **mirror.flags)
    assert mirror.requests == ["/glue/data/RTE.zip"] * 3
    assert (mirror.data / "RTE" / "test.tsv").read_text() == "RTE test"


def test_retries_end(mirror, capsys):
    mirror.faults = ["cut"] * 9
    assert "RTE" in refusal(capsys, download_glue_data, tasks="rte", retries=1, **mirror.flags)
    assert len(mirror.requests) == 2
    assert list(mirror.data.iterdir()) == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (None, "404"),
        (b"<html>Sign in</html>", "could not be unpacked"),
        (zipped({"RTE/train.tsv": "a"}), "lacks dev.tsv, test.tsv"),
        (zipped({"RTE/train.tsv": "a", "../../escaped": "b"}), "lacks dev.tsv"),
    ],
    ids=["absent", "not a zip", "incomplete", "escaping"],
)
def test_a_bad_task_leaves_nothing_and_spares_the_others(mirror, capsys, body, message):
    mirror.content["/glue/data/RTE.zip"] = body
    with pytest.raises(SystemExit):
        run(download_glue_data, tasks="rte,sst2", **mirror.flags)
    assert message in capsys.readouterr().err
    assert [path.name for path in mirror.data.iterdir()] == ["SST-2"]


def test_dev_ids_must_all_be_found(mirror, capsys):
    mirror.content["/glue/data/mrpc_dev_ids.tsv"] = b"3\t4\n8\t9\n"
    assert "MRPC" in refusal(capsys, download_glue_data, tasks="mrpc", **mirror.flags)


def test_a_users_folder_is_not_replaced(mirror, capsys):
    (mirror.data / "RTE").mkdir(parents=True)
    (mirror.data / "RTE" / "train.tsv").write_text("mine")
    refusal(capsys, download_glue_data, tasks="rte", **mirror.flags)
    assert (mirror.data / "RTE" / "train.tsv").read_text() == "mine"


def test_a_file_beside_the_tasks_folder_is_left_out(mirror):
    members = {f"RTE/{split}.tsv": split for split in SPLITS}
    mirror.content["/glue/data/RTE.zip"] = zipped({**members, ".DS_Store": ""})
    run(download_glue_data, tasks="rte", **mirror.flags)
    assert {path.name: path.read_text() for path in (mirror.data / "RTE").iterdir()} == {
        f"{split}.tsv": split for split in SPLITS
    }
