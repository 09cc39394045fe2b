"""How a model that is exported to transformers treats text: its tokenizer and its pooling."""

from bertlib.errors import UserError
from bertlib.export.source import Source
from bertlib.tasks.embedding import sentence_settings
from bertlib.tokenizer import vocabulary


def require(source: Source) -> None:
    if source.tokenizer is None:
        raise UserError(f"{source.name} has no vocabulary for the tokenizer. Give --vocab_file.")
    tokenizer = source.tokenizer
    # transformers would give a missing one an id that has no embedding.
    vocabulary.require_tokens(tokenizer.vocab, tokenizer.special, tokenizer.vocab_file)


def write(source: Source, folder: str) -> None:
    tokenizer = source.tokenizer
    tokenizer.stored.write(folder, tokenizer.do_lower_case, model_max_length=source.max_seq_length)
    if not source.head.weights:
        sentence_settings.copy(source.found, folder)
