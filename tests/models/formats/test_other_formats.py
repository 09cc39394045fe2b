"""Models that other libraries wrote (see make_files.py), against those libraries' own outputs."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import EXPECTED, MICRO, ROOT, refusal, run, unpack_into

import export_model
import extract_features
import modeling
import run_classifier
import run_inference
import run_pretraining
import run_squad
import run_tagger
import tokenization
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.models import weights
from bertlib.models.finding import find_model
from bertlib.models.formats import tensors

FILES = Path(__file__).parent / "files"
INPUT_NAMES = ("input_ids", "input_mask", "segment_ids")


@pytest.fixture
def unpacked(tmp_path):
    def unpack(name):
        unpack_into(tmp_path / name, FILES / f"{name}.tar.xz")
        return tmp_path / name / "model"

    return unpack


def recorded(folder):
    values = dict(np.load(folder.parent / "expected.npz"))
    return {name: values[name] for name in INPUT_NAMES}, values


def assert_close(actual, expected, mask=None):
    real = slice(None) if mask is None else mask.astype(bool)
    np.testing.assert_allclose(np.asarray(actual)[real], expected[real], rtol=0, atol=1e-4)


def assert_encodes(name, folder):
    inputs, expected = recorded(folder)
    outputs = modeling.BertModel.from_pretrained(name)(inputs)
    assert_close(outputs["sequence_output"], expected["sequence_output"], inputs["input_mask"])
    assert_close(outputs["pooled_output"], expected["pooled_output"])


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "name, lower_case, warning",
    [
        ("garden_23", None, None),
        ("garden_numbered", None, None),
        ("garden_named", None, "tanh form of GELU"),
        ("hub_21", True, None),
        ("hub_23", True, None),
        ("hub_with_mlm", False, None),
        ("hub_relu", False, None),
        ("hub_exact_gelu_23", True, None),
        ("hub_exact_gelu", False, None),
        ("hub_inside_keras", False, "left out here: mine"),
        ("hub_module_15", False, None),
        ("hub_fine_tuned_15", None, None),
        ("h5_encoder", False, None),
        ("h5_sharded", False, None),
        ("preset_backbone", False, None),
        ("preset_masked_lm", True, "BertMaskedLM"),
    ],
)
def test_an_encoder_gives_its_librarys_outputs(unpacked, capsys, name, lower_case, warning):
    folder = unpacked(name)
    assert_encodes(folder, folder)
    said = capsys.readouterr().err
    assert warning in said if warning else "Warning" not in said
    assert find_model(folder, weights=False).metadata.do_lower_case is lower_case
    tokenizer = tokenization.FullTokenizer.from_pretrained(folder)
    assert tokenizer.tokenize("The cats") == [
        "[UNK]" if lower_case is False else "the",
        "cat",
        "##s",
    ]


def test_the_recorded_outputs_tell_the_two_gelus_apart(unpacked):
    folder = unpacked("garden_23")
    edit_json(folder / "bert_config.json", lambda config: config.update(exact_gelu=True))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_encodes(folder, folder)


def test_a_preset_in_bfloat16(unpacked):
    assert_encodes(folder := unpacked("preset_bfloat16"), folder)


@pytest.mark.parametrize(
    "name, file",
    [
        ("hub_relu", "saved_model.pb"),
        ("hub_relu", "variables/variables"),
        ("hub_relu", "variables"),
        ("h5_encoder", "tf_model.h5"),
        ("preset_backbone", "model.weights.h5"),
        ("garden_23", "bert_model.ckpt.index"),
    ],
)
def test_a_model_goes_by_its_file_too(unpacked, name, file):
    folder = unpacked(name)
    by_file, by_folder = find_model(folder / file), find_model(folder)
    assert by_file.weight_paths == by_folder.weight_paths
    assert (by_file.config(), by_file.vocab_file) == (by_folder.config(), by_folder.vocab_file)


@pytest.mark.parametrize("name", ["garden_23", "garden_numbered", "garden_named"])
def test_keys_do_where_a_checkpoint_records_no_names(unpacked, name):
    prefix = str(unpacked(name) / "bert_model.ckpt")
    named = weights.open_weights(prefix)
    expected = {name: named.read(name) for name in named.shapes}
    reader = tf.train.load_checkpoint(prefix)
    keys = [key for key in reader.get_variable_to_shape_map() if not key.startswith("_")]
    weights.write_checkpoint(prefix + "2", {key: reader.get_tensor(key) for key in keys})
    keyed = weights.open_weights(prefix + "2")
    np.testing.assert_equal({name: keyed.read(name) for name in keyed.shapes}, expected)


@pytest.mark.parametrize(
    "name", ["garden_classifier", "garden_relu_classifier", "h5_classifier", "preset_classifier"]
)
def test_a_classifier(unpacked, name):
    inputs, expected = recorded(folder := unpacked(name))
    model = run_classifier.BertClassifier.from_pretrained(folder)
    assert_close(model(inputs), expected["classifier"])


@pytest.mark.parametrize("name", ["garden_tagger", "h5_tagger"])
def test_a_tagger(unpacked, name):
    inputs, expected = recorded(folder := unpacked(name))
    model = run_tagger.BertTagger.from_pretrained(folder)
    assert_close(model(inputs), expected["tagger"], inputs["input_mask"])
    assert list(model.labels) == ["O", "B-X", "I-X"]


@pytest.mark.parametrize("name", ["garden_squad", "h5_squad"])
def test_a_squad_model(unpacked, name):
    inputs, expected = recorded(folder := unpacked(name))
    outputs = run_squad.BertQuestionAnswerer.from_pretrained(folder)(inputs)
    logits = np.stack([outputs["start_logits"], outputs["end_logits"]], -1)
    assert_close(logits, expected["squad"], inputs["input_mask"])


@pytest.mark.parametrize(
    "name", ["garden_pretraining", "hub_with_mlm", "h5_pretraining", "h5_masked_lm"]
)
def test_pre_training_heads(unpacked, name):
    inputs, expected = recorded(folder := unpacked(name))
    inputs["masked_lm_positions"] = expected["masked_lm_positions"]
    outputs = run_pretraining.BertPretrainer.from_pretrained(folder)(inputs)
    for head in {"masked_lm", "next_sentence"} & expected.keys():
        assert_close(outputs[f"{head}_logits"], expected[head])


def test_what_a_preset_says_of_its_task(unpacked, capsys):
    folder = unpacked("preset_classifier")
    edit_json(folder / "task.json", lambda task: task["config"].update(activation="sigmoid"))
    metadata = find_model(folder).metadata
    assert (metadata.problem_type, metadata.trained_with("max_seq_length")) == ("multi_label", 12)
    assert "keeps accents" in capsys.readouterr().err


def test_a_head_of_unknown_use_is_left_out_aloud(unpacked, capsys):
    stored = find_model(unpacked("garden_classifier_23")).read(lambda stored: stored)
    assert all(name.startswith("bert/") for name in stored.shapes)
    assert "left out here: predictions/transform/logits" in capsys.readouterr().err


def test_a_saved_model_as_init_checkpoint(unpacked, tmp_path):
    folder = unpacked("hub_relu")
    (tmp_path / "train.csv").write_text("text,label\nthe cat,a\nthe dog,b\n")
    output = tmp_path / "output"
    flags = {
        "recipe": "bert",
        "train_file": tmp_path / "train.csv",
        "train_batch_size": 2,
        "learning_rate": 1e-9,
    }
    run(run_classifier, "--do_train", init_checkpoint=folder, output_dir=output, **flags)
    assert_encodes(output, folder)
    assert find_model(output).metadata.do_lower_case is False


@pytest.mark.parametrize("name", ["hub_exact_gelu", "preset_classifier"])
def test_an_archive_of_each_format_predicts_and_exports(unpacked, tmp_path, name):
    inputs, expected = recorded(folder := unpacked(name))
    packed, output = FILES / f"{name}.tar.xz", tmp_path / "export"
    run(export_model, init_checkpoint=packed, format="checkpoint", output_dir=output)
    if "classifier" not in expected:
        return assert_encodes(output, folder)
    model = run_classifier.BertClassifier.from_pretrained(output)
    assert_close(model(inputs), expected["classifier"])
    (result,) = run_inference.Predictor(packed).classify(["dogs"])
    probabilities = tf.nn.softmax(model({"input_ids": [[2, 7, 11, 3]]})[0]).numpy()
    assert_close(list(result["probabilities"].values()), probabilities)


def test_finding_a_model_needs_no_tensorflow(unpacked, tmp_path):
    names = (
        MICRO,
        unpacked("h5_tagger"),
        unpacked("preset_backbone"),
        zipped(tmp_path / "a.zip", ""),
    )
    program = (
        "import sys; from bertlib.models.finding import find_model\n"
        "for found in map(find_model, sys.argv[1:]): found.config(), found.casing()\n"
        "assert not {'tensorflow', 'keras'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, *names], cwd=ROOT, check=True)


def test_training_leaves_a_finished_models_folder_alone(unpacked, capsys):
    flags = {"task_name": "mrpc", "data_dir": MICRO / "MRPC", "init_checkpoint": MICRO}
    output = unpacked("h5_classifier")
    message = refusal(capsys, run_classifier, "--do_train", output_dir=output, **flags)
    assert "a finished one" in message


def test_a_config_with_other_heads_is_refused(unpacked, tmp_path, capsys):
    folder = unpacked("garden_23")
    edit_json(folder / "bert_config.json", lambda config: config.update(num_attention_heads=2))
    with pytest.raises(UserError, match="num_attention_heads is 2, not 3"):
        find_model(folder)
    message = refusal(
        capsys,
        extract_features,
        init_checkpoint=folder,
        bert_config_file=shutil.move(folder / "bert_config.json", tmp_path),
        input_file=folder / "vocab.txt",
        output_file=tmp_path / "features.jsonl",
    )
    assert "num_attention_heads is 3, not 2" in message


@pytest.mark.parametrize(
    "name, cause",
    [
        ("garden_albert", "Model Garden.*transformer/intermediate/bias"),
        ("garden_projected", "Model Garden.*embedding_projection"),
        ("garden_norm_first", "Model Garden.*norm_first"),
        ("hub_swish", "SavedModel.*Sigmoid"),
        ("hub_norm_first", "SavedModel.*norm_first"),
    ],
)
def test_other_encoders_are_refused(unpacked, name, cause):
    with pytest.raises(UserError, match=cause):
        modeling.BertModel.from_pretrained(unpacked(name))


def test_other_presets_and_saved_models_are_refused(unpacked, tmp_path):
    folder = unpacked("preset_backbone")
    edit_json(folder / "config.json", lambda config: config.update(class_name="AlbertBackbone"))
    with pytest.raises(UserError, match="keras-hub preset.*AlbertBackbone"):
        find_model(folder)
    folder = unpacked("preset_masked_lm")
    accents = {"lowercase": False, "strip_accents": True}
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer["config"].update(accents))
    with pytest.raises(UserError, match="strip_accents"):
        find_model(folder)
    tf.saved_model.save(tf.train.Checkpoint(table=tf.Variable([1.0])), tmp_path / "other")
    with pytest.raises(UserError, match="SavedModel.*no BERT encoder"):
        find_model(tmp_path / "other")


@pytest.mark.parametrize(
    "file, format_name",
    [
        ("pytorch_model.bin", "pickled"),
        ("flax_model.msgpack", "Flax"),
        ("model.onnx", "ONNX"),
        ("model.tflite", "LiteRT"),
        ("model.keras", r"keras\.saving"),
        ("mine.h5", "Keras HDF5"),
    ],
)
def test_an_unread_format_is_named(tmp_path, file, format_name):
    (tmp_path / file).write_bytes(b"weights")
    for name in (tmp_path, tmp_path / file):
        with pytest.raises(UserError, match=format_name):
            find_model(name)


@pytest.mark.parametrize(
    "name, file",
    [
        ("hub_relu", "saved_model.pb"),
        ("hub_relu", "variables/variables.data-00000-of-00001"),
        ("garden_23", "bert_model.ckpt.data-00000-of-00001"),
        ("h5_encoder", "tf_model.h5"),
        ("preset_classifier", "task.weights.h5"),
    ],
)
def test_a_cut_file_is_called_damaged(unpacked, name, file):
    path = (folder := unpacked(name)) / file
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(UserError, match="damaged or incomplete"):
        modeling.BertModel.from_pretrained(folder)


@pytest.mark.parametrize(
    "name, file",
    [
        ("hub_relu", "variables/variables.index"),
        ("hub_relu", "assets/*.txt"),
        ("preset_classifier", "task.weights.h5"),
        ("preset_classifier", "preprocessor.json"),
        ("preset_classifier", "assets/tokenizer/vocabulary.txt"),
        ("garden_tagger", "params.yaml"),
        ("h5_sharded", "tf_model-00002*.h5"),
    ],
)
def test_the_digest_covers_each_file_that_is_read(unpacked, name, file):
    model = find_model(folder := unpacked(name))
    before = model.digest()
    (path,) = folder.glob(file)
    path.write_bytes(path.read_bytes() + b" ")
    assert model.digest() != before


def test_a_saved_model_with_other_variables_has_another_digest(unpacked):
    before = find_model(folder := unpacked("hub_module_15")).digest()
    prefix = str(folder / "variables/variables")
    values = {name: tensor.read() for name, tensor in tensors.in_checkpoint(prefix).items()}
    words = next(name for name in values if name.endswith("word_embeddings"))
    values[words][5, 3] += 0.01
    weights.write_checkpoint(prefix, values)
    assert find_model(folder).digest() != before


def test_an_hdf5_file_cannot_have_other_files_read(unpacked):
    folder = unpacked("h5_encoder")
    with h5py.File(folder / "tf_model.h5", "a") as file:
        file.create_dataset("more", (1,), "f4", external=[(str(folder / "vocab.txt"), 0, 4)])
    with pytest.raises(UserError, match="from another file"):
        modeling.BertModel.from_pretrained(folder)


def zipped(path, *folders):
    with zipfile.ZipFile(path, "w") as packed:
        for folder in folders:
            for file in (*MICRO.glob("bert_*"), MICRO / "vocab.txt"):
                packed.write(file, folder + file.name)
        packed.writestr("__MACOSX/._bert_model.ckpt.index", "")
    return path


@pytest.mark.parametrize(
    "name, inner",
    [
        ("cased_L-2_H-32_A-4.zip", ""),
        ("download.zip", "cased_L-2_H-32_A-4/"),
        ("cased_L-2_H-32_A-4.zip", "tmp/temp_dir/raw/"),
    ],
)
def test_a_release_in_its_zip(tmp_path, name, inner):
    expected = np.load(EXPECTED / "pretraining.npz")
    model = modeling.BertModel.from_pretrained(zipped(tmp_path / name, inner))
    outputs = model({name: expected[name] for name in INPUT_NAMES})
    assert_close(outputs["pooled_output"], expected["pooled_output"])
    assert tokenization.FullTokenizer.from_pretrained(tmp_path / name).do_lower_case is False


def test_a_saved_model_in_its_tar_gz(unpacked, tmp_path):
    folder = unpacked("hub_23")
    assert_encodes(shutil.make_archive(tmp_path / "3", "gztar", folder), folder)


def test_an_archive_is_not_overwritten(tmp_path, capsys):
    path = zipped(tmp_path / "model.zip", "")
    flags = {"init_checkpoint": path, "input_file": MICRO / "vocab.txt", "output_file": path}
    assert "is also an input" in refusal(capsys, extract_features, **flags)


def test_nothing_leaves_an_archives_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "a" / "b").mkdir(parents=True)
    monkeypatch.setattr(tensors, "scratch_folder", lambda: str(scratch))
    with tarfile.open(tmp_path / "up.tar", "w") as packed:
        packed.add(MICRO / "vocab.txt", "first.txt")
        packed.add(MICRO / "vocab.txt", "../../left.txt")
    with pytest.raises(UserError, match="outside the destination"):
        find_model(tmp_path / "up.tar")
    assert not list(tmp_path.rglob("left.txt"))
    found = find_model(zipped(tmp_path / "...zip", "../../"))
    assert list((tmp_path / "a").iterdir()) == [scratch]
    assert Path(found.folder).resolve() == scratch


def test_archives_that_are_refused(tmp_path, monkeypatch):
    cut = zipped(tmp_path / "cut.zip", "")
    cut.write_bytes(cut.read_bytes()[:-1000])
    for path, cause in [
        (cut, "could not be unpacked"),
        (zipped(tmp_path / "none.zip"), "no model's weights"),
        (zipped(tmp_path / "two.zip", "a/", "b/"), r"several models \(a, b\)"),
        (tmp_path / "absent.zip", "does not exist"),
    ]:
        with pytest.raises(UserError, match=cause):
            find_model(path)
    monkeypatch.setattr(files, "MAX_ARCHIVE_BYTES", 1000)
    for path in (zipped(tmp_path / "large.zip", ""), FILES / "garden_23.tar.xz"):
        with pytest.raises(UserError, match="holds more than"):
            find_model(path)
