"""How every script starts and ends: flags from settings, and errors without a traceback."""

import atexit
import contextlib
import difflib
import errno
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from absl import flags as absl_flags
from absl import logging as absl_logging

from bertlib import console
from bertlib.errors import Stopped, UserError
from bertlib.settings import BaseSettings, Declared

Flags = absl_flags.FlagValues
Settings = TypeVar("Settings", bound=BaseSettings)

_DEFINERS: dict[type, Any] = {
    bool: absl_flags.DEFINE_bool,
    int: absl_flags.DEFINE_integer,
    float: absl_flags.DEFINE_float,
    str: absl_flags.DEFINE_string,
    list: absl_flags.DEFINE_list,
}
_HELP_FLAGS = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
# Scripts of the original accept these, since absl.logging defines them.
_LOGGING_FLAGS = {
    flag.name for flag in absl_flags.FLAGS.get_flags_for_module(absl_logging.__name__)
} | {"v"}


def define(settings_class: type[BaseSettings], flags: Flags) -> None:
    for name, kind, default, rules in settings_class.declared():
        if rules.choices:
            options = {"flag_values": flags, "case_sensitive": not rules.ignores_case}
            absl_flags.DEFINE_enum(name, default, rules.choices, rules.help, **options)  # type: ignore
        else:
            definer = absl_flags.DEFINE_multi_string if rules.repeats else _DEFINERS[kind]
            definer(name, default, rules.help, flag_values=flags)


def read(settings_class: type[Settings], flags: Flags) -> Settings:
    """The settings that parsed flags hold. A program may have changed a value or a default."""
    own = {field.name: flags[field.name] for field in settings_class.declared()}
    given = (name for name, flag in own.items() if flag.present or not flag.using_default_value)
    values = {name: flag.value for name, flag in own.items() if flag.value is not None}
    return settings_class(**values, given=frozenset(given).intersection(values))


def run(
    description: str | None,
    settings_class: type[Settings],
    action: Callable[[Settings], object],
    argv: Sequence[str] | None = None,
) -> None:
    """Parses `argv` (by default the command line, less the program) and calls `action` on it."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    flags = Flags()
    define(settings_class, flags)
    if _HELP_FLAGS.intersection(arguments):
        console.write(_help_text(description, flags), sys.stdout)
        return
    try:
        _parse(flags, arguments)
        if argv is None:  # the process is ours, and its modules never become garbage
            gc.freeze()
            atexit.register(gc.freeze)  # spares the collections with which Python ends
        with _exit_on_sigterm():
            action(read(settings_class, flags))
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(_describe(error))
    except Stopped as stop:
        sys.exit(128 + stop.signal_number)
    except KeyboardInterrupt:
        console.say("Interrupted.")
        sys.exit(130)
    finally:
        console.write("", sys.stderr, end="")  # a library's message may be stuck in a dead pipe


def parse(settings_class: type[Settings], arguments: Sequence[str]) -> Settings:
    """The settings of a command line that is meant for another script."""
    flags = Flags()
    define(settings_class, flags)
    _parse(flags, list(arguments))
    return read(settings_class, flags)


@contextlib.contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """SIGTERM then unwinds the stack, so that unfinished files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)


def _fail(message: str) -> None:
    console.write(f"Error: {message}", sys.stderr)
    sys.exit(1)


def _describe(error: OSError) -> str:
    cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{cause}. Earlier outputs are whole. Free some space and run the command again."
    return f"{cause}. Check the path and its permissions."


def _help_text(description: str | None, flags: Flags) -> str:
    lines = [(description or "").strip(), "", "Flags:"]
    for name in sorted(flags):
        flag = flags[name]
        default = "" if flag.default is None else f" (default: {flag.default_as_str})"
        lines.append(f"  --{'[no]' if flag.boolean else ''}{name}")
        lines.append(absl_flags.text_wrap(f"{flag.help}{default}", 100, " " * 6))
    return "\n".join(lines)


def _parse(flags: Flags, arguments: list[str]) -> None:
    try:
        arguments = _without_spaced_booleans(flags, flags.read_flags_from_files(arguments))
        leftovers = flags([os.path.basename(sys.argv[0]), *arguments], known_only=True)[1:]
    except absl_flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. See --help.") from error
    may_be_a_value = False
    for argument in leftovers:
        is_flag = argument.lstrip("-")[:1].isalpha() and argument.startswith("-")
        if is_flag:
            _report_unknown_flag(flags, argument.lstrip("-").partition("=")[0])
        elif argument.strip() and not may_be_a_value:
            raise UserError(
                f"{argument!r} belongs to no flag. Write flags as --name=value, "
                "and put quotes around a glob or a value with spaces."
            )
        may_be_a_value = is_flag and "=" not in argument


def _without_spaced_booleans(flags: Flags, arguments: list[str]) -> list[str]:
    """absl reads "--flag WORD" as true, whatever the word. That is right only for "true"."""
    kept = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        name = previous.lstrip("-")
        if previous.startswith("-") and name in flags and flags[name].boolean:
            if argument.lower() in ("true", "t", "1", "yes"):
                continue
            if argument.lower() in ("false", "f", "0", "no"):
                raise UserError(
                    f"'--{name} {argument}' with a space would be read as true. "
                    f"Write --{name}=false."
                )
        kept.append(argument)
    return kept


def _report_unknown_flag(flags: Flags, name: str) -> None:
    if name in _LOGGING_FLAGS or name.removeprefix("no") in _LOGGING_FLAGS:
        return
    known = list(flags) + [f"no{other}" for other in flags if flags[other].boolean]
    close = difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1, cutoff=0.85)
    if close:
        raise UserError(f"Unknown flag --{name}. Did you mean --{close[0]}?")
    console.warn(f"--{name} is not a flag of this script, and is ignored.")


_TOP = """# Flags

Generated from the settings by `python -m bertlib.command *.py > docs/flags.md`.
In Python, a flag is a keyword of the same name. [The README](../README.md#manual) has the syntax.
"""


def flag_reference(scripts: Sequence[str]) -> str:
    """A table for each set of scripts, with the flags that just those have."""
    owners: dict[str, list[str]] = {}
    for script in sorted(scripts):
        settings = getattr(importlib.import_module(script), "Settings", BaseSettings)
        for field in settings.declared():
            owners.setdefault(_row(field), []).append(script)
    sections = [_TOP]
    for group in sorted({tuple(own) for own in owners.values()}, key=lambda g: (-len(g), g)):
        rows = sorted(row for row, own in owners.items() if tuple(own) == group)
        sections.append(
            f"## {', '.join(group)}\n\n|Flag|Default|Meaning|\n|-|-|-|\n{''.join(rows)}"
        )
    return "\n".join(sections)


def _row(field: Declared) -> str:
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    default = str(default).lower() if field.kind is bool and default is not None else default
    choices = f" One of {', '.join(field.rules.choices)}." if field.rules.choices else ""
    meaning = (field.rules.help + choices).replace("|", "\\|").replace("*", "\\*")
    return f"|`--{field.name}`|{'' if default is None else default}|{meaning}|\n"


if __name__ == "__main__":  # given the scripts' files, it writes docs/flags.md
    print(
        flag_reference([os.path.basename(path).removesuffix(".py") for path in sys.argv[1:]]),
        end="",
    )
