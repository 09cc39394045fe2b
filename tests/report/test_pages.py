"""report.html in a real browser, on a desktop and on a phone. Most outcomes are made up."""

import csv
import functools
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import MICRO
from training_helpers import results_of

import modeling
import run_classifier
import run_tagger
import tokenization
from bertlib.data.labelled_text import Row
from bertlib.data.questions import Question
from bertlib.evaluation import metrics
from bertlib.evaluation.metrics import CLASSIFICATION, MULTI_LABEL, REGRESSION
from bertlib.report import dev_report, error_lists, markup, tagger_report
from bertlib.tasks.classification.examples import Examples
from bertlib.tasks.classification.long_texts import EncodedTexts
from bertlib.tasks.classification.outcome import Outcome, write_evaluation
from bertlib.tasks.multiple_choice import examples as choice_examples
from bertlib.tasks.multiple_choice.outcome import ChoiceOutcome

HOSTILE = "</td><script>alert(1)</script><img src=x onerror=alert(2)> $script"
INTENTS = [f"<b>balance_not_updated_after_cheque_or_cash_deposit_{n:02}" for n in range(77)]
ERRORS = ":is(#suspects, #errors)"


@functools.cache
def tokenizer():
    return tokenization.FullTokenizer(str(MICRO / "vocab.txt"))


def write_report(folder, problem_type, labels, targets, logits, texts=None):
    """Writes a classifier's files. By default a row's text is "row" and its number."""
    texts = texts or [(f"row {number}", None) for number in range(len(targets))]
    rows = [
        Row(*pair, target, f"data/dev.csv, line {number + 2}")
        for number, (pair, target) in enumerate(zip(texts, targets, strict=True))
    ]
    keys = metrics.KEYS[problem_type]
    source = SimpleNamespace(labels=tuple(labels), problem_type=problem_type, metrics=keys)
    examples = Examples(rows, source, lambda pairs: EncodedTexts(pairs, tokenizer(), 16))
    outcome = Outcome.of_logits(examples, np.array(logits, np.float32))
    write_evaluation(str(folder), "", outcome)
    dev_report.write_classifier(str(folder / "report.html"), str(folder), outcome)
    return folder


def write_logs(folder, training, dev):
    for name, losses in ("train_log.jsonl", training), ("eval_log.jsonl", dev):
        lines = [{"step": at, "loss": own, "learning_rate": 1} for at, own in enumerate(losses)]
        (folder / name).write_text("\n".join(map(json.dumps, lines)))


def save_untrained(folder, head, labels):
    head(modeling.BertConfig(198, 16, 2, 2, 24), labels=labels).save_pretrained(folder, tokenizer())
    return folder


def table_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def cells(page, section):
    """What can be read in each row of a section, with single spaces."""
    read = """rows => rows
        .filter(row => row.checkVisibility())
        .map(row => [...row.cells].map(own => own.innerText))"""
    texts = page.locator(f"{section} tbody tr").evaluate_all(read)
    return [[" ".join(text.split()) for text in row] for row in texts]


def row_numbers(page, section):
    return sorted(int(row[0].split()[1]) for row in cells(page, section))


def assert_fits(page):
    """Nothing lies beyond the right edge, and no cell's content runs into the next."""
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
    crowded = (
        "all => all.filter(own => own.scrollWidth > own.clientWidth).map(own => own.innerText)"
    )
    assert page.locator("td, th, .columns").evaluate_all(crowded) == []


@pytest.fixture(params=[1280, 390])
def visit(page, request):
    """Opens a folder's report, which must load nothing else and fit the screen."""
    page.set_viewport_size({"width": request.param, "height": 800})
    requests = []
    page.on("request", lambda own: requests.append(own.url))

    def open_report(folder):
        requests.clear()
        page.goto((folder / "report.html").as_uri())
        assert requests == [page.url]
        assert_fits(page)
        return page

    return open_report


@pytest.fixture(scope="module")
def planted():
    return np.sort(np.random.RandomState(1).choice(np.arange(80, 3080), 100, replace=False))


@pytest.fixture(scope="module")
def intents(tmp_path_factory, planted):
    """77 classes of 40 rows. 18 of class 0 are taken for class 1, and 100 labels are wrong."""
    generator = np.random.RandomState(0)
    classes = np.arange(3080) // 40
    logits = generator.randn(3080, 77) * 2
    logits[np.arange(3080), classes] += 9
    logits[:18, 1] = logits[:18].max(axis=1) + 0.3
    classes[planted] = 2 + (classes[planted] - 2 + generator.randint(1, 75, 100)) % 75
    labels = [INTENTS[at] for at in classes]
    return write_report(tmp_path_factory.mktemp("intents"), CLASSIFICATION, INTENTS, labels, logits)


