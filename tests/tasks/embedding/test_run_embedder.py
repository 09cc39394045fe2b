"""Training a sentence encoder: its losses, batches, data, and the folder that results."""

import json
import shutil

import numpy as np
import pytest
from helpers import MICRO, refusal, run
from scipy import special, stats
from training_helpers import (
    NO_DROPOUT,
    assert_same_tensors,
    log_of,
    results_of,
    tensors,
    write_config,
)

import export_model
import modeling
import run_embedder
import tokenization
from bertlib.frameworks import keras
from bertlib.tasks.embedding import contrastive, reading
from bertlib.training.loop import Loop
from run_inference import Predictor

WORDS = ["door", "map", "gate", "coat", "coin", "engine", "basket", "pear", "river", "station"]
WORDS += ["storm", "harbour"]
TRIPLETS = [
    {"anchor": f"the {word}", "positive": f"an old {word} " * (n % 3 + 1), "negative": f"blue {n}"}
    for n, word in enumerate(WORDS)
]
PAIRS = [{"query": row["anchor"], "document": row["positive"]} for row in TRIPLETS]
SCORED = [
    {"sentence1": word, "sentence2": f"the {WORDS[n // 2]}", "score": n % 5}
    for n, word in enumerate(WORDS)
]
CLASSES = [{"text": f"{word} {WORDS[n % 3]}", "label": n % 3} for n, word in enumerate(WORDS)]
QUICK = {"train_batch_size": 4, "num_train_steps": 4, "learning_rate": 2e-3}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """One layer, which is quick to trace."""
    folder = tmp_path_factory.mktemp("start")
    keras.utils.set_random_seed(0)
    config = modeling.BertConfig(198, 16, 2, 2, 24, max_position_embeddings=32)
    tokenizer = tokenization.FullTokenizer(MICRO / "vocab.txt")
    modeling.BertModel(config).save_pretrained(folder, tokenizer)
    return folder


def vectors_of(predictor, texts, **options):
    return np.array([row["embedding"] for row in predictor.embed(texts, **options)])


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_the_losses_follow_their_formulas():
    vectors = np.random.RandomState(0).randn(6, 4).astype(np.float32)
    logits = 20 * unit(vectors) @ unit(vectors).T
    targets = np.array([[-1, -1], [-1, -1], [1, 0], [0, 1], [1, -1], [0, 0]], np.float32)
    first = special.logsumexp(logits[2:, 0]) - logits[[2, 4], 0].mean()
    second = special.logsumexp(logits[[2, 3, 5], 1]) - logits[3, 1]
    assert float(contrastive.contrastive_loss(vectors, targets)) == pytest.approx(
        (first + second) / 2, 1e-5
    )

    low, high, tied = logits[[0, 1, 2], [3, 4, 5]]
    scores = np.tile(np.float32([1, 4, 4]), 2)[:, None]
    expected = np.log1p(np.exp(low - high) + np.exp(low - tied))
    assert float(contrastive.cosent_loss(vectors, scores)) == pytest.approx(expected, 1e-5)


def test_copies_and_known_positives_are_not_negatives():
    # Queries 0 and 1 share the document 10. Query 0 has 11 too, in a row outside the batch.
    data = contrastive.Pairs([[0, 10], [1, 10], [2, 11, 12], [0, 11]], np.arange(13))
    rows, targets = data.draw(np.arange(3), np.random.RandomState(0))
    assert rows.tolist() == [0, 1, 2, 10, 10, 11, 10, 10, 12]
    assert targets[3:].T.tolist() == [
        [1, -1, -1, -1, -1, 0],
        [-1, 1, 0, -1, -1, 0],
        [0, -1, 1, -1, -1, 0],
    ]
    assert (targets[:3] == contrastive.IGNORED).all()


def test_each_text_gets_a_partner_of_its_class():
    labels = ["a", "a", "b", "c"]
    data = contrastive.Classes(np.arange(4), labels, np.array([0, 1, 2, 0]))
    rows, targets = data.draw(np.array([0, 2, 3]), np.random.RandomState(0))
    assert rows.tolist() == [0, 2, 3, 1, 2, 3]
    assert targets[:, 0].tolist() == [-1, 0, -1, 1, 0, -1]  # 3 is the same text as 0
    assert targets[:, 1].tolist() == [0, -1, 0, 0, 1, 0]


def gradients(start, folder, **settings):
    """Adam's first mean is a tenth of the gradient."""
    settings |= {"train_batch_size": 12, "num_train_steps": 1, "matryoshka_dims": [4]}
    run_embedder.fine_tune(start, folder, TRIPLETS, **settings)
    means = [values.ravel() for name, values in sorted(tensors(folder).items()) if "adam_m" in name]
    return log_of(folder)[0]["loss"], np.concatenate(means) * 10


