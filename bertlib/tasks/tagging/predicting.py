"""The entities in raw text, with their places in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bertlib.evaluation import entities
from bertlib.inference import forward
from bertlib.tasks.tagging import word_windows
from bertlib.tokenizer import offsets


class TextTagger:
    def __init__(self, model: Any, tokenizer: Any, max_length: int, batch_size: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._forward = forward.window_forward(model, max_length, batch_size)
        self._labels = model.labels or [str(index) for index in range(model.num_labels)]
        self._scheme = entities.Scheme(self._labels)

    def __call__(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        spans = [offsets.word_spans(self._tokenizer, text) for text in texts]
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
