"""Runs an exported folder in transformers, as a program that imports nothing from this project.

Its arguments are the folder and an .npz file of inputs, which it replaces with the outputs.
"""

import sys

import numpy as np

_OUR_NAMES = {
    "last_hidden_state": "sequence_output",
    "pooler_output": "pooled_output",
    "prediction_logits": "masked_lm_logits",
    "seq_relationship_logits": "next_sentence_logits",
}


def main(folder: str, exchange: str) -> None:
    """Ends with a message and status 1 if the folder has too many weights, or too few."""
    import torch
    import transformers

    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True
    )
    # Only a bare encoder has these names, and it may come without a pooler.
    missing = [name for name in report["missing_keys"] if not name.startswith("pooler.")]
    if unmatched := sorted([*missing, *report["unexpected_keys"]]):
        sys.exit(f"missing or unused weights: {', '.join(unmatched)}")
    with np.load(exchange) as inputs, torch.no_grad():
        given = {"input_ids": inputs["input_ids"], "attention_mask": inputs["input_mask"]}
        if getattr(model.config, "type_vocab_size", 0) > 1:
            given["token_type_ids"] = inputs["segment_ids"]
        if "MultipleChoice" in architecture:  # each row is a question with one choice
            given = {name: ids[:, None] for name, ids in given.items()}
        outputs = model.eval()(**{name: torch.tensor(ids).long() for name, ids in given.items()})
    names = dict(_OUR_NAMES)
    if "MaskedLM" in architecture:
        names["logits"] = "masked_lm_logits"
    np.savez(exchange, **{names.get(name, name): out.numpy() for name, out in outputs.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
