"""From a first score to a better model: losses, rates, splits, calibration and distillation."""

import collections
import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
from helpers import refusal, run
from scipy import optimize, special
from sklearn.metrics import f1_score
from training_helpers import assert_same_tensors, log_of, results_of, save_small_encoder, tensors

import export_model
import run_classifier
import run_inference
from bertlib.errors import UserError
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import Calibration
from bertlib.tasks.classification import distillation, own_data
from run_inference import Predictor

WORDS = ["door", "door", "door", "door", "door", "river", "river", "storm"]
ROWS = [{"id": f"={n}", "text": f"{n} {word}", "label": word} for n, word in enumerate(WORDS)]
TEXTS, CLASSES = [row["text"] for row in ROWS], np.unique(WORDS, return_inverse=True)[1]
NOISY = [*ROWS, {"id": "é", "text": "7 storm", "label": "door"}]
QUICK = {"train_batch_size": 8, "optimizer": "adamw", "learning_rate": 1e-2, "num_train_steps": 40}
QUICK |= {"recipe": "bert"}
ONE_STEP = QUICK | {"learning_rate": 0.0, "num_train_steps": 1}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_small_encoder(tmp_path_factory.mktemp("start"), layers=2)


@pytest.fixture(scope="module")
def trained(start, tmp_path_factory):
    out, settings = (
        tmp_path_factory.mktemp("trained"),
        {"eval_steps": 20, "best_metric": "eval_loss"},
    )
    settings |= {"calibrate": True, "keep_columns": "id,text"}
    run_classifier.fine_tune(start, out, ROWS, NOISY, NOISY, **QUICK | settings)
    return out


def table_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def probabilities(model, texts=TEXTS):
    return np.array([[*r["probabilities"].values()] for r in Predictor(model).classify(texts)])


def test_tables_keep_the_users_columns_as_text(trained):
    scores = np.loadtxt(trained / "test_results.tsv")
    best = np.unique(WORDS)[scores.argmax(1)].tolist()
    assert len(set(best)) > 1
    for name in "test_predictions.tsv", "eval_predictions.tsv":
        rows = table_of(trained / name)
        assert [row["id"] for row in rows] == [f"'={n}" for n in range(8)] + ["é"]
        assert [row["prediction"] for row in rows] == best
        np.testing.assert_allclose([float(r["confidence"]) for r in rows], scores.max(1), 1e-5)
    assert [row["correct"] for row in rows] == [
        str(int(label == row["label"])) for label, row in zip(best, NOISY, strict=True)
    ]


def test_the_best_metric_may_be_one_that_falls(trained, start, tmp_path):
    losses = {row["step"]: row["eval_loss"] for row in log_of(trained, "eval_log.jsonl")}
    assert results_of(trained)["global_step"] == min(losses, key=losses.get)
    with pytest.raises(UserError, match="Give one of eval_loss"):
        run_classifier.fine_tune(
            start, tmp_path, ROWS, ROWS, eval_steps=1, best_metric="x", **QUICK
        )


def test_the_temperature_reaches_every_use_once(trained, tmp_path):
    expected, step = (
        np.loadtxt(trained / "test_results.tsv")[:8],
        results_of(trained)["global_step"],
    )
    assert abs(np.log(results_of(trained)["temperature"])) > 0.05
    models = [trained, trained / f"model.ckpt-{step:.0f}"]
    for kind in "checkpoint", "huggingface":
        run(export_model, init_checkpoint=trained, format=kind, output_dir=tmp_path / kind)
        models.append(tmp_path / kind)
    for model in models:
        np.testing.assert_allclose(probabilities(model), expected, atol=1e-5)
    for number, model in enumerate(models[::2]):
        run_classifier.fine_tune(model, tmp_path / str(number), predict=ROWS)
        actual = np.loadtxt(tmp_path / str(number) / "test_results.tsv")
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_top_k_adds_the_best_classes(trained, capsys):
    run(run_inference, init_checkpoint=trained, text="7 storm", top_k=2)
    result = json.loads(capsys.readouterr().out)
    ranked = sorted(result["probabilities"].items(), key=lambda item: -item[1])
    assert len(ranked) == 3
    assert result["candidates"] == [{"label": a, "probability": b} for a, b in ranked[:2]]


def test_calibration_finds_the_least_loss_and_the_best_thresholds():
    random = np.random.RandomState(0)
    classes = random.randint(4, size=300)
    logits = (3 * (random.randn(300, 4) + np.eye(4)[classes])).astype(np.float32)
    best = optimize.minimize_scalar(
        lambda t: -special.log_softmax(logits / t, axis=1)[range(300), classes].mean(), (1, 5)
    )
    assert Calibration.fit("classification", classes, logits).temperature == pytest.approx(
        best.x, 1e-2
    )
    targets = np.eye(4, dtype=np.int8)[classes[:40]]
    fitted = Calibration.fit("multi_label", targets, logits[:40])
    scores = special.expit(logits[:40] / fitted.temperature)
    for true, own, threshold in zip(targets.T, scores.T, fitted.thresholds, strict=True):
        best = 0.5 + (threshold - 0.5) * (true.sum() + 10) / true.sum()
        assert f1_score(true, own > best) == max(f1_score(true, own >= cut) for cut in own)


