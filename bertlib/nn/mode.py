"""The choices for one forward pass, which every layer is handed."""

import dataclasses
from collections.abc import Callable

from bertlib.frameworks import tf
from bertlib.nn import compiled_rows, fusion, recompute
from bertlib.nn.dropout import dropout
from bertlib.nn.layout import Layout, UnpaddedLayout


@dataclasses.dataclass(frozen=True)
class Mode:
    unpadded: bool = False  # faster on a CPU, but XLA needs the padded form's fixed shapes
    dropout_key: tf.Tensor | None = None  # None switches dropout off
    # Given one of these, each attention layer fills in its own entry.
    cache: dict[str, tuple[tf.Tensor, tf.Tensor]] | None = None  # keys and values, [B, N, L, D]
    attention: dict[str, tf.Tensor] | None = None  # probabilities, [B, N, from L, to L]
    attention_bias: tf.Tensor | None = None  # added to the scores, [B, N, from L, to L]
    head_by_head: bool = False  # for long rows, where all heads' scores would fill the memory
    recomputes: bool = False  # a layer's activations are not kept for the backward pass

    def layout(self, mask: tf.Tensor, first: tf.Tensor | int = 0) -> Layout:
        return (UnpaddedLayout if self.unpadded else Layout)(mask, first)

    def run(self, layer: Callable, *inputs: tf.Tensor | None, **layouts: Layout) -> tf.Tensor:
        """Calls a layer of a stack in this mode."""

        def call(key: tf.Tensor | None, bias: tf.Tensor | None, *inputs: tf.Tensor) -> tf.Tensor:
            mode = dataclasses.replace(self, dropout_key=key, attention_bias=bias)
            return layer(*inputs, mode=mode, **layouts)

        arguments = self.dropout_key, self.attention_bias, *inputs
        return recompute.call(call, *arguments) if self.recomputes else call(*arguments)

    def dropout(self, values: tf.Tensor, rate: float | None, site: str) -> tf.Tensor:
        return dropout(values, rate or 0.0, self.dropout_key, site)

    def activate(self, activation: Callable, tokens: tf.Tensor) -> tf.Tensor:
        apply = compiled_rows.apply if self.unpadded else compiled_rows.in_float32
        return apply(fusion.activation(activation), tokens)

    def with_cached(
        self, site: str, keys: tf.Tensor | None, values: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The keys and values of earlier passes, followed by these, which are kept in turn."""
        if self.cache is None:
            return keys, values
        if site not in self.cache:
            self.cache[site] = keys, values
        elif keys is not None:
            old_keys, old_values = self.cache[site]
            self.cache[site] = tf.concat([old_keys, keys], 2), tf.concat([old_values, values], 2)
        return self.cache[site]

    def over_heads(self, attend: Callable, *by_head: tf.Tensor) -> tf.Tensor:
        """`attend` of tensors [B, N or 1, ...], for all heads at once or for each in turn."""
        if not self.head_by_head:
            return attend(*by_head)
        results: list[tf.Tensor] = []
        for head in range(by_head[0].shape[1]):
            with tf.control_dependencies(results[-1:]):  # or all would be started at once
                parts = (x if x.shape[1] == 1 else x[:, head : head + 1] for x in by_head)
                results.append(attend(*parts))
        return tf.concat(results, 1)

    def note_attention(self, site: str, probabilities: tf.Tensor) -> None:
        if self.attention is not None:
            self.attention[site] = probabilities


PLAIN = Mode()
