"""A command never passes off the model that is in its folder as the one that it asks for."""

import json
import shutil

import pytest
import released_runs
from helpers import MICRO, refusal, run
from released_runs import RUNS, V1
from training_helpers import log_of, pretraining_flags, results_of, save_small_encoder

import run_classifier
import run_embedder
import run_pretraining
import run_squad
import run_tagger
import run_translation
from bertlib.models.metadata import ModelMetadata
from bertlib.training.settings import default_warmup

SCRIPTS = {
    "classifier": run_classifier,
    "tagger": run_tagger,
    "squad": run_squad,
    "translation": run_translation,
}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    return tmp_path / "v1"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


@pytest.mark.parametrize(
    "name, file, changes",
    [
        ("classifier", "moods.csv", {"eval_steps": 0, "do_eval": False}),
        ("classifier", "moods.csv", {"eval_steps": 0, "do_eval": False, "num_train_epochs": 2}),
        ("tagger", "tags.conll", {}),
        ("squad", "squad.json", {}),
        ("translation", "source.txt", {}),
    ],
)
def test_other_training_data_is_refused_and_the_folder_stays(here, capsys, name, file, changes):
    path = here / "data" / file
    path.write_text(path.read_text().replace("cat", "fox").replace("Who owns", "Who has"))
    flags = RUNS[name][1] | {"output_dir": name} | changes
    assert "trained on other data" in refusal(capsys, SCRIPTS[name], **flags)
    assert contents(here / name) == contents(V1 / name)


def test_another_rate_is_refused_by_a_finished_run_unless_the_original_would_go_on(here, capsys):
    flags = RUNS["tagger"][1] | {"output_dir": "tagger", "learning_rate": 0.5}
    assert "--learning_rate from 0.01 to 0.5" in refusal(capsys, run_tagger, **flags)
    released_runs.train("squad", "squad", learning_rate=0.5, do_eval=False)
    assert "without effect: --learning_rate from 0.01 to 0.5" in capsys.readouterr().err


def test_scoring_never_ignores_the_init_checkpoint(here, capsys):
    flags = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "output_dir": "mrpc", "do_eval": True}
    step = int(results_of(V1 / "mrpc")["global_step"])
    message = refusal(
        capsys, run_classifier, init_checkpoint=f"mrpc/model.ckpt-{3 - step}", **flags
    )
    assert f"is that of step {step}" in message
    run(run_classifier, init_checkpoint=f"mrpc/model.ckpt-{step}", **flags)
    assert results_of(here / "mrpc")["global_step"] == step

    flags = {"train_file": "data/moods.csv", "output_dir": "classifier", "do_eval": True}
    message = refusal(capsys, run_classifier, init_checkpoint="tagger", **flags)
    assert "did not start from tagger" in message
    run(run_classifier, init_checkpoint="pretraining", **flags)
    assert results_of(here / "classifier") == pytest.approx(results_of(V1 / "classifier"), rel=1e-5)


def test_an_embedder_keeps_its_pooling_and_prompts(tmp_path, capsys):
    flags = {"init_checkpoint": save_small_encoder(tmp_path / "start"), "do_train": True}
    flags |= {"train_file": V1 / "data" / "moods.csv", "output_dir": tmp_path / "out"}
    flags |= {"train_batch_size": 4, "num_train_steps": 1, "query_prompt": "the "}
    run(run_embedder, **flags)
    before = contents(tmp_path / "out" / "1_Pooling")
    for name, value in {"pooling": "cls", "query_prompt": "a ", "max_seq_length": 8}.items():
        for steps in 1, 2:
            changed = flags | {name: value, "num_train_steps": steps}
            assert f"another --{name}" in refusal(capsys, run_embedder, **changed)
    run(run_embedder, **flags)
    assert "Nothing was trained" in capsys.readouterr().err
    assert contents(tmp_path / "out" / "1_Pooling") == before


@pytest.mark.parametrize("script", [run_classifier, run_embedder, run_tagger])
def test_text_that_the_model_cannot_read_is_refused(tmp_path, capsys, script):
    path = tmp_path / "rows.csv"
    path.write_text("text,label\nこの部屋は広い,good\n朝食がまずい,bad\n", "utf-8")
    if script is run_tagger:
        (path := tmp_path / "rows.conll").write_text("東京 B-LOC\nです O\n\n大阪 B-LOC\n", "utf-8")
    flags = {"init_checkpoint": V1 / "pretraining", "train_file": path, "do_train": True}
    flags |= {"output_dir": tmp_path / "out", "max_seq_length": 16, "train_batch_size": 8}
    message = refusal(capsys, script, **flags)
    assert "multilingual-MiniLM" in message and "--allow_unknown_text" in message
    # With the flag it reaches the next refusal, which spares this test a training.
    flags |= {"recipe": None if script is run_embedder else "bert"}
    assert "make no step" in refusal(capsys, script, allow_unknown_text=True, **flags)


