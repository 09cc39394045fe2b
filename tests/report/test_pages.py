"""The reports, in a real browser."""

import numpy as np
import pytest
from training_helpers import results_of, save_small_encoder

import run_classifier
import run_tagger
from bertlib.evaluation import metrics

HOSTILE = "</td><script>alert(1)</script><img src=x onerror=alert(2)> $script"


def cells(page, section):
    rows = page.locator(f"#{section} tbody tr:visible")
    return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")


def open_alone(page, path):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert requests == [path.as_uri()]


def test_intervals_are_those_of_a_share():
    is_right = np.arange(400) < 320
    low, high = metrics.intervals(lambda rows: {"share": is_right[rows].mean()}, 400)["share"]
    assert (low, high) == pytest.approx((0.8 - 1.96 * 0.02, 0.8 + 1.96 * 0.02), abs=0.006)


def test_a_report_of_77_classes(page, tmp_path):
    labels = [f"<b>balance_not_updated_after_cheque_or_cash_deposit_{n:02}" for n in range(77)]
    rows = [{"text": f"{n} {HOSTILE}", "label": labels[n % 77]} for n in range(154)]
    start, out = save_small_encoder(tmp_path / "start"), tmp_path / "out"
    run_classifier.fine_tune(start, out, rows, rows, num_train_steps=2, eval_steps=1)
    open_alone(page, out / "report.html")
    name, *figures = cells(page, "scores")[0]
    assert (name, figures[0]) == ("accuracy", f"{results_of(out)['eval_accuracy']:.3f}")
    assert sorted(row[0] for row in cells(page, "classes")) == labels
    assert sum(int(row[1]) for row in cells(page, "length")) == 154
    errors = cells(page, "errors")
    assert len(errors) == 30 and all(row[0].endswith(HOSTILE) for row in errors)
    assert page.locator("#training polyline, #calibration polyline").count() == 4
    for width in 1280, 420:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.set_viewport_size({"width": 1000, "height": 800})  # long labels leave room for the rest
    assert page.locator("#classes .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.locator("#errors td").first.bounding_box()["width"] > 200

    rare = next(label for label in labels if not any(label in row for row in errors))
    page.select_option("#filter", label=rare)
    assert [row[0] for row in cells(page, "classes")] == [rare]
    for section in "errors", "confusions":
        assert (own := cells(page, section)) and all(rare in row for row in own)


def test_the_taggers_report_marks_entities_in_their_sentences(page, tmp_path, monkeypatch):
    (path := tmp_path / "dev.conll").write_text("<i> O\nbaker B-who\nboat O\n\ndoor B-thing\n")
    start, out = save_small_encoder(tmp_path / "start"), tmp_path / "out"
    tagging = run_tagger.word_windows.Tagging(np.array([0, 0, 1, 1]), np.ones(4), np.ones(4))
    monkeypatch.setattr(run_tagger.word_windows, "tag_words", lambda *_: tagging)
    run_tagger.fine_tune(start, out, path, path, num_train_steps=1, train_batch_size=2)
    open_alone(page, out / "report.html")
    assert cells(page, "missed") == [["<i> baker boat", "who", "", "dev.conll, line 2"]]
    assert page.locator("mark").all_inner_texts() == ["baker", "boat"]
    assert [row[1] for row in cells(page, "scores")] == ["0.500"] * 3
    page.select_option("#filter", label="thing")
    assert (len(cells(page, "missed")), len(cells(page, "spurious"))) == (0, 1)
