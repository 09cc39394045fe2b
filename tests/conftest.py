import gc
import os
import shutil
import sys
from functools import partial

import pytest

# The tests' time goes into tracing and compiling, and hardly any into running the result.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("TF2ONNX_CATCH_ERRORS", "false")  # or it copies the graph before each pass
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # each core has a process of its own
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import ONNX Runtime themselves
gc.set_threshold(100_000, 10, 100)


def pytest_collection_modifyitems(items):
    """The folders with the longest tests go first, so that no process ends long after another."""
    first = ["training", "releases", "inference", "tasks", "models", "nn", "export"]

    def rank(item):
        return min(
            (first.index(part) for part in item.path.parts[-3:-1] if part in first), default=9
        )

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # TensorFlow's million objects, which each full collection would visit


@pytest.fixture(scope="session", autouse=True)
def small_blocks():
    """A tiny model's activations then fill several blocks, and not a thousandth of one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bertlib.nn.mode._BLOCK_VALUES", 1 << 11)
        yield


@pytest.fixture(scope="module", autouse=True)
def less_compiling(request):
    """Optimizing a graph and compiling the update take 40% of a short run, and change no logic.

    Nor does noting where each operation was made. A module with the mark `as_shipped` has all
    three. Those hold the numbers of every script.
    """
    if request.node.get_closest_marker("as_shipped"):
        yield
        return
    from bertlib.frameworks import tf
    from bertlib.training import steps

    ops = sys.modules["tensorflow.python.framework.ops"]
    traced = steps.traced

    def trace(function, compiled=False):
        return traced(function, compiled and function.__name__ not in ("_norm", "_update_layer"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steps, "traced", trace)
        patch.setattr(ops, "_create_c_op", partial(ops._create_c_op, extract_traceback=False))
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        yield
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


@pytest.fixture(scope="module", autouse=True)
def freed_graphs():
    """TensorFlow's registry keeps each graph with a custom gradient, which adds up to gigabytes."""
    yield
    if framework := sys.modules.get("tensorflow.python.framework.ops"):
        registered = framework._gradient_registry._registry
        for name in [name for name in registered if name.startswith("CustomGradient-")]:
            del registered[name]
    gc.collect()


@pytest.fixture
def graph_optimizer():
    """For a test that needs the last digit of what another process computed."""
    from bertlib.frameworks import tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Converted models stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def faster_engines():
    """`auto` finds no engine faster than TensorFlow, or nearly every test would convert a model.

    It gives the real table, for the tests of `auto` itself.
    """
    from bertlib import hardware

    real = hardware._FASTER_ENGINES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "_FASTER_ENGINES", {})
        yield real


@pytest.fixture
def real_auto(faster_engines, monkeypatch):
    """`auto` as users have it on a CPU."""
    monkeypatch.setattr("bertlib.hardware._FASTER_ENGINES", faster_engines)
    monkeypatch.setattr("bertlib.hardware._GPU_DRIVER_FILES", ())


@pytest.fixture
def narrow_bfloat16(monkeypatch):
    """The tests' models are so narrow that a CPU would train them in float32."""
    monkeypatch.setattr("bertlib.nn.devices._LEAST_BFLOAT16_WIDTH", 0)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """A tab, which must show no dialog and meet no error of a script or of its security policy."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    yield page
    page.close()
    assert not faults