def test_any_threshold_gives_what_the_table_of_predictions_gives(visit, intents):
    page = visit(intents)
    rows = table_of(intents / "eval_predictions.tsv")

    def expected(threshold):
        kept = [int(row["correct"]) for row in rows if float(row["confidence"]) > threshold]
        return [f"{len(kept):,}", f"{len(kept) / 3080:.1%}", f"{np.mean(kept):.3f}"]

    def said():
        pattern = r"(\S+) of 3,080 remain \((.*)\). Their accuracy is (\S+),"
        return list(re.search(pattern, page.inner_text("#remaining")).groups())

    assert said() == expected(0.5)
    assert ["0.9", *expected(0.9)] in cells(page, "#thresholds")
    page.press("#slider", "ArrowRight")
    assert said() == expected(0.51)
    page.fill("#threshold", "0.99951")
    assert said() == expected(0.99951)
    page.fill("#threshold", "1")
    assert page.inner_text("#remaining") == "Above 1, nothing remains."
    page.fill("#threshold", "80")
    assert page.inner_text("#remaining") == "Give a threshold from 0 to 1."


def test_a_class_or_a_pair_shows_its_own_scores_and_all_its_errors(visit, intents):
    page = visit(intents)
    rows = table_of(intents / "eval_predictions.tsv")
    wrong = [row for row in rows if row["correct"] == "0"]
    weakest = min(table_of(intents / "eval_classes.tsv"), key=lambda row: float(row["f1"]))
    page.locator("#classes tbody a").first.press("Enter")
    [[name, *scores, count, _, _, _]] = cells(page, "#chosen")
    assert (name, count) == (weakest["label"], weakest["examples"])
    wanted = [float(weakest[key]) for key in ("f1", "precision", "recall")]
    assert list(map(float, scores)) == pytest.approx(wanted, abs=0.00055)
    own = [int(row["row"]) for row in wrong if name in (row["actual"], row["prediction"])]
    assert row_numbers(page, ERRORS) == own
    assert f"{len(own)} errors" in page.inner_text("#chosen")
    assert 0 <= page.locator("#chosen").bounding_box()["y"] < 100
    assert_fits(page)

    page.click("#clear")
    assert cells(page, "#confusions")[0] == [INTENTS[0], INTENTS[1], "18"]
    page.locator("#confusions td").first.click()
    assert row_numbers(page, ERRORS) == list(range(18))
    assert page.inner_text("#errors .count") == "Showing 18 of 18."

    page.select_option("#filter", label="all classes")
    assert re.fullmatch(r"Showing 20 of \d+\.", page.inner_text("#errors .count"))
    page.click("#suspects button")
    page.click("#errors button")
    assert row_numbers(page, ERRORS) == [int(row["row"]) for row in wrong]


def test_wrong_labels_are_listed_apart_from_the_models_errors(visit, intents, planted):
    page = visit(intents)
    page.click("#suspects button")
    suspects = set(row_numbers(page, "#suspects"))
    assert page.inner_text("#suspects .count") == f"Showing {len(suspects)} of {len(suspects)}."
    assert len(suspects & set(planted)) >= 85
    assert len(suspects - set(planted)) <= 20
    assert not suspects & set(range(18))


def test_errors_keep_their_headings_and_print_has_all_classes(visit, intents):
    page = visit(intents)
    page.locator("#errors tbody tr").nth(8).evaluate("row => row.scrollIntoView()")
    for heading in page.locator("#errors th").all():
        box = heading.bounding_box()
        on_top = page.evaluate(
            "box => document.elementFromPoint(box.x + 2, box.y + 2).innerText", box
        )
        assert on_top == heading.inner_text()
    assert page.locator("#errors td").first.bounding_box()["width"] > 300

    assert page.inner_text("#classes .count") == "Showing 12 of 77."
    page.emulate_media(media="print")
    assert sorted(row[0] for row in cells(page, "#classes")) == INTENTS
    assert page.locator("#classes .count").is_hidden()
    assert_fits(page)
    page.set_viewport_size({"width": 718, "height": 1000})  # A4 within its margins
    assert_fits(page)


