"""How a model that is exported to transformers treats text: its tokenizer and its pooling."""

import os

from bertlib.errors import UserError
from bertlib.export.source import Source
from bertlib.io import files
from bertlib.storage import model_folder
from bertlib.tasks.embedding import sentence_settings
from bertlib.tokenizer import vocabulary


def require(source: Source) -> None:
    if source.tokenizer is None:
        raise UserError(f"{source.name} has no vocabulary for the tokenizer. Give --vocab_file.")
    tokenizer = source.tokenizer
    # transformers would give a missing one an id that has no embedding.
    vocabulary.require_tokens(tokenizer.vocab, tokenizer.special, tokenizer.vocab_file)


def write(source: Source, folder: str) -> None:
    model_folder.write_vocab(folder, source.tokens or [])
    if not source.head.weights:
        sentence_settings.copy(source.found, folder)
    settings = {
        "tokenizer_class": "BertTokenizer",
        "do_lower_case": source.tokenizer.do_lower_case,
        "model_max_length": source.max_seq_length,
    }
    settings |= {
        f"{role}_token": token for role, token in source.tokenizer.special._asdict().items()
    }
    files.write_json(os.path.join(folder, "tokenizer_config.json"), settings)
