"""TensorFlow's threads do not survive a fork, and a child that waits for them would hang."""

import os
import sys

from bertlib.errors import UserError

_has_lost_threads = False


def _note_fork() -> None:
    global _has_lost_threads
    # No public call tells whether TensorFlow has started, without starting it.
    context = sys.modules.get("tensorflow.python.eager.context")
    _has_lost_threads = getattr(context and context.context_safe(), "_initialized", False)


def require_unforked() -> None:
    if _has_lost_threads:
        raise UserError(
            "This process is a fork of one that had started TensorFlow, which cannot run after a "
            'fork. Load the model only in the child, or start children with "spawn".'
        )


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_note_fork)
