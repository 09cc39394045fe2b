"""The layers of DeBERTa-v2 and v3 (He et al. 2021), which keep a token's content and place apart.

A table has a vector for each range of distances, and all layers read it. The score of token i for
token j is the sum of three products, where p is the vector for the distance i - j:

    query(i) . key(j)    content to content, as in BERT
    query(i) . key(p)    content to position, "c2p"
    query(p) . key(j)    position to content, "p2c"

Shapes are as in modeling.py. A .keras file knows a layer that stands in a list by the name of its
class, so never rename these.
"""

import math

import numpy as np

import modeling
from bertlib.configs import deberta
from bertlib.frameworks import tf
from bertlib.nn.layers import Dense, LayerNorm, ScopedLayer
from bertlib.nn.layout import Layout
from bertlib.nn.mode import Mode

__all__ = [
    "Convolution", "DebertaLayer", "DebertaStack", "DisentangledAttention", "RelativeEmbeddings",
]  # fmt: skip


class RelativeEmbeddings(ScopedLayer):
    """The table of distances. Short ones have a row each, and longer ones may share rows."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(scope)
        self.reach = deberta.reach(vars(config))
        self.buckets = config.option("position_buckets")
        shape = (2 * (self.buckets if self.buckets > 0 else self.reach), config.hidden_size)
        initializer = modeling.create_initializer(config.initializer_range)
        self.table = self.new_weight("rel_embeddings", shape, initializer)
        has_norm = config.option("norm_rel_ebd") == "layer_norm"
        self.norm = LayerNorm.of(config, scope) if has_norm else None

    def rows(self) -> np.ndarray:
        """The table's row for each distance from -reach to reach. Longer ones add no more."""
        steps = np.arange(-self.reach, self.reach + 1)
        if self.buckets > 0:
            # In float32, as in the models' training, since a rounding can change a bucket.
            exact = self.buckets // 2
            ratios = np.maximum(abs(steps), exact).astype(np.float32) / exact
            shares = np.log(ratios) / np.log(np.float32((self.reach - 1) / exact))
            far = np.sign(steps) * (exact + np.ceil(shares * (exact - 1)))
            steps = np.where(abs(steps) <= exact, steps, far)
        count = self.table.shape[0]
        return np.clip(steps + count // 2, 0, count - 1).astype(np.int32)

    def for_batch(self, layout: Layout) -> tf.Tensor:
        """[2L + 1, H]: the vectors for the distances from -L to L. A short batch needs few."""
        steps = tf.range(-layout.length, layout.length + 1)
        steps = tf.maximum(tf.minimum(steps, self.reach), -self.reach)
        vectors = self.look_up(self.table, tf.gather(self.rows(), steps + self.reach))
        return self.norm(vectors) if self.norm else self.cast(vectors)


class DisentangledAttention(modeling.AttentionLayer):
    """BERT's attention among the tokens of one layout, with the two scores for their distance."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope)
        terms = config.option("pos_att_type")
        self.scale /= math.sqrt(1 + len(terms))
        self.terms = tuple(terms) if config.option("relative_attention") else ()
        self.distance_dropout_rate = config.hidden_dropout_prob
        # Published models have neither of these: the tokens' layers serve the distances too.
        self.position_key = self.position_query = None
        if not config.option("share_att_key"):
            shape = (config.hidden_size, config.hidden_size)
            initializer = modeling.create_initializer(config.initializer_range)
            if "c2p" in self.terms:
                self.position_key = Dense(f"{scope}/position_key", shape, initializer)
            if "p2c" in self.terms:
                self.position_query = Dense(f"{scope}/position_query", shape, initializer)

    def call(  # type: ignore[override]
        self, tokens: tf.Tensor, distances: tf.Tensor | None, *, layout: Layout, mode: Mode
    ) -> tf.Tensor:
        queries = layout.to_heads(self.query(tokens) * self.scale, self.heads)
        keys = layout.to_heads(self.key(tokens), self.heads)
        values = layout.to_heads(self.value(tokens), self.heads)
        penalty = self.penalty(layout.attention_mask(layout))

        by_term = []
        if distances is not None:
            distances = mode.dropout(distances, self.distance_dropout_rate, f"{self.scope}/p")
        if "c2p" in self.terms:  # along a query's row j rises, and so i - j falls
            falling = tf.gather(distances, 2 * layout.length - tf.range(2 * layout.length + 1))
            by_term.append(self._to_heads((self.position_key or self.key)(falling)))
        if "p2c" in self.terms:
            projected = (self.position_query or self.query)(distances)
            by_term.append(self._to_heads(projected * self.scale))
        context = mode.over_heads(self._attend, queries, keys, values, penalty, *by_term)
        return layout.from_heads(context)

    def _to_heads(self, distances: tf.Tensor) -> tf.Tensor:
        """[2L + 1, H] to [1, N, 2L + 1, D]."""
        shape = [1, -1, self.heads, distances.shape[-1] // self.heads]
        return tf.transpose(tf.reshape(distances, shape), (0, 2, 1, 3))

    def _attend(
        self,
        queries: tf.Tensor,
        keys: tf.Tensor,
        values: tf.Tensor,
        penalty: tf.Tensor,
        *by_term: tf.Tensor,
        mode: Mode,
    ) -> tf.Tensor:
        for term, distances in zip(self.terms, by_term, strict=True):
            if term == "c2p":
                scores = _by_pair(queries, distances)
            else:
                scores = tf.transpose(_by_pair(keys, distances), (0, 1, 3, 2))
            penalty += tf.cast(scores, tf.float32)
        return self.attend(queries, keys, values, penalty, mode)


def _by_pair(tokens: tf.Tensor, distances: tf.Tensor) -> tf.Tensor:
    """[B, N, L, L]: at (a, b), the product of token a with number L + b - a of the `distances`.

    Each token is multiplied with all of them. Read back in rows that are one shorter, each row of
    the products begins one column earlier than the last. That is far cheaper than a gather.
    """
    batch_size = tf.shape(tokens)[0]
    heads = tokens.shape[1]
    length = tf.shape(tokens)[2]
    products = tf.matmul(tokens, distances, transpose_b=True)  # [B, N, L, 2L + 1]
    flat = tf.reshape(products, [batch_size, heads, length * (2 * length + 1)])
    return tf.reshape(flat[:, :, length:], [batch_size, heads, length, 2 * length])[..., :length]


class DebertaLayer(modeling.TransformerLayer):
    """BERT's layer with the attention above, which is computed for all tokens."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope, DisentangledAttention)

    def call(  # type: ignore[override]
        self,
        tokens: tf.Tensor,
        distances: tf.Tensor | None,
        kept: tf.Tensor | None,  # the numbers of the tokens to compute after attention, if not all
        *,
        layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        context = self.attention(tokens, distances, layout=layout, mode=mode)
        attended = self.attention_output(_keep(context, kept), _keep(tokens, kept), mode=mode)
        return self.final_output(self.intermediate(attended, mode=mode), attended, mode=mode)


def _keep(tokens: tf.Tensor, kept: tf.Tensor | None) -> tf.Tensor:
    return tokens if kept is None else tf.gather(tokens, kept)


class Convolution(ScopedLayer):
    """Adds to the first layer's output what it makes of the embeddings around each token."""

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(scope)
        width = config.hidden_size
        shape = (config.option("conv_kernel_size"), width, width)
        initializer = modeling.create_initializer(config.initializer_range)
        self.kernel = self.new_weight("kernel", shape, initializer)
        self.bias = self.new_weight("bias", (width,), "zeros")
        self.norm = LayerNorm.of(config, scope)
        self.activation = config.activation(config.option("conv_act"))
        self.dropout_rate = config.hidden_dropout_prob

    def call(
        self,
        embedded: tf.Tensor,
        residual: tf.Tensor,
        kept: tf.Tensor | None,  # the numbers of the tokens in `residual`, if not all
        *,
        layout: Layout,
        mode: Mode,
    ) -> tf.Tensor:
        size, width, _ = self.kernel.shape
        margins = [[0, 0], [size // 2, size // 2]]
        rows = tf.pad(layout.to_rows(embedded), [*margins, [0, 0]])
        # Counted from 1, so that 0 is no token. Those of another packed document do not fit in.
        places = layout.to_rows(layout.positions() + 1) * tf.cast(layout.mask, tf.int32)
        padded_places = tf.pad(places, margins)
        neighbours = []
        for start in range(size):
            columns = slice(start, start + layout.length)
            theirs = padded_places[:, columns]
            is_neighbour = (theirs > 0) & tf.equal(theirs - places, start - size // 2)
            neighbours.append(rows[:, columns] * self.cast(is_neighbour)[:, :, None])
        windows = _keep(layout.from_rows(tf.concat(neighbours, 2)), kept)  # [T, size * H]
        added = tf.matmul(windows, tf.reshape(self.cast(self.kernel), [size * width, width]))
        added = mode.dropout(added + self.cast(self.bias), self.dropout_rate, self.scope)
        if self.activation:
            added = mode.activate(self.activation, added)
        return self.norm(residual + added)


class DebertaStack(modeling.TransformerModel):
    """The stack, with the table of distances and any convolution.

    Those two are stored under the scope of the embeddings, and are frozen and tuned as they are.
    """

    def __init__(self, config: modeling.BertConfig, scope: str) -> None:
        super().__init__(config, scope)
        below = f"{scope.removesuffix('/encoder')}/embeddings"
        self.distances = self.convolution = None
        if config.option("relative_attention"):
            self.distances = RelativeEmbeddings(config, f"{below}/relative")
        if config.option("conv_kernel_size"):
            self.convolution = Convolution(config, f"{below}/conv")

    def create_layer(self, config: modeling.BertConfig, scope: str, index: int) -> ScopedLayer:
        return DebertaLayer(config, scope)

    def call(
        self,
        tokens: tf.Tensor,
        last_tokens: tf.Tensor | None = None,
        *,
        layout: Layout,
        last_layout: Layout,
        mode: Mode,
    ) -> list[tf.Tensor]:
        embedded = tokens
        distances = self.distances.for_batch(layout) if self.distances else None
        outputs = []
        for layer in self.stack:
            kept = last_tokens if layer is self.stack[-1] else None
            tokens = mode.run(layer, tokens, distances, kept, layout=layout)
            if self.convolution and layer is self.stack[0]:
                tokens = mode.run(self.convolution, embedded, tokens, kept, layout=layout)
            outputs.append(tokens)
        return outputs

    def lowest_layers(self, count: int) -> list[ScopedLayer]:
        others = [layer for layer in (self.distances, self.convolution) if layer]
        return super().lowest_layers(count) + others