def test_a_threshold_leaves_a_half_only_as_far_as_its_rows_support():
    random = np.random.RandomState(0)
    targets = np.zeros((800, 2), np.int8)
    targets[:3, 0] = targets[:300, 1] = 1
    logits = np.stack([random.randn(800) - 6, 2 * targets[:, 1] + 0.2 * random.randn(800) - 3], 1)
    fitted = Calibration.fit("multi_label", targets, logits)
    rare, common = fitted.thresholds
    given = special.expit(logits / fitted.temperature) > fitted.thresholds
    assert 0.38 < rare < 0.5 and not given[:, 0].any()
    assert common < 0.3 and f1_score(targets[:, 1], given[:, 1]) > 0.99


def test_a_row_is_scored_with_thresholds_that_were_fitted_without_it():
    random = np.random.RandomState(0)
    targets, scores = random.rand(200, 30) < 0.3, random.rand(200, 30)
    thresholds = metrics.cross_fitted_thresholds(targets, scores)
    targets[::5] = ~targets[::5]
    changed = metrics.cross_fitted_thresholds(targets, scores) != thresholds
    assert not changed[::5].any() and changed[1::5].any()


def test_the_unit_and_offset_of_scores_do_not_matter(start, tmp_path):
    def scored(name, unit, offset):
        labels = CLASSES * unit + offset
        rows = [{"text": t, "label": float(x)} for t, x in zip(TEXTS, labels, strict=True)]
        settings = QUICK | {"problem_type": "regression", "learning_rate": 3e-3}
        results = run_classifier.fine_tune(start, tmp_path / name, rows, rows, rows, **settings)
        return results, np.loadtxt(tmp_path / name / "test_results.tsv"), rows

    plain, expected, _ = scored("plain", 1, 0)
    large, actual, rows = scored("large", 50, 1000)
    assert plain["eval_pearson"] > 0.8
    assert large["eval_loss"] == pytest.approx(2500 * plain["eval_loss"], rel=0.01)
    np.testing.assert_allclose(actual, 1000 + 50 * expected, atol=0.1)

    run(
        export_model,
        init_checkpoint=tmp_path / "large",
        format="huggingface",
        output_dir=tmp_path / "hf",
    )
    for model in tmp_path / "large", tmp_path / "hf":
        served = [result["score"] for result in Predictor(model).classify(TEXTS)]
        np.testing.assert_allclose(served, actual, 1e-5)
    for init_checkpoint, folder in (None, "large"), (tmp_path / "large", "elsewhere"):
        run_classifier.fine_tune(init_checkpoint, tmp_path / folder, predict=rows)
        np.testing.assert_allclose(np.loadtxt(tmp_path / folder / "test_results.tsv"), actual, 1e-5)

    # The export's head gives about 1000. Scores of another unit start from what it has learned.
    rows = [{"text": t, "label": 3 - 0.01 * x} for t, x in zip(TEXTS, expected, strict=True)]
    settings = ONE_STEP | {"problem_type": "regression"}
    run_classifier.fine_tune(tmp_path / "hf", tmp_path / "more", rows, predict=rows, **settings)
    again = np.loadtxt(tmp_path / "more" / "test_results.tsv")
    np.testing.assert_allclose(again, 3 - 0.01 * expected, atol=1e-4)


def test_thresholds_reach_the_predictor_and_the_export(start, tmp_path):
    labels, out = np.array([*"abcdef"]), tmp_path / "out"
    targets = np.random.RandomState(0).rand(60, 6) < 0.4
    texts = [f"{n} {WORDS[n % 8]}" for n in range(60)]
    rows = [
        {"text": t, "label": labels[own].tolist()} for t, own in zip(texts, targets, strict=True)
    ]
    settings = {"problem_type": "multi_label", "calibrate": True, "num_train_steps": 4}
    run_classifier.fine_tune(start, out, rows, rows, rows, **QUICK | settings)
    thresholds = json.loads((out / "bert_record.json").read_text())["thresholds"]
    scores = np.loadtxt(out / "test_results.tsv")
    assert ((scores > thresholds) != (scores > 0.5)).any()

    # Now and later, the dev rows are not scored with the thresholds that were fitted to them.
    held_out = scores > metrics.cross_fitted_thresholds(targets, scores)
    honest = f1_score(targets, held_out, average="micro")
    assert honest != pytest.approx(f1_score(targets, scores > thresholds, average="micro"))
    assert results_of(out)["eval_f1"] == pytest.approx(honest)
    assert run_classifier.fine_tune(None, out, eval=rows)["eval_f1"] == pytest.approx(honest)
    run_classifier.fine_tune(None, out, eval=rows, teacher=out)
    for model in table_of(out / "distillation.tsv"):
        assert float(model["eval_f1"]) == pytest.approx(honest, abs=1e-4)

    expected = [labels[row].tolist() for row in scores > thresholds]
    written = [row["prediction"] for row in table_of(out / "test_predictions.tsv")]
    assert written == list(map(",".join, expected))
    run(export_model, init_checkpoint=out, format="onnx", output_dir=tmp_path / "onnx")
    for model in out, tmp_path / "onnx":
        assert [result["labels"] for result in Predictor(model).classify(texts)] == expected
    outputs = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx").get_outputs()
    assert "labels" in [output.name for output in outputs]


