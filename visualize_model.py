"""Draws a model's attention over a text, its table of positions, or a run's loss.

python visualize_model.py --init_checkpoint=google-bert/bert-base-uncased \\
    --text="The cat sat on the mat." --output_file=attention.html
python visualize_model.py --kind=positions --init_checkpoint=google-bert/bert-base-uncased \\
    --output_file=positions.png
python visualize_model.py --train_log=mrpc_output --output_file=training.png
"""

# The modules that need TensorFlow are imported where they are used: it takes seconds to load, and
# plotting a log should not cost a running training that time and memory.

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from bertlib import command, console
from bertlib.data import output_files
from bertlib.errors import UserError
from bertlib.inference.batching import require_finite
from bertlib.models import weights
from bertlib.models.choice import ModelChoice, ModelSettings
from bertlib.report import attention_page, plots
from bertlib.report.attention_page import Text, View
from bertlib.settings import require, setting
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences, require_segments, split_pair

if TYPE_CHECKING:
    import modeling
    import modeling_seq2seq

__all__ = ["Settings", "main"]

MAX_POSITIONS = 2048  # the similarities grow with the square, and a picture has no more pixels

_EXTRA_LENGTH = 50  # tokens by which a translation may be longer than its source
_POSITION_TABLE = "bert/embeddings/position_embeddings"
_KIND_FLAGS = {
    "attention": ("text", "init_checkpoint", "bert_config_file", "vocab_file", "do_lower_case"),
    "positions": ("num_positions", "init_checkpoint", "bert_config_file"),
    "training": ("train_log", "smoothing_steps"),
}

Model = TypeVar("Model", bound="modeling.PretrainedModel")


class Settings(ModelSettings):
    kind: str | None = setting(None, "By default, as the flags imply.", choices=list(_KIND_FLAGS))
    output_file: str | None = setting(None, "For attention .html; otherwise .png, .svg or .pdf.")
    text: str | None = setting(None, "For attention: a text, 'A ||| B', or 'SOURCE ||| TARGET'.")
    num_positions: int | None = setting(
        None, "For positions, how many to draw. By default all.", least=2, most=MAX_POSITIONS
    )
    train_log: str | None = setting(None, "For training: a run's folder, or its train_log.jsonl.")
    smoothing_steps: int | None = setting(
        None, "For training, the steps in the moving mean; 1 for none. By default 1/25 of the log."
    )


def _choose_model(settings: Settings, output_file: str) -> ModelChoice:
    choice = ModelChoice(settings, is_translation=None)
    output_files.require_apart([output_file], choice.model_files(), "output_file")
    return choice


def _load(model_class: type[Model], choice: ModelChoice) -> Model:
    from bertlib.models.loading import load_model

    return load_model(choice.require_initial(), model_class, choice.config, dtype="float32").model


def _draw_attention(settings: Settings) -> None:
    name, text, output_file = require(settings, "init_checkpoint", "text", "output_file")
    attention_page.check_request(output_file, text)
    choice = _choose_model(settings, output_file)
    tokenizer = choice.tokenizer()
    given = split_pair(text)
    first, second = tokenizer.encode_batch(given)
    if not first:
        raise UserError("--text has no tokens. Give a text, or two as 'A ||| B'.")
    is_translator = getattr(choice.config, "is_encoder_decoder", False)
    views = _translation_views if is_translator else _encoder_views
    attention_page.write(output_file, name, given, views(choice, tokenizer, first, second))


def _encoder_views(
    choice: ModelChoice, tokenizer: Tokenizer, first: list[int], second: list[int]
) -> list[View]:
    import modeling

    config = choice.config
    row = tokenizer.frame(first, second, len(first) + len(second) + tokenizer.special_count(True))
    require_segments(row.first_length < len(row.ids), config.segment_count())
    length = len(row.ids)
    heads = config.num_hidden_layers * config.num_attention_heads
    if length > config.length_limit():
        raise UserError(
            f"--text has {length} tokens with the special ones, but the model's "
            f"max_position_embeddings is {config.max_position_embeddings}. Shorten the text."
        )
    attention_page.require_room([(heads, length, length)], "--text")

    model = _load(modeling.BertModel, choice)
    layers = model.attention_probabilities(Sequences([row], length).batch([0]))
    texts = [Text.of("Text", row.ids, tokenizer)]
    if second:
        start = length - len(second) - 1  # a model may have no segments to show it
        texts = [
            Text.of("First text", row.ids[:start], tokenizer),
            Text.of("Second text", row.ids[start:], tokenizer),
        ]
    sees = "itself and the tokens before it" if config.is_decoder else "all the tokens"
    return [View("Self-attention", f"Each token looks at {sees}.", texts, texts, _stack(layers))]


