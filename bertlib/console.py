"""Messages for the user. They go to standard error, which leaves standard output for results."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)  # keeps a progress bar whole
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"Warning: {message}")
