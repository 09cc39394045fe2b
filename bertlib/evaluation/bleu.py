"""BLEU, as the optional sacreBLEU package computes it."""

import importlib.util
import unicodedata
from collections.abc import Sequence

from bertlib import console

MISSING = 'BLEU needs sacreBLEU, which is not installed. In a checkout, run: pip install ".[bleu]"'
# Its others download a model, or need a further package.
TOKENIZERS = ["13a", "intl", "zh", "char", "none"]


def is_available() -> bool:
    return importlib.util.find_spec("sacrebleu") is not None


def scores(texts: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, float]:
    """The score as written and lower-cased, from 0 to 100. Shows the signature to cite."""
    from sacrebleu.metrics import BLEU

    references = [unicodedata.normalize("NFC", line) for line in references]  # as the texts are
    results = {}
    for name, lowercase in (("eval_bleu", False), ("eval_bleu_lowercase", True)):
        metric = BLEU(lowercase=lowercase, tokenize=tokenizer, force=True)
        results[name] = metric.corpus_score(texts, [references]).score
        console.say(f"sacreBLEU {results[name]:.2f} ({metric.get_signature()})")
    return results
