"""The model of an index: how it cuts and embeds texts, and how the index knows it again."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertlib.errors import UserError
from bertlib.evaluation import retrieval
from bertlib.inference.predictor import Predictor
from bertlib.inference.text_input import Result
from bertlib.models import sentence_settings
from bertlib.models.sentence_settings import POOLINGS
from bertlib.settings import setting
from bertlib.tasks.search import passages, ranking, store
from bertlib.tokenizer.vocabulary import require_known_text

COSINE = "cosine"
DOT = "dot"

# These decide the vectors, and so are kept with the index.
_STORED = (
    "max_seq_length", "long_texts", "pooling", "dimensions", "query_prompt", "document_prompt",
)  # fmt: skip
_SAMPLED_DOCUMENTS = 300


class EncoderSettings(ranking.RankingSettings):
    max_seq_length: int | None = setting(
        None, "Tokens read of a text. By default the model's own length.", least=3
    )
    long_texts: str = setting(
        passages.WINDOWS,
        "Of a longer document, embed all in overlapping passages, or the start. Follows the index.",
        choices=(passages.WINDOWS, passages.TRUNCATE),
    )
    pooling: str | None = setting(
        None, "Sets aside the model's own pooling and length.", choices=POOLINGS
    )
    dimensions: int | None = setting(None, "Keep only so many of each vector's first values.")
    query_prompt: str | None = setting(None, "Put before each query. By default the model's.")
    document_prompt: str | None = setting(None, "Put before each document. By default the model's.")


class Encoder:
    """Makes the vectors for the index in a folder, whose manifest is `stored` if it has one.

    Its own `manifest` is in the newest format. A model that did not make the index is refused.
    """

    def __init__(
        self,
        predictor: Predictor,
        settings: EncoderSettings,
        folder: str,
        stored: store.Manifest | None,
    ) -> None:
        self.predictor = predictor
        self.reads_passages = settings.long_texts == passages.WINDOWS
        self._settings = settings
        self._folder = folder
        self._embedder = predictor.handler("embed")
        if stored and stored.began_in_format_1:
            self._embedder = self._embedder.for_first_format()
        self.manifest = self._migrated(stored) if stored else self._new_manifest()

    def embed(self, texts: Sequence[str], role: str) -> tuple[np.ndarray, list[bool]]:
        """The vectors of texts in the role "query" or "document", and which were truncated."""
        is_cosine = self.manifest.similarity == COSINE
        results = self._embeddings(texts, role, normalize=is_cosine)
        vectors = np.array([result["embedding"] for result in results], np.float32)
        if is_cosine:
            vectors = retrieval.normalized(vectors)  # a model may cut its vectors afterwards
        return vectors, [result["truncated"] for result in results]

    def cut(self, text: str) -> list[passages.Span]:
        """The passages of a document. The model reads each whole, after its prompt."""
        return passages.cut(text, self._fits)

    def require_known_text(
        self, documents: store.Documents, source: str, needs_vectors: bool = False
    ) -> None:
        """Refuses documents that the model cannot read, unless only their keywords are searched."""
        settings = self._settings
        needs_vectors |= not (settings.hybrid and settings.keyword_weight == 1)
        if needs_vectors and not self.manifest.allows_unknown_text:
            _, texts = documents.sample(_SAMPLED_DOCUMENTS)
            require_known_text(texts, self.predictor.tokenizer, source)

    def _fits(self, text: str) -> bool:
        return self._embedder.fits(text, **self._options("document"))

    def _embeddings(self, texts: Sequence[str], role: str, normalize: bool) -> list[Result]:
        self.predictor.handler("embed")  # which refuses to run TensorFlow after a fork
        dimensions = self._settings.dimensions
        options = self._options(role)
        return self._embedder(texts, normalize=normalize, dimensions=dimensions, **options)

    def _options(self, role: str) -> dict[str, Any]:
        settings = self._settings
        prompt = settings.query_prompt if role == "query" else settings.document_prompt
        return {
            "pooling": settings.pooling,
            "prompt_name": role if prompt is None else None,
            "prompt": prompt,
            "role": role,
        }

    def _new_manifest(self) -> store.Manifest:
        name = self.predictor.name
        is_local = os.path.exists(name) or os.path.exists(f"{name}.index")
        (sample,) = self._embeddings(["a"], "document", normalize=False)
        if sample["truncated"]:
            raise UserError(
                "The documents' prompt leaves no room for their text. Give a shorter "
                "--document_prompt, or a larger --max_seq_length."
            )
        return store.Manifest(
            model=os.path.abspath(name) if is_local else name,
            width=len(sample["embedding"]),
            settings={key: getattr(self._settings, key) for key in _STORED},
            similarity=self._similarity(),
            allows_unknown_text=self._settings.allow_unknown_text,
            **_identity(self.predictor, self._settings.pooling),
        )

    def _migrated(self, manifest: store.Manifest) -> store.Manifest:
        """The stored manifest in the newest format. A model that did not make it is refused."""
        identity = _identity(self.predictor, self._settings.pooling)
        if manifest.fingerprint and self._made_first_format(manifest):
            manifest = dataclasses.replace(manifest, fingerprint=None, **identity)
        if manifest.tokenizer not in (None, identity["tokenizer"]):
            difference = "another tokenizer than that"
        elif manifest.digest != identity["digest"]:
            difference = "other weights or settings than those"
        else:
            allows = manifest.allows_unknown_text or self._settings.allow_unknown_text
            return dataclasses.replace(manifest, allows_unknown_text=allows)
        raise UserError(
            f"{self._folder} was built with {difference} of {self.predictor.name}. "
            f"Give {manifest.hub_name or manifest.model} as it was, or a new --index_dir."
        )

    def _made_first_format(self, manifest: store.Manifest) -> bool:
        """Whether the model made this index of format 1.

        Its fingerprint missed the tokenizer, and the weights of a SavedModel or a keras-hub task.
        So some stored vectors are compared too, with room for another precision.
        """
        if manifest.fingerprint != self.predictor.fingerprint():
            return False
        stored = store.open_store(self._folder)
        if not (stored and stored.is_finished):
            return True
        rows, texts = stored.documents.sample(8)
        vectors = [result["embedding"] for result in self._embeddings(texts, "document", True)]
        return bool(np.median(np.sum(stored.vectors[rows] * vectors, axis=1)) > 0.95)

    def _similarity(self) -> str:
        """Among vectors of length 1, the dot product and Euclid's distance rank as the cosine."""
        if self._settings.pooling:
            return COSINE
        own = self._embedder.settings
        if own.normalize and own.similarity in (DOT, "euclidean"):
            return COSINE
        if own.similarity not in (COSINE, DOT):
            raise UserError(
                f"The similarity_fn_name of {self.predictor.name} is {own.similarity}, but an "
                "index ranks by the cosine or the dot product. Give --pooling to use the cosine."
            )
        return own.similarity


def _identity(predictor: Predictor, pooling: str | None) -> dict[str, Any]:
    """The keys of a manifest by which it knows its model. A `pooling` sets dense modules aside."""
    digest = predictor.digest()
    if predictor.stored and not pooling:
        digest += sentence_settings.dense_digest(predictor.stored)
    tokenizer = predictor.tokenizer
    vocabulary = json.dumps([sorted(tokenizer.vocab.items()), bool(tokenizer.do_lower_case)])
    return {
        "digest": digest,
        "tokenizer": hashlib.sha256(vocabulary.encode()).hexdigest(),
        "hub_name": predictor.stored.hub_name if predictor.stored else None,
    }
