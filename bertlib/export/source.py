"""The model that is being exported, and how an export is compared with it."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping

import numpy as np

import tokenization
from bertlib.errors import UserError
from bertlib.frameworks import keras, tf
from bertlib.models import dense_modules, loading, saving, sentence_settings, weights
from bertlib.models.choice import ModelChoice, ModelSettings, length_limit
from bertlib.models.metadata import ModelMetadata
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.models.stored_model import StoredModel
from bertlib.nn.pretrained import NEXT_SENTENCE, Head, PretrainedModel
from bertlib.tasks.embedding.predicting import finish_vectors, pool_tokens
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import TOKEN_FEATURES

Arrays = Mapping[str, np.ndarray]

TOLERANCE = 1e-4  # times an output's largest magnitude, where that is above 1

_TIED_COPY = "cls/predictions/decoder/kernel"  # of the word embeddings, in some Hugging Face files
_ELECTRAS_TRAINING = ("generator/", "generator_predictions/", "discriminator_predictions/")


@dataclasses.dataclass
class Source:
    """One head of a stored model, loaded in float32."""

    stored: StoredModel  # with the metadata that holds for the loaded weights
    model: PretrainedModel
    weights: dict[str, keras.Variable]  # by checkpoint name; only those that were stored
    other_heads: dict[str, np.ndarray]  # which only a checkpoint has room for
    tokenizer: Tokenizer | None
    max_seq_length: int
    sentence: SentenceSettings | None  # of an encoder that has some, or of a classifier

    @property
    def head(self) -> Head:
        return self.model.HEAD

    @property
    def long_texts(self) -> str | None:
        """How a classifier reads a long text, unless it just truncates."""
        return self.model.head_record().get("long_texts")

    @property
    def reads_pairs(self) -> bool | None:
        """Whether a classifier was trained on pairs of texts, if that is known."""
        return self.stored.metadata.trained_on_pairs() if self.head.name == "classifier" else None

    def has(self, scope: str) -> bool:
        """Whether any stored variable's name begins so."""
        return any(name.startswith(scope) for name in self.weights)

    def outputs(
        self, input_ids: tf.Tensor, input_mask: tf.Tensor, segment_ids: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """What an export computes. Nothing here depends on a weight that the checkpoint lacks."""
        inputs = dict(zip(TOKEN_FEATURES, (input_ids, input_mask, segment_ids), strict=True))
        is_whole = all(map(self.has, self.head.optional_weights))
        outputs = {
            name: values
            for name, values in self.model.named_outputs(inputs).items()
            if is_whole or name not in self.head.optional_outputs
        }
        if "transitions" in outputs:  # a CRF's probabilities depend on where the words begin
            del outputs["probabilities"]
        if self.sentence and not self.head.weights:
            vectors = pool_tokens(outputs["sequence_output"], input_mask, self.sentence.pooling)
            outputs["embedding"] = finish_vectors(vectors, self.sentence)
        return outputs

    def copy_sentence_files(self, folder: str) -> None:
        """An encoder whose settings cannot be followed goes without them, as was asked."""
        if self.sentence or self.head.weights:
            length = self.max_seq_length if self.sentence else None
            saving.copy_sentence_files(self.stored, folder, length)

    @functools.cached_property
    def samples(self) -> list[tuple[Arrays, Arrays]]:
        """Inputs in two shapes, with padding and segments, and the model's outputs for them."""
        config = self.model.config
        rng = np.random.RandomState(0)
        samples: list[tuple[Arrays, Arrays]] = []
        for lengths in ([19, 11, 2], [7]):
            width = min(lengths[0], config.max_position_embeddings)
            mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int32)
            inputs = {
                "input_ids": rng.randint(config.vocab_size, size=mask.shape, dtype="i4") * mask,
                "input_mask": mask,
                "segment_ids": mask * (np.arange(width) > 4) * (config.type_vocab_size > 1),
            }
            samples.append((inputs, self.run(inputs)))
        return samples

    def run(self, inputs: Arrays) -> dict[str, np.ndarray]:
        """The model's outputs for a batch of ids."""
        outputs = self.outputs(*(tf.constant(inputs[name]) for name in TOKEN_FEATURES))
        return {name: values.numpy() for name, values in outputs.items()}

    def check(self, run_export: Callable[[Arrays], Arrays]) -> float:
        """The largest difference between an export and the model. Refuses a large one."""
        return max(compare(expected, run_export(inputs)) for inputs, expected in self.samples)

    def check_by_loading(self, folder: str) -> float:
        """As `check`, for an export that this project can load itself."""
        copy = load(ModelChoice(ModelSettings(init_checkpoint=folder)), self.head.name)
        for name, variable in copy.weights.items():
            if not np.array_equal(variable.numpy(), self.weights[name].numpy()):
                raise failed_check(f"{name} has changed")
        return self.check(copy.run)


