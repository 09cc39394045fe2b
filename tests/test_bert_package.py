"""`from bert import ...`, as programs for the original's pip package begin."""

import subprocess
import sys

import pytest
from helpers import ROOT

import bert


def test_it_lists_every_top_level_module():
    assert sorted(bert.__all__) == sorted(path.stem for path in ROOT.glob("*.py"))


def test_every_way_to_import_gives_the_module_itself():
    import bert.optimization as by_dots
    from bert.modeling import BertModel

    import modeling
    import optimization
    import run_classifier

    assert by_dots is optimization and optimization.__spec__.name == "optimization"
    assert BertModel is modeling.BertModel and bert.run_classifier is run_classifier
    with pytest.raises(ImportError):
        from bert import numpy  # noqa: F401


def test_the_tokenizer_comes_without_tensorflow():
    program = (
        "import sys; from bert.tokenization import FullTokenizer; import tokenization\n"
        "print(FullTokenizer is tokenization.FullTokenizer, 'tensorflow' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"True False\n"
