"""Several devices, several worker processes on loopback, and a mock TPU."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
from helpers import EXPECTED, MICRO, ROOT, as_flags, command, refusal, run
from released_runs import V1
from training_helpers import (
    NO_DROPOUT,
    assert_same_tensors,
    log_of,
    mrpc_flags,
    pretraining_flags,
    results_of,
    save_with_unused_words,
    saved_steps,
)

import run_classifier
import run_embedder
import run_pretraining
from bertlib.errors import UserError
from bertlib.frameworks import tf
from bertlib.nn import devices
from bertlib.training import used_rows

pytestmark = pytest.mark.as_shipped

OPTIONS = {"dynamic_masking": True, "do_eval": True, "eval_batch_size": 5, "max_eval_steps": 3}
TWO_DEVICES = """
import json, sys
import numpy as np
from bertlib.frameworks import keras, tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import optimization, run_classifier, run_pretraining
from bertlib.nn.mode import make_key
from bertlib.training.used_rows import UsedRows

pretraining, classifier, skipping = json.loads(sys.argv[1])
run_pretraining.main(pretraining)
run_classifier.main(classifier)
decay = UsedRows._decay
UsedRows._decay = lambda *given: print("Decays", given[1].device, file=sys.stderr) or decay(*given)
run_classifier.main(skipping)

strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
with strategy.scope():
    variable = keras.Variable([0.0, 0.0])
    optimizer = optimization.create_optimizer(0.1, 10, 0)
    optimizer.build([variable])

def on_replica():
    replica = tf.distribute.get_replica_context().replica_id_in_sync_group
    optimizer.apply([tf.gather([[3.0, 0.0], [0.0, 4.0]], replica)], [variable])
    return make_key([1, 2], 3)

keys = strategy.experimental_local_results(tf.function(lambda: strategy.run(on_replica))())
print(json.dumps([np.array(keys).tolist(), optimizer.moments(variable)[0].numpy().tolist()]))
"""
SEVERAL_SCRIPTS = """
import importlib, json, os, sys, time
from bertlib.training import used_rows
used_rows.LEAST_UNUSED = 1  # unlike in the run that the workers must equal
for name, flags in {"run_pretraining": sys.argv[2:], **json.loads(sys.argv[1])}.items():
    importlib.import_module(name).main(flags)
    if json.loads(os.environ["TF_CONFIG"])["task"]["index"] == 0:
        time.sleep(2)  # the other worker starts its next run first
