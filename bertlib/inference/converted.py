"""A model on ONNX Runtime or OpenVINO. It is converted once, and then loaded from a cache.

Only that first conversion needs TensorFlow.
"""

import contextlib
import copy
import functools
import hashlib
import importlib.metadata
import inspect
import json
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import google_crc32c
import numpy as np

from bertlib import console, hardware
from bertlib.data import files
from bertlib.errors import UserError
from bertlib.hardware import INT8, EngineFailure, EngineSettings, Run
from bertlib.inference import batching, text_input
from bertlib.inference.batching import Arrays
from bertlib.models.stored_model import digest_of_files
from bertlib.tokenizer import sequences
from bertlib.tokenizer.interface import Tokenizer

if TYPE_CHECKING:
    from bertlib.inference.forward import Forward
    from bertlib.nn.pretrained import PretrainedModel

MODEL_NAME = "model.onnx"
CONVERTERS = ("onnx", "onnxruntime", "tf2onnx")
MAX_CACHE_BYTES = 10 << 30

_PACKAGES = ("tensorflow", "keras", "openvino", *CONVERTERS)  # whose versions bear on a graph
_CHECKSUM_NAME = "checksum"
_KEY_DIGITS = 16  # an entry's name has so many for its model, and as many for its part
_MODELS_OF_A_FOLDER = 2  # that are kept, such as a run's best checkpoint and its last
_FAILURE_SECONDS = 24 * 3600  # its cause, such as a full disk, may pass
_BATCH_TOKENS = 512  # more would leave the processor's caches, and add padding
_CALIBRATION_TEXTS = 256  # of the user's, at most
_CALIBRATION_LENGTH = 256


