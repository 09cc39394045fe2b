"""SentencePiece's Unigram models, and the steps that ALBERT and DeBERTa put around theirs."""

import base64
from collections.abc import Mapping
from typing import Any

from bertlib.data import files, text_files
from bertlib.errors import UserError
from bertlib.tokenizer.vocabulary import unsupported

Json = dict[str, Any]

ALBERT, DEBERTA, XLM_R = "AlbertTokenizer", "DebertaV2Tokenizer", "XLMRobertaTokenizer"
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"

# transformers builds these classes' steps from their settings, whatever a tokenizer.json says.
_DEFAULTS = {
    ALBERT: {"do_lower_case": True, "keep_accents": False, "add_prefix_space": True},
    DEBERTA: {"do_lower_case": False, "add_prefix_space": True},
}


def options(class_name: str, settings: Json) -> dict[str, bool]:
    """The settings that decide the steps of ALBERT's or DeBERTa's class. Others have none."""
    defaults = _DEFAULTS.get(class_name, {})
    return {name: bool(settings.get(name, default)) for name, default in defaults.items()}


def read(path: str, class_name: str) -> Json:
    """A SentencePiece model as the content of a tokenizer.json."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    if class_name not in (ALBERT, DEBERTA, XLM_R):
        raise unsupported(
            path,
            f"it is a SentencePiece model for {class_name or 'no stated tokenizer_class'}, and "
            f"that is read only for {ALBERT}, {DEBERTA} and {XLM_R}",
        )
    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    try:
        with files.open_to_read(path) as file:
            model.ParseFromString(file.read(text_files.MAX_TOKENIZER_SIZE))
    except DecodeError:
        model.Clear()
    if not model.HasField("normalizer_spec"):  # which comes after the pieces
        raise UserError(f"{path} is no whole SentencePiece model. Restore the file.")
    if model.trainer_spec.model_type != model.trainer_spec.UNIGRAM:
        raise unsupported(path, "it is a SentencePiece model, but not of the type Unigram")

    vocab = [[piece.piece, piece.score] for piece in model.pieces]
    controls = [piece.piece for piece in model.pieces if piece.type == piece.CONTROL]
    pipeline: Json = {
        "version": "1.0",
        "added_tokens": [{"content": token, "special": True} for token in controls],
        "normalizer": None,
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": model.trainer_spec.unk_id},
        "decoder": _space_marking("always"),
    }
    if table := model.normalizer_spec.precompiled_charsmap:
        encoded = base64.b64encode(table).decode()
        pipeline["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": encoded}
    if class_name == XLM_R:  # whose ids are not SentencePiece's own
        vocab[:3] = [[token, 0.0] for token in ("<s>", "<pad>", "</s>", "<unk>")]
        vocab.append(["<mask>", 0.0])
        pipeline["model"]["unk_id"] = 3
        pipeline["post_processor"] = {
            "type": "RobertaProcessing",
            "cls": ["<s>", 0],
            "sep": ["</s>", 2],
            "trim_offsets": True,
            "add_prefix_space": True,
        }
    return pipeline


def with_steps(pipeline: Json, class_name: str, chosen: Mapping[str, bool], frame: Json) -> Json:
    """ALBERT's or DeBERTa's pipeline under these `options`. `frame` has its cls and sep."""
    tables = [step for step in normalizing_steps(pipeline) if step.get("type") == "Precompiled"]
    lowering = [{"type": "Lowercase"}] if chosen["do_lower_case"] else []
    if class_name == ALBERT:
        steps = [_replacing("String", "``", '"'), _replacing("String", "''", '"')]
        if not chosen["keep_accents"]:
            steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
        steps += lowering + tables
        splitting = [{"type": "WhitespaceSplit"}]
        marking = _space_marking("always" if chosen["add_prefix_space"] else "never")
    else:
        stripping = {"type": "Strip", "strip_left": False, "strip_right": True}
        if tables:
            steps = [*lowering, *tables, stripping, _replacing("Regex", " {2,}", " ")]
        else:
            spacing = _replacing("Regex", r"\s{2,}|[\n\r\t]", " ")
            steps = [*lowering, spacing, {"type": "NFC"}, stripping]
        splitting = []
        marking = _space_marking("always" if chosen["add_prefix_space"] else "first")
    return pipeline | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splitting, marking]},
        "model": pipeline["model"] | {"type": "Unigram", "byte_fallback": False},
        "post_processor": {"type": "BertProcessing"} | frame,
        "decoder": marking,
    }


def normalizing_steps(pipeline: Json) -> list[Json]:
    normalizer = pipeline.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _replacing(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _space_marking(scheme: str) -> Json:
    return {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": True}