def test_weights_smoothing_and_a_teacher_make_the_stated_loss(
    trained, start, tmp_path, monkeypatch
):
    monkeypatch.setattr(run_classifier, "_HEAD_DROPOUT", 0.0)
    monkeypatch.setattr(run_classifier, "_HEAD_INITIALIZER_RANGE", 1.0)
    (more := tmp_path / "more.txt").write_text("a river\nthe storm\n")
    settings = {"class_weights": "balanced", "label_smoothing": 0.3, "train_batch_size": 10}
    settings |= {"teacher": trained, "unlabelled_file": more, "teacher_weight": 0.25}
    run_classifier.fine_tune(start, out := tmp_path / "out", ROWS, **ONE_STEP | settings)
    texts = [*TEXTS, "a river", "the storm"]
    own, taught = (np.log(probabilities(model, texts)) for model in (out, trained))
    weights = 8 / (3 * np.bincount(CLASSES))[CLASSES]
    true = -weights * ((0.7 * np.eye(3)[CLASSES] + 0.1) * own[:8]).sum(1)
    soft = -4 * (special.softmax(taught / 2, 1) * special.log_softmax(own / 2, 1)).sum(1)
    expected = (0.75 * true.sum() + 0.25 * soft[:8].sum() + soft[8:].sum()) / 10
    assert log_of(out)[0]["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("problem_type", "labels", "expected"),
    [
        ("classification", WORDS, np.log([6 / 11, 3 / 11, 2 / 11])),
        ("multi_label", ["a,b", *"aaaaaab"], np.log([8 / 2, 3 / 7])),
        ("regression", [1.5] * 4 + [4.5] * 4, [3.0]),
    ],
)
def test_a_new_head_may_start_at_the_frequencies(start, tmp_path, problem_type, labels, expected):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)]
    is_asked = None if problem_type == "multi_label" else True  # where it is the default
    settings = ONE_STEP | {"frequency_bias": is_asked, "problem_type": problem_type}
    run_classifier.fine_tune(start, tmp_path, rows, **settings)
    head = run_classifier.BertClassifier.from_pretrained(tmp_path).head
    np.testing.assert_allclose(head.output_bias.numpy(), expected, 1e-6)


def test_frequencies_leave_a_trained_head_and_exclude_class_weights(trained, tmp_path):
    settings = ONE_STEP | {"frequency_bias": True}
    run_classifier.fine_tune(trained, tmp_path / "with", ROWS, **settings)
    run_classifier.fine_tune(trained, tmp_path / "without", ROWS, **ONE_STEP)
    assert_same_tensors(tmp_path / "with", tmp_path / "without")
    with pytest.raises(UserError, match="Drop it or --frequency_bias"):
        run_classifier.fine_tune(trained, tmp_path, ROWS, class_weights="balanced", **settings)


