"""A recipe is a model for each size, and defaults for the flags."""

from typing import Any

from bertlib.storage import families

RECIPES = ("bert", "fast")


def fast_defaults(config: Any, is_fresh: bool, objective: str) -> dict[str, Any]:
    """Wider models need lower rates, and trained ones much lower."""
    width, is_two_way = config.hidden_size, objective != "causal_lm"
    # Without a start at the neighbours, the side task would take all heads for itself.
    is_ready = config.position_embedding_type == "rotary" and config.option("attention_bias")
    return {
        "optimizer": "muon",
        "learning_rate": float(f"{(8e-3 if is_fresh else 8e-4) * (128 / width) ** 0.75:.2g}"),
        "num_train_steps": 10000,
        "warmup_proportion": 0.05,
        "decay_proportion": 0.6,
        "weight_decay": 0.05,
        "dynamic_masking": True,
        "masked_lm_prob": 0.15 if objective == "electra" else 0.3,
        "frequency_bias": True,
        "neighbour_bias": is_two_way,
        "repeats_proportion": float(is_fresh and is_two_way and is_ready),
    }


def fast_config(bert: dict[str, Any]) -> dict[str, Any]:
    """A ModernBERT of a BERT's depth and width."""
    width = bert["hidden_size"]
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers")
    return families.unmarked(
        {key: bert[key] for key in sizes}
        | {
            "model_type": "modernbert",
            "num_attention_heads": max(bert["num_attention_heads"], 4),  # two are for neighbours
            "intermediate_size": 2 * width,
            "initializer_range": round(0.04 * (128 / width) ** 0.5, 3),
            "max_position_embeddings": 512,
            "global_attn_every_n_layers": 1,  # in short rows, local attention saves nothing
            "global_rope_theta": 1000.0,
            "attention_bias": True,  # with rotation, these can say where to look
            "norm_bias": True,
            "classifier_pooling": "mean",  # masked LM gives [CLS] nothing to learn
        }
    )