def test_several_labels_have_one_confidence_and_their_own_errors(visit, tmp_path):
    targets = [("sure", "lost"), ("sure",), ("sure", "lost"), (), ("added",)]
    logits = [[5, -3.15, 0.064], [5, -5, 2], [5, 5, -5], [-5, -5, -5], [-5, -5, 5]]
    page = visit(write_report(tmp_path, MULTI_LABEL, ["sure", "lost", "added"], targets, logits))
    confidence = float(table_of(tmp_path / "eval_predictions.tsv")[0]["confidence"])
    assert f"{confidence:.3f}" == "0.516"
    first = ["row 0 dev.csv, line 2", "missed lost sure", "extra added sure", "0.516"]
    assert first in cells(page, ERRORS)
    assert cells(page, "#confusions") == [["lost", "added", "1"]]

    page.select_option("#filter", label="sure")
    assert cells(page, "#chosen")[0][:2] == ["sure", "1.000"]
    assert cells(page, ERRORS) == [] and "No errors." in page.inner_text("#chosen")
    page.select_option("#filter", label="added")
    assert cells(page, "#chosen")[0][4:7] == ["1", "0", "2"]  # rows, missed and extra
    assert row_numbers(page, ERRORS) == [0, 1]


def test_a_regression_shows_a_constant_for_what_it_is_and_large_losses_whole(visit, tmp_path):
    prices = np.arange(101) * 1000.0
    write_logs(tmp_path, training=[1.5, 8.25, 0.5, None], dev=[9.73e4, 5e4, 1234])
    predicted = 50_000 + prices[:, None] / 1000
    page = visit(write_report(tmp_path, REGRESSION, (), prices.tolist(), predicted))
    assert cells(page, "#scores")[0][1] == "1.000"  # by correlation, it is perfect
    assert "error is not clearly below the baseline's" in page.inner_text("#scores")
    said = page.inner_text("#values")
    assert f"off by {np.abs(predicted[:, 0] - prices).mean():,.0f} on average" in said
    assert "Always answering 50,000 is off by 25,248." in said
    assert "almost a constant" in said
    assert page.locator("#values .dots circle").count() == 101
    assert cells(page, "#errors")[0] == ["row 0 dev.csv, line 2", "0", "50,000", "50,000"]

    assert "from 1.50 to 0.500, with a peak of 8.25" in page.inner_text("#causes")
    assert "not finite is at step 3." in page.inner_text("#causes")
    assert "97,300" in page.locator("#causes svg text").all_text_contents()
    clipped = """texts => texts.filter(text => {
        const [own, chart] = [text, text.closest("svg")].map(one => one.getBoundingClientRect());
        return own.left < chart.left || own.right > chart.right;
    }).map(text => text.textContent)"""
    assert page.locator("svg text").evaluate_all(clipped) == []


def test_both_texts_of_a_pair_are_shown_shortened_and_as_text(visit, tmp_path):
    first = "word " * 135 + "final"
    texts = [(first, HOSTILE), ("שלום עולם!", "x" * 900), ("right", "")]
    labels = ["n" * 300, HOSTILE]
    logits = [[0, 0.9], [0, 0.1], [1, 0]]
    page = visit(write_report(tmp_path, CLASSIFICATION, labels, [labels[0]] * 3, logits, texts))
    text, _, predicted, _ = cells(page, ERRORS)[0]
    assert text == f"{first[:299]}… 381 more characters {HOSTILE} dev.csv, line 2"
    assert predicted == HOSTILE
    page.locator("summary").first.click()
    assert cells(page, ERRORS)[0][0].count("word") == 135
    assert page.get_by_text("שלום").evaluate("text => getComputedStyle(text).direction") == "rtl"
    assert "not clearly better than the baseline" in page.inner_text("#scores")
    page.locator("#confusions a").click()
    assert HOSTILE in page.inner_text("#chosen")
    assert_fits(page)


def test_a_list_without_room_gives_true_counts_and_rows_of_every_class(page, tmp_path, monkeypatch):
    monkeypatch.setattr(error_lists, "_FAILURE_BYTES", 30_000)
    labels = [f"class {number}" for number in range(50)]
    classes = np.arange(1000) // 20
    logits = np.eye(50)[classes ^ 1] * np.linspace(2, 1, 1000)[:, None]
    write_report(tmp_path, CLASSIFICATION, labels, [labels[at] for at in classes], logits)
    page.goto((tmp_path / "report.html").as_uri())
    held = page.locator("#errors tbody tr").count()
    assert 100 < held < 200
    assert page.inner_text("#errors .count") == (
        f"Showing 20 of 1,000. The page has room for {held} of them. "
        "eval_predictions.tsv has every row."
    )
    page.select_option("#filter", label="class 49")
    shown = len(cells(page, "#errors"))
    assert shown >= 2
    assert f"Showing {shown} of 40. The page has room for {shown} " in page.inner_text("#errors")


