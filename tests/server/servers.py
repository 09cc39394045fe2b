"""Small models of each kind, loaded once, and servers for them on loopback."""

import contextlib
import functools
import os
import pathlib
import tempfile
import threading
import time
from unittest import mock

import pytest
import requests
import uvicorn
from helpers import MICRO
from inference.keyword_models import keyword_model
from released_runs import V1

import run_server
from bertlib.tasks.multiple_choice.model import BertMultipleChoice
from modeling import BertConfig
from run_inference import Predictor
from run_pretraining import BertPretrainer
from tokenization import FullTokenizer

_FOLDER = tempfile.TemporaryDirectory()
_KEYWORD_MODELS = {
    "moods": {"own_data": {"columns": {"texts": [0]}}},
    "topics": {"problem_type": "multi_label", "thresholds": [0.5, 0.5, 0.01]},
    "reranker": {"problem_type": "regression"},
    "long": {"long_texts": "windows"},
}


@pytest.fixture(scope="module", autouse=True)
def no_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BERT_API_KEY", raising=False)
        yield


@functools.cache
def released(name):
    return Predictor(V1 / name)


@functools.cache
def keywords(name):
    """A model for which "storm" means bad, "sun" means =good, and "北" means 007."""
    return Predictor(keyword_model(pathlib.Path(_FOLDER.name, name), **_KEYWORD_MODELS[name]))


@functools.cache
def untrained(task):
    config = BertConfig.from_json_file(MICRO / "bert_config.json").to_dict()
    config["is_decoder"] = task == "generate"
    model = BertMultipleChoice(config) if task == "choose" else BertPretrainer(config, "causal_lm")
    return Predictor(model, tokenizer=FullTokenizer(MICRO / "vocab.txt"))


def app_for(predictor, index=None, key=None, **settings):
    """The application around a model that is already loaded."""
    with (
        mock.patch.object(run_server, "_load", lambda _: (predictor, index)),
        mock.patch.dict(os.environ, {"BERT_API_KEY": key} if key else {}),
    ):
        return run_server.create_app(**settings)


@contextlib.contextmanager
def listening(app):
    """Gives the application's address."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", loop="asyncio", ws="none"))
    with run_server._reserve("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def post(url, **body):
    response = requests.post(url, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It did not come about.")
