"""Hugging Face folders in the original's terms: their config, labels and weights."""

import collections
import functools
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from bertlib.configs import families
from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.models.formats import tensors
from bertlib.models.formats.tensors import Tensor, Tensors
from bertlib.models.metadata import CLASSIFIER_OPTIONS, ModelMetadata, read_object
from bertlib.tokenizer.reading import read_casing, read_max_length

if TYPE_CHECKING:
    import safetensors

CONFIG_NAME = "config.json"
CARD_NAME = "README.md"
# Keys of the config for what transformers has no key for.
OPTIONS_KEY = "bert_classifier"
FLAGS_KEY = "bert_flags"
PROBLEM_TYPES = {
    "classification": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}
SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json")
H5_FILES = ("tf_model.h5", "tf_model.h5.index.json")  # of transformers 4
WEIGHT_FILES = (*SAFETENSORS_FILES, *H5_FILES)

_HEADS = {
    "MultipleChoice": "multiple_choice",
    "TokenClassification": "tagging",
    "QuestionAnswering": "squad",
}
_MOST_LABELS = 1_000_000
_SQUAD_2 = re.compile(r"squad[-_ ]?v?2(?![1-9]|0\d)", re.IGNORECASE)  # but no squad_2024
# A path in a tf_model.h5 starts with a group and the model's name, which vary.
_H5_NAMES = {
    rf"(?:.*/)?{pattern}:0": name
    for pattern, name in {
        r"(bert/embeddings/\w+_embeddings)/(?:weight|embeddings)": r"\1",
        r"bert/encoder/layer_\._(\d+/.*)": r"bert/encoder/layer_\1",
        r"(bert/(?:embeddings/LayerNorm|pooler/dense)/\w+)": r"\1",
        r"mlm___cls/predictions/bias": "cls/predictions/output_bias",
        r"mlm___cls/(predictions/transform/.*)": r"cls/\1",
        r"nsp___cls/seq_relationship/kernel": "cls/seq_relationship/output_weights",
        r"nsp___cls/seq_relationship/bias": "cls/seq_relationship/output_bias",
        r"qa_outputs/kernel": "cls/squad/output_weights",
        r"qa_outputs/bias": "cls/squad/output_bias",
        r"classifier/kernel": "output_weights",
        r"classifier/bias": "output_bias",
    }.items()
}


def translate_config(config: dict[str, Any], place: str) -> dict[str, Any]:
    """The content of a config.json, as that of a bert_config.json."""
    return families.marked(families.of(config, place).our_config(config, place))


def read_config(path: str) -> dict[str, Any]:
    """A config file of either kind, as the content of a bert_config.json."""
    config = text_files.read_json(path, limit=text_files.MAX_CONFIG_SIZE)
    if not isinstance(config, dict):
        raise UserError(f'{path} must hold one JSON object, as in {{"vocab_size": 30522}}.')
    return translate_config(config, path) if _is_hugging_face(config, path) else config


def _is_hugging_face(config: dict[str, Any], path: str) -> bool:
    folder, name = os.path.split(path)
    is_descendant = families.of(config, path).model_type != "bert"
    if "exact_gelu" in config:  # which only this project writes
        return False
    if is_descendant:
        return True
    if name == "bert_config.json":
        return False
    if any(key in config for key in ("model_type", "architectures", "transformers_version")):
        return True
    return name == CONFIG_NAME and _has_weights(folder)


def _has_weights(folder: str) -> bool:
    return any(files.exists(os.path.join(folder, name)) for name in WEIGHT_FILES)


def has_model_config(folder: str) -> bool:
    """Whether the folder's config.json is a model's. Other tools leave files of that name too."""
    if _has_weights(folder):
        return files.exists(os.path.join(folder, CONFIG_NAME))
    try:
        keys = read_object(folder, CONFIG_NAME).keys()
        return "vocab_size" in keys and bool(keys & {"num_attention_heads", "n_heads"})
    except UserError:
        return False


def _is_for(config: dict[str, Any], task: str) -> bool:
    """Whether the model's class is named so after "For", as in BertForMultipleChoice."""
    names = config.get("architectures") or []
    return any(str(name).endswith(f"For{task}") for name in names if isinstance(names, list))


def _head(config: dict[str, Any]) -> str:
    """Which head the weights named "classifier" belong to."""
    return next((head for task, head in _HEADS.items() if _is_for(config, task)), "classifier")


