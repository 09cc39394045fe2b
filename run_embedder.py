"""Fine-tunes an encoder into a sentence encoder. The data's columns decide the loss.

python run_embedder.py --init_checkpoint=sentence-transformers/all-MiniLM-L6-v2 \\
    --train_file=pairs.csv --eval_fraction=0.1 --output_dir=encoder --do_train --do_eval

  anchor, positive, and any negatives; or --data_dir in BEIR's layout:  in-batch contrastive
  sentence1, sentence2, and a score or a yes or no:                     CoSENT
  text and label:                                                       supervised contrastive
  text alone:                                                           SimCSE
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import modeling
from bertlib import command, console
from bertlib.data import files, text_files
from bertlib.data.python_data import Data
from bertlib.errors import UserError
from bertlib.frameworks import keras, tf
from bertlib.models import dense_modules, sentence_settings
from bertlib.models.choice import ModelChoice, length_limit
from bertlib.models.formats.tensors import Tensor
from bertlib.models.metadata import ModelMetadata
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.models.weights import Weights
from bertlib.nn.heads import TaskModel, Tensors
from bertlib.nn.layers import Dense
from bertlib.nn.mode import Mode
from bertlib.nn.pretrained import Head
from bertlib.settings import setting
from bertlib.tasks.embedding import contrastive, reading
from bertlib.tasks.embedding.examples import Examples
from bertlib.tasks.embedding.predicting import text_vectors
from bertlib.training.grad_cache import Contrastive
from bertlib.training.loop import Validation
from bertlib.training.output_folder import Outputs
from bertlib.training.run import Run
from bertlib.training.settings import OwnTextSettings

_MINED_NAME = "hard_negatives.json"
_BEFORE = "before_training"  # a key of the metadata
_VIEW_DROPOUT = 0.1


@keras.saving.register_keras_serializable("bert")
class BertEmbedder(TaskModel):
    """BERT, pooled. Calling it gives a vector for each text.

    Its only weights are those of any `dense` modules, each (inputs, outputs, has_bias, has_tanh).
    The loss is the sum of that of the whole vectors and those of their first `sizes` values.
    """

    HEAD = Head("embedder", arguments=("pooling", "dense"))

    def __init__(
        self,
        config: modeling.BertConfig | Mapping[str, Any] | modeling.BertModel,
        pooling: str = "mean",
        ranks_scores: bool = False,
        scale: float = contrastive.SCALE,
        sizes: Sequence[int] = (),
        dense: Sequence[Sequence[Any]] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bert = modeling.as_encoder(config)
        self.bert.freeze_pooler()
        self.config = self.bert.config
        self.pooling = pooling
        self.ranks_scores = ranks_scores
        self.scale = scale
        self.sizes = tuple(sizes)
        self.dense_layers = [_dense_layer(index, *form) for index, form in enumerate(dense)]
        self.finish_building()

    @property
    def dense(self) -> list[list]:
        return [
            [*layer.kernel.shape, layer.bias is not None, layer.activation is not None]
            for layer in self.dense_layers
        ]

    def load_stored(self, stored: Weights, unfit: frozenset[str]) -> list[str]:
        """Until they are trained here, Dense modules have their weights in files of their own."""
        is_trained = any(name.startswith(dense_modules.SCOPE) for name in stored.shapes)
        if self.dense and self.origin and not is_trained:
            stored = stored.with_tensors(
                {
                    f"{dense_modules.scope_of(index)}/{part}": Tensor(array.shape, array.copy)
                    for index, module in enumerate(sentence_settings.read(self.origin).dense)
                    for part, array in module.arrays().items()
                }
            )
        return super().load_stored(stored, unfit)

    def call(self, inputs: Tensors, training: bool = False) -> tf.Tensor:
        return self.vectors(inputs, self.bert.keras_mode(training))

    def vectors(self, batch: Tensors, mode: Mode) -> tf.Tensor:
        return self.row_outputs(batch, mode)["vectors"]

    def row_outputs(self, batch: Tensors, mode: Mode) -> Tensors:
        vectors = text_vectors(self.bert, batch, mode, self.pooling, [-1])["vectors"]
        for layer in self.dense_layers:
            vectors = layer(vectors)
        return {"vectors": tf.cast(vectors, tf.float32)}

    def batch_loss(self, vectors: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        loss = contrastive.cosent_loss if self.ranks_scores else contrastive.contrastive_loss
        return sum(loss(vectors[:, :size], targets, self.scale) for size in (None, *self.sizes))


def _dense_layer(index: int, inputs: int, outputs: int, has_bias: bool, has_tanh: bool) -> Dense:
    scope = dense_modules.scope_of(index)
    activation = tf.tanh if has_tanh else None
    return Dense(scope, (inputs, outputs), modeling.create_initializer(), activation, has_bias)


class Settings(reading.DataSettings, OwnTextSettings):
    """The script's flags, and the keywords of `fine_tune`."""

    max_seq_length: int = setting(
        128, "Tokens of a text. By default a sentence encoder's own.", least=3
    )
    num_train_epochs: float = 1.0
    optimizer: str = "adamw"
    do_predict: bool = setting(False, "Not here: for vectors, use run_inference.py.")
    pooling: str | None = setting(
        None, "By default the model's, or mean.", choices=("mean", "cls", "max")
    )
    query_prompt: str | None = setting(
        None, "Put before a row's first text. By default the model's."
    )
    document_prompt: str | None = setting(
        None, "Put before its other texts. By default the model's."
    )
    hard_negatives: int = setting(
        0, "For pairs, so many to mine for each with the starting model.", least=0, most=100
    )
    matryoshka_dims: list[str] | None = setting(
        None, "Smaller sizes at which the vectors should serve too, such as 64,128."
    )
    similarity_scale: float = setting(
        contrastive.SCALE, "The factor on cosines: 1 / temperature.", least=1e-3, most=1000
    )

    def check(self) -> None:
        if self.do_predict:
            raise UserError("For vectors, run run_inference.py or run_search.py on --output_dir.")
        super().check()

    def sizes(self, width: int) -> list[int]:
        """The smaller sizes that --matryoshka_dims names, from the largest down."""
        names = [name.strip() for name in self.matryoshka_dims or ()]
        if not all(name.isdecimal() and 0 < int(name) <= width for name in names):
            raise UserError(
                f"--matryoshka_dims is {','.join(names)}. Give sizes from 1 to the model's {width}."
            )
        return sorted(set(map(int, names)) - {width}, reverse=True)


