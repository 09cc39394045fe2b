"""The top-level modules under the original's pip name: `from bert import modeling`.

`bert.modeling` is the very module `modeling`, and is imported only when it is asked for.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

__all__ = [
    "build_vocab",
    "create_pretraining_data",
    "download_glue_data",
    "export_model",
    "extract_features",
    "modeling",
    "modeling_deberta",
    "modeling_descendants",
    "modeling_functions",
    "modeling_seq2seq",
    "optimization",
    "run_classifier",
    "run_embedder",
    "run_glue",
    "run_inference",
    "run_pretraining",
    "run_search",
    "run_server",
    "run_squad",
    "run_tagger",
    "run_translation",
    "tokenization",
    "visualize_model",
]


class _Alias(importlib.machinery.SourceFileLoader):
    """Finds and loads `bert.NAME`. As a loader of NAME's source, it also serves `python -m`."""

    @classmethod
    def find_spec(cls, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        package, _dot, module = name.partition(".")
        real = package == __name__ and module in __all__ and importlib.util.find_spec(module)
        return importlib.util.spec_from_loader(name, cls(name, str(real.origin))) if real else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(self.name.partition(".")[2])


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(name)


sys.meta_path.append(_Alias)  # type: ignore[arg-type]
