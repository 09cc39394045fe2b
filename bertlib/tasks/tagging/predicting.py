"""The entities in raw text, with their places in it."""

from collections.abc import Sequence

import numpy as np

from bertlib.evaluation import entities
from bertlib.inference import text_input
from bertlib.inference.served_model import ServedModel, row_outputs
from bertlib.inference.text_input import Result
from bertlib.tasks.tagging import reading, word_windows
from bertlib.tasks.tagging.word_windows import Chain


class TextTagger:
    """Serves `Predictor.tag`. A text of any length is read whole, in windows."""

    def __init__(self, model: ServedModel) -> None:
        head = model.description.tasks["tag"]
        self._tokenizer = model.tokenizer
        self._max_length = model.length()
        self._forward = model.forward("tag", row_outputs, self._max_length)
        self._labels = head["labels"]
        self._chain = None
        if not self._labels or head.get("crf"):
            outputs = word_windows.probe(self._forward, self._tokenizer)
            self._labels = self._labels or list(map(str, range(outputs["logits"].shape[-1])))
            if "transitions" in outputs:
                self._chain = Chain(outputs["transitions"][0], self._labels)
        self._scheme = entities.Scheme(self._labels)

    def __call__(self, texts: text_input.Texts) -> list[Result]:
        texts = text_input.as_texts(texts)
        places = list(map(self._tokenizer.word_spans, texts))
        words = [
            [text[start:end] for start, end in own] for text, own in zip(texts, places, strict=True)
        ]
        windows = word_windows.WordWindows(words, self._tokenizer, self._max_length)
        tagging = word_windows.tag_words(self._forward, windows, self._chain)
        tags = windows.by_sentence([self._labels[index] for index in tagging.label_ids])
        probabilities = windows.by_sentence(tagging.probabilities.tolist())
        return list(map(self._result, texts, places, tags, probabilities))

    def _result(
        self,
        text: str,
        words: list[tuple[int, int]],
        tags: Sequence[str],
        probabilities: Sequence[float],
    ) -> Result:
        found = [
            reading.entity_in(text, words, entity)
            | {"probability": float(np.mean(probabilities[entity.start : entity.end]))}
            for entity in self._scheme.entities(tags)
        ]
        return {"entities": found}
