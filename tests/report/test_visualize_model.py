"""The numbers in each picture are the model's or the log's."""

import base64
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import MICRO, ROOT, refusal, run

import modeling
import modeling_seq2seq
import run_translation
import tokenization
import visualize_model
from bertlib.frameworks import keras
from bertlib.report import attention_page
from bertlib.training import run_log

SIZES = {
    "vocab_size": 198,
    "hidden_size": 12,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 7,
    "initializer_range": 0.5,  # so that attention is far from even
}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.texts, self._open = path.read_text("utf-8"), [], {}, None
        self.feed(self.source)
        self.data = json.loads(self.texts["data"])
        self.views = {view["name"]: view for view in self.data["views"]}

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open = dict(attributes).get("id", tag)

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, data):
        self.texts[self._open] = self.texts.get(self._open, "") + data

    def assert_shows(self, name, queries, keys, layers):
        view = self.views[name]
        assert (tokens_of(view["queries"]), tokens_of(view["keys"])) == (queries, keys)
        values = np.frombuffer(base64.b64decode(view["values"]), "<u2") / self.data["levels"]
        values = values.reshape(view["layers"], view["heads"], len(queries), len(keys))
        np.testing.assert_allclose(values, np.concatenate(layers), atol=1e-5, rtol=0)
        return values


def tokens_of(texts):
    return [token for text in texts for word in text["words"] for token in word]


@pytest.fixture(scope="module")
def tokenizer():
    return tokenization.FullTokenizer(MICRO / "vocab.txt")


@pytest.fixture(scope="module")
def translator(tmp_path_factory, tokenizer):
    keras.utils.set_random_seed(1)
    model = modeling_seq2seq.Seq2SeqModel(SIZES | {"num_decoder_layers": 1})
    folder = tmp_path_factory.mktemp("translator")
    model.save_pretrained(folder, tokenizer)
    return model, folder


