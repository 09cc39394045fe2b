"""The page at /: which forms it offers for a model, and what it knows of that model."""

import html
import json
import pathlib

from bertlib.evaluation.metrics import REGRESSION
from bertlib.report import pages
from bertlib.server.bodies import Json
from bertlib.server.service import SEARCH, Service
from bertlib.tasks.search import ranking


def html_for(service: Service, facts: Json | None) -> bytes:
    """The page. Without the `facts` of /info, it asks for a key, and fetches them with that."""
    predictor = service.predictor
    setup = {
        "tasks": _tasks(service),
        "problemType": _problem_type(service),
        "readsPairs": ranking.reads_pairs(predictor),
        "mask": predictor.tokenizer.special.mask,
        "model": facts,
    }
    return pages.filled(
        pathlib.Path(__file__).with_name("page"),
        name=html.escape(predictor.name if facts else "Try the model"),
        setup=html.escape(json.dumps(setup)),
    )


def _problem_type(service: Service) -> str | None:
    if "classify" not in service.max_tokens:
        return None
    return service.predictor.handler("classify").problem_type


def _tasks(service: Service) -> list[str]:
    """The names of the forms in page_tasks.js. The page opens on the first."""
    tasks = [task for task in service.max_tokens if task != SEARCH]
    if service.reranker and not service.reranker.is_guess:
        is_made_to_rank = service.is_told_to_rerank or _problem_type(service) == REGRESSION
        tasks.insert(0 if is_made_to_rank else 1, "rerank")
    if service.predictor.task == "embed":  # other models' cosines mean little
        tasks.append("compare")
    if SEARCH in service.max_tokens:
        tasks.insert(0, SEARCH)
    return tasks