class JapaneseProcessor(run_classifier.DataProcessor):
    def get_labels(self):
        return ["good", "bad"]

    def get_train_examples(self, data_dir):
        return [run_classifier.InputExample(0, "この部屋は広い", label="good")]


class TopicProcessor(run_classifier.DataProcessor):
    first_label = "pets"

    def get_labels(self):
        return ["pets", "food"]

    def get_train_examples(self, data_dir):
        return [
            run_classifier.InputExample(0, "the cat", label=self.first_label),
            run_classifier.InputExample(1, "a dog", label=["pets", "food"]),
        ]


def test_a_processors_corrected_labels_are_other_data(here, capsys, monkeypatch):
    flags = {"init_checkpoint": "pretraining", "output_dir": "new", "do_train": True}
    flags |= {"processor": f"{__name__}:TopicProcessor", "problem_type": "multi_label"}
    flags |= {"max_seq_length": 16, "train_batch_size": 2, "num_train_epochs": 1}
    run(run_classifier, **flags)
    rows = run_classifier.classifier_dataset("new/train.tf_record", 16, "multi_label", 2)
    assert [row["label_ids"].numpy().tolist() for row in rows] == [[1, 0], [1, 1]]

    monkeypatch.setattr(TopicProcessor, "first_label", "food")
    assert "trained on other data" in refusal(capsys, run_classifier, **flags)


def test_a_processors_text_and_a_translations_must_be_readable_too(here, capsys):
    flags = {"init_checkpoint": "pretraining", "output_dir": "new", "do_train": True}
    message = refusal(capsys, run_classifier, processor=f"{__name__}:JapaneseProcessor", **flags)
    assert "JapaneseProcessor: the model cannot read" in message

    target = here / "data" / "target.txt"
    target.write_text("この部屋は広い\n" * len(target.read_text().splitlines()), "utf-8")
    flags = RUNS["translation"][1] | {"output_dir": "new"}
    assert "target.txt: the model cannot read" in refusal(capsys, run_translation, **flags)


def test_what_could_give_only_random_results_is_refused(here, capsys):
    flags = {"init_checkpoint": "pretraining", "train_file": "data/moods.csv", "output_dir": "new"}
    message = refusal(capsys, run_classifier, do_eval=True, eval_fraction=0.3, **flags)
    assert "Untrained, with random weights" in message
    message = refusal(capsys, run_embedder, do_train=True, train_batch_size=1, **flags)
    assert "Raise --train_batch_size" in message


@pytest.mark.parametrize(
    "earlier_warmup, steps, warmup", [(10000, 200, 10000), (10000, 400, 40), (20, 400, 20)]
)
def test_a_run_that_is_lengthened_gets_out_of_its_warm_up(earlier_warmup, steps, warmup):
    earlier = ModelMetadata(flags={"num_warmup_steps": earlier_warmup, "num_train_steps": 200})
    assert default_warmup(10000, steps, earlier) == warmup


def test_a_short_run_from_text_warms_up_and_one_from_records_keeps_its_numbers(tmp_path):
    flags = pretraining_flags(tmp_path, num_train_steps=20, num_warmup_steps=None)
    text = {"input_file": None, "input_text": V1 / "data" / "corpus.txt"}
    run(run_pretraining, **flags | text)
    assert [line["learning_rate"] for line in log_of(tmp_path / "out")][:3] == pytest.approx(
        [0, 5e-4, 9e-4]
    )
    run(run_pretraining, **flags | {"output_dir": tmp_path / "records", "num_train_steps": 2})
    assert log_of(tmp_path / "records")[1]["learning_rate"] == pytest.approx(1e-7)


def test_a_short_translation_run_warms_up(here):
    changes = {"num_warmup_steps": None, "learning_rate": None, "do_eval": False}
    released_runs.train(
        "translation",
        "new",
        num_train_steps=30,
        num_hidden_layers=2,
        num_decoder_layers=3,
        intermediate_size=12,
        **changes,
    )
    rates = [line["learning_rate"] for line in log_of(here / "new")]
    assert rates[2] == max(rates) == pytest.approx((8 * 1000) ** -0.5)
    assert (
        json.loads((here / "new" / "bert_record.json").read_text())["flags"]["num_warmup_steps"]
        == 3
    )
