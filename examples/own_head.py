"""A program as forks of the original write them: a graph, a head of its own, and a Session.

python examples/own_head.py uncased_L-2_H-128_A-2 [STEPS]

The folder is one of Google's releases, with bert_config.json, vocab.txt and bert_model.ckpt.
"""

import pathlib
import sys

import tensorflow.compat.v1 as tf

from bert import modeling, optimization, run_classifier, tokenization

LENGTH, BATCH_SIZE, LEARNING_RATE = 32, 16, 1e-3


class ReviewProcessor(run_classifier.DataProcessor):
    def examples(self, name: str) -> list[run_classifier.InputExample]:
        _, *rows = self._read_tsv(pathlib.Path(__file__).parent / "reviews" / name)
        return [run_classifier.InputExample(n, row[0], label=row[1]) for n, row in enumerate(rows)]

    def get_labels(self) -> list[str]:
        return ["negative", "positive"]


def create_model(config: modeling.BertConfig, is_training: bool, batch: dict) -> tf.Tensor:
    """One logit for each text, from the mean of its tokens' vectors."""
    inputs = batch["input_ids"], batch["input_mask"], batch["segment_ids"]
    tokens = modeling.BertModel(config, is_training, *inputs, scope="bert").get_sequence_output()
    mask = tf.cast(batch["input_mask"], tf.float32)[:, :, None]
    mean = tf.reduce_sum(tokens * mask, axis=1) / tf.reduce_sum(mask, axis=1)
    initializer = modeling.create_initializer(0.02)
    weights = tf.get_variable("mood/weights", [config.hidden_size], initializer=initializer)
    return tf.linalg.matvec(mean, weights) + tf.get_variable("mood/bias", initializer=0.0)


def main(folder: str, steps: str = "100") -> None:
    config = modeling.BertConfig.from_json_file(f"{folder}/bert_config.json")
    tokenizer, processor = tokenization.FullTokenizer(f"{folder}/vocab.txt"), ReviewProcessor()

    def next_batch(name: str, is_training: bool) -> dict:
        features = run_classifier.convert_examples_to_features(
            processor.examples(name), processor.get_labels(), LENGTH, tokenizer
        )
        input_fn = run_classifier.input_fn_builder(features, LENGTH, is_training, False)
        dataset = input_fn({"batch_size": BATCH_SIZE if is_training else len(features)})
        return tf.data.make_one_shot_iterator(dataset).get_next()

    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(1)
        train, dev = next_batch("train.tsv", True), next_batch("dev.tsv", False)
        loss = tf.losses.sigmoid_cross_entropy(
            train["label_ids"], create_model(config, True, train)
        )
        with tf.variable_scope(tf.get_variable_scope(), reuse=True):
            guesses = tf.cast(create_model(config, False, dev) > 0, tf.int32)
        accuracy = tf.reduce_mean(tf.cast(tf.equal(guesses, dev["label_ids"]), tf.float32))

        checkpoint = f"{folder}/bert_model.ckpt"
        names, _ = modeling.get_assignment_map_from_checkpoint(tf.trainable_variables(), checkpoint)
        tf.train.init_from_checkpoint(checkpoint, names)
        print(f"Loaded {len(names)} of {len(tf.trainable_variables())} variables.")

        total = int(steps)
        train_op = optimization.create_optimizer(loss, LEARNING_RATE, total, total // 10, False)
        session.run(tf.global_variables_initializer())
        losses = [session.run([loss, train_op])[0] for _ in range(total)]
        print(f"Loss: {sum(losses[:10]) / 10:.3f} at first, {sum(losses[-10:]) / 10:.3f} at last")
        print(f"Accuracy: {session.run(accuracy):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