@pytest.fixture
def page(tmp_path):
    def write(model, text, **flags):
        path = tmp_path / "page.html"
        run(visualize_model, init_checkpoint=model, text=text, output_file=path, **flags)
        return Page(path)

    return write


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Runs the script, and gives the figure that it has saved."""
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    saved, save = [], figure_class.savefig

    def save_and_keep(figure, *arguments, **options):
        saved.append(figure)
        save(figure, *arguments, **options)

    def draw(name="plot.png", **flags):
        run(visualize_model, output_file=tmp_path / name, **flags)
        return saved[-1]

    monkeypatch.setattr(figure_class, "savefig", save_and_keep)
    return draw


@pytest.fixture
def refuse(tmp_path, capsys):
    def message(name, **flags):
        if not name.endswith(".html"):
            pytest.importorskip("matplotlib")
        text = refusal(capsys, visualize_model, output_file=tmp_path / "out" / name, **flags)
        assert not list(tmp_path.glob("out/*"))
        return text

    return message


def ids(tokenizer, tokens):
    return np.array([tokenizer.convert_tokens_to_ids(tokens)])


def save_bert(folder, tokenizer, **keys):
    model = modeling.BertModel(SIZES | keys)
    model.save_pretrained(folder, tokenizer)
    return model


def write_config(folder, **keys):
    (folder / "bert_config.json").write_text(json.dumps(SIZES | keys))
    return folder / "bert_config.json"


def write_log(folder, losses=(4, 2, 3, 1), ending="", name="train_log.jsonl"):
    entries = [
        {"step": step, "loss": loss, "learning_rate": step / 8}
        for step, loss in enumerate(losses, 1)
    ]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(f"{json.dumps(entry)}\n" for entry in entries) + ending)
    return folder / name


def curves(figure):
    return [line.get_xydata().T.tolist() for axes in figure.axes for line in axes.lines]


def images(figure):
    return [np.asarray(image.get_array()) for axes in figure.axes for image in axes.images]


def test_the_page_holds_the_models_attention_over_a_pair(page, tokenizer):
    tokens = ["[CLS]", "the", "old", "door", "[SEP]", "paint", "##ed", "[SEP]"]
    inputs = {"input_ids": ids(tokenizer, tokens), "segment_ids": np.array([[0] * 5 + [1] * 3])}
    expected = modeling.BertModel.from_pretrained(MICRO).attention_probabilities(inputs)
    shown = page(MICRO, "The old door|||painted")
    shown.assert_shows("Self-attention", tokens, tokens, expected)
    assert shown.views["Self-attention"]["keys"][1]["words"] == [["paint", "##ed"], ["[SEP]"]]

    (policy,) = (keys["content"] for _, keys in shown.tags if "http-equiv" in keys)
    assert policy.startswith("default-src 'none';") and "unsafe" not in policy
    assert not re.search(r"https?:|url\(|\b(src|href)=|innerHTML", shown.source)


def test_a_causal_model_never_looks_ahead(page, tokenizer, tmp_path):
    model = save_bert(tmp_path / "model", tokenizer, is_decoder=True)
    tokens = ["[CLS]", "the", "old", "door", "[SEP]"]
    expected = model.attention_probabilities({"input_ids": ids(tokenizer, tokens)})
    shown = page(tmp_path / "model", "the old door")
    assert not np.triu(shown.assert_shows("Self-attention", tokens, tokens, expected), 1).any()


@pytest.mark.parametrize("is_given", [True, False])
def test_a_translation_has_three_views(page, tokenizer, translator, is_given, capsys):
    model, folder = translator
    source, target = ["the", "old", "door", "[SEP]"], ["[CLS]", "blue", "gate"]
    if not is_given:
        generate = run_translation.Translator(model, tokenizer).generator
        target[1:] = tokenizer.convert_ids_to_tokens(generate(ids(tokenizer, source))[0])
    expected = model.attention_probabilities(
        {"input_ids": ids(tokenizer, source), "target_ids": ids(tokenizer, target)}
    )
    shown = page(folder, "the old door" + " ||| blue gate" * is_given)
    shown.assert_shows("Encoder", source, source, expected["encoder"])
    shown.assert_shows("Decoder", target, target, expected["decoder"])
    shown.assert_shows("Cross-attention", target, source, expected["cross"])
    # Random weights never choose to end.
    assert ("had not ended after 54 tokens" in capsys.readouterr().err) == (not is_given)


def test_a_text_is_drawn_whole_or_refused(page, refuse):
    assert len(tokens_of(page(MICRO, "door " * 62).views["Self-attention"]["keys"])) == 64
    message = refuse("a.html", init_checkpoint=MICRO, text="door " * 63)
    assert "65 tokens" in message and "max_position_embeddings is 64" in message


@pytest.mark.parametrize(
    ("keys", "words", "fitting"),
    [({}, 511, 512), ({"num_hidden_layers": 12, "num_attention_heads": 12}, 262, 263)],
)
def test_a_large_page_is_refused_before_weights_are_read(refuse, tmp_path, keys, words, fitting):
    write_config(tmp_path, position_embedding_type="sinusoidal", **keys)
    (tmp_path / "bert_model.ckpt.index").write_text("never read")
    flags = {"init_checkpoint": tmp_path, "vocab_file": MICRO / "vocab.txt"}
    message = refuse("a.html", text="door " * words, **flags)
    assert f"has {fitting + 1} tokens" in message and f"to {fitting} tokens" in message


def test_the_limit_counts_the_models_own_translation(refuse, translator, monkeypatch):
    monkeypatch.setattr(attention_page, "MAX_TOKENS", 10)
    message = refuse("a.html", init_checkpoint=translator[1], text="the old door")
    assert "with its translation has 55 tokens" in message


def test_a_model_with_one_segment_takes_no_pair(refuse, tokenizer, tmp_path):
    save_bert(tmp_path / "model", tokenizer, type_vocab_size=1)
    assert "no pairs" in refuse("a.html", init_checkpoint=tmp_path / "model", text="a ||| b")


def test_learned_positions_are_the_checkpoints(plot):
    embeddings = modeling.BertModel.from_pretrained(MICRO).embedding_postprocessor
    expected = embeddings.position_table.numpy()
    table, similarity = images(plot(kind="positions", init_checkpoint=MICRO))
    np.testing.assert_array_equal(table, expected)
    a, b = expected[5], expected[9]
    assert similarity[5, 9] == pytest.approx(a @ b / np.sqrt((a @ a) * (b @ b)), abs=1e-6)

    figure = plot(init_checkpoint=MICRO, num_positions=10)
    np.testing.assert_array_equal(images(figure)[0], expected[:10])
    assert "the first 10 of 64" in figure.get_suptitle()


def test_sinusoidal_positions_need_only_a_config(plot, tmp_path, translator):
    config = write_config(tmp_path, position_embedding_type="sinusoidal")
    table, similarity = images(plot(bert_config_file=config, num_positions=600))
    np.testing.assert_array_equal(table, modeling.sinusoidal_position_encoding(600, 12))
    assert similarity[5, 9] == pytest.approx(similarity[13, 17], abs=1e-6)
    own_table, _ = images(plot(kind="positions", init_checkpoint=translator[1]))
    np.testing.assert_array_equal(own_table, table[:512])


@pytest.mark.parametrize(
    ("keys", "model", "expected"),
    [
        ({"position_embedding_type": "none"}, None, "has no positions to draw"),
        ({}, None, "Give --init_checkpoint"),
        ({}, MICRO, "config that belongs to this checkpoint"),
    ],
)
def test_positions_that_are_not_there(refuse, tmp_path, keys, model, expected):
    flags = {"bert_config_file": write_config(tmp_path, **keys), "init_checkpoint": model}
    assert expected in refuse("a.png", kind="positions", **flags)


def test_the_curves_are_what_a_run_has_logged(plot, tmp_path):
    steps, losses, rates = [1, 2, 3, 4], [4, 2, 3, 1], [0, 0.5, 0.25, 0.125]
    with run_log.RunLog(str(tmp_path), 0, 4, batch_size=1) as log:
        for step, loss, rate in zip(steps, losses, rates, strict=True):
            log.add_step(step, {"loss": loss, "learning_rate": rate})
        log.add_evaluation(2, {"loss": 9, "eval_loss": 3.5})
        log.add_evaluation(4, {"loss": 9, "eval_loss": 2.5})
    expected = [[steps, losses], [steps, [3, 3, 2, 2]], [[2, 4], [3.5, 2.5]], [steps, rates]]
    for path in (tmp_path, tmp_path / "train_log.jsonl"):
        assert curves(plot(train_log=path, smoothing_steps=3)) == expected


@pytest.mark.parametrize(
    ("name", "key", "is_drawn"),
    [
        ("train_log.jsonl", "loss", True),
        ("train_log.jsonl", "f1", False),
        ("another_run.jsonl", "eval_loss", False),
    ],
)
def test_which_evaluations_are_drawn(plot, tmp_path, name, key, is_drawn):
    (tmp_path / "eval_log.jsonl").write_text(json.dumps({"step": 4, key: 7}) + "\n")
    drawn = curves(plot(train_log=write_log(tmp_path, name=name), smoothing_steps=1))
    assert drawn[1:-1] == [[[4], [7]]] * is_drawn


def test_a_last_line_cut_short_is_left_out(plot, tmp_path, capsys):
    drawn = curves(plot(train_log=write_log(tmp_path, ending='{"step": 5, "loss": 0.')))
    assert drawn[0] == [[1, 2, 3, 4], [4, 2, 3, 1]]
    assert "line 5 is cut short" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_leaves_a_gap(plot, tmp_path, capsys):
    log = write_log(tmp_path, [4, 2, np.inf, None, 1, 3])
    smoothed = curves(plot(train_log=log, smoothing_steps=3))[1][1]
    np.testing.assert_array_equal(smoothed, [3, 3, np.nan, np.nan, 2, 2])
    assert "2 line(s), the first being line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ('{"step": 5, "lo\n', "not valid JSON"),
        ("step,loss", "not valid JSON"),
        ("[5]\n", '"step"'),
        ('{"step": 4, "loss": 1, "learning_rate": 1}\n', "step 4 follows step 4"),
        ('{"step": 5, "loss": "low", "learning_rate": 1}\n', "loss is 'low'"),
        ('{"step": 5, "loss": 1}\n', 'no "learning_rate"'),
    ],
)
def test_damage_is_named_with_file_and_line(refuse, tmp_path, ending, expected):
    log = write_log(tmp_path, ending=ending)
    message = refuse("a.png", train_log=tmp_path)
    assert f"{log}, line 5" in message and expected in message


def test_an_empty_log_is_refused(refuse, tmp_path):
    assert "holds no steps" in refuse("a.png", train_log=write_log(tmp_path, []))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("suffix", "start"), [("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<")]
)
def test_formats_with_a_name_that_looks_like_a_formula(plot, tmp_path, monkeypatch, suffix, start):
    monkeypatch.chdir(tmp_path)
    name = r"$\nonsense{$ --> <北>"
    write_log(tmp_path / name, [1])
    assert plot(f"a.{suffix}", train_log=name).get_suptitle() == f"Training of {name}"
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    if suffix == "svg":
        ElementTree.parse(tmp_path / "a.svg")


def test_a_log_is_plotted_without_tensorflow(tmp_path):
    pytest.importorskip("matplotlib")
    code = "import sys, visualize_model as v; v.main(); sys.exit('tensorflow' in sys.modules)"
    flags = [f"--train_log={write_log(tmp_path)}", f"--output_file={tmp_path / 'a.png'}"]
    subprocess.run([sys.executable, "-c", code, *flags], cwd=ROOT, check=True, timeout=300)
    assert (tmp_path / "a.png").exists()


def test_without_matplotlib_only_the_page_works(page, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    flags = {"train_log": write_log(tmp_path), "output_file": tmp_path / "a.png"}
    assert 'pip install ".[plots]"' in refusal(capsys, visualize_model, **flags)
    assert page(MICRO, "door").views


def test_a_failed_write_keeps_the_earlier_picture(tmp_path, capsys, monkeypatch):
    def fail(_figure, file, **_options):
        file.write(b"half")
        raise OSError("the disk failed")

    monkeypatch.setattr(pytest.importorskip("matplotlib.figure").Figure, "savefig", fail)
    (tmp_path / "a.png").write_text("earlier")
    refusal(capsys, visualize_model, train_log=write_log(tmp_path), output_file=tmp_path / "a.png")
    assert (tmp_path / "a.png").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["a.png", "train_log.jsonl"]


@pytest.mark.parametrize("output", ["log.png", "vocab.html"])
def test_no_output_replaces_an_input(tokenizer, tmp_path, capsys, output):
    pytest.importorskip("matplotlib")
    save_bert(tmp_path, tokenizer)
    (tmp_path / "log.png").symlink_to(write_log(tmp_path))
    (tmp_path / "vocab.html").symlink_to(tmp_path / "vocab.txt")
    flags = {"train_log": tmp_path}
    if output.endswith(".html"):
        flags = {"init_checkpoint": tmp_path, "text": "door"}
    message = refusal(capsys, visualize_model, output_file=tmp_path / output, **flags)
    assert "is also an input" in message


@pytest.mark.parametrize(
    ("name", "flags", "expected"),
    [
        ("a.html", {"init_checkpoint": MICRO}, "Say what to draw"),
        ("a.html", {"text": "door"}, "Give --init_checkpoint"),
        ("a.html", {"init_checkpoint": MICRO, "text": " \u200b "}, "has no tokens"),
        ("a.html", {"init_checkpoint": MICRO, "text": "caf\udce9"}, "character 4 is not valid"),
        ("a.png", {"init_checkpoint": MICRO, "text": "door"}, "ends in .html"),
        ("a.png", {"kind": "positions", "text": "door"}, "--text belongs to attention"),
        ("a.png", {"kind": "positions"}, "Give --init_checkpoint"),
        ("a.jpg", {"kind": "positions", "init_checkpoint": MICRO}, ".png, .svg or .pdf"),
        ("a.png", {"init_checkpoint": MICRO, "num_positions": 65}, "has learned only 64"),
        ("a.png", {"init_checkpoint": MICRO, "num_positions": 2049}, "at most 2048"),
        ("a.png", {"train_log": MICRO}, "has no train_log.jsonl"),
        ("a.png", {"train_log": MICRO / "missing.jsonl"}, "does not exist"),
    ],
)
def test_bad_flags(refuse, name, flags, expected):
    assert expected in refuse(name, **flags)