def load(choice: ModelChoice, head: str | None, max_seq_length: int | None = None) -> Source:
    """Loads the named head, or else the model's own, with its other heads beside it."""
    stored = choice.require_initial()
    tokenizer = None
    lower_case = choice.stated_casing()
    if choice.stored:
        lower_case = choice.casing()
        tokenizer = tokenization.from_stored(choice.stored, lower_case)
    flags = stored.metadata.flags_of_use()

    classes = [*loading.heads_of(stored), loading.head_class("encoder")]
    available = {each.HEAD.name: each for each in classes}
    own = classes[0].HEAD.name
    if head not in (None, *available):
        raise UserError(
            f"{stored.name} has no {head} head. Give as --head one of {', '.join(available)}."
        )
    if head not in (None, own):  # the stored task and labels are those of the model's own head
        metadata = ModelMetadata(base_model=stored.metadata.base_model)
        stored = dataclasses.replace(stored, metadata=metadata)
    loaded = loading.load_model(stored, available[head or own], choice.config, dtype="float32")
    variables = _stored_variables(loaded)
    other_heads = {} if head else _other_heads(loaded.stored, variables)

    sentence = None
    if loaded.model.HEAD.name == "classifier":
        sentence = sentence_settings.read_for_classifier(stored)
    elif loaded.model.HEAD.name == "encoder":
        sentence = _sentence_settings(stored, head)
    usual_length = (sentence and sentence.max_length) or flags.get("max_seq_length")
    length = length_limit(choice.config, max_seq_length, usual_length)
    if max_seq_length or usual_length:
        flags["max_seq_length"] = length

    metadata = stored.metadata.after_folding()
    metadata.flags = flags or None
    metadata.do_lower_case = lower_case
    metadata.thresholds = getattr(loaded.model, "thresholds", None)
    stored = dataclasses.replace(stored, metadata=metadata)
    return Source(stored, loaded.model, variables, other_heads, tokenizer, length, sentence)


def _sentence_settings(stored: StoredModel, head: str | None) -> SentenceSettings | None:
    """Refuses to drop steps that cannot be followed, unless the bare encoder is asked for."""
    try:
        settings = sentence_settings.read(stored)
    except UserError as error:
        if head:
            return None
        cause = str(error).partition(" Give --pooling")[0]
        raise UserError(f"{cause} To export the encoder alone, give --head=encoder.") from error
    has_pooling = any(map(os.path.dirname, stored.sentence_files()))  # in a folder of its own
    return settings if has_pooling else None


def _stored_variables(loaded: loading.Loaded) -> dict[str, keras.Variable]:
    """Random variables must never be exported. A part that the head can do without is left out."""
    head = loaded.model.HEAD
    stored = loaded.stored
    variables = loaded.model.named_weights()
    missing = [name for name in variables if name not in stored.shapes or name in loaded.replaced]
    if needed := [name for name in missing if not name.startswith(head.optional_weights)]:
        raise UserError(
            f"{stored.path} lacks {', '.join(needed)}, which its {head.name} head needs. "
            "Train the head first, or give --head=encoder."
        )
    absent = head.optional_weights  # each of these needs those before it
    while absent and not any(name.startswith(absent[0]) for name in missing):
        absent = absent[1:]
    variables = {name: value for name, value in variables.items() if not name.startswith(absent)}
    for name, variable in variables.items():
        if not np.isfinite(variable.numpy()).all():
            raise UserError(
                f"{stored.path}: {name} holds NaN or infinity, as after training has diverged. "
                "Export an earlier checkpoint."
            )
    return variables


def _other_heads(
    stored: weights.Weights, loaded: Mapping[str, keras.Variable]
) -> dict[str, np.ndarray]:
    """The variables of the model's further heads. Refuses to drop an unknown layer unasked."""
    rest = [name for name in stored.model_names() if name not in (*loaded, _TIED_COPY)]
    rest = [name for name in rest if name.rpartition("/")[0] not in stored.shapes]  # no moments
    # The Dense modules go with the sentence settings.
    rest = [n for n in rest if not n.startswith((*_ELECTRAS_TRAINING, dense_modules.SCOPE))]
    starts: tuple[str, ...] = (NEXT_SENTENCE,)
    for model_class in map(loading.head_class, loading.HEADS):
        if model_class.is_in(stored):
            starts += model_class.HEAD.weights
    known = [name for name in rest if name.startswith(starts)]
    unknown = [name for name in rest if name not in known and name.endswith(("kernel", "weights"))]
    if unknown:
        raise UserError(
            f"{stored.path} has layers that no export can represent: {weights.summarize(unknown)}. "
            "To leave them out, name the part to export with --head, such as --head=encoder."
        )
    return {name: stored.read(name) for name in known}


def compare(expected: Arrays, actual: Arrays) -> float:
    """The largest difference in any of the expected outputs. Refuses a large one."""
    largest = 0.0
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            raise failed_check(f"it gives no {name} of the shape {values.shape}")
        difference = float(np.abs(actual[name] - values).max())
        allowed = TOLERANCE * max(1.0, np.abs(values).max()) if values.dtype.kind == "f" else 0
        if not difference <= allowed:
            raise failed_check(f"its {name} differs from the model's by {difference:.2g}")
        largest = max(largest, difference)
    return largest


def failed_check(cause: str) -> UserError:
    """The refusal of an export that does not compute what the model does."""
    return UserError(
        f"The export failed its check and was discarded: {cause}. "
        "Update the packages that this format needs, or choose another --format."
    )
