"""Turns the words of a command line, and the lines of a YAML file, into values for a pydantic model."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args, get_origin

import yaml
from omegaconf import OmegaConf
from pydantic import BaseModel, ValidationError

from offline_rl.errors import InputError, as_input_error, did_you_mean


def parse(arguments: list[str], model: type[BaseModel]) -> dict[str, Any]:
    """Reads name=value, --name=value and --name value. The options in config=FILE come first."""
    words = list(named_words(arguments, model))
    files = {text for name, text in words if name == "config"}
    if len(files) > 1:
        raise InputError(f"config is given twice: {' and '.join(sorted(files))}.")
    from_file = values_of(read_file(Path(os.path.expanduser(files.pop()))), model) if files else {}
    return from_file | values_of([(name, text) for name, text in words if name != "config"], model)


def named_words(arguments: list[str], model: type[BaseModel]) -> Iterator[tuple[str, str]]:
    waiting = arguments[::-1]
    while waiting:
        argument = waiting.pop()
        name, equals, text = argument.partition("=")
        if name.startswith("--"):
            name = name.removeprefix("--").replace("-", "_")
        elif not equals:
            raise InputError(f"Options are written name=value or --name value, and {argument} is neither.")
        if equals:
            yield name, text
        elif bool in types_of(name, model) and (not waiting or waiting[-1].startswith("--") or "=" in waiting[-1]):
            yield name, "true"  # a switch
        elif waiting and not waiting[-1].startswith("--"):
            yield name, waiting.pop()
        else:
            raise InputError(f"{argument} needs a value.{unknown(name, model)}")


def read_file(path: Path) -> list[tuple[str, str]]:
    """A file's options as they would be typed. Loading it as YAML would read 010 as 8, and no as false."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.{did_you_mean(str(path), map(str, path.parent.glob('*')))}")
    with as_input_error(f"{path} is not YAML, in UTF-8 or UTF-16."), path.open("rb") as file:
        document = yaml.compose(file)
    if document is None:
        return []
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} must have a line for each option, written name: value.")
    words = []
    for key, node in document.value:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(part, yaml.ScalarNode) for part in (key, *items)):
            raise InputError(f"{path}, line {key.start_mark.line + 1}: an option takes a value or a list of values.")
        text = ",".join(item.value for item in items)
        words.append((key.value, "null" if node.tag.endswith(":null") else text))
    return words


def values_of(words: list[tuple[str, str]], model: type[BaseModel]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in words:
        value = convert(name, text, types_of(name, model))
        if values.setdefault(name, value) != value:
            raise InputError(f"{name} is given twice, as {values[name]} and as {text}.")
    return values


def convert(name: str, text: str, types: set[Any]) -> Any:
    """Text stays as it is, for pydantic to judge."""
    if text in ("null", "None") and type(None) in types:
        return None
    listed, numeric = bool(types & {tuple, list}), bool(types & {int, float})
    if not numeric:
        return re.findall(r"[^\s,()\[\]'\"][^,()\[\]'\"]*(?<!\s)", text) if listed else text
    number = re.sub(r"(?<![\w.])0+(?=\d)", "", text.strip("()[] "))  # OmegaConf would read 010 as 8
    with as_input_error(f"{name}={text} is not a number."):
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"x=[{number}]" if listed else f"x={number}"]))
    return text if parsed["x"] is None or isinstance(parsed["x"], bool) else parsed["x"]


def types_of(name: str, model: type[BaseModel]) -> set[Any]:
    """All that an option's annotation is made of: `tuple[int, ...] | None` has tuple, int and NoneType."""
    found, waiting = set(), [model.model_fields[name].annotation] if name in model.model_fields else []
    while waiting:
        annotation = waiting.pop()
        if isinstance(kind := get_origin(annotation) or annotation, type):
            found.add(kind)
        waiting += get_args(annotation)
    return found


def unknown(name: str, model: type[BaseModel]) -> str:
    if name in model.model_fields:
        return ""
    return f" There is no option {name}.{did_you_mean(name, model.model_fields)}"


@contextmanager
def explained(model: type[BaseModel], given: Mapping[str, Any]) -> Iterator[None]:
    """Turns pydantic's complaints about `given` into an InputError, with a line for each option."""
    try:
        yield
    except ValidationError as error:
        problems = {str(problem["loc"][0]): problem["msg"] for problem in error.errors()}
        lines = [unknown(name, model).strip() or f"{name}={given[name]}: {text}." for name, text in problems.items()]
        raise InputError("\n".join(lines)) from None


def parse_into[Model: BaseModel](arguments: list[str], model: type[Model]) -> Model:
    """For tools, whose options have no source but the command line."""
    given = parse(arguments, model)
    with explained(model, given):
        return model(**given)
