"""Every public name of the original takes the original's arguments, and gives its values."""

import ast
import importlib
import inspect
import itertools
import json
import random
import re
import runpy

import numpy as np
import pytest
from absl import flags as absl_flags
from helpers import EXPECTED, MICRO, REFERENCE, ROOT, as_flags, read_records

import extract_features
import modeling
import run_classifier
import run_pretraining
import run_squad
import tokenization
from bertlib import command
from bertlib.frameworks import keras, tf

v1 = tf.compat.v1
NAMES = (REFERENCE / "names.txt").read_text().splitlines()[1:]
TOKEN_NAMES = ("input_ids", "input_mask", "segment_ids")
TOKENIZER = tokenization.FullTokenizer(MICRO / "vocab.txt")
CHECKPOINT = str(MICRO / "bert_model.ckpt")
CONFIG = modeling.BertConfig.from_json_file(MICRO / "bert_config.json")
SAMPLES = {
    "BertModel": lambda: modeling.BertModel(modeling.BertConfig(9, 6, 2, 2, 10), False, [[1]]),
    "FullTokenizer": lambda: TOKENIZER,
    "XnliProcessor": run_classifier.XnliProcessor,
    "FeatureWriter": lambda: run_squad.FeatureWriter("unused", False),
}


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line.partition("(")[0])
def test_the_name_and_its_arguments(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path, is_called, arguments = line.partition("(")
    module, *owners, name = path.split(".")
    owner = module = importlib.import_module(module)
    first = (*owners, name)[0]
    assert first in getattr(module, "__all__", [first])
    if not is_called:
        assert hasattr(SAMPLES[owners[0]](), name)
        return
    value = getattr(getattr(owner, owners[0]) if owners else owner, name)
    own = {k: p for k, p in inspect.signature(value).parameters.items() if k != "self"}
    wanted = ast.parse(f"def f({arguments}: pass").body[0].args
    names = [argument.arg for argument in wanted.args]
    assert list(own)[: len(names)] == names
    inspect.signature(value).replace(parameters=own.values()).bind(*names)
    defaults = [eval(ast.unparse(default), vars(module)) for default in wanted.defaults]
    assert [own[key].default for key in names[len(names) - len(defaults) :]] == defaults


@pytest.fixture
def graph():
    with tf.Graph().as_default():
        yield


def outputs_of(tensors, input_fn=None, batch_size=100):
    """Runs `tensors` of the first batch with the checkpoint's weights, which must all be there."""
    batch = input_fn and v1.data.make_one_shot_iterator(input_fn({"batch_size": batch_size}))
    tensors = tensors(batch.get_next()) if batch else tensors
    names, _ = modeling.get_assignment_map_from_checkpoint(v1.trainable_variables(), CHECKPOINT)
    assert len(names) == len(v1.global_variables())
    v1.train.init_from_checkpoint(CHECKPOINT, names)
    with v1.Session() as session:
        session.run(v1.global_variables_initializer())
        return session.run(tensors)


@pytest.mark.parametrize("from_file", [False, True])
def test_the_classifier_from_lines_to_probabilities(graph, tmp_path, from_file):
    processor, path = run_classifier.MrpcProcessor(), tmp_path / "records"
    examples = processor._create_examples(processor._read_tsv(MICRO / "MRPC/test.tsv"), "test")
    examples.insert(1, run_classifier.PaddingInputExample())
    arguments = examples, processor.get_labels(), 48, TOKENIZER
    features = run_classifier.convert_examples_to_features(*arguments)
    assert list(vars(features[1]).values()) == [*[[0] * 48] * 3, 0, False]
    assert vars(run_classifier.convert_single_example(1, examples[1], *arguments[1:])) == vars(
        features[1]
    )
    run_classifier.file_based_convert_examples_to_features(*arguments, path)
    input_fn = run_classifier.input_fn_builder(features, 48, False, False)
    if from_file:
        input_fn = run_classifier.file_based_input_fn_builder(str(path), 48, False, False)

    def probabilities(batch):
        inputs = (batch[name] for name in (*TOKEN_NAMES, "label_ids"))
        return run_classifier.create_model(CONFIG, False, *inputs, 2, False)[3]

    found = np.delete(outputs_of(probabilities, input_fn), 1, axis=0)
    close(found, np.loadtxt(EXPECTED / "test_results.tsv"))


@pytest.mark.parametrize(
    ("processor", "set_type", "expected"),
    [
        ("Cola", "train", [("train-0", "h3", None, "h1"), ("train-1", "c3", None, "c1")]),
        ("Cola", "test", [("test-1", "c1", None, "0")]),
        ("Mrpc", "dev", [("dev-1", "c3", "c4", "c0")]),
        ("Mnli", "dev_matched", [("dev_matched-c0", "c8", "c9", "c11")]),
        ("Mnli", "test", [("test-c0", "c8", "c9", "contradiction")]),
    ],
)
def test_examples_from_lines(processor, set_type, expected):
    lines = [[f"{row}{column}" for column in range(12)] for row in "hc"]
    examples = getattr(run_classifier, f"{processor}Processor")()._create_examples(lines, set_type)
    assert [tuple(vars(example).values()) for example in examples] == expected


def test_training_batches_are_shuffled_and_endless():
    features = [run_classifier.InputFeatures([n], [1], [0], n) for n in range(300)]
    batches = run_classifier.input_fn_builder(features, 1, True, True)({"batch_size": 200})
    labels = np.concatenate([batch["label_ids"] for batch in batches.take(3)])
    assert sorted(labels) == sorted([*range(300)] * 2) and labels[:50].max() > 200
    for drops, count in ((True, 1), (False, 2)):
        input_fn = run_classifier.input_fn_builder(features, 1, False, drops)
        assert len(list(input_fn({"batch_size": 200}))) == count


def test_the_pretraining_heads_and_their_gradients(graph):
    known = np.load(EXPECTED / "pretraining.npz")
    bert = modeling.BertModel(CONFIG, False, *(tf.constant(known[name]) for name in TOKEN_NAMES))
    masked = (known[f"masked_lm_{name}"] for name in ("positions", "ids", "weights"))
    words = run_pretraining.get_masked_lm_output(
        CONFIG, bert.get_sequence_output(), bert.get_embedding_table(), *masked
    )
    order = run_pretraining.get_next_sentence_output(
        CONFIG, bert.get_pooled_output(), known["next_sentence_labels"]
    )
    variables = v1.trainable_variables()
    words, order, gradients = outputs_of(
        [words, order, tf.gradients(words[0] + order[0], variables)]
    )
    for name, (loss, losses, log_probs), labels in (
        ("masked_lm", words, known["masked_lm_ids"]),
        ("next_sentence", order, known["next_sentence_labels"]),
    ):
        close(loss, known[f"{name}_loss"])
        close(log_probs, known[f"{name}_log_probs"])
        close(losses, -log_probs[np.arange(labels.size), labels.ravel()])
    for variable, gradient in zip(variables, gradients, strict=True):
        close(gradient, known[f"gradient/{variable.op.name}"])


@pytest.mark.parametrize("is_training", [False, True])
def test_pretraining_batches_pass_over_every_file_and_start_again(is_training):
    paths = [EXPECTED / f"whole_word_{number}.tfrecord" for number in (0, 1)]
    records = [record["input_ids"] for record in read_records(*paths)]
    input_fn = run_pretraining.input_fn_builder(paths, 32, 5, is_training)
    batches = input_fn({"batch_size": len(records)}).take(2)
    first, second = (batch["input_ids"].numpy().tolist() for batch in batches)
    assert sorted(first) == sorted(second) == sorted(records)
    assert (first == second == records) != is_training


def test_features_from_a_file_to_vectors(graph):
    examples = extract_features.read_examples(MICRO / "sentences.txt")
    features = extract_features.convert_examples_to_features(examples, 32, TOKENIZER)

    def vectors(batch):
        inputs = (batch[name] for name in ("input_ids", "input_mask", "input_type_ids"))
        return batch["unique_ids"], modeling.BertModel(CONFIG, False, *inputs).sequence_output

    numbers, rows = outputs_of(vectors, extract_features.input_fn_builder(features, 32))
    lines = map(json.loads, (EXPECTED / "features.jsonl").read_text().splitlines())
    for line, feature, number, row in zip(lines, features, numbers, rows, strict=True):
        assert (number, feature.tokens) == (
            line["linex_index"],
            [t["token"] for t in line["features"]],
        )
        close(row[: len(feature.tokens)], [t["layers"][0]["values"] for t in line["features"]])


def in_the_originals_order(name, item):
    """A copy, made as a program for the original would make it."""
    (line,) = (line for line in NAMES if line.startswith(f"run_squad.{name}("))
    fields = re.findall(r"(\w+)(?:=\w+)?[,)]", line)
    return getattr(run_squad, name)(*(getattr(item, field) for field in fields))


def squad_features(examples, is_training, path):
    features, writer = [], run_squad.FeatureWriter(path, is_training)
    for output_fn in (features.append, writer.process_feature):
        run_squad.convert_examples_to_features(
            examples, TOKENIZER, 64, 24, 16, is_training, output_fn
        )
    writer.close()
    assert writer.num_features == len(features)
    return features


@pytest.mark.parametrize("is_own", [False, True])
def test_squads_training_records(tmp_path, is_own):
    examples = run_squad.read_squad_examples(MICRO / "squad_v2.json", True, True)
    examples = [in_the_originals_order("SquadExample", e) if is_own else e for e in examples]
    random.Random(12345).shuffle(examples)
    features = squad_features(examples, True, tmp_path / "train")
    assert read_records(tmp_path / "train") == read_records(EXPECTED / "squad_v2/train.tf_record")
    for index, group in itertools.groupby(features, lambda feature: feature.example_index):
        words, owned = examples[index].doc_tokens, []
        for number, feature in enumerate(group):
            assert feature.doc_span_index == number
            for at, word in feature.token_to_orig_map.items():
                owned += [(word, feature.tokens[at])] * feature.token_is_max_context[at]
        pieces = [(n, piece) for n, word in enumerate(words) for piece in TOKENIZER.tokenize(word)]
        assert sorted(owned) == sorted(pieces)


@pytest.mark.parametrize(("version", "is_own"), [(1, False), (2, True)])
def test_squad_from_examples_to_predictions(graph, tmp_path, version, is_own):
    examples = run_squad.read_squad_examples(MICRO / f"squad_v{version}.json", False)
    if is_own:
        examples = [
            run_squad.SquadExample(
                qas_id=e.qas_id, question_text=e.question_text, doc_tokens=e.doc_tokens
            )
            for e in examples
        ]
    features = squad_features(examples, False, tmp_path / "eval")
    features = [in_the_originals_order("InputFeatures", f) if is_own else f for f in features]

    def logits(batch):
        inputs = (batch[name] for name in TOKEN_NAMES)
        return batch["unique_ids"], *run_squad.create_model(CONFIG, False, *inputs, False)

    outputs = outputs_of(logits, run_squad.input_fn_builder(tmp_path / "eval", 64, False, False))
    results = list(map(run_squad.RawResult, *(values.tolist() for values in outputs)))[::-1]
    paths = [tmp_path / name for name in ("predictions.json", "nbest.json", "null_odds.json")]
    run_squad.write_predictions(examples, features, results, 64, 8, True, *paths, version == 2)
    assert [path.exists() for path in paths] == [True, True, version == 2]
    for expected in (EXPECTED / f"squad_v{version}").glob("*.json"):
        found = json.loads((tmp_path / expected.name).read_text())
        assert found == pytest.approx(json.loads(expected.read_text()), abs=1e-4)


def test_an_examples_own_words_and_positions_decide_the_targets(tmp_path):
    words = ["the baker", "", "the", "(Baker)"]
    example = run_squad.SquadExample("q", "who?", words, "baker", 3, 3)
    (feature,) = squad_features([example], True, tmp_path / "train")
    assert example.doc_tokens == words and feature.token_to_orig_map[feature.start_position] == 3
    assert feature.tokens[feature.start_position : feature.end_position + 1] == TOKENIZER.tokenize(
        "baker"
    )


@pytest.mark.parametrize(
    ("pieces", "words", "do_lower_case", "expected"),
    [
        ("zoe baker", "(Zoë Baker's)", True, "Zoë Baker"),
        ("cafe", "«CAFE\u0301»", True, "CAFE\u0301"),
        ("1 , 5", "$1,500", False, "1,5"),
        ("京 港", "北京港口", True, "京港"),
        ("zoe", "Zoë's", False, "Zoë's"),
        ("[UNK]", "(☃)", True, "(☃)"),
    ],
)
def test_the_final_text(pieces, words, do_lower_case, expected):
    assert run_squad.get_final_text(pieces, words, do_lower_case) == expected


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--nodo_predict", "nothing to do"),
        ("--do_train", "--train_file"),
        ("--max_seq_length=65", "max_position_embeddings"),
        ("--max_query_length=61", "no room"),
        ("--init_checkpoint=cased_L-12_H-768_A-12/bert_model.ckpt", "contradicts"),
    ],
)
def test_squads_flags_are_validated(monkeypatch, flag, message):
    monkeypatch.setattr(absl_flags, "FLAGS", flags := absl_flags.FlagValues())
    command.define(run_squad.Settings, flags)
    given = {"do_predict": True, "predict_file": "f", "output_dir": "o", "do_lower_case": True}
    flags(["p", *as_flags(**given, max_seq_length=64, max_query_length=60)])
    run_squad.validate_flags_or_throw(CONFIG)
    flags(["p", flag])
    with pytest.raises(ValueError, match=message):
        run_squad.validate_flags_or_throw(CONFIG)


def test_the_example_with_its_own_head(capsys):
    runpy.run_path(str(ROOT / "examples" / "own_head.py"))["main"](str(MICRO), "150")
    loaded, variables, first, last, _ = map(float, re.findall(r"\d[\d.]*", capsys.readouterr().out))
    assert (loaded, variables) == (55, 57) and last < first - 0.1


def test_the_manuals_head_learns():
    page = (ROOT / "docs" / "from-the-original.md").read_text()
    names = {"init_checkpoint": MICRO, "max_seq_length": 48, "learning_rate": 3e-3}
    names |= dict.fromkeys(("train_file", "eval_file"), EXPECTED / "eval.tf_record")
    names |= {"num_train_steps": 60, "num_warmup_steps": 3}
    keras.utils.set_random_seed(0)
    exec(page.split("```python")[1].split("```")[0], names)
    assert names["results"]["loss"] < 0.4
