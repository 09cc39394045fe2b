import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn

from bertlib.evaluation import metrics


@pytest.mark.parametrize("classes", [2, 3, 40])
def test_classification(classes):
    rng = np.random.default_rng(classes)
    targets = rng.integers(classes, size=57)
    scores = rng.random((57, classes)) + 0.3 * np.eye(classes)[targets]
    predicted = scores.argmax(1)
    results = metrics.evaluate("classification", list(map(str, range(classes))), targets, scores)
    assert tuple(results) == metrics.KEYS["classification"]
    assert results == pytest.approx(
        {
            "eval_accuracy": sklearn.accuracy_score(targets, predicted),
            "eval_f1": sklearn.f1_score(
                targets, predicted, average="binary" if classes == 2 else "macro"
            ),
            "eval_macro_f1": sklearn.f1_score(targets, predicted, average="macro"),
            "eval_matthews": sklearn.matthews_corrcoef(targets, predicted),
        }
    )
    expected = sklearn.confusion_matrix(targets, predicted, labels=range(classes))
    assert (list(metrics.confusion_rows(targets, scores)) == expected).all()


def test_regression_with_ties():
    rng = np.random.default_rng(1)
    targets = rng.integers(6, size=80).astype(float)
    scores = (targets + rng.normal(size=80)).round(1)
    assert metrics.evaluate("regression", (), targets, scores[:, None]) == pytest.approx(
        {
            "eval_pearson": stats.pearsonr(targets, scores).statistic,
            "eval_spearman": stats.spearmanr(targets, scores).statistic,
            "eval_mean_absolute_error": sklearn.mean_absolute_error(targets, scores),
        }
    )


def test_multi_label():
    rng = np.random.default_rng(2)
    targets = rng.integers(2, size=(50, 4))
    scores = 0.7 * rng.random((50, 4)) + 0.3 * targets
    assert metrics.evaluate("multi_label", "abcd", targets, scores) == pytest.approx(
        {
            "eval_f1": sklearn.f1_score(targets, scores > 0.5, average="micro"),
            "eval_macro_f1": sklearn.f1_score(targets, scores > 0.5, average="macro"),
            "eval_accuracy": sklearn.accuracy_score(targets, scores > 0.5),
        }
    )


def test_constant_predictions_score_zero():
    results = metrics.evaluate("classification", "ab", [0, 1, 1], [[0.9, 0.1]] * 3)
    assert results["eval_matthews"] == results["eval_f1"] == 0
    results = metrics.evaluate("regression", (), [1.0, 2.0, 3.0], [[0.1]] * 3)
    assert results["eval_pearson"] == results["eval_spearman"] == 0
