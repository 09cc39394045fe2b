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
from typing import Any

import numpy as np

import tokenization
from bertlib import console
from bertlib.cli import command, shared_flags
from bertlib.errors import UserError
from bertlib.features import text_rows
from bertlib.io import output_paths
from bertlib.storage import huggingface, weights
from bertlib.storage.model_choice import ModelChoice
from bertlib.visualize import attention_page, log_reading, plots
from bertlib.visualize.attention_page import View

MAX_POSITIONS = 2048  # the similarities grow with the square, and a picture has no more pixels

_POSITION_TABLE = "bert/embeddings/position_embeddings"
_KIND_FLAGS = {
    "attention": ("text", "init_checkpoint", "bert_config_file", "vocab_file", "do_lower_case"),
    "positions": ("num_positions", "init_checkpoint", "bert_config_file"),
    "training": ("train_log", "smoothing_steps"),
}


class _EitherConfig:
    """Stands in for a config class, where only the file can say which of the two it needs."""

    @staticmethod
    def from_json_file(path: str) -> Any:
        import modeling
        import modeling_seq2seq

        keys = huggingface.read_config(path)
        if keys.get("is_encoder_decoder"):
            return modeling_seq2seq.Seq2SeqConfig.from_dict(keys)
        return modeling.BertConfig.from_dict(keys)


def _choose_model(flags: command.Flags) -> ModelChoice:
    choice = ModelChoice(flags, _EitherConfig)
    output_paths.require_apart([flags.output_file], choice.model_files(), "output_file")
    return choice


def _load(model_class: Any, choice: ModelChoice) -> Any:
    model = model_class(choice.config)
    choice.require_initial().read(lambda stored: model.load_stored(stored, frozenset()))
    return model


def draw_attention(flags: command.Flags) -> None:
    command.require(flags, "init_checkpoint", "text")
    attention_page.check_request(flags.output_file, flags.text)
    choice = _choose_model(flags)
    vocab_file = choice.require_tokens("[CLS]", "[SEP]", "[UNK]")
    tokenizer = tokenization.FullTokenizer(vocab_file, choice.casing())
    first, second = tokenizer.encode_batch(text_rows.split_pair(flags.text))
    if not first:
        raise UserError("--text has no tokens. Give a text, or two as 'A ||| B'.")
    is_translator = getattr(choice.config, "is_encoder_decoder", False)
    views = (_translation_views if is_translator else _encoder_views)(
        choice, tokenizer, first, second
    )
    attention_page.write(flags.output_file, flags.init_checkpoint, flags.text, views)


def _encoder_views(
    choice: ModelChoice, tokenizer: Any, first: list[int], second: list[int]
) -> list[View]:
    import modeling

    config = choice.config
    if second and config.type_vocab_size < 2:
        raise UserError("The model's type_vocab_size of 1 allows no pairs. Give a single text.")
    row = text_rows.frame(first, second, tokenizer, len(first) + len(second) + 3)  # cuts nothing
    length, heads = len(row.ids), config.num_hidden_layers * config.num_attention_heads
    if length > config.length_limit():
        raise UserError(
            f"--text has {length} tokens with [CLS] and [SEP], but the model's "
            f"max_position_embeddings is {config.max_position_embeddings}. Shorten the text."
        )
    attention_page.require_room([(heads, length, length)], "--text")

    model = _load(modeling.BertModel, choice)
    layers = model.attention_probabilities(text_rows.as_batch([row], length))
    tokens = tokenizer.convert_ids_to_tokens(row.ids)
    sees = "itself and the tokens before it" if config.is_decoder else "all the tokens"
    return [View("Self-attention", f"Each token looks at {sees}.", tokens, tokens, _stack(layers))]


def _translation_views(
    choice: ModelChoice, tokenizer: Any, first: list[int], second: list[int]
) -> list[View]:
    import modeling_seq2seq
    import run_translation

    start_id, end_id = tokenizer.convert_tokens_to_ids(["[CLS]", "[SEP]"])
    source_ids, target_ids = [*first, end_id], [start_id, *second]
    _require_room_for_both(choice.config, len(source_ids), len(target_ids), "--text")
    model = _load(modeling_seq2seq.Seq2SeqModel, choice)
    origin = "The target is the given one."
    if not second:
        origin = "The target is the model's own translation."
        generate, extra_length = run_translation.Translator(model, tokenizer).generator, 50
        written = generate([source_ids], extra_length=extra_length)[0]
        if len(written) >= len(source_ids) + extra_length:
            origin = f"The model's own translation had not ended after {len(written)} tokens."
            console.warn(f"{origin} To choose the target, write --text='SOURCE ||| TARGET'.")
        target_ids += written
        what = "--text with its translation"
        _require_room_for_both(choice.config, len(source_ids), len(target_ids), what)

    found = model.attention_probabilities(
        {"input_ids": np.array([source_ids]), "target_ids": np.array([target_ids])}
    )
    encoder, decoder, cross = (_stack(found[kind]) for kind in ("encoder", "decoder", "cross"))
    source, target = map(tokenizer.convert_ids_to_tokens, (source_ids, target_ids))
    rows = f"{origin} While choosing the token that follows a row's own, the decoder looks at"
    return [
        View("Cross-attention", f"{rows} the source.", target, source, cross),
        View("Encoder", "Each source token looks at the whole source.", source, source, encoder),
        View("Decoder", f"{rows} the target so far.", target, target, decoder),
    ]


