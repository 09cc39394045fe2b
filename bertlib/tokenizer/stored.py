"""A tokenizer as it lies in a model's folder."""

import atexit
import os
import shutil
import tempfile
from typing import Any

from bertlib.errors import UserError
from bertlib.io import files, text_files
from bertlib.tokenizer.vocabulary import SPECIAL

FILE_NAMES = ("vocab.txt", "tokenizer_config.json", "tokenizer.json")
_BERT_TOKENIZERS = ("BertTokenizer", "BertTokenizerFast")
_GENERAL_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")


def _read_if_there(folder: str, name: str) -> dict[str, Any]:
    path = os.path.join(folder, name)
    if not files.exists(path):
        return {}
    content = text_files.read_json(path, limit=text_files.MAX_TOKENIZER_SIZE)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Restore the file.")
    return content


def read_max_length(folder: str) -> Any:
    return _read_if_there(folder, "tokenizer_config.json").get("model_max_length")


def read_casing(folder: str) -> bool | None:
    config = _read_if_there(folder, "config.json")
    settings = _read_if_there(folder, "tokenizer_config.json")
    pipeline = _read_if_there(folder, "tokenizer.json")
    normalizer = pipeline.get("normalizer") or {}
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class") or _BERT_TOKENIZERS[0]
    lower = settings.get("do_lower_case", normalizer.get("lowercase"))
    strips_accents = settings.get("strip_accents", normalizer.get("strip_accents"))
    added = [
        *pipeline.get("added_tokens", []),
        *settings.get("added_tokens_decoder", {}).values(),
    ]
    is_general = kind in _GENERAL_TOKENIZERS and normalizer.get("type") == "BertNormalizer"
    obstacles = {
        f"it is a {kind}": kind not in _BERT_TOKENIZERS and not is_general,
        "it splits words its own way": settings.get("word_tokenizer_type", "basic") != "basic"
        or not settings.get("do_basic_tokenize", True),
        "it is not WordPiece": pipeline.get("model", {}).get("type", "WordPiece") != "WordPiece",
        "it keeps Chinese characters together": not settings.get(
            "tokenize_chinese_chars", normalizer.get("handle_chinese_chars", True)
        ),
        "it treats accents apart from case": strips_accents not in (None, lower is not False),
        "it has added tokens": bool(set(settings.get("never_split") or []) - {*SPECIAL})
        or any(not token.get("special", True) for token in added),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise UserError(
                f"The tokenizer of {folder} cannot be run faithfully: {obstacle}. "
                "Choose a model with BERT's own tokenizer."
            )
    return lower


def extract_vocab(folder: str) -> str | None:
    """A temporary vocab.txt, for a folder that has its vocabulary only inside tokenizer.json."""
    ids = _read_if_there(folder, "tokenizer.json").get("model", {}).get("vocab")
    if not ids:
        return None
    most = len(ids) + 100_000  # each unused id becomes a line
    if not isinstance(ids, dict) or not all(type(i) is int and 0 <= i < most for i in ids.values()):
        raise UserError(
            f"{os.path.join(folder, 'tokenizer.json')}: its vocab must give each token an id from "
            f"0 to below {most:,}. Mend the file, or put a vocab.txt beside it."
        )
    tokens = {index: token for token, index in ids.items()}
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    path = os.path.join(scratch, "vocab.txt")
    lines = (tokens.get(index, f"[gap{index}]") + "\n" for index in range(max(tokens) + 1))
    files.write_text(path, "".join(lines))
    return path