class ConvertedForward:
    """A forward pass on one of the two engines.

    `load(samples)` gives its graph. That is called at the first batch, which shows what inputs
    there are.
    """

    def __init__(
        self,
        load: Callable[[list[Arrays]], Run],
        settings: EngineSettings,
        tokenizer: Tokenizer,
        segment_count: int,
        max_length: int,
        batch_size: int,
    ) -> None:
        self._load = load
        self._settings = settings
        self._tokenizer = tokenizer
        self._segment_count = segment_count
        self._max_length = max_length
        self._batch_size = batch_size
        self._run: Run | None = None
        self._lock = threading.Lock()

    def with_batch_size(self, batch_size: int) -> Self:
        other = copy.copy(self)
        other._batch_size = batch_size
        return other

    def rows_at(self, length: int) -> int:
        """How many rows of this length make a batch."""
        return max(min(self._batch_size * self._max_length, _BATCH_TOKENS) // length, 1)

    def __call__(self, batch: Mapping[str, np.ndarray]) -> Arrays:
        sequences.require_segments(bool(batch["segment_ids"].any()), self._segment_count)
        with self._lock:
            if self._run is None:
                self._run = self._load(self._samples(batch))
        return batching.require_finite(self._run(batch))

    def _samples(self, batch: Mapping[str, np.ndarray]) -> list[Arrays]:
        blank = {name: np.zeros_like(values[:1]) for name, values in batch.items()}
        if self._settings.precision != INT8:
            return [blank]
        samples = calibration_batches(
            self._settings, self._tokenizer, self._max_length, self._segment_count
        )
        return [blank | sample for sample in samples]


def on_engine(
    forward: "Forward",
    model: "PretrainedModel",
    settings: EngineSettings,
    tokenizer: Tokenizer,
    function: Callable | None = None,
    **options: Any,
) -> "Forward | ConvertedForward":
    """Moves to the chosen engine what `forward` runs: `function`, or the model's `row_outputs`."""
    settings = settings.with_chosen_engine(prefers_tensorflow=True)
    if settings.engine == hardware.TENSORFLOW:
        return forward
    function = function or type(model).row_outputs
    key = cache_key(model)
    load = functools.partial(load_function, function, lambda: model, key, settings, **options)
    segment_count = model.config.segment_count()
    return ConvertedForward(
        load, settings, tokenizer, segment_count, forward.shapes.max_length, forward.batch_size
    )


def load_function(
    function: Callable,
    get_model: "Callable[[], PretrainedModel]",
    model_key: str,
    settings: EngineSettings,
    samples: list[Arrays],
    task: str = "",
    **options: Any,
) -> Run:
    """Loads the graph of `function(model, batch, mode, **options)` into the engine.

    `model_key` tells the model from all others, and `task` its head, so that `get_model` is called
    only if the graph is not in the cache. `samples` are batches of the graph's inputs, on which
    int8 is calibrated.
    """
    inputs = {name: [values.ndim, values.dtype.name] for name, values in samples[0].items()}
    part = [task, _source_digest(function), function.__qualname__, options, inputs]

    def convert(folder: str) -> None:
        hardware.require_unforked()
        console.say(f"Converting the model once, into {cache_root()}.")
        model = get_model()
        try:
            from bertlib.inference import conversion

            path = os.path.join(folder, MODEL_NAME)
            conversion.write_function(path, model, function, options, samples[0])
        except (UserError, OSError):
            raise
        except Exception as error:  # the converter's errors share no other base
            raise EngineFailure(
                f"The model cannot be converted for {settings.engine} "
                f"({hardware.cause_of(error)}). Give --engine=tensorflow."
            ) from error

    def float_path() -> str:
        return os.path.join(cache_entry(model_key, part, convert), MODEL_NAME)

    if settings.precision == INT8:
        return load_quantized(float_path, model_key, part, settings.engine, samples)
    return hardware.load_onnx(float_path(), settings.engine, settings.precision)


def load_quantized(
    float_path: Callable[[], str], model_key: str, part: object, engine: str, samples: list[Arrays]
) -> Run:
    """Loads the int8 form of the ONNX file that `float_path` gives, which is a model's `part`."""
    # Without instructions for them, a processor overflows on sums of full 8-bit products.
    levels = 127 if hardware.has_instructions(INT8) else 63

    def quantize(folder: str) -> None:
        from bertlib.inference import quantization

        target = os.path.join(folder, MODEL_NAME)
        console.say(quantization.quantize(float_path(), target, samples, levels, engine) + ".")

    texts = [sample["input_ids"].tolist() for sample in samples]
    folder = cache_entry(model_key, [part, sorted(samples[0]), levels, texts, engine], quantize)
    return hardware.load_onnx(os.path.join(folder, MODEL_NAME), engine, INT8)


def calibration_batches(
    settings: EngineSettings, tokenizer: Tokenizer, length: int, segment_count: int
) -> list[Arrays]:
    """The texts that set int8's scales: our own, and then those of --calibration_file.

    Each is a batch of its own, since padding would count as tokens.
    """
    texts = Path(__file__).with_name("calibration_texts.txt").read_text("utf-8").splitlines()
    long_text = " ".join(texts[10:]).replace(sequences.PAIR_MARK, " ")
    # Words of the model's own, whatever its language.
    random_ids = np.random.RandomState(0).choice(sorted(tokenizer.inv_vocab), (32, 24)).tolist()
    texts += [long_text, "", *map(tokenizer.decode, random_ids)]
    pairs = list(map(sequences.split_pair, texts))
    if settings.calibration_file:
        encoding = getattr(settings, "encoding", None)
        pairs += text_input.first_pairs(settings.calibration_file, encoding, _CALIBRATION_TEXTS)
    rows = sequences.Sequences.from_texts(pairs, tokenizer, min(length, _CALIBRATION_LENGTH))
    batches = [rows.batch([row], int(width)) for row, width in enumerate(rows.lengths)]
    if segment_count < 2:
        for batch in batches:
            batch["segment_ids"][:] = 0
    return batches


def cache_root() -> Path:
    general = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    try:
        own = Path(os.environ.get("BERT_CACHE_DIR") or general / "bert-tf2").expanduser()
    except RuntimeError as error:
        raise EngineFailure("There is no home folder for the cache. Set BERT_CACHE_DIR.") from error
    return own / "converted"


def cache_folder(model_key: str, part: object) -> Path:
    """Where the cache keeps a part of a model, such as a graph. `part` is of plain values."""
    return cache_root() / (_hash([model_key, _versions()]) + _hash(part))


def _hash(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:_KEY_DIGITS]


def cache_entry(model_key: str, part: object, write: Callable[[str], None]) -> Path:
    """Gives the part's folder. If that is missing or damaged, `write` first fills a new one."""
    folder = cache_folder(model_key, part)
    exists = os.path.exists(folder)
    with contextlib.suppress(OSError, ValueError):
        if exists and (folder / _CHECKSUM_NAME).read_text() == _checksum(folder):
            with contextlib.suppress(OSError):  # a finished cache may be read-only
                folder.touch()
            return folder
    try:
        # The weights may be private. A folder that the user has named may be meant for sharing.
        mode = 0o777 if os.environ.get("BERT_CACHE_DIR") else 0o700
        folder.parent.mkdir(mode, parents=True, exist_ok=True)
        with files.atomic_folder(folder, replace=exists) as draft:
            write(draft)
            checksum = Path(draft, _CHECKSUM_NAME)
            checksum.write_text(_checksum(Path(draft)))
            for path in Path(draft).iterdir():  # onnx keeps weights private, whatever the umask
                shutil.copymode(checksum, path)
    except OSError as error:
        raise EngineFailure(
            f"The converted model cannot be written to {cache_root()} ({error.strerror}). "
            "Make room, or set BERT_CACHE_DIR to another folder."
        ) from error
    _evict()
    return folder


def _checksum(folder: Path) -> str:
    """Every start checks its entries, and a CRC is several times as fast as SHA-256."""
    checksum = google_crc32c.Checksum()
    for path in sorted(path for path in folder.iterdir() if path.name != _CHECKSUM_NAME):
        with path.open("rb") as file:
            while block := file.read(1 << 18):
                checksum.update(block)
    return checksum.hexdigest().decode()


def _evict() -> None:
    """Deletes the entries that were used longest ago, but never the newest.

    The rest stay within the limit, and take no more of the disk than they leave free.
    """
    with contextlib.suppress(OSError):  # another process may be doing the same
        folders = _newest_first("[0-9a-f]" * 2 * _KEY_DIGITS)
        sizes = [sum(path.stat().st_size for path in folder.iterdir()) for folder in folders]
        room = min(MAX_CACHE_BYTES, (sum(sizes) + shutil.disk_usage(cache_root()).free) // 2)
        while len(folders) > 1 and sum(sizes) > room:
            shutil.rmtree(folders.pop())
            sizes.pop()


def _newest_first(pattern: str) -> list[Path]:
    return sorted(cache_root().glob(pattern), key=os.path.getmtime, reverse=True)


def note_place(model_key: str, place: str) -> None:
    """Notes where a model lies, and deletes the entries of those that lay there before.

    Otherwise each checkpoint of a run would leave a copy of its weights.
    """
    with contextlib.suppress(EngineFailure, OSError):  # a finished cache may be read-only
        cache_entry(model_key, ["place", os.path.realpath(place)], lambda _: None)
        for note in _notes_of(place)[_MODELS_OF_A_FOLDER:]:
            for folder in _newest_first(note.name[:_KEY_DIGITS] + "*"):
                shutil.rmtree(folder)


def knows_place(place: str) -> bool:
    """Whether a model from there has been converted."""
    try:
        return bool(_notes_of(place))
    except (EngineFailure, OSError):
        return False


def _notes_of(place: str) -> list[Path]:
    return _newest_first("*" + _hash(["place", os.path.realpath(place)]))


def note_failure(model_key: str, engine: str, failure: EngineFailure) -> None:
    """Spares later calls a conversion that would fail again."""

    def write(folder: str) -> None:
        Path(folder, "failure.txt").write_text(str(failure), "utf-8", "replace")

    with contextlib.suppress(EngineFailure):
        cache_entry(model_key, ["failure", engine], write)


def require_no_failure(model_key: str, engine: str) -> None:
    """Raises the failure that was noted within the last day."""
    folder = cache_folder(model_key, ["failure", engine])
    note = folder / "failure.txt"
    with contextlib.suppress(OSError):
        if time.time() - note.stat().st_mtime < _FAILURE_SECONDS:
            failure = note.read_text("utf-8", "replace")
            raise EngineFailure(f"{failure} To try again within a day, delete {folder}.")
        shutil.rmtree(folder)


def cache_key(model: "PretrainedModel") -> str:
    """Tells a model in memory from all others: by its config, head, weights and code."""
    facts = [model.config.to_dict(), model.head_record(), _source_digest(type(model))]
    return repr(facts) + digest_of_weights(model)


def digest_of_weights(model: "PretrainedModel") -> str:
    digest = hashlib.sha256()
    for weight in model.weights:
        digest.update(weight.numpy().tobytes())
    return digest.hexdigest()


def _source_digest(code: Callable) -> str:
    """Code without a file, as in a notebook, may have changed, and so is never found again."""
    try:
        return digest_of_files([inspect.getfile(code)])
    except (OSError, TypeError, ValueError):
        return secrets.token_hex()


@functools.cache
def _versions() -> list[str]:
    """The source stands for our own version, since a checkout changes without a new number."""
    package = Path(__file__).parents[1]
    sources = [*package.rglob("*.py"), *package.rglob("*.txt")]
    sources += [*package.parent.glob("modeling*.py"), *package.parent.glob("run_*.py")]
    found = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    return [digest_of_files(sorted(sources)), *(each.version for each in found)]