def test_cached_gradients_equal_plain_ones(start, tmp_path):
    # With rows of one length, two micro-batches have the dropout masks of the plain step's halves.
    plain_loss, plain = gradients(start, tmp_path / "plain", max_seq_length=4)
    options = {"gradient_accumulation_steps": 2, "max_seq_length": 4}
    loss, cached = gradients(start, tmp_path / "cached", **options)
    assert loss == pytest.approx(plain_loss, abs=1e-5) and np.abs(plain).max() > 0.01
    np.testing.assert_allclose(cached, plain, atol=1e-5)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_negatives_are_the_whole_batchs(start, tmp_path, jit_compile):
    keys = json.loads((start / "bert_config.json").read_text())
    config = write_config(tmp_path, **keys | NO_DROPOUT)
    options = {"gradient_accumulation_steps": 6, "jit_compile": jit_compile}
    loss, cached = gradients(start, tmp_path / "out", bert_config_file=config, **options)
    if not jit_compile:  # where the micro-batches differ in their number of rows
        _, plain = gradients(start, tmp_path / "plain", bert_config_file=config)
        np.testing.assert_allclose(cached, plain, atol=1e-5)
    texts = [row[key] for key in ("anchor", "positive", "negative") for row in TRIPLETS]
    vectors, expected = vectors_of(Predictor(start), texts), 0
    for part in unit(vectors), unit(vectors[:, :4]):
        expected -= special.log_softmax(20 * part[:12] @ part[12:].T, axis=1).diagonal().mean()
    assert loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("rows", "loss", "figure"),
    [
        (TRIPLETS, "in-batch contrastive, with hard negatives", "triplet_accuracy"),
        (SCORED, "CoSENT", "spearman"),
        (CLASSES, "supervised contrastive", "neighbour_accuracy"),
    ],
)
def test_the_columns_choose_a_loss_that_learns(start, tmp_path, capsys, rows, loss, figure):
    settings = QUICK | {"num_train_steps": 60, "learning_rate": 5e-3, "eval_steps": 30}
    results = run_embedder.fine_tune(start, tmp_path, rows, rows, **settings)
    assert loss in capsys.readouterr().err
    assert results[f"eval_{figure}"] >= max(results[f"eval_{figure}_before"], 0.85)
    steps = [line["loss"] for line in log_of(tmp_path)]
    assert np.mean(steps[-9:]) < np.mean(steps[:9]) * 0.7


def test_texts_alone_train_on_two_views_and_are_scored_on_other_data(start, tmp_path, capsys):
    (tmp_path / "texts.txt").write_text("".join(f"the {word}, and more\n\n" for word in WORDS))
    results = run_embedder.fine_tune(start, tmp_path / "o", tmp_path / "texts.txt", SCORED, **QUICK)
    assert "12 texts alone" in capsys.readouterr().err
    for key, model in ("eval_spearman_before", start), ("eval_spearman", tmp_path / "o"):
        first, second = (
            unit(vectors_of(Predictor(model), [row[name] for row in SCORED]))
            for name in ("sentence1", "sentence2")
        )
        expected = stats.spearmanr((first * second).sum(1), [row["score"] for row in SCORED])
        assert results[key] == pytest.approx(expected.statistic, abs=1e-6)


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beir")
    corpus = [{"_id": f"d{n}", "title": w, "text": f"an old {w}"} for n, w in enumerate(WORDS)]
    write_rows(folder / "corpus.jsonl", corpus)
    write_rows(folder / "queries.jsonl", [{"_id": n, "text": w} for n, w in enumerate(WORDS)])
    (folder / "qrels").mkdir()
    for name, numbers in ("train", range(8)), ("test", range(8, 12)):
        lines = ["query-id\tcorpus-id\tscore", *(f"{n}\td{n}\t1" for n in numbers)]
        (folder / "qrels" / f"{name}.tsv").write_text("\r\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def flags(start, beir):
    return QUICK | {
        **{"init_checkpoint": start, "data_dir": beir, "do_train": True, "do_eval": True},
        **{"hard_negatives": 2, "query_prompt": "work: ", "document_prompt": "map: "},
        **{"matryoshka_dims": "8", "pooling": "max", "save_checkpoints_steps": 2},
    }


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    run(run_embedder, output_dir=(folder := tmp_path_factory.mktemp("trained")), **flags)
    return folder


def test_a_stopped_run_keeps_its_negatives_and_first_scores(flags, trained, tmp_path, monkeypatch):
    save = Loop._save

    def save_and_die(*arguments):
        save(*arguments)
        raise InterruptedError

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Loop, "_save", save_and_die)
        run(run_embedder, output_dir=tmp_path, **flags)
    run(run_embedder, output_dir=tmp_path, **flags)
    assert_same_tensors(tmp_path, trained)
    assert results_of(tmp_path) == results_of(trained)
    assert {"eval_ndcg_at_10_before", "eval_ndcg_at_10_dim_8"} < results_of(trained).keys()
    (mined,) = json.loads((trained / "hard_negatives.json").read_text()).values()
    assert [len(row) for row in mined] == [2] * 8
    assert all(2 * n + 1 not in row for n, row in enumerate(mined))  # its own positive