def _sentence_settings(
    settings: Settings, choice: ModelChoice, is_symmetric: bool
) -> SentenceSettings:
    """The model's own, as far as no flag says otherwise."""
    try:
        own = sentence_settings.read(choice.source) if choice.source else SentenceSettings()
    except UserError:
        if not settings.pooling:
            raise
        own = SentenceSettings()
    if own.dense and settings.pooling and not choice.is_continued:
        console.say("--pooling sets the model's Dense module aside. To train it, leave that out.")
        own = dataclasses.replace(own, dense=())
    given = {"query": settings.query_prompt, "document": settings.document_prompt}
    prompts = {
        role: own.named_prompt(role) if text is None else text for role, text in given.items()
    }
    if is_symmetric and settings.document_prompt is None and not choice.is_continued:
        prompts["document"] = prompts["query"]
    others = {name: text for name, text in own.prompts.items() if name not in ("passage", "corpus")}
    length = settings.max_seq_length if "max_seq_length" in settings.given else None
    return dataclasses.replace(
        own,
        pooling=settings.pooling or own.pooling,
        pools_prompt=own.pools_prompt or bool(settings.pooling),
        normalize=True,
        max_length=length_limit(choice.config, length, own.max_length or settings.max_seq_length),
        prompts=others | prompts,
        prompt=prompts["query"] if prompts["query"] == prompts["document"] else own.prompt,
    )


def _require_same_vectors(run: Run[Settings], own: SentenceSettings) -> None:
    """A run's checkpoints are trained, chosen, scored and served with one set of settings."""
    stored = sentence_settings.read(run.choice.output)
    is_same = {
        "pooling": (own.pooling, own.pools_prompt) == (stored.pooling, stored.pools_prompt),
        "query_prompt": own.named_prompt("query") == stored.named_prompt("query"),
        "document_prompt": own.named_prompt("document") == stored.named_prompt("document"),
        "max_seq_length": own.max_length == stored.max_length,
    }
    if changed := [f"--{name}" for name in is_same if not is_same[name]]:
        raise UserError(
            f"{run.folder} holds an encoder with another {' and '.join(changed)}. Leave that out, "
            "or choose a new --output_dir and give this folder as --init_checkpoint."
        )


def _prepare_training(run: Run[Settings], own: SentenceSettings, data: reading.TextData) -> None:
    """Checks that the flags suit this kind of data, and has the sentence settings stored."""
    settings = run.settings
    config = run.config
    kind = data.kind
    if settings.hard_negatives and kind != reading.PAIRS:
        raise UserError(f"--hard_negatives needs pairs that belong together, but there are {kind}.")
    has_negatives = settings.hard_negatives or any(len(row) > 2 for row in data.rows)
    if settings.train_batch_size < 2 and not has_negatives:
        raise UserError(
            "The loss compares a batch's rows with each other. Raise --train_batch_size."
        )
    has_dropout = config.hidden_dropout_prob or config.attention_probs_dropout_prob
    if kind == reading.TEXTS and not has_dropout:
        console.say(f"Using a dropout of {_VIEW_DROPOUT}, or a text's two views would be equal.")
        config.hidden_dropout_prob = _VIEW_DROPOUT
    is_taken = files.exists(run.path(sentence_settings.MODULES_NAME))
    if is_taken and run.choice.output.metadata.task != BertEmbedder.HEAD.name:
        raise UserError(f"{run.folder} holds another sentence encoder. Choose a new --output_dir.")
    run.companions.append(lambda: sentence_settings.write(own, config.hidden_size, run.folder))