def answers_questions(folder: str) -> bool:
    """Whether the folder's config is that of a SQuAD model."""
    return _head(read_object(folder, CONFIG_NAME)) == "squad"


def read_metadata(folder: str, name: str) -> ModelMetadata:
    """The casing, length and head that a folder states. `name` is the model's."""
    place = os.path.join(folder, CONFIG_NAME)
    config = read_object(folder, CONFIG_NAME)
    metadata = ModelMetadata(read_casing(folder))
    labels = _read_labels(config, place)
    if labels != _unnamed_labels(len(labels)):
        metadata.labels = labels
    if _head(config) == "tagging":
        metadata.problem_type = "tagging"
    elif _head(config) == "multiple_choice":
        metadata.labels = None
        metadata.problem_type = "multiple_choice"
    elif _head(config) == "squad":
        metadata.labels = None
        metadata.version_2_with_negative = _learned_squad_2(folder, name) or None
    else:
        _describe_classifier(metadata, config, labels, place)

    flags = _read_own_key(config, FLAGS_KEY, place)
    for key in flags.keys() & {"version_2_with_negative", "reads_pairs"}:
        metadata = metadata.updated({key: flags[key]})
    if length := _read_length(folder, config):
        flags = flags | {"max_seq_length": length}
    metadata.flags = flags or None
    options = _read_own_key(config, OPTIONS_KEY, place)
    metadata = metadata.updated({key: options.get(key) for key in CLASSIFIER_OPTIONS})
    metadata.check(place)
    return metadata


def _read_own_key(config: dict[str, Any], key: str, place: str) -> dict[str, Any]:
    content = config.get(key) or {}
    if not isinstance(content, dict):
        raise UserError(f"{place}: {key} must be a JSON object. Restore the file.")
    return content


def _unnamed_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def _read_labels(config: dict[str, Any], place: str) -> list[str]:
    """As in transformers, a num_labels that contradicts id2label takes its place."""
    names = config.get("id2label") or {}
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise UserError(
            f"{place}: id2label is {names!r:.60}, but must give a name for each number from 0, "
            'as in {"0": "sad", "1": "glad"}. Mend it.'
        )
    count = config.get("num_labels")
    if count in (None, len(names)):
        return [str(names[str(index)]) for index in range(len(names))]
    if type(count) is not int or not 0 <= count <= _MOST_LABELS:
        raise UserError(
            f"{place}: num_labels is {count!r:.60}, but must be a whole number up to "
            f"{_MOST_LABELS:,}. Mend it."
        )
    return _unnamed_labels(count)


def _describe_classifier(
    metadata: ModelMetadata, config: dict[str, Any], labels: list[str], place: str
) -> None:
    """Reads the outputs as the pipeline of transformers does.

    One unnamed output is the exception: it is a cross-encoder's score, which stays a logit.
    """
    stated = config.get("problem_type")
    if stated not in (None, *PROBLEM_TYPES.values()):
        raise UserError(
            f"{place}: problem_type is {stated!r:.60}, but must be one of "
            f"{', '.join(PROBLEM_TYPES.values())}. Mend it."
        )
    is_single = len(labels) == 1
    if stated == PROBLEM_TYPES["regression"] or (is_single and not stated and not metadata.labels):
        metadata.problem_type = "regression"
        metadata.labels = []
    elif stated == PROBLEM_TYPES["multi_label"] or (is_single and not stated):
        metadata.problem_type = "multi_label"
    elif metadata.labels:
        metadata.problem_type = "classification"

    repeated = [label for label, count in collections.Counter(labels).items() if count > 1]
    if is_single and stated == PROBLEM_TYPES["classification"]:
        metadata.unusable_head = f"its problem_type is {stated}, but it has only one label"
    elif repeated:
        metadata.unusable_head = (
            f"id2label in its {CONFIG_NAME} has {repeated[0]!r:.40} more than once, where each "
            "output needs a name of its own"
        )