@pytest.mark.parametrize("visit", [390], indirect=True)
def test_multiple_choice(visit, tmp_path):
    choices = ("a cat", "b " * 400, HOSTILE)
    questions = [Question(f"row {at}", choices[: 2 + at % 2], "dev.csv", 0) for at in range(100)]
    examples = choice_examples.Examples(questions, tokenizer(), 16)
    logits = np.where(examples.exists, 0, -1e9).astype(np.float32)
    logits[np.arange(100), examples.targets] = [-9, -0.1, -0.2, *np.linspace(0.2, 9, 97)]
    outcome = ChoiceOutcome(examples, logits)
    dev_report.write_choices(str(tmp_path / "report.html"), str(tmp_path), outcome)
    page = visit(tmp_path)
    [[_, accuracy, _, _, chance]] = cells(page, "#scores")
    assert (accuracy, chance) == ("0.970", f"{outcome.results()['chance_accuracy']:.3f}")
    assert (row_numbers(page, "#suspects"), row_numbers(page, "#errors")) == ([0], [1, 2])
    assert cells(page, "#suspects")[0][2].endswith("b… 800 characters in all")
    # Of three choices, one that leads by less than log(2) has under 0.5: rows 1, 3, 5 and 7.
    assert "Above 0.5, 96 of 100 remain" in page.inner_text("#remaining")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    "problem_type, labels, targets, logits",
    [
        (CLASSIFICATION, "a", "a", [[1]]),
        (CLASSIFICATION, "abc", "aa", [[900, 0, 0], [-900, 900, 0]]),
        (MULTI_LABEL, "ab", [(), ()], [[-900, -1], [900, -1]]),
        (REGRESSION, (), [2.0], [[2]]),
        (REGRESSION, (), [1e-20, 3e30], [[2], [np.nan]]),
    ],
)
def test_the_smallest_and_most_extreme_outcomes(tmp_path, problem_type, labels, targets, logits):
    write_report(tmp_path, problem_type, labels, targets, logits)
    assert f"On {len(targets)} row" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("visit", [390], indirect=True)
def test_a_perfect_model_from_the_hub_with_a_class_that_no_row_has(visit, tmp_path):
    folder = tmp_path / "models--us--bert" / "snapshots" / "d1a3e8f"
    folder.mkdir(parents=True)
    page = visit(write_report(folder, CLASSIFICATION, "012", "221", np.eye(3)[[2, 2, 1]]))
    assert page.title() == "Evaluation of us/bert"
    assert "commonest answer, 2. It scores 0.667." in page.inner_text("#scores")
    assert cells(page, "#classes")[-1] == ["0", "–", "–", "–", "0", "0", "0", ""]
    assert page.locator(f"{ERRORS} p").all_inner_texts() == ["It agrees with every label."]
    page.select_option("#filter", label="2")
    assert "No errors." in page.inner_text("#chosen")


@pytest.mark.parametrize(
    "problem_type, targets, answer",
    [
        (CLASSIFICATION, [2, 0, 2], 2),
        (REGRESSION, [1, 2, 90], 2),
        (MULTI_LABEL, [[0, 1], [0, 0], [0, 0]], [False, True]),
        (MULTI_LABEL, [[1, 1, 0], [1, 1, 0], [0, 1, 1]], [True, True, False]),
    ],
)
def test_the_baselines_answer(problem_type, targets, answer):
    assert metrics.best_constant(problem_type, np.array(targets)).tolist() == answer


def write_tags(folder, actual, predicted, probabilities):
    """Each sentence is "row", its number, and "Ann Lee"."""
    sentences = [
        SimpleNamespace(words=["row", str(at), "Ann", "Lee"], tags=tags, place=lambda _: "dev")
        for at, tags in enumerate(actual)
    ]
    file = SimpleNamespace(sentences=sentences)
    labels = ["O", "B-who", "I-who", "B-firm", "I-firm"]
    path = str(folder / "report.html")
    tagger_report.write(path, str(folder), file, predicted, np.repeat(probabilities, 4), labels)
    return folder