def _hard_negatives(run: Run[Settings], train: Examples) -> list[list[int]]:
    """They are kept, since a resumed run no longer has the model that found them."""
    if not (count := run.settings.hard_negatives):
        return []
    path = run.path(_MINED_NAME)
    key = f"{count} for each of {train.summary()}"
    kept = text_files.read_json(path) if run.step and files.exists(path) else None
    if isinstance(kept, dict) and key in kept:
        return kept[key]
    mined = train.mine(run.forward, count)
    console.say(f"Mined {sum(map(len, mined)):,} hard negatives at step {run.step}.")
    run.companions.append(lambda: files.write_json(path, {key: mined}))
    return mined


def _followed(settings: Settings, earlier: ModelMetadata) -> dict[str, Any]:
    """A later command reads the same columns, holds out the same rows and scores the same sizes."""
    names = ["matryoshka_dims"]
    if settings.train_file and settings.train_file == earlier.trained_with("train_file"):
        names += ["text_columns", "label_column", "label_case"]
    if not settings.eval_file and (settings.train_file or settings.data_dir):
        names.append("eval_fraction")
        held_out = earlier.trained_with("eval_fraction")
        if held_out is not None and settings.eval_fraction > held_out:
            raise UserError(
                f"Training held out only {held_out}, and so has seen some of these rows. "
                "Leave out --eval_fraction, or give an --eval_file."
            )
    stored = {name: earlier.trained_with(name) for name in names if name not in settings.given}
    return {name: value for name, value in stored.items() if value is not None}


def _run(settings: Settings) -> dict[str, float]:
    """The recipe: read the texts, build the model, train and evaluate."""
    with Run(settings, Outputs(train=[_MINED_NAME])) as run:
        settings = run.choose_model()
        run.claim(BertEmbedder.HEAD.name)
        settings = run.settle(**_followed(settings, run.earlier))

        starts_anew = settings.do_train and not run.choice.is_continued
        is_own_run = run.choice.metadata.task == BertEmbedder.HEAD.name and not starts_anew
        stored_split = (run.choice.metadata.own_data or {}) if is_own_run else None
        train_data, dev_data = reading.read_splits(
            settings, settings.do_train, settings.needs_dev_data, stored_split
        )
        is_symmetric = train_data is not None and train_data.kind != reading.PAIRS
        own = _sentence_settings(settings, run.choice, is_symmetric)
        sizes = settings.sizes(own.width(run.config.hidden_size))
        if run.earlier.task:
            _require_same_vectors(run, own)
        settings = run.settle(max_seq_length=own.max_length)
        train = Examples(train_data, own, run.tokenizer) if train_data else None
        dev = Examples(dev_data, own, run.tokenizer) if dev_data else None
        if train:
            texts = (text for row in train.data.rows for text in row)
            run.require_known_text(texts, settings.train_file or train.data.origin)
            _prepare_training(run, own, train.data)
            train.show(dev, run.tokenizer)

        model = run.load_model(
            BertEmbedder,
            pooling=own.pooling,
            ranks_scores=train is not None and train.data.kind == reading.SCORES,
            scale=settings.similarity_scale,
            sizes=sizes,
            dense=[
                (*each.kernel.shape, each.bias is not None, each.has_tanh) for each in own.dense
            ],
        )

        # For each dev set, the figures of the model that the run began with.
        before = run.metadata.other[_BEFORE] = run.earlier.other.get(_BEFORE, {})
        if train:
            schedule = run.plan(train, dev)
            run.metadata.own_data = train.data.split_record
            validation = Validation()
            if dev:
                evaluate = functools.partial(dev.evaluate, run.forward, sizes)
                validation = Validation(evaluate, f"eval_{dev.main_figure()}")
                if not run.step:
                    before[dev.scoring_key()] = figures = evaluate()
                    shown = ", ".join(f"{key} = {value:.4f}" for key, value in figures.items())
                    console.say(f"Before training: {shown}")
            drawn_from = train.to_draw(_hard_negatives(run, train))
            batches = contrastive.shuffled(drawn_from, train.sequences, run)
            run.fine_tune(
                batches, schedule, validation, Contrastive(model.vectors, model.batch_loss)
            )

        if dev and settings.do_eval:
            earlier = {f"{key}_before": x for key, x in before.get(dev.scoring_key(), {}).items()}
            run.report(dev.evaluate(run.finished_forward(), sizes) | earlier)
        return run.results()


def fine_tune(
    init_checkpoint: files.Path | None = None,
    output_dir: files.Path | None = None,
    train: Data | Sequence[str] | None = None,
    eval: Data | None = None,
    **settings: object,
) -> dict[str, float]:
    """The script from Python. It gives the figures of eval_results.txt.

    Each kind of data is a path, a list of dicts, a DataFrame or a Dataset, and implies its `do_`
    setting, as `eval_fraction` implies `do_eval`. `train` may also be a list of texts.
    """
    rows: Any = train
    if isinstance(train, list | tuple):
        rows = [{"text": row} if isinstance(row, str) else row for row in train]
    return _run(Settings.of_call(init_checkpoint, output_dir, settings, train=rows, eval=eval))


def main(argv: Sequence[str] | None = None) -> None:
    """Runs a command line, by default the process's own."""
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
