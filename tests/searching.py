"""What the tests of search and of the server share."""

import functools
import json
import shutil

import numpy as np
from helpers import MICRO, ROOT
from released_runs import V1

from bertlib.models import sentence_settings
from run_inference import Predictor

CASES = ROOT / "tests" / "tasks" / "search" / "cases"
WORDS = ["door", "map", "gate", "coat", "coin", "engine", "basket", "pear", "river", "station"]
WORDS += ["storm", "harbour"]
TEXTS = [f"the {word} near {WORDS[n // 2]}" for n, word in enumerate(WORDS)]
CORPUS = [{"_id": f"d{n}", "title": "Old", "text": text} for n, text in enumerate(TEXTS)]
LONG = " ".join(f"the {first} near {second}." for first in WORDS[:3] for second in WORDS)
OWN_FILES = ["documents.sqlite", "search_index.json", "vectors.f32"]


def stored_index(version, path):
    """A copy of what a release built from CORPUS, which in format 2 ends with LONG as "long".

    Never build those again with later code.
    """
    return shutil.copytree(CASES.parent / f"index_v{version}", path)


def names_in(folder):
    return sorted({path.name for path in folder.iterdir()} - {".index.lock"})


@functools.cache
def micro():
    return Predictor(MICRO)


def cosines(model, query, texts):
    vectors = np.array([row["embedding"] for row in model.embed([query, *texts], normalize=True)])
    return vectors[1:] @ vectors[0]


def relabelled(folder, labels):
    """A copy of a classifier of pairs, with other names for its two classes."""
    path = shutil.copytree(V1 / "mrpc", folder) / "bert_record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"labels": labels}))
    return folder


def sentence_model(folder, **general):
    """The micro model with mean pooling, and these keys among its general settings."""
    shutil.copytree(MICRO, folder, ignore=shutil.ignore_patterns("expected"))
    sentence_settings.write(sentence_settings.SentenceSettings(), 24, folder)
    (folder / "config_sentence_transformers.json").write_text(json.dumps(general))
    return Predictor(folder)