def _read_length(folder: str, config: dict[str, Any]) -> int | None:
    """The length at which to use the model, unless the scripts' own defaults are to hold.

    Nearly every tokenizer states all that its encoder can read. Only for a classifier or a tagger
    is that a length to follow, and for an export of ours, which states the trained one.
    """
    ours = translate_config(config, folder)
    most = ours["max_position_embeddings"]
    if type(most) is not int:  # the config's own check names that
        return None
    if ours.get("positions_follow_padding") and type(ours["pad_token_id"]) is int:
        most -= ours["pad_token_id"] + 1
    stated = read_max_length(folder)
    if isinstance(stated, int | float) and 3 <= stated < most:
        return int(stated)
    tasks = ("SequenceClassification", "TokenClassification", "MultipleChoice")
    return most if any(_is_for(config, task) for task in tasks) else None


def _learned_squad_2(folder: str, name: str) -> bool:
    """transformers has no key for it, so the data sets on the model's card tell, or its name."""
    path = os.path.join(folder, CARD_NAME)
    card = files.read_bytes(path).decode("utf-8-sig", "replace") if files.exists(path) else ""
    header = card.split("---")[1] if card.lstrip().startswith("---") else ""
    datasets = re.search(r"(?ms)^datasets:(.*?)(^\w|\Z)", header)  # up to the next key
    if datasets and re.search(r"\w", datasets[1]):
        return bool(_SQUAD_2.search(datasets[1]))
    own_name = os.path.basename(name.partition("@")[0].rstrip("/"))
    return bool(_SQUAD_2.search(f"{own_name} {os.path.basename(os.path.abspath(folder))}"))


def is_weights_file(path: str) -> bool:
    """Whether a file holds weights as transformers stores them, or lists their shards."""
    is_safetensors = path.endswith((".safetensors", ".safetensors.index.json"))
    return is_safetensors or os.path.basename(path) in H5_FILES


def shards(path: str) -> list[str]:
    """The files that hold the tensors: those that an index lists, or else the file itself."""
    if not path.endswith(".json"):
        return [path]
    names = sorted(set(read_object(*os.path.split(path))["weight_map"].values()))
    for name in names:
        if os.path.isabs(name) or ".." in re.split(r"[/\\]", name):
            raise UserError(f"{path} lists {name!r:.80}, outside its folder. Restore the file.")
    return [os.path.join(os.path.dirname(path), name) for name in names]


def open_tensors(path: str) -> Tensors:
    """The tensors of a weights file and its shards, under the original's names."""
    config = read_object(os.path.dirname(path), CONFIG_NAME)
    if os.path.basename(path) in H5_FILES:
        return _open_h5(path, config)
    return _open_safetensors(path, config)


def _open_h5(path: str, config: dict[str, Any]) -> Tensors:
    if families.of(config, path) is not families.BERT:
        raise UserError(
            f"{path} is read only for a BERT. This model needs model.safetensors, which can be "
            f"made from its pytorch_model.bin. {tensors.how_to_unpickle()}"
        )
    head_scope = {"tagging": "cls/tagger/", "multiple_choice": "cls/choice/"}.get(_head(config), "")
    found = {}
    for shard in shards(path):
        for theirs, tensor in tensors.in_hdf5(shard).items():
            if name := tensors.translate(theirs, _H5_NAMES):
                found[head_scope + name if name.startswith("output_") else name] = tensor
    tensors.require_bert(found, [], path, "a tf_model.h5 of transformers")
    return tensors.in_original_shapes(found)


def _open_safetensors(path: str, config: dict[str, Any]) -> Tensors:
    import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
    import safetensors

    file_of: dict[str, safetensors.safe_open] = {}
    for shard in shards(path):
        file = safetensors.safe_open(tensors.local_copy(shard), framework="numpy")
        file_of |= dict.fromkeys(file.keys(), file)
    family = families.of(config, os.path.dirname(path))
    found = {}
    # One tensor of theirs may hold several of our variables, one below the other.
    for theirs, ours in family.our_names(list(file_of), _head(config), config).items():
        shape = tuple(file_of[theirs].get_slice(theirs).get_shape())
        if len(ours) > 1:
            shape = (shape[0] // len(ours), *shape[1:])
        for index, name in enumerate(ours):
            read = functools.partial(_read_part, file_of[theirs], theirs, index, len(ours))
            found[name] = Tensor(shape, read)
            if name.endswith("/kernel"):
                found[name] = found[name].transposed()
    return found


def _read_part(file: "safetensors.safe_open", name: str, index: int, count: int) -> np.ndarray:
    values = file.get_tensor(name).astype(np.float32, copy=False)
    return np.split(values, count)[index] if count > 1 else values
