"""The entities in raw text, with their places in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertlib.evaluation import entities
from bertlib.inference import text_input
from bertlib.inference.serving import Serving
from bertlib.tasks.tagging import word_windows


class TextTagger:
    def __init__(self, model: Any, serving: Serving) -> None:
        self._tokenizer, self._max_length = serving.tokenizer, serving.length()
        self._forward = serving.forward(model.row_outputs, self._max_length)
        self._labels = model.labels or [str(index) for index in range(model.num_labels)]
        self._scheme = entities.Scheme(self._labels)

    def __call__(self, texts: text_input.Texts) -> list[dict[str, Any]]:
        texts = text_input.as_texts(texts)
        spans = list(map(self._tokenizer.word_spans, texts))
        words = [
            [text[start:end] for start, end in own] for text, own in zip(texts, spans, strict=True)
        ]
        windows = word_windows.WordWindows(words, self._tokenizer, self._max_length)
        tagging = word_windows.tag_words(self._forward, windows)
        tags = windows.by_sentence([self._labels[index] for index in tagging.label_ids])
        probabilities = windows.by_sentence(tagging.probabilities.tolist())
        return list(map(self._result, texts, spans, tags, probabilities))

    def _result(
        self,
        text: str,
        spans: list[tuple[int, int]],
        tags: Sequence[str],
        probabilities: Sequence[float],
    ) -> dict[str, Any]:
        found = []
        for label, first, after in self._scheme.entities(tags):
            start, end = spans[first][0], spans[after - 1][1]
            place = {"text": text[start:end], "label": label, "start": start, "end": end}
            found.append(place | {"probability": float(np.mean(probabilities[first:after]))})
        return {"entities": found}
