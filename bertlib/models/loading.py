"""From a stored model to a Keras model and back, and the table of heads and tasks."""

import dataclasses
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.models import checkpoints, hub, saving, weights
from bertlib.models.finding import find_model
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.models.weights import Weights
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.stored import StoredTokenizer

if TYPE_CHECKING:  # a converted model is served without TensorFlow
    from bertlib.nn.pretrained import PretrainedModel
    from modeling import BertConfig, BertModel

Model = TypeVar("Model", bound="PretrainedModel")

# These lie above this room, so each is named here and imported on use.
HEADS = {
    "encoder": "modeling:BertModel",
    "classifier": "run_classifier:BertClassifier",
    "multiple_choice": "bertlib.tasks.multiple_choice.model:BertMultipleChoice",
    "pretraining": "run_pretraining:BertPretrainer",
    "squad": "run_squad:BertQuestionAnswerer",
    "tagging": "run_tagger:BertTagger",
    "translation": "modeling_seq2seq:Seq2SeqModel",
}
TASKS = {
    "classify": "bertlib.tasks.classification.predicting:TextClassifier",
    "choose": "bertlib.tasks.multiple_choice.predicting:Chooser",
    "fill_mask": "bertlib.tasks.pretraining.predicting:MaskFiller",
    "embed": "bertlib.tasks.embedding.predicting:TextEmbedder",
    "tag": "bertlib.tasks.tagging.predicting:TextTagger",
    "answer": "bertlib.tasks.squad.predicting:TextAnswerer",
    "generate": "bertlib.tasks.pretraining.predicting:TextGenerator",
}


def head_class(name: str) -> "type[PretrainedModel]":
    """The Keras model that has the head of this name."""
    return pkgutil.resolve_name(HEADS[name])


def task_class(name: str) -> Callable:
    """The class that is made from a `ServedModel`, and then called on texts."""
    return pkgutil.resolve_name(TASKS[name])


class Loaded(NamedTuple, Generic[Model]):
    """A model with its stored weights set, and what of them it did not get."""

    model: Model
    stored: Weights
    untrained: list[str]  # variables that are used, but stay random
    replaced: frozenset[str]  # stored ones that were trained for something else

    def needed_untrained(self) -> list[str]:
        """The random variables that the head cannot do without."""
        optional = self.model.HEAD.optional_weights
        return [name for name in self.untrained if not name.startswith(optional)]


def load_model(
    found: StoredModel,
    model_class: type[Model],
    config: "BertConfig | Mapping[str, Any] | BertModel | None" = None,
    then: Callable[[Loaded], None] = lambda _: None,
    calibrated: bool = True,
    **arguments: Any,
) -> Loaded[Model]:
    """Builds a model and sets its weights. `config` may be an encoder for the head to share.

    If the weights prove damaged, here or in `then`, it starts again from the checkpoint before.
    A run that goes on training asks for weights that are not `calibrated`.
    """
    from bertlib.nn import layers
    from bertlib.nn.pretrained import PretrainedModel

    config = found.config() if config is None else config

    def load(stored: Weights) -> Loaded[Model]:
        if not isinstance(config, PretrainedModel):
            stored.require_sizes(config if isinstance(config, Mapping) else config.to_dict())
        metadata = found.metadata.at_step(checkpoints.step_in(stored))
        unusable: frozenset[str] = frozenset()
        if model_class.HEAD.name == "classifier" and model_class.is_in(stored):
            metadata = _of_classifier(metadata, stored)
            if metadata.unusable_head:
                _refuse_head(found.name, metadata.unusable_head, arguments)
                unusable = frozenset(model_class.HEAD.weights)
                metadata = ModelMetadata()
        given = model_class.stored_arguments(metadata, stored, arguments)
        with layers.undrawn(set(filter(weights.is_encoder, stored.shapes))):
            model = model_class(config=config, **given)
        model.origin = found
        replaced = model.unfit_names(metadata, stored) | unusable
        loaded = Loaded(model, stored, model.load_stored(stored, replaced), replaced)
        if calibrated and not replaced:
            model.take_calibration(metadata)
        then(loaded)
        return loaded

    return found.read(load)


def _of_classifier(metadata: ModelMetadata, stored: Weights) -> ModelMetadata:
    """The metadata, with what the number of the head's outputs adds to it."""
    (outputs,) = stored.shapes["output_bias"]
    reason = metadata.unusable_head
    if metadata.problem_type == "regression" and outputs > 1:
        reason = f"it is a regression with {outputs} outputs, and only one can be given"
    elif metadata.head == "classifier" and metadata.labels and len(metadata.labels) != outputs:
        reason = f"it has {outputs} outputs, but {len(metadata.labels)} labels"
    elif metadata.problem_type is None and outputs == 1:  # as a class, it would always be certain
        metadata = dataclasses.replace(metadata, problem_type="regression")
    return dataclasses.replace(metadata, unusable_head=reason)


def _refuse_head(name: str, reason: str, arguments: Mapping[str, Any]) -> None:
    """A caller that describes a head of its own gets a new one, and hears why."""
    cause = f"The head of {name} cannot be run faithfully: {reason}."
    if arguments.keys().isdisjoint(("labels", "num_labels", "problem_type")):
        raise UserError(
            f"{cause} Choose another model, or fine-tune this one. For its encoder alone, use "
            "export_model.py with --format=checkpoint --head=encoder."
        )
    console.warn(f"{cause} It is left out.")


def heads_of(found: StoredModel) -> "list[type[PretrainedModel]]":
    """The classes of a stored model's heads, its own first.

    Pre-training's comes last, since a checkpoint may still carry the head that it started with.
    """
    known = [head_class(name) for name in HEADS]
    classes = found.read(lambda stored: [each for each in known if each.is_in(stored)])
    rank = {"pretraining": 1, found.metadata.head: -1}
    return sorted(classes, key=lambda each: (rank.get(each.HEAD.name, 0), each.HEAD.name))


def from_pretrained(model_class: type[Model], name: files.Path, **arguments: Any) -> Model:
    """Loads a model by its name, and warns of the parts that stay random."""
    loaded = load_model(find_model(name), model_class, **arguments)
    if loaded.untrained:
        console.warn(f"{weights.summarize(loaded.untrained)}: newly initialized, and so untrained.")
    return loaded.model


def save_pretrained(
    model: "PretrainedModel", folder: files.Path, tokenizer: Tokenizer | None, overwrite: bool
) -> None:
    """Writes a folder that serves as the model does, with its length and sentence settings.

    The tokenizer is the given one, or else the one that the model came with.
    """
    origin = model.origin
    metadata = ModelMetadata().updated(model.head_record())
    own = None
    if tokenizer is not None:
        own = StoredTokenizer.of(tokenizer)
        metadata.do_lower_case = tokenizer.do_lower_case
    elif origin is not None:
        own = origin.stored_tokenizer()
        metadata.do_lower_case = origin.metadata.do_lower_case
    if origin is not None:
        metadata.flags = origin.metadata.flags_of_use() or None
        metadata.base_model = origin.metadata.base_model
    folder = os.fspath(folder)
    config = model.config.to_dict()
    saving.save(folder, model.named_weights(), config, own, metadata, overwrite)

    if origin is None:
        if overwrite:
            saving.remove_sentence_files(folder)
        return
    if not model.HEAD.weights:
        try:
            hub.add_files(origin.name, origin.folder, hub.SENTENCE_FILES)
        except UserError as error:  # a refusal could cost the weights that were just trained
            console.warn(f"{folder} may lack sentence settings. {error}")
    saving.copy_sentence_files(origin, folder)
