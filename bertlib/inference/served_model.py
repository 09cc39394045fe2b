"""A finished model on an engine. It is built in TensorFlow only if that cannot be avoided."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from bertlib.data import files, text_files
from bertlib.hardware import TENSORFLOW, EngineSettings
from bertlib.inference import batching, cache, converted
from bertlib.models.metadata import ModelMetadata
from bertlib.models.stored_model import StoredModel
from bertlib.tokenizer.interface import Tokenizer

EMBED = "embed"  # which any encoder serves


class Heads(NamedTuple):
    models: list[Any]  # one for each head, on one encoder; or the encoder alone
    lacks: dict[str, str]  # for a task, what would have to run on random weights

    def by_task(self) -> dict[str, Any]:
        models = {model.inference_task: model for model in self.models if model.HEAD.tasks}
        encoder = getattr(self.models[0], "bert", self.models[0])
        encoder.origin = self.models[0].origin
        return models | {EMBED: encoder}


@dataclasses.dataclass(frozen=True)
class Description:
    """All that serving must know of a model, in plain values."""

    tasks: dict[str, dict[str, Any]]  # the arguments of each one's head; the model's own first
    lacks: dict[str, str]
    vocab_size: int
    segment_count: int
    max_position_embeddings: int
    longest: float

    @classmethod
    def of(cls, heads: Heads) -> "Description":
        models = heads.by_task()
        config = models[EMBED].config
        return cls(
            {task: model.head_record() for task, model in models.items()},
            heads.lacks,
            config.vocab_size,
            config.segment_count(),
            config.max_position_embeddings,
            config.length_limit(),
        )

    def length_limit(self) -> float:
        return self.longest


@dataclasses.dataclass
class ServedModel:
    settings: EngineSettings
    origin: StoredModel | None
    build: Callable[[], Heads]
    digest: Callable[[], str]  # of all that `build` depends on
    fingerprint: Callable[[], str]  # of the weights alone, and the same in every release

    @property
    def metadata(self) -> ModelMetadata:
        return self.origin.metadata if self.origin else ModelMetadata()

    @functools.cached_property
    def heads(self) -> Heads:
        return self.build()

    @functools.cached_property
    def description(self) -> Description:
        if self.settings.engine == TENSORFLOW:
            return Description.of(self.heads)

        def write(folder: str) -> None:
            keys = vars(Description.of(self.heads))
            files.write_text(os.path.join(folder, "description.json"), json.dumps(keys))

        folder = cache.entry(self.digest(), write)
        return Description(**text_files.read_json(os.path.join(folder, "description.json")))

    def graph(self, task: str, function: Callable, options: dict[str, Any]) -> converted.Graph:
        return converted.graph_of(
            self.digest() + task, lambda: self.heads.by_task()[task], function, **options
        )

    def forward(
        self,
        task: str,
        function: Callable,
        options: dict[str, Any],
        tokenizer: Tokenizer,
        length: int,
        batch_size: int,
    ) -> batching.Model:
        segments = self.description.segment_count
        if self.settings.engine != TENSORFLOW:
            graph = self.graph(task, function, options)
            return converted.ConvertedForward(
                graph, self.settings, tokenizer, segments, length, batch_size
            )

        from bertlib.inference.forward import Forward
        from bertlib.nn import devices

        model = self.heads.by_task()[task]
        settings = devices.DeviceSettings(precision=self.settings.precision)
        cluster = devices.one_device(settings)
        shapes = cluster.shapes(settings, length, model.HEAD)
        bound = functools.partial(function, model, **options)
        return Forward(bound, shapes, batch_size, cluster, segments)


def weight_files(found: StoredModel) -> list[str]:
    """A checkpoint's index stands for its data, since it holds a checksum of each tensor."""
    paths = [path := found.weight_paths[0]]
    if files.exists(f"{path}.index"):
        paths = [f"{path}.index"]
    elif path.endswith(".json"):  # which lists shards
        shards = (
            name
            for name in sorted(files.list_dir(found.folder))
            if name.endswith((".safetensors", ".h5"))
        )
        paths += [os.path.join(found.folder, name) for name in shards]
    return paths


def digest_of_stored(found: StoredModel, config_file: str | None, *more: Any) -> str:
    paths = [*weight_files(found), *filter(None, [config_file or found.config_file])]
    return repr(
        [cache.digest_of_files(paths), found.metadata.to_dict() | {"base_model": None}, *more]
    )
