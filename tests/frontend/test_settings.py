"""Flags and keyword arguments reach the engine's configuration."""

import argparse

import pytest

from foveal.cli import drill, serve
from foveal.llm.settings import read_settings
from foveal.server.reading.fields import Reader


@pytest.mark.parametrize("command", [serve, drill])
@pytest.mark.parametrize(("flags", "expected"), [([], None), (["--quantization", "int8"], "int8")])
def test_quantization_is_a_flag(tmp_path, command, flags, expected):
    parser = argparse.ArgumentParser()
    command.add_to(parser)
    config, *_ = serve.read_configs(parser.parse_args([str(tmp_path), *flags]))
    assert config.quantization == expected


def test_quantization_is_a_keyword_argument():
    reader = Reader()
    config, *_ = read_settings(reader, {"model": "any", "quantization": "int8"})
    assert (config.quantization, reader.unknown) == ("int8", [])