def _require_room_for_both(config: Any, source: int, target: int, what: str) -> None:
    encoder = config.num_hidden_layers * config.num_attention_heads
    decoder = config.num_decoder_layers * config.num_attention_heads
    shapes = [(encoder, source, source), (decoder, target, target), (decoder, target, source)]
    attention_page.require_room(shapes, what)


def _stack(layers: Sequence[Any]) -> np.ndarray:
    """Each layer's batch of one, as [layers, heads, queries, keys]."""
    from bertlib.training.steps import require_finite

    probabilities = np.concatenate(layers)
    require_finite([probabilities])
    return probabilities


def draw_positions(flags: command.Flags) -> None:
    name = flags.init_checkpoint or flags.bert_config_file
    if not name:
        raise UserError("Give --init_checkpoint, or for sinusoidal positions --bert_config_file.")
    if (flags.num_positions or 0) > MAX_POSITIONS:
        raise UserError(
            f"--num_positions is {flags.num_positions}, but at most {MAX_POSITIONS} can be drawn."
        )
    plots.check_request(flags.output_file)
    choice = _choose_model(flags)
    config = choice.config
    count = flags.num_positions or min(config.max_position_embeddings, MAX_POSITIONS)
    if config.position_embedding_type == "none":
        raise UserError(
            f"{name} has no positions to draw: its position_embedding_type is 'none'. "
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
    plots.write_positions(flags.output_file, title, table)


def _learned_positions(choice: ModelChoice, name: str) -> np.ndarray:
    from bertlib.training.steps import require_finite

    if choice.initial is None:
        raise UserError(
            f"{name} describes learned positions, which only weights hold. Give --init_checkpoint."
        )
    shape = (choice.config.max_position_embeddings, choice.config.hidden_size)

    def read(stored: weights.Weights) -> np.ndarray:
        if stored.shapes.get(_POSITION_TABLE) != shape:
            raise UserError(
                f"{stored.path} has no {_POSITION_TABLE} of the shape {list(shape)}, which the "
                "config describes. Use the config that belongs to this checkpoint."
            )
        return np.asarray(stored.read(_POSITION_TABLE), np.float32)

    table = choice.initial.read(read)
    require_finite([table])
    return table


def draw_training(flags: command.Flags) -> None:
    command.require(flags, "train_log")
    plots.check_request(flags.output_file)
    history = log_reading.read_history(os.path.expanduser(flags.train_log))
    output_paths.require_apart([flags.output_file], history.paths, "output_file")
    window = flags.smoothing_steps or max(len(history.loss.steps) // 25, 5)
    plots.write_training(flags.output_file, f"Training of {flags.train_log}", history, window)


def define_flags(flags: command.Flags) -> None:
    define = shared_flags.Definer(flags)
    shared_flags.define_model_flags(define)
    flags["init_checkpoint"].help = "The model: a checkpoint, a model's folder, or a hub name."
    del flags.max_seq_length  # a text is drawn whole or not at all
    define.choice("kind", None, list(_KIND_FLAGS), "What to draw. By default, as the flags imply.")
    define.text("output_file", None, "For attention a .html file; otherwise .png, .svg or .pdf.")
    define.text("text", None, "For attention: a text, 'A ||| B', or 'SOURCE ||| TARGET'.")
    define.count(
        "num_positions",
        None,
        f"For positions, how many to draw, up to {MAX_POSITIONS}. "
        "By default max_position_embeddings.",
        least=2,
    )
    define.text("train_log", None, "For training: a run's folder, or its train_log.jsonl.")
    define.count(
        "smoothing_steps",
        None,
        "For training, the steps in the moving mean; 1 for none. By default 1/25 of the log.",
    )


def _choose_kind(flags: command.Flags) -> str:
    """The kind that is named, or whose first flag is given. Other kinds' flags are refused."""
    implied = (kind for kind, names in _KIND_FLAGS.items() if flags[names[0]].present)
    kind = flags.kind or next(implied, None)
    if kind is None:
        raise UserError("Say what to draw: give --text, --kind=positions or --train_log.")
    for owner, names in _KIND_FLAGS.items():
        for name in names:
            if flags[name].present and name not in _KIND_FLAGS[kind]:
                raise UserError(
                    f"--{name} belongs to {owner}, but the kind is {kind}. Leave it out."
                )
    return kind


def run(flags: command.Flags) -> None:
    kind = _choose_kind(flags)
    command.require(flags, "output_file")
    draw = {"attention": draw_attention, "positions": draw_positions, "training": draw_training}
    draw[kind](flags)
    console.say(f"Wrote {flags.output_file}.")


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, define_flags, run, argv)


if __name__ == "__main__":
    main()
