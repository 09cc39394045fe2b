"""What run_classifier.py does for --problem_type=multiple_choice.

As in the BERT paper's model for SWAG, each choice is read beside its question and gets one logit.
The loss is the cross-entropy of a softmax over a question's choices.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bertlib import console
from bertlib.data.questions import Question
from bertlib.errors import UserError
from bertlib.evaluation.metrics import CLASSIFICATION, MULTIPLE_CHOICE
from bertlib.inference.text_input import CHOOSE
from bertlib.models.finding import find_model
from bertlib.models.metadata import ModelMetadata
from bertlib.tasks.classification import distillation, outcome
from bertlib.tasks.classification.answer_table import AnswerTable
from bertlib.tasks.classification.distillation import DistillationSettings
from bertlib.tasks.multiple_choice.examples import Examples, Tables
from bertlib.tasks.multiple_choice.model import BertMultipleChoice
from bertlib.tasks.multiple_choice.outcome import ACCURACY, CHANCE, ChoiceOutcome
from bertlib.tokenizer.sequences import require_segments
from bertlib.training import linear_head
from bertlib.training.loop import Validation
from bertlib.training.recipe import FEW_DEV_ROWS, Baseline, Recipe, sample
from bertlib.training.run import Run

TASK = "multiple choice"

_NOT_FOR_CHOICES = {
    "task_name", "data_dir", "processor", "xnli_language", "long_texts", "max_windows", "stratify",
    "label_case", "label_separator", "decimal_mark", "class_weights", "frequency_bias", "few_shot",
    "teacher",
}  # fmt: skip
_BATCH_SIZE = 16  # questions, as the paper has it for SWAG
_FROZEN_TOKENS = 60_000  # a head with one output needs few rows

WritePage = Callable[[str, str, ChoiceOutcome], None]  # from a path and the model's folder


def is_asked(settings: DistillationSettings) -> bool:
    """Whether the flags ask for multiple choice, or else the model that the command uses."""
    if settings.problem_type:
        if settings.choice_columns and settings.problem_type != MULTIPLE_CHOICE:
            raise UserError(f"--choice_columns needs --problem_type={MULTIPLE_CHOICE}.")
        return settings.problem_type == MULTIPLE_CHOICE
    if settings.choice_columns:
        return True
    if settings.task_name or settings.processor:
        return False
    metadata = ModelMetadata.read(settings.output_dir or "")
    if metadata is None and settings.init_checkpoint and not settings.do_train:
        metadata = find_model(settings.init_checkpoint).metadata
    return metadata is not None and metadata.head == MULTIPLE_CHOICE


def choose(run: Run[DistillationSettings], write_page: WritePage) -> dict[str, float]:
    """The recipe: read the questions, build the model, train, evaluate and predict."""
    _refuse_other_flags(run.settings)
    recipe = Recipe(run)
    if run.settings.keep_layers:
        distillation.keep_lower_layers(run)
    tables = _find_model_and_tables(run, recipe)
    run.metadata.own_data = tables.record
    if run.settings.values()["calibrate"]:
        outcome.check_calibrate(run, CLASSIFICATION)
    train = _encoded(run, tables.train, "train") if run.settings.do_train else None
    dev = _encoded(run, tables.dev, "dev")
    test = _encoded(run, tables.test, "test")
    answers = None
    if path := run.settings.values()["output_file"]:
        is_blank = {question.place: not any(question.choices) for question in tables.test}
        answers = AnswerTable(path, tables.to_predict.table, CHOOSE, is_blank)

    if train:
        texts = (" ".join([row.text, *row.choices]) for row in tables.train)
        run.require_known_text(texts, run.settings.train_file or "")
        train.show(tables, run.tokenizer)
        if recipe.is_new:
            recipe.choose_training(train.lengths, largest_batch=_BATCH_SIZE)
    model = run.load_model(BertMultipleChoice)
    if train:
        _train(run, recipe, model, train, dev)

    settings = run.settings
    forward = run.finished_forward()
    calibration = outcome.stored_calibration(run)
    calibrates = settings.values()["calibrate"]  # which the automatic recipe may have chosen
    concludes = settings.do_train and run.is_automatic
    scored = None
    if dev and (settings.do_eval or calibrates or concludes):
        logits = dev.logits(forward)
        if calibrates:
            calibration = outcome.calibrate(run, CLASSIFICATION, dev, logits)
        scored = ChoiceOutcome(dev, logits, calibration)
    if scored and (settings.do_eval or concludes):
        run.report(scored.results(), beside=["eval_predictions.tsv", "report.html"])
    if scored and settings.do_eval and run.is_chief:
        scored.write_evaluation(run.folder, tables.kept)
        write_page(run.path("report.html"), run.model_folder(), scored)
        console.say(f"Wrote {run.path('report.html')}, and each answer to eval_predictions.tsv.")

    if test:
        logits = test.logits(forward.with_batch_size(settings.predict_batch_size))
        predicted = ChoiceOutcome(test, logits, calibration)
        if run.is_chief:
            predicted.write_predictions(run.folder, tables.kept)
            if answers:
                answers.write(predicted.answers.__getitem__)
    if concludes:
        _conclude(recipe, scored)
        distillation.remove_lower_layers(run)
    return run.results()


def _refuse_other_flags(settings: DistillationSettings) -> None:
    if unfit := sorted(settings.given & _NOT_FOR_CHOICES):
        flags = " and ".join(f"--{name}" for name in unfit)
        raise UserError(f"Multiple choice has no use for {flags}. Leave that out.")
    if settings.empty_labels == "keep":
        raise UserError("Multiple choice has no use for --empty_labels=keep. Give skip.")


def _find_model_and_tables(run: Run[DistillationSettings], recipe: Recipe) -> Tables:
    """Without --init_checkpoint, the automatic recipe lets the texts choose the model."""
    if recipe.needs_model:
        tables = Tables(run.settings, {})
        rows = sample((row.text, " ".join(sorted(row.choices))) for row in tables.train)
        recipe.choose_model(rows, relates_texts=True)
        recipe.find_model(reads_whole_texts=True)
        run.claim(TASK)
    else:
        recipe.find_model(reads_whole_texts=True)
        run.claim(TASK)
        earlier = run.choice.metadata
        keeps_head = run.choice.is_continued or not run.settings.do_train
        stored = earlier.own_data if keeps_head and earlier.head == MULTIPLE_CHOICE else None
        tables = Tables(run.settings, stored or {})
    if recipe.is_new:
        if tables.held_out:
            recipe.note("Held out", tables.held_out)
        recipe.choose_length(sample((row.text, max(row.choices, key=len)) for row in tables.train))
    return tables


def _encoded(run: Run, questions: Sequence[Question], kind: str) -> Examples | None:
    if not questions:
        return None
    length = run.settings.max_seq_length
    examples = Examples(questions, run.tokenizer, length)
    require_segments(examples.sequences.has_second_segment, run.config.segment_count())
    cut = examples.is_truncated.sum()
    console.say(f"Read {len(examples)} {kind} questions; {cut} truncated to {length} tokens.")
    return examples


def _train(
    run: Run[DistillationSettings],
    recipe: Recipe,
    model: BertMultipleChoice,
    train: Examples,
    dev: Examples | None,
) -> None:
    if recipe.is_new:
        if dev and len(dev) >= FEW_DEV_ROWS:
            recipe.choose("Scores", "so that a probability means what it says", calibrate=True)
        _fit_head(run, model, train, recipe.frozen_rows(train.lengths, _FROZEN_TOKENS))
    train.label_smoothing = run.settings.label_smoothing
    batches = run.shuffled(train)
    if run.is_automatic:
        recipe.prepare(batches, len(train), len(dev or ()))
    validation = Validation()
    if dev:
        validation = Validation(
            lambda: ChoiceOutcome(dev, dev.logits(run.forward)).results(), ACCURACY
        )
    run.fine_tune(batches, run.plan(train, dev), validation)


def _fit_head(run: Run, model: BertMultipleChoice, train: Examples, numbers: np.ndarray) -> None:
    """Fits a new head to the frozen encoder's vectors for these questions. A trained one stays."""
    source = run.choice.source
    if source and source.read(model.is_in) and not run.settings.keep_layers:
        run.metadata.inherits_head = True
        return
    rows = train.rows_of(numbers)[train.exists[numbers]]
    vectors = linear_head.head_inputs(run, model, train.sequences, rows, resets_pooler=True)
    head = linear_head.fit_choices(vectors, train.counts[numbers], train.targets[numbers])
    linear_head.assign(model, head)


def _conclude(recipe: Recipe, scored: ChoiceOutcome | None) -> None:
    if scored is None:
        console.say("No rows were held out, so the model has no score. Give --eval_fraction.")
        return
    figures = scored.figures()
    chance = Baseline("guessing", figures[CHANCE], len(scored.examples))
    recipe.conclude(ACCURACY, figures[ACCURACY], chance)
