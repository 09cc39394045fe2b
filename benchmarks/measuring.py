"""What every measured process shares: its job, its clock, and how it reports.

It needs only the standard library, since the peers run it in an environment of their own.
"""

import json
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

Job = dict[str, Any]
MARK = "RESULT "


def run_job(kinds: dict[str, Any]) -> None:
    job = json.loads(sys.argv[1])
    kinds[job["kind"]](job)


def job_data(job: Job) -> dict[str, Any]:
    with open(f"{job['folder']}/data.json") as file:
        return json.load(file)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(work: Callable[[], object]) -> float:
    return statistics.median([seconds(work) for _ in range(60)][10:])


def best_rate(job: Job, rows: int, work_at: Callable[[int], Callable[[], object]]) -> NoReturn:
    """The first round tries several batch sizes. All then take the faster of two passes."""
    sizes = job["batch_sizes"]
    size = min(sizes, key=lambda size: seconds(work_at(size))) if len(sizes) > 1 else sizes[0]
    report(rate=rows / min(seconds(work_at(size)) for _ in range(2)), batch_size=size)


def processor() -> str:
    """Its name, and the cores that this process may use."""
    if sys.platform != "linux":
        return f"{platform.processor()}, {os.cpu_count()} cores"
    with open("/proc/cpuinfo") as lines:
        parts = [line.partition(":") for line in lines]
    facts = {key.strip(): value.strip() for key, _, value in parts}
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # a virtual machine's name may leave out the generation
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return f"{name}, {len(os.sched_getaffinity(0))} cores"


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, ru_maxrss starts at the peak of the process that launched this one.
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM:"))


def report(**figures: float) -> NoReturn:
    """Prints the figures with this process's peak memory, and ends it."""
    figures.setdefault("megabytes", peak_bytes() / 1e6)
    print(f"\n{MARK}{json.dumps(figures)}", flush=True)
    os._exit(0)


class StepClock:
    """Times training steps after a warm-up, and then reports."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._times: list[float] = []

    def tick(self) -> None:
        """Call before the first step, and after each step."""
        self._times.append(time.time())
        job, times = self._job, self._times
        if len(times) > job["warm_up"] + job["steps"]:
            step_seconds = (times[-1] - times[job["warm_up"]]) / job["steps"]
            report(
                rate=job["batch_size"] / step_seconds,
                start_up=times[0] - job["launched"],
                compiling=max(times[1] - times[0] - step_seconds, 0),
            )


def time_tokenizer(job: Job, encode: Callable[[list[str]], object]) -> None:
    """From Python strings to ids, in MB a second, at the best of three passes."""
    with open(job["text"], encoding="utf-8") as file:
        lines = file.read().split("\n")
    best = min(seconds(lambda: encode(lines)) for _ in range(3))
    report(rate=os.path.getsize(job["text"]) / 1e6 / best)
