"""One split of a sentence encoder's data, encoded: its batches, its hard negatives, its scores."""

import collections
import zlib
from collections.abc import Sequence

import numpy as np

from bertlib.evaluation import metrics, retrieval
from bertlib.inference import batching
from bertlib.models.sentence_settings import SentenceSettings
from bertlib.tasks import overview
from bertlib.tasks.embedding import contrastive
from bertlib.tasks.embedding.reading import CLASSES, PAIRS, SCORES, TEXTS, TextData
from bertlib.tokenizer.interface import Tokenizer
from bertlib.tokenizer.sequences import Sequences

LOSSES = {
    PAIRS: "in-batch contrastive",
    SCORES: "a ranking loss on cosines (CoSENT)",
    CLASSES: "supervised contrastive",
    TEXTS: "two dropout views (SimCSE)",
}

_MINING_DEPTH = 200


class Examples:
    """Each text is encoded once. A row's first text is a query, and the others are documents."""

    def __init__(self, data: TextData, own: SentenceSettings, tokenizer: Tokenizer) -> None:
        self.data = data
        numbers: dict[tuple[str, str], int] = {}
        query_prompt = own.named_prompt("query")
        document_prompt = own.named_prompt("document")

        def number(prompt: str, text: str) -> int:
            return numbers.setdefault((prompt, text), len(numbers))

        self._rows = [
            [number(query_prompt, query)] + [number(document_prompt, text) for text in documents]
            for query, *documents in data.rows
        ]
        # By id, what a query is searched among.
        if data.corpus:
            self._corpus = {key: number(document_prompt, text) for key, text in data.corpus.items()}
        else:
            self._corpus = {str(text): text for row in self._rows for text in row[1:]}
        # A text has the same identity under either prompt.
        firsts: dict[str, int] = {}
        self._identities = np.array(
            [firsts.setdefault(text, n) for (_, text), n in numbers.items()]
        )
        texts = (own.with_prompt(prompt).prepare((text, "")) for prompt, text in numbers)
        self.sequences = Sequences.from_texts(texts, tokenizer, own.max_length or 0)

    def __len__(self) -> int:
        return len(self._rows)

    def summary(self) -> str:
        """Tells one split from another, in the record of a run."""
        content = repr([self._rows, self.data.labels]).encode()
        return f"{len(self)} examples (checksum {zlib.crc32(content, self.sequences.checksum()):x})"

    def scoring_key(self) -> str:
        """The same for a dev split, whose figures also depend on any judgements."""
        if not self.data.judgements:
            return self.summary()
        return f"{self.summary()}, judged {zlib.crc32(repr(self.data.judgements).encode()):x}"

    def show(self, dev: "Examples | None", tokenizer: Tokenizer) -> None:
        data = self.data
        sequences = self.sequences
        held_out = f", and {len(dev):,} to evaluate on, from {dev.data.origin}" if dev else ""
        facts = [("Rows", f"{len(self):,} {data.kind}{held_out}"), ("From", data.origin)]
        if data.kind == CLASSES:
            facts.append(("Labels", overview.label_counts(collections.Counter(data.labels))))
        if data.kind == SCORES:
            facts.append(("Scores", f"{min(data.labels):g} to {max(data.labels):g}"))
        negatives = ", with hard negatives" if any(len(row) > 2 for row in self._rows) else ""
        facts.append(("Loss", LOSSES[data.kind] + negatives))
        share = sequences.is_truncated.mean()
        facts.append(("Cut", f"{share:.1%} of the texts, to {sequences.max_length} tokens"))
        facts += [("Example", overview.tokens(sequences, n, tokenizer)) for n in self._rows[0][:3]]
        overview.show(facts)

    def to_draw(
        self, mined: Sequence[list[int]] = ()
    ) -> contrastive.Pairs | contrastive.Scored | contrastive.Classes:
        rows = self._rows
        labels = self.data.labels
        if self.data.kind == SCORES:
            return contrastive.Scored(rows, labels)
        if self.data.kind == CLASSES:
            texts = np.array(rows)[:, 0]
            return contrastive.Classes(texts, labels, self._identities[texts])
        if self.data.kind == TEXTS:  # each is its own positive
            rows = [[text, text] for (text,) in rows]
        if mined:
            rows = [row + negatives for row, negatives in zip(rows, mined, strict=True)]
        return contrastive.Pairs(rows, self._identities)

    def _vectors(self, forward: batching.Model) -> np.ndarray:
        return batching.outputs_in_order(forward, self.sequences)["vectors"]

    def mine(self, forward: batching.Model, count: int) -> list[list[int]]:
        """For each row, the documents that rank next after its positive, or last among the nearest.

        One that ranks before it may well be a positive that nobody has marked.
        """
        vectors = retrieval.normalized(self._vectors(forward))
        related = contrastive.Pairs(self._rows, self._identities).related
        corpus = np.unique(list(self._corpus.values()))
        queries = vectors[[row[0] for row in self._rows]]
        found = retrieval.exact(vectors[corpus], queries, _MINING_DEPTH)
        mined = []
        for row, given, query, near in zip(self._rows, self.data.rows, queries, found, strict=True):
            itself = self._corpus.get(self.data.own_documents.get(given[0], ""))
            near = near[corpus[near] != itself]
            texts, cosines = retrieval.best_first(corpus[near], vectors[corpus[near]] @ query)
            positive_cosine = query @ vectors[row[1]]
            known = related[self._identities[row[0]]]
            is_free = np.array([text not in known for text in self._identities[texts]])
            first = np.count_nonzero(cosines[is_free] >= positive_cosine)
            mined.append(texts[is_free][: first + count][-count:].tolist())
        return mined

    def main_figure(self) -> str:
        """It chooses the best checkpoint, and is also given at each smaller size."""
        if self.data.kind != PAIRS:
            return "spearman" if self.data.kind == SCORES else "neighbour_accuracy"
        has_triplets = not self.data.corpus and any(len(row) > 2 for row in self._rows)
        return "triplet_accuracy" if has_triplets else "ndcg_at_10"

    def evaluate(self, forward: batching.Model, sizes: Sequence[int] = ()) -> dict[str, float]:
        vectors = self._vectors(forward)
        figures = self._figures(vectors)
        main = self.main_figure()
        figures |= {f"{main}_dim_{size}": self._figures(vectors[:, :size])[main] for size in sizes}
        return {f"eval_{name}": value for name, value in figures.items()}

    def _figures(self, vectors: np.ndarray) -> dict[str, float]:
        vectors = retrieval.normalized(vectors)
        if self.data.kind == CLASSES:
            return {"neighbour_accuracy": self._neighbour_accuracy(vectors)}
        cosines = [vectors[row[1:]] @ vectors[row[0]] for row in self._rows]
        if self.data.kind == SCORES:
            figures = metrics.evaluate(metrics.REGRESSION, (), self.data.labels, cosines)
            return {name: figures[f"eval_{name}"] for name in ("spearman", "pearson")}
        figures = self._retrieval(vectors)
        wins = [own[0] > own[1:].max() for own in cosines if len(own) > 1]
        if wins and not self.data.corpus:
            figures["triplet_accuracy"] = float(np.mean(wins))
        return figures

    def _neighbour_accuracy(self, vectors: np.ndarray) -> float:
        """How often the nearest other text has the same class."""
        classes = collections.defaultdict(set)
        for (text,), label in zip(self._rows, self.data.labels, strict=True):
            classes[text].add(label)
        right = []
        for text, near in enumerate(retrieval.exact(vectors, vectors, 2)):
            others = near[near != text].tolist()
            right.append(bool(others and classes[text] & classes[others[0]]))
        return float(np.mean(right))

    def _retrieval(self, vectors: np.ndarray) -> dict[str, float]:
        queries = {texts[0]: row[0] for texts, row in zip(self.data.rows, self._rows, strict=True)}
        judged: dict[str, dict[str, int]] = collections.defaultdict(dict)
        for texts, row in zip(self.data.rows, self._rows, strict=True):
            judged[texts[0]][str(row[1])] = 1
        names = list(self._corpus)
        texts_at = np.array(list(self._corpus.values()))
        matrix = vectors[texts_at]
        run = {}
        found = retrieval.exact(matrix, vectors[list(queries.values())], retrieval.DEPTH + 1)
        for (query, text), near in zip(queries.items(), found, strict=True):
            if not self.data.corpus and str(text) not in judged[query]:  # it would find itself
                near = near[self._identities[texts_at[near]] != self._identities[text]]
            scores = (matrix[near] @ vectors[text]).tolist()
            run[query] = {names[at]: score for at, score in zip(near, scores, strict=True)}
            run[query].pop(self.data.own_documents.get(query, ""), None)  # as BEIR does
        return retrieval.evaluate(run, self.data.judgements or judged)