def _translation_views(
    choice: ModelChoice, tokenizer: Tokenizer, first: list[int], second: list[int]
) -> list[View]:
    import modeling_seq2seq

    config = cast("modeling_seq2seq.Seq2SeqConfig", choice.config)
    start_id, end_id = map(tokenizer.special_id, ("cls", "sep"))
    source_ids, target_ids = [*first, end_id], [start_id, *second]
    _require_room(config, source_ids, target_ids, "--text")
    model = _load(modeling_seq2seq.Seq2SeqModel, choice)
    origin = "The target is the given one."
    if not second:
        origin = "The target is the model's own translation."
        banned = tokenizer.unwritten_ids(config.vocab_size)
        generate = modeling_seq2seq.Generator(model, start_id, end_id, banned)
        written = generate([source_ids], extra_length=_EXTRA_LENGTH)[0]
        if len(written) >= len(source_ids) + _EXTRA_LENGTH:
            origin = f"The model's own translation had not ended after {len(written)} tokens."
            console.warn(f"{origin} To choose the target, write --text='SOURCE ||| TARGET'.")
        target_ids += written
        _require_room(config, source_ids, target_ids, "--text with its translation")

    found = model.attention_probabilities(
        {"input_ids": np.array([source_ids]), "target_ids": np.array([target_ids])}
    )
    encoder, decoder, cross = (_stack(found[kind]) for kind in ("encoder", "decoder", "cross"))
    source = [Text.of("Source", source_ids, tokenizer)]
    target = [Text.of("Target", target_ids, tokenizer)]
    rows = f"{origin} While choosing the token that follows a row's own, the decoder looks at"
    return [
        View("Cross-attention", f"{rows} the source.", target, source, cross),
        View("Encoder", "Each source token looks at the whole source.", source, source, encoder),
        View("Decoder", f"{rows} the target so far.", target, target, decoder),
    ]


def _require_room(
    config: "modeling_seq2seq.Seq2SeqConfig",
    source_ids: list[int],
    target_ids: list[int],
    what: str,
) -> None:
    source, target = len(source_ids), len(target_ids)
    encoder = config.num_hidden_layers * config.num_attention_heads
    decoder = config.num_decoder_layers * config.num_attention_heads
    shapes = [(encoder, source, source), (decoder, target, target), (decoder, target, source)]
    attention_page.require_room(shapes, what)


def _stack(layers: Sequence[ArrayLike]) -> np.ndarray:
    """Finite arrays joined: each layer's batch of one gives [layers, heads, queries, keys]."""
    return require_finite({"attention": np.concatenate(layers)})["attention"]


def _draw_positions(settings: Settings) -> None:
    (output_file,) = require(settings, "output_file")
    name = settings.init_checkpoint or settings.bert_config_file
    if not name:
        raise UserError("Give --init_checkpoint, or for sinusoidal positions --bert_config_file.")
    plots.check_request(output_file)
    choice = _choose_model(settings, output_file)
    config = choice.config
    available = config.max_position_embeddings - config.first_position()
    count = settings.num_positions or min(available, MAX_POSITIONS)
    if (kind := config.position_embedding_type) not in ("absolute", "sinusoidal"):
        raise UserError(
            f"{name} has no positions to draw: its position_embedding_type is {kind!r}. "
            "Choose a model with 'absolute' or 'sinusoidal' positions."
        )
    if config.position_embedding_type == "sinusoidal":
        import modeling

        table = modeling.sinusoidal_position_encoding(count, config.hidden_size).numpy()
        title = f"Sinusoidal positions of {name}"
    else:
        table = _learned_positions(choice, name)
        if count > len(table):
            raise UserError(
                f"--num_positions is {count}, but {name} has learned only {len(table)}. Lower it."
            )
        part = f" (the first {count} of {len(table)})" if count < len(table) else ""
        table, title = table[:count], f"Learned positions of {name}{part}"
    plots.write_positions(output_file, title, table)


def _learned_positions(choice: ModelChoice, name: str) -> np.ndarray:
    if choice.initial is None:
        raise UserError(
            f"{name} describes learned positions, which only weights hold. Give --init_checkpoint."
        )
    shape = (choice.config.max_position_embeddings, choice.config.embedding_width())

    def read(stored: weights.Weights) -> np.ndarray:
        if stored.shapes.get(_POSITION_TABLE) != shape:
            raise UserError(
                f"{stored.path} has no {_POSITION_TABLE} of the shape {list(shape)}, which the "
                "config describes. Use the config that belongs to this checkpoint."
            )
        return np.asarray(stored.read(_POSITION_TABLE), np.float32)

    return _stack([choice.initial.read(read)[choice.config.first_position() :]])


def _draw_training(settings: Settings) -> None:
    train_log, output_file = require(settings, "train_log", "output_file")
    plots.check_request(output_file)
    history = plots.read_history(os.path.expanduser(train_log))
    output_files.require_apart([output_file], history.paths, "output_file")
    window = settings.smoothing_steps or max(len(history.loss.steps) // 25, 5)
    plots.write_training(output_file, f"Training of {train_log}", history, window)


def _choose_kind(settings: Settings) -> str:
    """The kind that is named, or whose first flag is given. Other kinds' flags are refused."""
    implied = (kind for kind, names in _KIND_FLAGS.items() if names[0] in settings.given)
    kind = settings.kind or next(implied, None)
    if kind is None:
        raise UserError("Say what to draw: give --text, --kind=positions or --train_log.")
    for owner, names in _KIND_FLAGS.items():
        if foreign := settings.given.intersection(names).difference(_KIND_FLAGS[kind]):
            raise UserError(
                f"--{min(foreign)} belongs to {owner}, but the kind is {kind}. Leave it out."
            )
    return kind


def _run(settings: Settings) -> None:
    kind = _choose_kind(settings)
    if kind == "attention":
        _draw_attention(settings)
    elif kind == "positions":
        _draw_positions(settings)
    else:
        _draw_training(settings)
    console.say(f"Wrote {settings.output_file}.")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
