"""The devices and machines that a run uses."""

import json
import os
from collections.abc import Mapping
from typing import Any

from bertlib import console
from bertlib.cli import command
from bertlib.errors import UserError
from bertlib.frameworks import tf, warn_of_unused_gpu


class Cluster:
    """A tf.distribute strategy, and this process's place in it."""

    def __init__(self, strategy: tf.distribute.Strategy, device_type: str = "CPU") -> None:
        self.strategy, self.device_type = strategy, device_type
        self.replicas: int = strategy.num_replicas_in_sync
        local_ids: list[int] = []
        strategy.experimental_distribute_values_from_function(
            lambda context: local_ids.append(context.replica_id_in_sync_group) or 0  # type: ignore
        )
        self.local_replicas = len(local_ids)
        self.workers = self.replicas // self.local_replicas
        self.worker = local_ids[0] // self.local_replicas
        self.is_chief = self.worker == 0

    def own_rows(self, batch_size: int) -> slice:
        """This worker's part of a global batch."""
        share = batch_size // self.workers
        return slice(self.worker * share, (self.worker + 1) * share)

    def split(self, batch: Mapping[str, tf.Tensor]) -> Any:
        """Deals this worker's rows to its replicas."""
        if self.local_replicas == 1:
            return batch
        parts = {name: tf.split(values, self.local_replicas) for name, values in batch.items()}

        def part(context: Any) -> dict[str, tf.Tensor]:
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


def connect(flags: command.Flags) -> Cluster:
    """A TPU if the flags ask for one, the machines in TF_CONFIG, or else all local devices."""
    if flags.use_tpu:
        return Cluster(_tpu_strategy(flags), "TPU")
    warn_of_unused_gpu()
    device_type = "GPU" if tf.config.list_physical_devices("GPU") else "CPU"
    if (workers := _worker_count()) > 1:
        console.say(f"Waiting for all {workers} workers in TF_CONFIG.")
        return Cluster(tf.distribute.MultiWorkerMirroredStrategy(), device_type)
    devices = [device.name for device in tf.config.list_logical_devices(device_type)]
    if not devices:  # the program has hidden its GPUs
        return Cluster(tf.distribute.get_strategy())
    if len(devices) == 1:
        return Cluster(tf.distribute.get_strategy(), device_type)
    reduction = tf.distribute.ReductionToOneDevice() if device_type == "CPU" else None
    return Cluster(tf.distribute.MirroredStrategy(devices, reduction), device_type)


def _worker_count() -> int:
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


def _tpu_strategy(flags: command.Flags) -> tf.distribute.Strategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            flags.tpu_name or flags.master, zone=flags.tpu_zone, project=flags.gcp_project
        )
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise UserError(
            f"The TPU cannot be reached: {error} Check --tpu_name, --tpu_zone and --gcp_project, "
            "or leave out --use_tpu."
        ) from error
    strategy = tf.distribute.TPUStrategy(resolver)
    if flags["num_tpu_cores"].present and flags.num_tpu_cores != strategy.num_replicas_in_sync:
        console.warn(
            f"--num_tpu_cores is {flags.num_tpu_cores}, "
            f"but all {strategy.num_replicas_in_sync} cores of the TPU are used."
        )
    return strategy
