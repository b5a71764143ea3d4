"""`--config FILE`: turn a YAML file into the words of a command line, so that one parser checks both."""

import argparse
import json
from collections.abc import Iterator
from typing import NamedTuple

import yaml


class Setting(NamedTuple):
    name: str  # a flag without its dashes, or "model"
    place: str  # for errors
    values: list[str]  # as they were written, since YAML would read a key like 0123 as the number 83
    switch: bool | None  # if it is true or false


def read_settings(path: str) -> list[Setting]:
    """Raises `ValueError`, with the file's name and the cause."""
    try:
        with open(path, "rb") as file:
            return list(_settings(yaml.SafeLoader(file), path))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not YAML: {' '.join(str(error).split())}") from error


def words_of(setting: Setting, action: argparse.Action) -> list[str]:
    """The flags that say the same. Raises `ValueError` if the value has the wrong shape."""
    flag = f"--{setting.name}"
    if action.nargs == 0:
        if setting.switch is None:
            raise ValueError("must be true or false")
        if setting.switch:
            return [flag]
        is_negated = flag.startswith("--no-")
        return [other for other in action.option_strings if other.startswith("--no-") != is_negated][:1]
    if len(setting.values) != 1 and not isinstance(action, argparse._AppendAction) and action.nargs != "+":
        raise ValueError("takes one value, not a list")
    return [f"{flag}={value}" for value in setting.values]


def _settings(loader: yaml.SafeLoader, path: str) -> Iterator[Setting]:
    root, seen = loader.get_single_node(), set()
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must have a line for each flag, such as `port: 8000`")
    for key, node in root.value:
        name = str(key.value).removeprefix("--").replace("_", "-")
        place = f"{path}, line {key.start_mark.line + 1}"
        if name in seen:
            raise ValueError(f"{place}: {name} is given twice")
        seen.add(name)
        nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if any(each.tag.endswith(":null") for each in nodes):
            raise ValueError(f"{place}: {name} has no value; give one, or delete the line")
        switch = loader.construct_yaml_bool(node) if node.tag.endswith(":bool") else None
        yield Setting(name, place, [_text(loader, each) for each in nodes], switch)


def _text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_object(node, deep=True), default=str)
