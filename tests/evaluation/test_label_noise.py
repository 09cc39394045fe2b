import numpy as np
import pytest

from bertlib.evaluation import label_noise, metrics


def suspects_of(logits, targets):
    counts = metrics.class_counts(metrics.CLASSIFICATION, targets, logits)
    is_judged = label_noise.is_learned(counts)[targets]
    return np.flatnonzero(label_noise.of_classes(logits, targets, is_judged) > 0)


def model(classes, lead, rows=2000):
    """Logits, and the right classes, which lead by so many standard deviations."""
    targets = np.arange(rows) % classes
    logits = np.random.RandomState(0).randn(rows, classes) + lead * np.eye(classes)[targets]
    return logits.astype(np.float32), targets


@pytest.mark.parametrize("classes", [2, 20])
@pytest.mark.parametrize("sureness", [1, 10])
def test_planted_labels_are_found_however_sure_the_model_is(classes, sureness):
    logits, targets = model(classes, lead=4)
    targets[:100] = (targets[:100] + 1) % classes
    suspects = suspects_of(logits * sureness, targets)
    assert (suspects < 100).sum() >= 85
    assert (suspects >= 100).sum() <= 15


@pytest.mark.parametrize("seed", range(5))
def test_a_model_whose_logits_level_off_finds_planted_labels(seed):
    """A real model's do, and then no temperature tells its errors from slips."""
    logits, targets = model(2, lead=2, rows=900)
    margins = np.tanh(logits[:, 1] - logits[:, 0])
    logits = np.stack([-margins, margins], axis=1) * 3
    assert len(suspects_of(logits, targets)) <= 10
    planted = np.random.RandomState(seed).choice(900, 100, replace=False)
    targets[planted] ^= 1
    is_planted = np.isin(suspects_of(logits, targets), planted)
    assert is_planted.sum() >= 50 and is_planted.mean() > 2 / 3


def test_few_rows_of_a_weak_model_do_not_blame_the_labels():
    logits, targets = model(5, lead=1.3, rows=1200)
    for rows in np.split(np.arange(1200), 20):
        errors = (logits[rows].argmax(axis=1) != targets[rows]).sum()
        assert len(suspects_of(logits[rows], targets[rows])) < errors / 2


def test_a_slip_to_the_second_likeliest_class_is_found():
    logits, targets = model(20, lead=5)
    targets[:100] = np.argsort(logits[:100])[:, -2]
    suspects = suspects_of(logits, targets)
    assert (suspects < 100).sum() >= 80
    assert (suspects >= 100).sum() <= 15


@pytest.mark.parametrize("classes", [2, 20])
@pytest.mark.parametrize("lead", [0, 1, 2])
def test_an_overconfident_models_errors_are_its_own(classes, lead):
    logits, targets = model(classes, lead)
    errors = (logits.argmax(axis=1) != targets).sum()
    assert len(suspects_of(logits * 10, targets)) <= 0.05 * errors


def test_a_class_that_was_never_learned_is_the_models_error():
    logits, targets = model(20, lead=9)
    logits[:, 0] -= 20
    assert not len(suspects_of(logits, targets))


def test_a_missing_and_an_added_label_of_several():
    generator = np.random.RandomState(0)
    targets = (generator.rand(300, 12) < 0.2).astype(np.int8)
    logits = np.where(targets, 8, -8) + generator.randn(300, 12)
    slips = [[0, targets[0].argmin()], [1, targets[1].argmax()]]
    for row, label in slips:
        targets[row, label] ^= 1
    suspicions = label_noise.of_label_sets(logits, targets, np.ones(12, bool))
    assert np.argwhere(suspicions > 0).tolist() == slips


def test_only_a_regression_that_follows_the_labels_has_suspects():
    predicted = np.linspace(1, 5, 200)
    actual = predicted + np.random.RandomState(0).randn(200) * 0.2
    actual[7] *= 10
    assert np.flatnonzero(label_noise.of_values(actual, predicted) > 0).tolist() == [7]
    assert label_noise.of_values(actual, np.full(200, 3.0)).max() <= 0


def test_a_high_price_may_have_a_large_error():
    generator = np.random.RandomState(0)
    predicted = np.exp(generator.randn(1000))
    actual = predicted * (1 + 0.15 * generator.randn(1000))
    actual[7] *= 10
    suspects = np.flatnonzero(label_noise.of_values(actual, predicted) > 0)
    assert 7 in suspects and len(suspects) <= 10
