"""A script's command line: --help, the exit status, and errors without a traceback."""

import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from offline_rl.errors import DivergedError, InputError
from offline_rl.options.housekeeping import Housekeeping
from offline_rl.options.parsing import parse
from offline_rl.runs.signals import exit_on_signals

USAGE = """Options are written name=value or --name value, and config=FILE reads them from YAML first.
These are their defaults. A recipe or a task's settings may change them."""


def run_command[Config: Housekeeping](
    arguments: list[str], config: type[Config], train: Callable[[Config], Any], about: str | None, shown: Mapping = {}
) -> int:
    """Calls train(config(**options)), and returns the exit status. --help prints `about`, and `shown` as defaults."""
    if wants_help(arguments):
        print_help(f"{about or ''}\n{USAGE}", config, shown)
        return 0
    from offline_rl.compute.devices import keep_compiled_code  # here, since the tools' half needs no JAX

    exit_on_signals()
    keep_compiled_code()
    try:
        train(config(**parse(arguments, config)))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except (DivergedError, OSError) as error:
        print(f"Error: {error} The last good checkpoint is kept.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def run_tool(
    arguments: list[str], tool: Callable[[list[str]], Any], about: str | None, options: type[BaseModel]
) -> int:
    """Calls tool(arguments), and returns the exit status."""
    if wants_help(arguments):
        print_help(about, options)
        return 0
    try:
        tool(arguments)
    except (InputError, DivergedError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, DivergedError) else 2
    except KeyboardInterrupt:
        return 130
    return 0


def wants_help(arguments: list[str]) -> bool:
    return "-h" in arguments or "--help" in arguments


def print_help(about: str | None, model: type[BaseModel], shown: Mapping[str, Any] = {}) -> None:
    """Lists the options class by class, so an algorithm's own come first."""
    names = dict.fromkeys(name for base in model.__mro__ for name in getattr(base, "__annotations__", ()))
    lines = [about or ""]
    for name in filter(model.model_fields.__contains__, names):
        field = model.model_fields[name]
        default = json.dumps(shown.get(name, field.default), separators=(",", ":"), default=str).replace('"', "")
        choices = ", ".join(choices_of(field.annotation))
        lines += [f"  {name}={default}" + (f"  ({choices})" if choices else ""), f"      {field.description}"]
    sys.stdout.buffer.write("\n".join(lines).encode() + b"\n")  # The equations need UTF-8, whatever the locale.


def choices_of(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation)]
    return [choice for part in get_args(annotation) for choice in choices_of(part)]
