"""The tf_model.h5 of transformers 4. Config and tokenizer lie beside it as for safetensors."""

import os

from bertlib.data import files, text_files
from bertlib.models.formats import contents, hdf5
from bertlib.models.formats.contents import Tensors

FORMAT = "a tf_model.h5 of transformers"
FILE_NAMES = ("tf_model.h5", "tf_model.h5.index.json")

# A path starts with a group and the model's name, which vary.
_NAMES = {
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


def open_tensors(path: str) -> Tensors:
    folder = os.path.dirname(path)
    parts = [path]
    if path.endswith(".json"):
        names = sorted(set(text_files.read_json(path)["weight_map"].values()))
        parts = [os.path.join(folder, os.path.basename(name)) for name in names]
    config = os.path.join(folder, "config.json")
    classes = text_files.read_json(config).get("architectures") if files.exists(config) else None
    head_scope = "cls/tagger/" if "BertForTokenClassification" in (classes or []) else ""
    tensors = {}
    for part in parts:
        for stored_name, tensor in hdf5.open_tensors(part).items():
            if name := contents.translate(stored_name, _NAMES):
                tensors[head_scope + name if name.startswith("output_") else name] = tensor
    contents.require_bert(tensors, [], path, FORMAT)
    return contents.in_original_shapes(tensors)