"""


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    run(run_pretraining, **pretraining_flags(folder, NO_DROPOUT, **OPTIONS))
    return folder / "out"


def assert_same_run(out, alone):
    assert_same_tensors(out, alone, 1e-5)
    assert log_of(out) == [pytest.approx(line, abs=1e-5) for line in log_of(alone)]
    assert results_of(out) == pytest.approx(results_of(alone), abs=1e-5)


def test_two_logical_devices(alone, tmp_path, monkeypatch):
    pretraining = pretraining_flags(tmp_path, NO_DROPOUT, gradient_accumulation_steps=2, **OPTIONS)
    classifier = mrpc_flags(tmp_path / "c", do_predict=True)
    # The steps go on past one pass of the unused rows' decay.
    tuning = mrpc_flags(tmp_path / "whole", do_train=True, num_train_steps=34, weight_decay=2)
    start = save_with_unused_words(tmp_path, classifier_dropout=0.0, **NO_DROPOUT)
    tuning |= {"init_checkpoint": start, "max_seq_length": 12, "learning_rate": 1e-4}
    skipping = tuning | {"output_dir": tmp_path / "skipped", "jit_compile": True}
    commands = json.dumps([as_flags(**each) for each in (pretraining, classifier, skipping)])
    process = subprocess.run(
        [sys.executable, "-c", TWO_DEVICES, commands], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "on 2 CPU device(s)" in process.stderr
    assert_same_run(tmp_path / "out", alone)
    scores = np.loadtxt(tmp_path / "c" / "out" / "test_results.tsv")
    np.testing.assert_allclose(scores, np.loadtxt(EXPECTED / "test_results.tsv"), atol=1e-4)
    dropout_keys, mean_gradient = json.loads(process.stdout)
    assert dropout_keys[0] != dropout_keys[1]
    assert mean_gradient == pytest.approx([0.06, 0.08])  # clipped after the sum, not before

    assert len({line for line in process.stderr.splitlines() if line.startswith("Decays")}) == 2
    monkeypatch.setattr(used_rows, "LEAST_UNUSED", np.inf)
    run(run_classifier, **tuning)
    assert_same_tensors(tmp_path / "skipped", tmp_path / "whole" / "out", 1e-5)


@pytest.fixture
def start_workers():
    started = []

    def start(*flags_of_each, then=None):
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            second.bind(("127.0.0.1", 0))
            cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (first, second)]}
        for index, flags in enumerate(flags_of_each):
            setting = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = os.environ | {"TF_CONFIG": setting, "no_grpc_proxy": "127.0.0.1"}
            arguments = command("run_pretraining", **flags)
            if then:
                arguments[1:2] = "-c", SEVERAL_SCRIPTS, json.dumps(then)
            started.append(
                subprocess.Popen(
                    arguments, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True
                )
            )
        return started[-2:]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finish(workers):
    messages = [worker.communicate(timeout=240)[1] for worker in workers]
    assert not any("Traceback" in message for message in messages), "\n".join(messages)
    return [worker.returncode for worker in workers], messages


def wait_for_checkpoint(out, workers, after=0):
    while not (out / "checkpoint").exists() or max(saved_steps(out)) <= after:
        assert all(worker.poll() is None for worker in workers), finish(workers)
        time.sleep(0.02)


def test_two_workers_give_the_weights_of_one_and_only_the_chief_writes(
    alone, tmp_path, start_workers
):
    flags = pretraining_flags(tmp_path, NO_DROPOUT, **OPTIONS)
    # SQuAD and the tagger gather outputs for each token, which pre-training does not.
    squad = {"predict_file": MICRO / "squad_v1.json", "n_best_size": 64, "max_answer_length": 8}
    squad |= {"max_seq_length": 64, "doc_stride": 24, "max_query_length": 16, "do_predict": True}
    tagger = {"eval_file": V1 / "data" / "tags.conll", "do_eval": True}
    then = {
        "run_squad": as_flags(init_checkpoint=MICRO, output_dir=tmp_path / "squad", **squad),
        "run_tagger": as_flags(
            init_checkpoint=V1 / "tagger", output_dir=tmp_path / "tags", **tagger
        ),
    }
    second = flags | {"output_dir": tmp_path / "second"}
    codes, messages = finish(start_workers(flags, second, then=then))
    assert codes == [0, 0], messages
    assert_same_run(tmp_path / "out", alone)
    assert not (tmp_path / "second").exists()
    answers = (
        folder / "predictions.json" for folder in (tmp_path / "squad", EXPECTED / "squad_v1")
    )
    assert next(answers).read_text() == next(answers).read_text()
    expected = results_of(V1 / "tagger") | {"global_step": 0}
    assert results_of(tmp_path / "tags") == pytest.approx(expected, abs=1e-5)


def test_two_workers_agree_with_one_on_electra_muon_and_in_batch_negatives(tmp_path, start_workers):
    (corpus := tmp_path / "corpus.txt").write_text("The cat sat on the mat. A dog ran.\n\n" * 40)
    own = {"input_file": None, "max_predictions_per_seq": None, "input_text": corpus}
    own |= {"objective": "electra", "optimizer": "muon"}
    flags = pretraining_flags(tmp_path, NO_DROPOUT, **OPTIONS, **own)
    run(run_pretraining, **flags | {"output_dir": tmp_path / "alone"})
    embedder = {"init_checkpoint": tmp_path / "alone", "train_file": MICRO / "MRPC" / "train.tsv"}
    embedder |= {"text_columns": "3,4", "label_column": "none", "header": True}
    embedder |= {"hard_negatives": 1, "do_train": True}
    embedder |= {"train_batch_size": 8, "num_train_steps": 3, "eval_fraction": 0.3, "do_eval": True}
    run(run_embedder, output_dir=tmp_path / "one", **embedder)
    embedder |= {"output_dir": tmp_path / "two", "gradient_accumulation_steps": 2}
    then = {"run_embedder": as_flags(**embedder)}
    codes, messages = finish(start_workers(flags, flags, then=then))
    assert codes == [0, 0], messages
    assert_same_run(tmp_path / "out", tmp_path / "alone")
    assert_same_run(tmp_path / "two", tmp_path / "one")


def test_a_dead_worker_ends_the_other_and_a_restart_resumes(tmp_path, start_workers):
    flags = pretraining_flags(tmp_path, num_train_steps=10**6, save_checkpoints_steps=5)
    out = tmp_path / "out"
    workers = start_workers(flags, flags)
    wait_for_checkpoint(out, workers)
    workers[1].kill()
    codes, messages = finish(workers)
    assert codes[0] != 0 and "another worker" in messages[0]

    resumed_at = max(saved_steps(out))
    workers = start_workers(flags, flags)
    wait_for_checkpoint(out, workers, after=resumed_at)
    workers[1].terminate()  # one worker's signal stops both, at one step
    codes, messages = finish(workers)
    assert codes == [128 + signal.SIGTERM] * 2, messages
    assert f"from step {resumed_at} " in messages[0]
    assert [line["step"] for line in log_of(out)] == list(range(1, max(saved_steps(out)) + 1))


def test_a_broken_tf_config_is_explained(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}')
    assert "TF_CONFIG" in refusal(capsys, run_pretraining, **pretraining_flags(tmp_path))


def test_the_tpu_flags_reach_the_resolver(alone, tmp_path):
    tpu = {"use_tpu": True, "tpu_name": "name", "tpu_zone": "zone", "gcp_project": "project"}
    with (
        mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver") as resolver,
        mock.patch.object(tf.config, "experimental_connect_to_cluster") as connect,
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system") as initialize,
        mock.patch.object(tf.distribute, "TPUStrategy") as strategy,
    ):
        strategy.return_value = tf.distribute.OneDeviceStrategy("CPU:0")
        run(run_pretraining, **pretraining_flags(tmp_path, NO_DROPOUT, **OPTIONS, **tpu))
    resolver.assert_called_once_with("name", zone="zone", project="project")
    for step in (connect, initialize, strategy):
        step.assert_called_once_with(resolver.return_value)
    assert_same_run(tmp_path / "out", alone)


@pytest.mark.parametrize(
    ("name", "address", "words"),
    [
        ("grpc://127.0.0.1:1", "", "cannot reach the local --output_dir"),
        ("name", "grpc://127.0.0.1:1", "cannot reach the local --output_dir"),
        ("local", "", "has no TPU kernels"),
    ],
)
def test_a_tpu_that_cannot_work_is_refused_at_the_start(tmp_path, capsys, name, address, words):
    with (
        mock.patch.object(tf.distribute.cluster_resolver, "TPUClusterResolver") as resolver,
        mock.patch.object(tf.config, "experimental_connect_to_cluster"),
        mock.patch.object(tf.tpu.experimental, "initialize_tpu_system") as initialize,
    ):
        resolver.return_value.master.return_value = address
        initialize.side_effect = tf.errors.NotFoundError(None, None, "No kernel.")
        flags = pretraining_flags(tmp_path, use_tpu=True, tpu_name=name)
        assert words in refusal(capsys, run_pretraining, **flags)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def two_mock_workers(monkeypatch):
    monkeypatch.setattr(devices, "worker_count", lambda: 2)
    monkeypatch.setattr(devices, "Cluster", lambda *_: mock.Mock(workers=2))
    with mock.patch.object(tf.distribute, "MultiWorkerMirroredStrategy") as strategy:
        yield strategy
    devices._workers_strategy.cache_clear()


@pytest.mark.parametrize(("gpus", "kind"), [([], "AUTO"), (["GPU:0"], "NCCL")])
def test_workers_with_gpus_use_nccl(two_mock_workers, monkeypatch, gpus, kind):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: gpus)
    with devices.connect(devices.DeviceSettings()):
        assert two_mock_workers.call_args.args[1].implementation.name == kind


def test_an_ops_own_error_is_no_lost_connection(two_mock_workers):
    settings = devices.DeviceSettings()
    with pytest.raises(tf.errors.InvalidArgumentError, match="Matrix"), devices.connect(settings):
        tf.matmul(tf.ones([2, 3]), tf.ones([2, 3]))
    with pytest.raises(UserError, match="another worker"), devices.connect(settings):
        raise tf.errors.UnavailableError(None, None, "Socket closed")
