"""Has other libraries write tiny random BERTs, and records their outputs beside them.

    python make_files.py NAME...

Each function below writes files/NAME.tar.xz, which holds model/ and expected.npz. A name's last
word says which environment it needs; without one of these, it needs the first.

        Python 3.11: tensorflow 2.19.1, tf-keras 2.19.0, tensorflow-text 2.19.0, keras-hub 0.22.2,
        tf-models-official 2.19.1, tensorflow-hub 0.16.1, transformers 4.44.2, keras 3.16.0
    _23 Python 3.7: tensorflow-cpu 2.3.4, tf-models-official 2.3.0
    _21 The same, with tf-models-official 2.1.0.dev1
    _15 Python 3.7: tensorflow 1.15.5, tensorflow-hub 0.9.0, bert-tensorflow 1.0.1
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the cat dog sat on mat ##s a b c ."
SIZES = {
    "vocab_size": 16,
    "hidden_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 10,
    "max_position_embeddings": 16,
    "type_vocab_size": 2,
}
IDS = np.array([[2, 5, 6, 3, 8, 4, 10, 3], [2, 7, 11, 4, 3, 0, 0, 0]], np.int32)
MASK = (IDS != 0).astype(np.int32)
SEGMENTS = np.array([[0, 0, 0, 0, 1, 1, 1, 1], [0] * 8], np.int32)
POSITIONS = np.array([[5, 1], [3, 2]], np.int32)
LISTED = [IDS, MASK, SEGMENTS]
NAMED = {"input_word_ids": IDS, "input_mask": MASK, "input_type_ids": SEGMENTS}
RANDOM = np.random.RandomState(0)


def random_like(variable):
    """Large enough that the two forms of GELU give different outputs."""
    values = RANDOM.normal(1 if "gamma" in variable.name else 0, 0.5, tuple(variable.shape))
    return (np.round(values * 16) / 16).astype(np.float32)  # so that they compress well


def randomize(model):
    for variable in model.weights:
        variable.assign(tf.cast(random_like(variable), variable.dtype))


def write_vocab(path="model/vocab.txt"):
    Path(path).write_text("\n".join(WORDS.split()) + "\n")
    return path


def write_config(**changes):
    Path("model/bert_config.json").write_text(json.dumps({**SIZES, **changes}))


def encoded(outputs):
    return {name: outputs[name] for name in ("sequence_output", "pooled_output")}


# Model Garden


def garden_config(kind="bert", **changes):
    from official.nlp.configs import encoders

    sizes = dict(SIZES)
    sizes["num_layers"] = sizes.pop("num_hidden_layers")
    config = encoders.EncoderConfig({"type": kind, kind: sizes})
    vars(config.get()).update(changes)  # which, unlike `override`, takes a function too
    return config


def garden_encoder(kind="bert", **changes):
    from official.nlp.configs import encoders

    encoder = encoders.build_encoder(garden_config(kind, **changes))
    encoder(NAMED)
    randomize(encoder)
    return encoder


def save_encoder(encoder):
    tf.train.Checkpoint(encoder=encoder).write("model/bert_model.ckpt")
    write_vocab()
    return encoded(encoder(NAMED))


def garden_numbered():
    write_config(num_hidden_layers=11)
    return save_encoder(garden_encoder(num_layers=11))


def garden_named():
    return save_encoder(garden_encoder("bert_v2"))


def garden_projected():
    return save_encoder(garden_encoder(embedding_size=6))


def garden_albert():
    return save_encoder(garden_encoder("albert", embedding_width=12))


def train_task(task_class, config, inputs=NAMED):
    """The files of a training run: the whole model, its optimizer, and params.yaml."""
    import tf_keras
    from official.core import config_definitions, train_utils

    model = task_class(config).build_model()
    model(inputs)
    optimizer = tf_keras.optimizers.legacy.Adam()
    weights = model.trainable_weights
    optimizer.apply_gradients([(tf.ones_like(weight), weight) for weight in weights])
    randomize(model)
    checkpoint = tf.train.Checkpoint(
        global_step=optimizer.iterations, model=model, optimizer=optimizer, **model.checkpoint_items
    )
    tf.train.CheckpointManager(checkpoint, "model", 1).save(7)
    train_utils.serialize_config(config_definitions.ExperimentConfig(task=config), "model")
    write_vocab()
    return model(inputs)


def garden_pretraining():
    from official.nlp.tasks import masked_lm

    head = {"inner_dim": 12, "num_classes": 2, "name": "next_sentence"}
    config = masked_lm.MaskedLMConfig()
    config.override({"model": {"encoder": garden_config().as_dict(), "cls_heads": [head]}}, False)
    inputs = {**NAMED, "masked_lm_positions": POSITIONS}
    outputs = train_task(masked_lm.MaskedLMTask, config, inputs)
    return {
        "sequence_output": outputs["sequence_output"],
        "masked_lm": outputs["mlm_logits"],
        "next_sentence": outputs["next_sentence"],
    }


def garden_classifier(use_encoder_pooler=False, **changes):
    from official.nlp.tasks import sentence_prediction as task

    model = task.ModelConfig(
        num_classes=3, use_encoder_pooler=use_encoder_pooler, encoder=garden_config(**changes)
    )
    config = task.SentencePredictionConfig(model=model)
    return {"classifier": train_task(task.SentencePredictionTask, config)}


def garden_relu_classifier():
    return garden_classifier(use_encoder_pooler=True, hidden_activation="relu")


def garden_norm_first():
    return garden_classifier(norm_first=True)


def garden_squad():
    from official.nlp.data.question_answering_dataloader import QADataConfig
    from official.nlp.tasks import question_answering as task

    model = task.ModelConfig(encoder=garden_config())
    config = task.QuestionAnsweringConfig(model=model, validation_data=QADataConfig())
    return {"squad": np.stack(train_task(task.QuestionAnsweringTask, config), -1)}


def garden_tagger():
    from official.nlp.tasks import tagging as task

    model = task.ModelConfig(encoder=garden_config())
    config = task.TaggingConfig(model=model, class_names=["O", "B-X", "I-X"])
    return {"tagger": train_task(task.TaggingTask, config)["logits"]}


def garden_23():
    from official.nlp.bert import bert_models, configs

    encoder = bert_models.get_transformer_encoder(configs.BertConfig(**SIZES), None)
    randomize(encoder)
    tf.train.Checkpoint(model=encoder).write("model/bert_model.ckpt")
    write_config()
    write_vocab()
    sequence, pooled = encoder(LISTED)
    return {"sequence_output": sequence, "pooled_output": pooled}


def garden_classifier_23():
    from official.nlp.bert import bert_models, configs

    model, _ = bert_models.classifier_model(configs.BertConfig(**SIZES), 3, 8)
    randomize(model)
    tf.train.Checkpoint(model=model).save("model/ctl_step_7.ckpt")
    write_config()
    write_vocab()
    return {"classifier": model(LISTED)}


# TF-Hub


def hub_with_mlm(path="model", with_mlm=True, **changes):
    from official.nlp.tools import export_tfhub_lib

    settings = {"encoder_config": garden_config(**changes), "with_mlm": with_mlm}
    _, source = export_tfhub_lib._create_model(**settings)
    randomize(source)
    items = source.checkpoint_items if with_mlm else {"encoder": source}
    checkpoint = tf.train.Checkpoint(**items).save("source/ckpt")
    export_tfhub_lib.export_model(
        path,
        model_checkpoint_path=checkpoint,
        vocab_file=write_vocab("vocab.txt"),
        do_lower_case=False,
        **settings,
    )
    model = tf.saved_model.load(path)
    outputs = encoded(model(NAMED))
    if with_mlm:
        outputs["masked_lm"] = model.mlm({**NAMED, "masked_lm_positions": POSITIONS})["mlm_logits"]
    return outputs


def hub_norm_first():
    return hub_with_mlm(with_mlm=False, norm_first=True, num_layers=1)


def hub_relu():
    return hub_with_mlm(with_mlm=False, hidden_activation="relu", num_layers=1)


def hub_exact_gelu():
    return hub_with_mlm(with_mlm=False, hidden_activation=tf.nn.gelu, num_layers=1)


def hub_swish():
    return hub_with_mlm(with_mlm=False, hidden_activation="swish", num_layers=1)


def hub_inside_keras():
    import tensorflow_hub as hub
    import tf_keras

    outputs = hub_with_mlm("inner", with_mlm=False, num_layers=1)
    inputs = {name: tf_keras.Input([None], dtype=tf.int32, name=name) for name in NAMED}
    pooled = hub.KerasLayer("inner", trainable=True)(inputs)["pooled_output"]
    tf_keras.Model(inputs, tf_keras.layers.Dense(1, name="mine")(pooled)).save("model")
    return outputs


def hub_23(**changes):
    from official.nlp.bert import configs, export_tfhub

    config = configs.BertConfig(**{**SIZES, **changes})
    _, encoder = export_tfhub.create_bert_model(config)
    randomize(encoder)
    checkpoint = tf.train.Checkpoint(model=encoder).save("source/ckpt")
    export_tfhub.export_bert_tfhub(config, checkpoint, "model", write_vocab("vocab.txt"), True)
    pooled, sequence = tf.saved_model.load("model")(LISTED)
    return {"sequence_output": sequence, "pooled_output": pooled}


def hub_exact_gelu_23():
    return hub_23(hidden_act=lambda x: x * (1 + tf.math.erf(x / 2**0.5)) / 2, num_hidden_layers=1)


def hub_21():
    from official.nlp import bert_modeling

    inputs = [tf.keras.Input([None], dtype=tf.int32, name=name) for name in NAMED]
    config = bert_modeling.BertConfig(**SIZES)
    model = bert_modeling.get_bert_model(*inputs, config=config, name="bert_model")
    randomize(model)
    model.vocab_file = tf.saved_model.Asset(write_vocab("vocab.txt"))
    model.do_lower_case = tf.Variable(True, trainable=False)
    model.save("model", include_optimizer=False, save_format="tf")
    pooled, sequence = tf.saved_model.load("model")(LISTED)
    return {"sequence_output": sequence, "pooled_output": pooled}


def hub_module_15(path="model", and_then=None):
    import tensorflow_hub as hub

    from bert import modeling

    def build():
        inputs = {name: tf.placeholder(tf.int32, [None, None]) for name in NAMED}
        model = modeling.BertModel(modeling.BertConfig(**SIZES), False, *inputs.values())
        hub.add_signature("tokens", inputs, encoded(vars(model)))
        vocab = tf.constant(os.path.abspath(write_vocab("vocab.txt")))
        tf.add_to_collection(tf.GraphKeys.ASSET_FILEPATHS, vocab)
        text = {"vocab_file": vocab, "do_lower_case": tf.constant(False)}
        hub.add_signature("tokenization_info", {}, text)

    with tf.Graph().as_default(), tf.Session() as session:
        module = hub.Module(hub.create_module_spec(build), trainable=True)
        outputs = module(NAMED, signature="tokens", as_dict=True)
        session.run([weight.assign(random_like(weight)) for weight in tf.global_variables()])
        module.export(path, session)
        if and_then:
            and_then(session)
        return session.run(outputs)


def hub_fine_tuned_15():
    write_config()
    write_vocab()

    def save(session):
        tf.train.Saver().save(session, "model/model.ckpt", 7, write_meta_graph=False)

    return hub_module_15("inner", save)


# transformers


def save_transformers(class_name, shard_size="1GB", **changes):
    import transformers

    model = getattr(transformers, class_name)(transformers.BertConfig(**SIZES, **changes))
    inputs = {"input_ids": IDS, "attention_mask": MASK, "token_type_ids": SEGMENTS}
    model(inputs)
    randomize(model)
    model.save_pretrained("model", max_shard_size=shard_size)
    tokenizer = transformers.BertTokenizer(write_vocab("vocab.txt"), do_lower_case=False)
    tokenizer.save_pretrained("model")
    return model(inputs)


def at_positions(logits):
    return tf.gather(logits, POSITIONS, batch_dims=1)


def h5_encoder(shard_size="1GB"):
    outputs = save_transformers("TFBertModel", shard_size)
    return {"sequence_output": outputs.last_hidden_state, "pooled_output": outputs.pooler_output}


def h5_sharded():
    return h5_encoder(shard_size=4000)


def h5_pretraining():
    outputs = save_transformers("TFBertForPreTraining")
    logits = at_positions(outputs.prediction_logits)
    return {"masked_lm": logits, "next_sentence": outputs.seq_relationship_logits}


def h5_masked_lm():
    return {"masked_lm": at_positions(save_transformers("TFBertForMaskedLM").logits)}


def h5_classifier():
    names = dict(enumerate(["bad", "fair", "good"]))
    outputs = save_transformers("TFBertForSequenceClassification", id2label=names)
    return {"classifier": outputs.logits}


def h5_tagger():
    names = dict(enumerate(["O", "B-X", "I-X"]))
    return {"tagger": save_transformers("TFBertForTokenClassification", id2label=names).logits}


def h5_squad():
    outputs = save_transformers("TFBertForQuestionAnswering")
    return {"squad": np.stack([outputs.start_logits, outputs.end_logits], -1)}


# keras-hub

KERAS_INPUTS = {"token_ids": IDS, "padding_mask": MASK, "segment_ids": SEGMENTS}


def keras_parts(dtype=None, **settings):
    import keras_hub

    backbone = keras_hub.models.BertBackbone(16, 2, 3, 12, 10, max_sequence_length=16, dtype=dtype)
    randomize(backbone)
    return backbone, keras_hub.models.BertTokenizer(WORDS.split(), **settings)


def preset_backbone():
    backbone, tokenizer = keras_parts(lowercase=False)
    backbone.save_to_preset("model")
    tokenizer.save_to_preset("model")
    return encoded(backbone(KERAS_INPUTS))


def preset_bfloat16():
    backbone, _ = keras_parts("bfloat16")
    backbone.save_to_preset("model")
    exact, _ = keras_parts()
    exact.set_weights([weight.astype(np.float32) for weight in backbone.get_weights()])
    return encoded(exact(KERAS_INPUTS))


def preset_classifier():
    import keras_hub

    backbone, tokenizer = keras_parts(lowercase=True)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor(tokenizer, sequence_length=12)
    model = keras_hub.models.BertTextClassifier(backbone, 3, preprocessor)
    randomize(model)
    model.save_to_preset("model")
    return {"classifier": model(KERAS_INPUTS)}


def preset_masked_lm():
    import keras_hub

    backbone, tokenizer = keras_parts(lowercase=True, strip_accents=True)
    preprocessor = keras_hub.models.BertMaskedLMPreprocessor(tokenizer, sequence_length=12)
    model = keras_hub.models.BertMaskedLM(backbone, preprocessor)
    randomize(model)
    model.save_to_preset("model")
    logits = model({**KERAS_INPUTS, "mask_positions": POSITIONS})
    return {**encoded(backbone(KERAS_INPUTS)), "masked_lm": logits}


def without_owner(entry):
    entry.uname = entry.gname = ""
    return entry


def main(names):
    target = Path(__file__).resolve().parent / "files"
    for name in names:
        scratch = tempfile.mkdtemp()
        os.chdir(scratch)
        os.mkdir("model")
        RANDOM.seed(0)
        outputs = globals()[name]()
        inputs = {"input_ids": IDS, "input_mask": MASK, "segment_ids": SEGMENTS}
        np.savez("expected.npz", **inputs, masked_lm_positions=POSITIONS, **outputs)
        with tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive:
            for path in ("model", "expected.npz"):
                archive.add(path, filter=without_owner)
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main(sys.argv[1:])
