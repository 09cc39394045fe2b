"""Times a Predictor on one short text, from the string to the result.

python -m benchmarks.latency MODEL [--task TASK] [--calls N]
"""

import argparse
import functools
import time
from collections.abc import Callable

import numpy as np

import run_inference

WARM_UP_CALLS = 10
TEXT = "I went to the bank to deposit money."
ARGUMENTS = {
    "fill_mask": [TEXT.replace("bank", "[MASK]")],
    "answer": ["Where did I go?", TEXT],
}


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--task", choices=run_inference.TASKS, help="by default, the model's own")
    parser.add_argument("--calls", type=int, default=200)
    arguments = parser.parse_args()

    start = time.perf_counter()
    predictor = run_inference.Predictor(arguments.model)
    print(f"Loading, after the imports: {time.perf_counter() - start:.1f} s")
    task = arguments.task or predictor.task
    call = functools.partial(getattr(predictor, task), *ARGUMENTS.get(task, [TEXT]))
    print(f"First call of {task}, which traces the model: {milliseconds(call):.0f} ms")
    times = [milliseconds(call) for _ in range(WARM_UP_CALLS + arguments.calls)][WARM_UP_CALLS:]
    median, slow = np.percentile(times, [50, 95])
    print(f"{arguments.calls} later calls: median {median:.2f} ms, 95th percentile {slow:.2f} ms")


if __name__ == "__main__":
    main()
