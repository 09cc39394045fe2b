"""Has transformers write a tiny model of each family with each head, and records its outputs.

Run it where transformers and PyTorch are installed: python make_files.py
It writes only the files that are missing. Those here are from transformers 5.27.1.
"""

import pathlib
import tarfile
import tempfile
import zlib

import numpy as np
import torch
import transformers

WORDS, LENGTHS = 198, (100, 23, 3)  # 100 tokens reach MPNet's last bucket
SIZES = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"vocab_size": WORDS, "max_position_embeddings": 104}
USUAL = SIZES | {"intermediate_size": 12, "layer_norm_eps": 1e-3}
MODERN = SIZES | {"intermediate_size": 12, "norm_eps": 1e-3, "local_attention": 8}
MODERN |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
# As the published configs have it. The longest text passes the buckets and max_position_embeddings.
DEBERTA = USUAL | {
    "max_position_embeddings": 64,
    "relative_attention": True,
    "position_buckets": 8,
    "pos_att_type": "p2c|c2p",
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
# The other value of each option.
DEBERTA_OPTIONS = USUAL | {
    "relative_attention": True,
    "max_relative_positions": 12,
    "pos_att_type": ["c2p", "p2c"],
    "type_vocab_size": 2,
    "conv_kernel_size": 5,
}
CONFIGS = {
    "distilbert": ("DistilBert", SIZES | {"hidden_dim": 12}),
    "roberta": ("Roberta", USUAL | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRoberta", USUAL | {"hidden_act": "relu", "pad_token_id": 3}),
    "electra": ("Electra", USUAL | {"embedding_size": 6, "hidden_act": "gelu_new"}),
    "mpnet": ("MPNet", USUAL),
    "modernbert": ("ModernBert", MODERN | {"num_hidden_layers": 4, "classifier_pooling": "mean"}),
    # Its last layer is a local one.
    "modernbert-biased": (
        "ModernBert",
        MODERN | BIASES | {"global_rope_theta": 50.0, "local_rope_theta": 7.0},
    ),
    "albert": ("Albert", USUAL | {"embedding_size": 6, "num_hidden_layers": 3}),
    "deberta-v3": ("DebertaV2", DEBERTA),
    "deberta-v2": (
        "DebertaV2",
        DEBERTA
        | {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 4, "legacy": False},
    ),
    "deberta-options": ("DebertaV2", DEBERTA_OPTIONS),
}
HEADS = {
    "encoder": ("Model", {}),
    "classifier": ("ForSequenceClassification", {"id2label": dict(enumerate("abc"))}),
    "regression": ("ForSequenceClassification", {"num_labels": 1}),
    "tagging": ("ForTokenClassification", {"id2label": dict(enumerate(["O", "B-X", "I-X"]))}),
    "squad": ("ForQuestionAnswering", {}),
    "pretraining": ("ForMaskedLM", {}),
}


def randomize(model):
    """Every weight matters. The heads of a family get one encoder, which compresses well."""
    for name, weight in model.named_parameters():
        name = name.removeprefix(f"{model.base_model_prefix}.")
        values = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.5, weight.shape)
        values += "norm" in name.lower() and name.endswith("weight")
        weight.data = torch.tensor(np.round(values * 64) / 64, dtype=torch.float32)


def record(folder, class_name, keys):
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**keys)).eval()
    randomize(model)
    model.save_pretrained(folder)
    mask = np.arange(LENGTHS[0]) < np.array(LENGTHS)[:, None]
    ids = np.random.RandomState(0).randint(5, WORDS, mask.shape)
    inputs = {"input_ids": np.where(mask, ids, model.config.pad_token_id), "attention_mask": mask}
    if getattr(model.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = mask & (np.arange(LENGTHS[0]) > 9)
    with torch.no_grad():
        outputs = model(**{name: torch.tensor(values).long() for name, values in inputs.items()})
    kept = {name: values.astype(np.int32) for name, values in inputs.items()}
    for name, values in outputs.items():
        values = values.numpy()[mask] if values.shape[:2] == mask.shape else values.numpy()
        kept[name] = values[:, ::20] if values.shape[-1] == WORDS else values
    np.savez(folder / "recorded.npz", **kept)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    for family, (prefix, keys) in CONFIGS.items():
        path = pathlib.Path(__file__).parent / "files" / f"{family}.tar.xz"
        if path.exists():
            continue
        with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w:xz") as archive:
            for head, (suffix, own) in HEADS.items():
                record(pathlib.Path(scratch, head), prefix + suffix, keys | own)
                archive.add(pathlib.Path(scratch, head), head, filter=anonymous)
