"""The devices and machines that run a model, and the shapes of batch that they take."""

import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from bertlib import console
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.hardware import (
    BFLOAT16,
    FLOAT32,
    TENSORFLOW,
    PrecisionSettings,
    may_have_gpu,
    warn_if_slower_on_cpu,
)
from bertlib.nn.pretrained import Head
from bertlib.settings import setting
from bertlib.tokenizer.sequences import TOKEN_FEATURES

# How wide a batch is: as its longest row, or one of a few widths that XLA compiles for.


_STATIC_WIDTHS = 4


@dataclasses.dataclass(frozen=True)
class Shapes:
    max_length: int
    is_static: bool = False  # under XLA
    is_fixed: bool = False  # on a TPU, where even a few widths cost too much
    token_inputs: tuple[str, ...] = TOKEN_FEATURES

    def width_for(self, longest: Any) -> Any:
        """Of a number or a tensor. It may pass `max_length` by less than a stride."""
        if self.is_fixed:
            return self.max_length
        stride = -(-self.max_length // _STATIC_WIDTHS) if self.is_static else 1
        return (longest + stride - 1) // stride * stride

    def masks(self, batch: Mapping[str, Any]) -> list[Any]:
        """A source and its target get one width, which keeps the number of shapes small."""
        return [batch[name] for name in self.token_inputs if name.endswith("_mask")]

    def trim(self, batch: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Cuts off the columns that hold only padding."""
        mask = tf.cast(tf.concat(self.masks(batch), 0), tf.int32)
        longest = tf.reduce_max(mask * tf.range(1, tf.shape(mask)[1] + 1))
        width = self.width_for(tf.maximum(longest, 1))
        return {
            name: values[:, :width] if name in self.token_inputs else values
            for name, values in batch.items()
        }


# The devices and machines that a run uses.


_LEAST_BFLOAT16_WIDTH = 256  # in narrower models, a CPU loses more on casts than products gain
_LOST_WORKER = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


class DeviceSettings(PrecisionSettings):
    jit_compile: bool | None = setting(None, "Compile with XLA. By default on GPUs and TPUs only.")
    use_tpu: bool = setting(False, "Run on a TPU.")
    tpu_name: str | None = setting(None, "The TPU's name or grpc:// address; 'local' on a TPU VM.")
    tpu_zone: str | None = setting(None, "The TPU's cloud zone.")
    gcp_project: str | None = setting(None, "The TPU's cloud project.")
    master: str | None = setting(None, "The TPU's address, used if --tpu_name is not given.")
    num_tpu_cores: int = setting(8, "The cores that the TPU should have. All of them are used.")


class Cluster:
    """A tf.distribute strategy, and this process's place in it."""

    def __init__(self, strategy: tf.distribute.Strategy, device_type: str = "CPU") -> None:
        self.strategy = strategy
        self.device_type = device_type
        self.replicas: int = strategy.num_replicas_in_sync
        local_ids: list[int] = []
        strategy.experimental_distribute_values_from_function(
            lambda context: local_ids.append(context.replica_id_in_sync_group) or 0  # type: ignore
        )
        self.local_replicas = len(local_ids)
        self.workers = self.replicas // self.local_replicas
        self.worker = local_ids[0] // self.local_replicas
        self.is_chief = self.worker == 0

    def shapes(self, settings: DeviceSettings, max_length: int, head: Head) -> Shapes:
        is_tpu = self.device_type == "TPU"
        compiles = settings.jit_compile
        compiles = self.device_type == "GPU" if compiles is None else compiles
        return Shapes(max_length, compiles or is_tpu, is_tpu, head.token_inputs)

    def training_dtype(self, settings: DeviceSettings, width: int) -> str:
        """What a model of this hidden size is trained in."""
        is_narrow = width < _LEAST_BFLOAT16_WIDTH
        if self.device_type == "CPU" and settings.precision == BFLOAT16 and is_narrow:
            console.say(f"Computing in float32: on a CPU, bfloat16 is slower at width {width}.")
            return FLOAT32
        return settings.precision

    def own_rows(self, batch_size: int) -> slice:
        """This worker's part of a global batch."""
        share = batch_size // self.workers
        return slice(self.worker * share, (self.worker + 1) * share)

    def split(self, batch: Mapping[str, tf.Tensor]) -> Any:
        """Deals this worker's rows to its replicas."""
        if self.local_replicas == 1:
            return batch
        parts = {name: tf.split(values, self.local_replicas) for name, values in batch.items()}

        def part(context: tf.distribute.experimental.ValueContext) -> dict[str, tf.Tensor]:
            index = context.replica_id_in_sync_group % self.local_replicas
            return {name: values[index] for name, values in parts.items()}

        return self.strategy.experimental_distribute_values_from_function(part)

    def from_each_worker(self, number: int) -> list[int]:
        """Every worker's number. All workers must call this together."""
        if self.workers == 1:
            return [number]
        own = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([number], tf.int64)
        )
        return self.strategy.gather(own, axis=0).numpy()[:: self.local_replicas].tolist()


@contextlib.contextmanager
def connect(settings: DeviceSettings) -> Iterator[Cluster]:
    """A run's devices. Inside, TensorFlow's failures become short messages."""
    tf.get_logger().setLevel("ERROR")
    cluster = _all_devices(settings)
    console.mute(not cluster.is_chief)
    try:
        yield cluster
        cluster.from_each_worker(0)  # a worker that left early would look dead to the chief
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise UserError(
            "Out of memory. Raise --gradient_accumulation_steps or add --recompute_activations, "
            "which give the same updates; try --precision=mixed_bfloat16 or --jit_compile; or "
            "lower --max_seq_length, --train_batch_size or --eval_batch_size."
        ) from error
    except _LOST_WORKER as error:
        if cluster.workers == 1:
            raise
        raise UserError(
            f"The connection to another worker failed ({type(error).__name__}). Start all "
            "workers again with the same command, and they go on from the last checkpoint."
        ) from error
    finally:
        console.mute(False)


def one_device(settings: DeviceSettings) -> Cluster:
    """A TPU, or one local device. One process writes the output, so TF_CONFIG plays no part."""
    if settings.use_tpu:
        return _all_devices(settings)
    return Cluster(tf.distribute.get_strategy(), _device_type(settings))


@functools.cache
def _warn_of_unused_gpu() -> None:
    """TensorFlow's own warning is hidden with its other logs. Asking starts CUDA, so ask late."""
    if may_have_gpu() and not tf.config.list_physical_devices("GPU"):
        console.warn(
            "This machine has NVIDIA's driver, but TensorFlow can use no GPU, and runs on the CPU. "
            'Its CUDA libraries may be missing. In a checkout, run: pip install ".[cuda]". '
            "TF_CPP_MIN_LOG_LEVEL=0 shows the cause, and CUDA_VISIBLE_DEVICES=-1 chooses the CPU."
        )


def _device_type(settings: DeviceSettings) -> str:
    _warn_of_unused_gpu()
    if tf.config.get_visible_devices("GPU"):
        return "GPU"
    if getattr(settings, "engine", TENSORFLOW) == TENSORFLOW:  # the others warn for themselves
        warn_if_slower_on_cpu(settings.precision)
    return "CPU"


def _all_devices(settings: DeviceSettings) -> Cluster:
    """A TPU if the settings ask for one, the machines in TF_CONFIG, or else all local devices."""
    if settings.use_tpu:
        return Cluster(_tpu_strategy(settings), "TPU")
    device_type = _device_type(settings)
    if (workers := worker_count()) > 1:
        console.say(f"Waiting for all {workers} workers in TF_CONFIG.")
        return Cluster(_workers_strategy(device_type, os.getenv("TF_CONFIG")), device_type)
    devices = [device.name for device in tf.config.list_logical_devices(device_type)]
    if len(devices) == 1:
        return Cluster(tf.distribute.get_strategy(), device_type)
    reduction = tf.distribute.ReductionToOneDevice() if device_type == "CPU" else None
    return Cluster(tf.distribute.MirroredStrategy(devices, reduction), device_type)


@functools.cache
def _workers_strategy(device_type: str, _tf_config: str | None) -> tf.distribute.Strategy:
    """One for all runs on a cluster: a new one would drop a quicker worker's first request."""
    # Left to itself, TensorFlow takes its ring over gRPC for GPUs too.
    kinds = tf.distribute.experimental.CommunicationImplementation
    kind = kinds.NCCL if device_type == "GPU" else kinds.AUTO
    options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
    return tf.distribute.MultiWorkerMirroredStrategy(None, options)


def worker_count() -> int:
    """The number of machines in TF_CONFIG, or 1 without it."""
    text = os.environ.get("TF_CONFIG", "").strip()
    try:
        setting = json.loads(text or "{}")
        jobs = setting.get("cluster", {})
        if not jobs:
            return 1
        task = setting["task"]
        if set(jobs) - {"chief", "worker"}:
            raise ValueError("only the jobs chief and worker can be used")
        if not 0 <= int(task["index"]) < len(jobs[task["type"]]):
            raise ValueError("the task's index is not in the cluster")
        if not all(isinstance(addresses, list) for addresses in jobs.values()):
            raise ValueError("a job is not a list of addresses")
        return sum(len(addresses) for addresses in jobs.values())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        example = {
            "cluster": {"worker": ["a:2222", "b:2222"]},
            "task": {"type": "worker", "index": 0},
        }
        raise UserError(
            f"TF_CONFIG cannot be used ({type(error).__name__}: {error}). "
            f"Unset it, or write it like {json.dumps(example)}."
        ) from error


def _tpu_strategy(settings: DeviceSettings) -> tf.distribute.Strategy:
    name = settings.tpu_name or settings.master
    _require_shared_output(settings, name)
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            name, zone=settings.tpu_zone, project=settings.gcp_project
        )
        _require_shared_output(settings, resolver.master())
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except UserError:
        raise
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UserError(
            f"The TPU cannot be used: {error} TensorFlow 2.22's wheel has no TPU kernels, so a TPU "
            "VM needs a build that has them. For a remote TPU, check --tpu_name, --tpu_zone and "
            "--gcp_project. Or leave out --use_tpu."
        ) from error
    strategy = tf.distribute.TPUStrategy(resolver)
    asked = settings.num_tpu_cores
    cores = strategy.num_replicas_in_sync
    if "num_tpu_cores" in settings.given and asked != cores:
        console.warn(f"--num_tpu_cores is {asked}, but all {cores} cores of the TPU are used.")
    return strategy


def _require_shared_output(settings: DeviceSettings, address: str | None) -> None:
    folder = settings.values().get("output_dir")
    if str(address).startswith("grpc://") and folder and not files.is_remote(folder):
        raise UserError(
            f"The TPU at {address} writes the checkpoints itself, and cannot reach the local "
            f"--output_dir={folder}. Give a folder in a bucket (gs://...)."
        )
