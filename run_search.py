"""Indexes a corpus with a sentence encoder, searches it, and scores the search.

python run_search.py --init_checkpoint=sentence-transformers/all-MiniLM-L6-v2 \\
    --corpus_file=notes.txt --index_dir=index
python run_search.py --index_dir=index --query="When is the rent due?"

The first command also brings the index up to date when the corpus has changed. The second writes
a line of JSON for each query. In Python, use the class SearchIndex.
"""

import os
from collections.abc import Iterable, Sequence

from bertlib import command, console
from bertlib.data import output_files, text_files
from bertlib.data.table import counted
from bertlib.errors import UserError
from bertlib.inference.text_input import Result
from bertlib.settings import require, require_effect, setting
from bertlib.tasks.search import documents, store
from bertlib.tasks.search.index import (
    RESULTS_NAME,
    RUN_NAME,
    IndexSettings,
    SearchIndex,
    result_paths,
)
from bertlib.tasks.search.ranking import RANKING_NEEDS

__all__ = ["SearchIndex", "Settings", "main"]


class Settings(IndexSettings):
    init_checkpoint: str | None = setting(None, "The sentence encoder. By default the index's.")
    index_dir: str | None = setting(None, "The index's folder. Building goes on after a stop.")
    corpus_file: str | None = setting(
        None, "What the index is to hold: a table, JSON Lines or a text a line."
    )
    query: list[str] | None = setting(None, "What to search for. May be repeated.", repeats=True)
    queries_file: str | None = setting(None, "A query a line, or a table with ids and texts.")
    top_k: int = setting(10, "Documents for each query.")
    output_file: str = setting("-", "For the results, as JSON Lines; - for standard output.")
    qrels_file: str | None = setting(None, "Judgements, as BEIR or TREC has them, to score with.")
    output_dir: str | None = setting(None, "With --qrels_file, for run.trec and eval_results.txt.")
    duplicates: bool = setting(False, "Write the groups of near copies in the corpus.")
    duplicate_threshold: float = setting(0.9, "The least cosine of a near copy.", most=1)


_NEEDS = RANKING_NEEDS | {
    "relevant_label": "reranker",
    "duplicate_threshold": "duplicates",
    "output_dir": "qrels_file",
    "overwrite": "corpus_file",
}


def _check(settings: Settings) -> None:
    """Finds what it can before the index is built, which may take long."""
    require(settings, "index_dir", "output_file")
    asked = [name for name in ("query", "queries_file", "duplicates") if getattr(settings, name)]
    if len(asked) > 1:
        raise UserError(f"Give --{asked[0]} or --{asked[1]}, but not both.")
    if not (asked or settings.corpus_file):
        raise UserError("Give --corpus_file, --query, --queries_file or --duplicates.")
    require_effect(settings, _NEEDS)
    inputs = [settings.corpus_file, settings.queries_file, settings.qrels_file]
    for path in filter(None, inputs):
        text_files.require_input(path)
    own = (store.MANIFEST_NAME, store.DOCUMENTS_NAME, store.VECTORS_NAME)
    inputs += [os.path.join(settings.index_dir or "", name) for name in own]
    output_files.require_apart([settings.output_file], inputs, "output_file")
    if settings.qrels_file:
        if unused := settings.given & {"top_k", "output_file"}:
            raise UserError(f"--qrels_file writes the best 100 to run.trec. Drop --{min(unused)}.")
        _, folder = require(settings, "queries_file", "output_dir")
        output_files.require_apart(result_paths(folder), inputs, "output_dir")


def _run(settings: Settings) -> None:
    _check(settings)
    queries = {str(number): text for number, text in enumerate(settings.query or (), 1)}
    if settings.queries_file:
        queries = documents.read_queries(settings.queries_file, settings.encoding)
    if settings.qrels_file:  # a fault in it should show before the long work
        documents.read_judgements(settings.qrels_file, settings.encoding, queries)
    names = {field.name for field in IndexSettings.declared()} & settings.given
    options = {name: getattr(settings, name) for name in names}
    (folder,) = require(settings, "index_dir")
    index = SearchIndex(folder, settings.init_checkpoint, settings.corpus_file, **options)
    if settings.corpus_file:
        console.say(f"{folder} holds {counted(len(index), 'document')}.")

    if settings.qrels_file:
        rows = [{"id": name, "text": text} for name, text in queries.items()]
        figures = index.evaluate(rows, settings.qrels_file, settings.output_dir)
        shown = ", ".join(f"{key} = {value:.4f}" for key, value in figures.items())
        console.say(f"Wrote {RUN_NAME} and {RESULTS_NAME} to {settings.output_dir}: {shown}")
    elif settings.duplicates:
        groups = index.duplicates(settings.duplicate_threshold)
        console.say(f"Found {counted(len(groups), 'group')} of near copies.")
        _write(settings.output_file, index, [{"group": group} for group in groups])
    elif queries:
        answers = index.answers(list(queries.values()), settings.top_k)
        lines = (
            {"id": name, "query": query, "results": answer["results"]}
            for (name, query), answer in zip(queries.items(), answers, strict=True)
        )
        _write(settings.output_file, index, lines)


def _write(path: str, index: SearchIndex, lines: Iterable[Result]) -> None:
    output_files.require_apart([path], index.predictor.text_files, "output_file")
    with output_files.open_output(path) as file:
        output_files.write_json_lines(file, lines, ascii_only=False)


def main(argv: Sequence[str] | None = None) -> None:
    command.run(__doc__, Settings, _run, argv)


if __name__ == "__main__":
    main()