@pytest.mark.parametrize("visit", [390], indirect=True)
def test_a_taggers_errors_are_entities(visit, tmp_path):
    none = ["O"] * 4
    who = ["O", "O", "B-who", "I-who"]
    firm = ["O", "O", "B-firm", "I-firm"]
    short = ["O", "O", "B-who", "O"]
    actual = [none, who, who, firm, firm, *[who] * 45]
    predicted = [who, none, short, who, firm, *[who] * 45]
    probabilities = [0.9999, 0.9999, 0.4, 0.6, *np.linspace(0.7, 0.9999, 46)]
    page = visit(write_tags(tmp_path, actual, predicted, probabilities))
    assert cells(page, "#suspects") == [
        ["row 0 Ann Lee dev", "no entity", "spurious who Ann Lee", "1.000"]
    ]
    assert [row[1:3] for row in cells(page, "#errors")] == [
        ["missed who Ann Lee", "no entity"],
        ["missed firm Ann Lee", "spurious who Ann Lee"],
        ["missed who Ann Lee", "spurious who Ann"],
    ]
    assert page.inner_text("#remaining").startswith(
        "Above 0.5, 48 of 49 remain (98.0%). Their precision is 0.958, with 2 wrong. "
        "Recall is 0.939."
    )
    page.locator("#confusions a").click()
    assert row_numbers(page, ERRORS) == [3]

    visit(write_tags(tmp_path, [none], [none], [0.9]))
    assert "predicts no entities" in page.inner_text("#thresholds")


def test_the_classifier_writes_the_figures_of_its_results(page, tmp_path):
    rows = [{"text": f"{n} {HOSTILE}", "label": INTENTS[n % 3]} for n in range(32)]
    start = save_untrained(tmp_path / "start", run_classifier.BertClassifier, INTENTS[:3])
    write_logs(start, training=[3, 2, 1], dev=[3, 2.5])
    out = tmp_path / "out"
    run_classifier.fine_tune(start, out, eval=rows)
    page.goto((out / "report.html").as_uri())
    results = results_of(out)
    wanted = [f"{results[key]:z.3f}" for key in metrics.KEYS[CLASSIFICATION]]
    assert [row[1] for row in cells(page, "#scores")] == wanted
    assert sum(int(row[1]) for row in cells(page, "#length")) == 32
    assert page.locator("#causes polyline").count() == 2


def test_the_tagger_writes_the_figures_of_its_results(page, tmp_path, monkeypatch):
    (path := tmp_path / "dev.conll").write_text("<i> O\nbaker B-who\nboat O\n\ndoor B-thing\n")
    start = save_untrained(tmp_path / "start", run_tagger.BertTagger, ["O", "B-thing", "B-who"])
    out = tmp_path / "out"
    probabilities = np.array([0.9, 0.8, 0.7, 0.6])
    tagging = run_tagger.word_windows.Tagging(np.array([0, 0, 1, 1]), probabilities, np.ones(4))
    monkeypatch.setattr(run_tagger.word_windows, "tag_words", lambda *_: tagging)
    run_tagger.fine_tune(start, out, eval=path)
    page.goto((out / "report.html").as_uri())
    results = results_of(out)
    wanted = [f"{results[f'eval_{key}']:.3f}" for key in ("f1", "precision", "recall", "accuracy")]
    assert [row[1] for row in cells(page, "#scores")] == wanted
    assert cells(page, "#errors") == [
        ["<i> baker boat dev.conll, line 2", "missed who baker", "no entity", "0.800"],
        ["<i> baker boat dev.conll, line 3", "no entity", "spurious thing boat", "0.700"],
    ]
    assert page.locator("#errors td:first-child mark").all_inner_texts() == ["baker", "boat"]


@pytest.mark.parametrize(
    "value, scale, text",
    [
        (9.73e4, None, "97,300"),
        (0.000123456, None, "0.000123"),
        (2019.437, 0.5, "2,019.437"),
        (-1e-9, 1, "0.00"),
        (0, None, "0.00"),
        (9.73e30, None, "9.73e+30"),
        (9.73e-12, None, "9.73e-12"),
        (np.nan, None, "nan"),
    ],
)
def test_numbers_of_any_size(value, scale, text):
    assert markup.amount(value, scale) == text


def test_intervals_are_those_of_a_share():
    is_right = np.arange(400) < 320
    low, high = metrics.intervals(lambda rows: {"share": is_right[rows].mean()}, 400)["share"]
    assert (low, high) == pytest.approx((0.8 - 1.96 * 0.02, 0.8 + 1.96 * 0.02), abs=0.006)


def test_an_interval_holds_the_macro_f1_of_many_small_classes():
    actual = np.arange(2000) // 2
    generator = np.random.RandomState(0)
    predicted = np.where(generator.rand(2000) < 0.7, actual, generator.randint(1000, size=2000))

    def figures(rows):
        return metrics.evaluate(CLASSIFICATION, range(1000), actual[rows], predicted[rows])

    low, high = metrics.intervals(figures, 2000)["eval_macro_f1"]
    assert low < figures(np.arange(2000))["eval_macro_f1"] < high
