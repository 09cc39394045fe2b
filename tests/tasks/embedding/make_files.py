"""Has sentence-transformers write two tiny models with Dense modules, and records their vectors.

Run it where that library is installed: python make_files.py
The file here is from sentence-transformers 6.3.
"""

import json
import pathlib
import tarfile
import tempfile

import torch
import transformers
from sentence_transformers import SentenceTransformer, models

HERE = pathlib.Path(__file__).parent
VOCAB = HERE.parents[1] / "reference" / "micro" / "vocab.txt"
TEXTS = ["The baker repaired the door.", "a boat", "", "an old map " * 9]


def steps_after_encoder():
    return {
        "labse": [models.Pooling(8, "cls"), models.Dense(8, 8), models.Normalize()],
        "two": [
            models.Pooling(8, "mean"),
            models.Dense(8, 14),
            models.Dense(14, 10, bias=False, activation_function=None),
        ],
    }


def write_encoder(folder):
    words = {word: index for index, word in enumerate(VOCAB.read_text("utf-8").splitlines())}
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 12, "max_position_embeddings": 32, "initializer_range": 0.4}
    config = transformers.BertConfig(vocab_size=len(words), **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(words).save_pretrained(folder)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    path = HERE / "dense_models.tar.xz"
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w:xz") as archive:
        write_encoder(f"{scratch}/encoder")
        for name, steps in steps_after_encoder().items():
            encoder = models.Transformer(f"{scratch}/encoder", max_seq_length=16)
            model = SentenceTransformer(modules=[encoder, *steps])
            folder = pathlib.Path(scratch, name)
            model.save(str(folder), create_model_card=False)
            recorded = dict(zip(TEXTS, model.encode(TEXTS).tolist(), strict=True))
            (folder / "recorded.json").write_text(json.dumps(recorded))
            archive.add(folder, name, filter=anonymous)
