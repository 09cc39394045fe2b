"""A model's results as columns beside a user's own: the answer, its confidence and its reasons."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bertlib import console
from bertlib.data import table_output
from bertlib.data.table_output import Cells, TableOutput
from bertlib.inference.text_input import CHOOSE, Result
from bertlib.tokenizer import characters

_HEAVIEST_WORDS = 5
_LEAST_SHARE = 0.1  # of the heaviest word's weight, for another to be named beside it


def confidences(probabilities: np.ndarray, applies: np.ndarray | None = None) -> np.ndarray:
    """The answer's probability. With several labels, that of the least sure decision.

    Labels lie along the last axis. `applies` has the decisions, if there may be several labels.
    """
    if applies is None:
        return probabilities.max(axis=-1)
    return np.where(applies, probabilities, 1 - probabilities).min(axis=-1)


def label_separator(labels: Iterable[str]) -> str:
    """A mark to join labels with, which none of them holds."""
    used = "".join(labels)
    return next((mark for mark in ",;|" if mark not in used), " | ")


def is_blank(texts: Iterable[str]) -> bool:
    """Whether there is nothing to read but white space and invisible characters."""
    return not any(characters.clean(text).strip() for text in texts)


class Answers:
    """Gives the results of one task back with the rows that they answer, in `path`'s format."""

    def __init__(self, task: str, path: str) -> None:
        self._task = task
        self._path = path
        self._has_lists = table_output.ending(path) in (
            table_output.PARQUET,
            table_output.JSON_LINES,
        )
        self._renamed: set[str] = set()

    def write(self, table: TableOutput, results: Iterable[tuple[Result, bool]]) -> None:
        """Writes a table, from each row's result and whether its text is blank."""
        columns: dict[str, list[Any]] = {}
        for result, has_no_text in results:
            for name, value in self._columns(result).items():
                columns.setdefault(name, []).append(None if has_no_text else value)
        table.write(columns or {"prediction": []})
        console.say(f"Wrote {self._path}.")

    def json_line(self, cells: Cells, result: Result, has_no_text: bool) -> dict[str, Any]:
        """A row's own cells, its new columns, and the result, whose keys keep their names."""
        line: dict[str, Any] = {}
        for key, value in cells.items():
            name = key
            if key in result:
                name = table_output.free_name(f"input_{key}", {*cells, *result})
                if key not in self._renamed:
                    self._renamed.add(key)
                    console.say(f"A result has the key {key!r}, so the input's is named {name!r}.")
            line[name] = table_output.as_json(value)
        added = self._columns(result) if self._task == "classify" else {}
        added = {
            table_output.free_name(name, line): value for name, value in added.items()
        } | result
        if has_no_text:
            added = {key: value if key == "truncated" else None for key, value in added.items()}
        return line | added

    def _columns(self, result: Result) -> dict[str, Any]:
        if self._task == "classify":
            return self._verdict(result)
        if self._task == CHOOSE:
            return {
                "prediction": result["choice"],
                "prediction_index": result["index"],
                "confidence": round(max(result["probabilities"], default=0.0), 6),
            }
        if self._task == "tag" and not self._has_lists:
            entities = (f"{entity['text']} ({entity['label']})" for entity in result["entities"])
            return {"entities": "; ".join(entities)}
        return {key: value for key, value in result.items() if key != "truncated"}

    def _verdict(self, result: Result) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if "score" in result:
            columns["prediction"] = float(str(np.float32(result["score"])))  # without false digits
        else:
            by_label = result["probabilities"]
            applies = None
            if "label" in result:
                columns["prediction"] = result["label"]
            else:
                labels = result["labels"]
                applies = np.array([label in labels for label in by_label])
                joined = label_separator(by_label).join(labels)
                columns["prediction"] = labels if self._has_lists else joined
            probabilities = np.array(list(by_label.values()))
            columns["confidence"] = round(float(confidences(probabilities, applies)), 6)
        if best := result.get("candidates"):
            shown = ", ".join(f"{each['label']} ({each['probability']:.3f})" for each in best)
            columns["candidates"] = best if self._has_lists else shown
        if "explanation" in result:
            columns["heaviest_words"] = _reasons(result)
        return columns


def _reasons(result: Result) -> str:
    """The words that speak most for each label, or that move a score most, with their weights."""
    words = result["explanation"]
    if "labels" in result:
        return "; ".join(
            f"{label}: {_heaviest([word for word in words if word['label'] == label])}"
            for label in result["labels"]
        )
    return _heaviest(words, either_way="score" in result)


def _heaviest(words: Sequence[Mapping[str, Any]], either_way: bool = False) -> str:
    counted = [word for word in words if word["weight"] > 0 or (either_way and word["weight"])]
    ranked = sorted(counted, key=lambda word: -abs(word["weight"]))[:_HEAVIEST_WORDS]
    return ", ".join(
        f"{word['word']} ({word['weight']:+.3g})"
        for word in ranked
        if abs(word["weight"]) >= _LEAST_SHARE * abs(ranked[0]["weight"])
    )