def test_search_gives_the_score_that_training_reported(trained, beir, tmp_path):
    from run_search import SearchIndex

    index = SearchIndex(tmp_path, trained, beir / "corpus.jsonl")
    figures = index.evaluate(beir / "queries.jsonl", beir / "qrels" / "test.tsv")
    assert figures["ndcg_at_10"] == pytest.approx(results_of(trained)["eval_ndcg_at_10"])


def test_the_folder_and_its_export_keep_pooling_and_prompts(trained, tmp_path):
    run(export_model, init_checkpoint=trained, format="huggingface", output_dir=tmp_path / "hf")
    expected = vectors_of(Predictor(trained), ["work: a pear", "map: a pear"], pooling="max")
    for predictor in map(Predictor, (trained, tmp_path / "hf")):
        for row, name in zip(expected[:, None], ("query", "document"), strict=True):
            found = vectors_of(predictor, "a pear", prompt_name=name)
            np.testing.assert_allclose(found, unit(row), atol=1e-6)
    found = vectors_of(predictor, "a pear", pooling="max", prompt_name="query")
    np.testing.assert_allclose(found, expected[:1], atol=1e-6)
    short = vectors_of(predictor, "a pear", prompt="work: ", dimensions=8)
    np.testing.assert_allclose(short, unit(expected[:1, :8]), atol=1e-6)
    with pytest.raises(ValueError, match="no prompt 'qeury'. Choose 'query', 'document'"):
        predictor.embed("a", prompt_name="qeury")
    with pytest.raises(ValueError, match="vectors have 16"):
        predictor.embed("a", dimensions=17)


def test_another_sentence_encoders_folder_is_left_alone(start, trained, tmp_path, capsys):
    shutil.copy(trained / "modules.json", tmp_path)
    flags = {"train_file": write_rows(tmp_path / "a.jsonl", PAIRS), "do_train": True}
    message = refusal(capsys, run_embedder, init_checkpoint=start, output_dir=tmp_path, **flags)
    assert "holds another sentence encoder" in message


def read(tmp_path, content, name="a.csv", **settings):
    (tmp_path / name).write_text(content)
    return reading.read_table(str(tmp_path / name), run_embedder.Settings.of(settings))


def test_usual_forms_of_tables(tmp_path):
    data = read(tmp_path, "id;question1;question2;is_duplicate\n1;a;b;Yes\n2;a;c;no\n")
    assert (data.kind, data.rows, data.labels) == (reading.SCORES, [("a", "b"), ("a", "c")], [1, 0])
    data = read(tmp_path, '{"query": "q", "pos": ["a", "b"], "neg": ["c", "d"]}', "a.jsonl")
    assert (data.kind, data.rows) == (reading.PAIRS, [("q", "a", "c", "d"), ("q", "b", "c", "d")])
    data = read(tmp_path, "negative_1,anchor,positive,negative_2\nc,a,b,\n")
    assert data.rows == [("a", "b", "c")]
    data = read(tmp_path, "a\tb\t2,5\nc\td\t1\n", "a.tsv", text_columns="0,1", label_column="2")
    assert data.labels == [2.5, 1]
    assert read(tmp_path, "query,text,label\na,b,1\na,c,0\n").kind == reading.SCORES
    assert read(tmp_path, "question,answer,category\na,b,1\nc,d,2\n").kind == reading.PAIRS
    assert read(tmp_path, "text,label\na,x\nb,y\n", label_column="none").kind == reading.TEXTS


def test_a_column_that_may_hold_labels_is_not_passed_over_in_silence(tmp_path, capsys):
    assert read(tmp_path, "id,text_a,text_b,is_valid\n1,a,b,0\n").kind == reading.PAIRS
    assert "not read: 'is_valid'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("anchor,positive\na,b\nc,\n", "line 3: a text is empty"),
        ("text_a,text_b,label\na,b,1\nc,d,neutral\n", "line 3: the label of a pair is 'neutral'"),
        ("text_a,text_b,label\na,b,1\nc,d,\n", "line 3: the label is empty"),
        ("text,label\na,x\nb,x\n", "all rows have the same label"),
        ("text,label\na,Yes\nb,yes\n", "line 3: .* only in letter case"),
        ("premise,hypothesis,label\na,b,0\nc,d,1\ne,f,2\n", "do not rise with likeness"),
        ("left,right\na,b\n", "which columns hold the texts"),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_second_file_is_read_by_the_first_ones_names(tmp_path):
    first = read(tmp_path, "a,b\nq,d\n", text_columns="0,1", header=True)
    (tmp_path / "b.csv").write_text("b,a\nd,q\n")
    settings = run_embedder.Settings(text_columns="0,1", header=True)
    assert reading.read_table(str(tmp_path / "b.csv"), settings, first).rows == [("q", "d")]