def test_a_student_of_few_layers_resumes_without_running_its_teacher(
    trained, start, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    settings = QUICK | {"teacher": trained, "keep_layers": 1, "save_checkpoints_steps": 30}
    results = run_classifier.fine_tune(start, out, ROWS, NOISY, **settings)
    teacher, student = table_of(out / "distillation.tsv")
    assert float(student["eval_accuracy"]) == pytest.approx(results["eval_accuracy"], abs=1e-4)
    assert teacher["eval_accuracy"] == f"{results_of(trained)['eval_accuracy']:.4f}"
    assert float(student["million_parameters"]) < float(teacher["million_parameters"])
    assert not [name for name in tensors(out) if "layer_1" in name]

    for path in out.glob("model.ckpt-40.*"):
        path.rename(tmp_path / path.name)
    monkeypatch.setattr(distillation, "_logits", None)
    monkeypatch.setattr(distillation.Teacher, "compare", lambda *_: None)
    run_classifier.fine_tune(start, out, ROWS, **settings)
    assert_same_tensors(out / "model.ckpt-40", tmp_path / "model.ckpt-40")

    (tmp_path / "more.txt").write_text("a door\n")
    other = shutil.copytree(trained, tmp_path / "other")
    (other / "vocab.txt").write_text((trained / "vocab.txt").read_text().replace("pear", "peach"))
    for change in {"teacher": other}, {"unlabelled_file": tmp_path / "more.txt"}:
        with pytest.raises(UserError, match="student of another teacher, or of other unlabelled"):
            run_classifier.fine_tune(
                start, out, ROWS, **settings | change | {"num_train_steps": 50}
            )


def test_a_teacher_with_other_labels_is_refused(trained, start, tmp_path):
    rows = [row | {"label": row["label"][:2]} for row in ROWS]
    with pytest.raises(UserError, match="has the labels 'door', 'river', 'storm', but the data"):
        run_classifier.fine_tune(start, tmp_path, rows, teacher=trained, **QUICK)
    with pytest.raises(UserError, match="no finished classifier"):
        run_classifier.fine_tune(start, tmp_path, ROWS, teacher=start, **QUICK)
    numbers = {"door": "1", "river": "0", "storm": "2"}  # the teacher has door first
    rows = [row | {"label": numbers[row["label"]]} for row in ROWS * 10]
    with pytest.raises(UserError, match="another order .* rows of '0' for"):
        run_classifier.fine_tune(start, tmp_path, rows, teacher=trained, **QUICK)


def test_a_teacher_that_cannot_read_the_text_is_refused(trained, start, tmp_path):
    vocab = shutil.copytree(trained, tmp_path / "teacher") / "vocab.txt"
    tokens = enumerate(vocab.read_text("utf-8").splitlines())
    lines = (token if token.startswith("[") else f"unused{number}" for number, token in tokens)
    vocab.write_text("\n".join(lines) + "\n", "utf-8")
    with pytest.raises(UserError, match="--teacher=.*cannot read"):
        run_classifier.fine_tune(start, tmp_path / "out", ROWS, teacher=vocab.parent, **QUICK)


def test_each_layer_has_its_share_of_the_rate(start, tmp_path):
    settings = {"num_train_steps": 1, "layerwise_lr_decay": 0.5, "weight_decay": 0.0}
    run_classifier.fine_tune(start, tmp_path, ROWS, **QUICK | settings)
    before, after = tensors(start / "bert_model.ckpt"), tensors(tmp_path)
    shares = {"pooler": 1, "encoder/layer_1": 0.5, "encoder/layer_0": 0.25, "embeddings": 0.125}
    for scope, share in shares.items():  # Adam's first step has the size of the rate
        steps = [
            np.abs(after[n] - before[n]).max() for n in before if n.startswith(f"bert/{scope}")
        ]
        assert max(steps) == pytest.approx(1e-2 * share, rel=0.01)
    name = "bert/embeddings/word_embeddings"
    assert (after[name][-1] == before[name][-1]).all()  # only decay would move an unused word


def test_a_stratified_split_has_every_class_and_an_earlier_split_stays(tmp_path):
    sizes = {"a": 50, "b": 20, "c": 2, "d": 1}
    lines = [f"text {n} {label},{label}\n" for label, size in sizes.items() for n in range(size)]
    (path := tmp_path / "rows.csv").write_text("text,label\n" + "".join(lines))

    def data(stored=None, **settings):
        given = own_data.TableSettings(train_file=str(path), eval_fraction=0.1, **settings)
        return own_data.OwnData(given, stored, 1)

    plain, stratified = data(), data(stratify=True)
    assert collections.Counter(r.label for r in stratified.rows("dev")) == {"a": 5, "b": 2, "c": 1}
    assert len({*stratified.rows("train"), *stratified.rows("dev")}) == 73
    assert list(data(stratified.record()).rows("dev")) == list(stratified.rows("dev"))
    assert list(data(plain.record(), stratify=True).rows("dev")) == list(plain.rows("dev"))


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"unlabelled_file": "x"}, "Give --teacher too"),
        ({"stratify": True}, "Give --eval_fraction too"),
        ({"keep_layers": 3}, "has only 2"),
        ({"keep_columns": "nobody"}, "has no column 'nobody'"),
        ({"best_metric": "loss", "recipe": "bert"}, "Give --eval_steps too"),
        ({"calibrate": True}, "Give --eval_file"),
        ({"few_shot": True, "long_texts": "windows"}, "--few_shot has a loss of its own"),
    ],
)
def test_flags_that_cannot_be_followed(start, tmp_path, capsys, flags, message):
    (path := tmp_path / "rows.csv").write_text("text,label\nthe door,a\nthe map,b\n")
    given = {"init_checkpoint": start, "train_file": path, "output_dir": tmp_path / "out"}
    assert message in refusal(capsys, run_classifier, "--do_train", **given | flags)
