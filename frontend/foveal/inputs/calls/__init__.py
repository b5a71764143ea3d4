"""The formats in which models write tool calls and reasoning. Each is one file, and one line here."""

from foveal.inputs.calls.base import CallFormat
from foveal.inputs.calls.gemma4 import Gemma4Calls
from foveal.inputs.calls.glm import GlmCalls
from foveal.inputs.calls.json_calls import JsonCalls
from foveal.inputs.calls.lfm2 import Lfm2Calls
from foveal.inputs.calls.qwen_xml import QwenXmlCalls

FORMATS: tuple[CallFormat, ...] = (
    JSON_CALLS := JsonCalls(),
    QwenXmlCalls(),
    GlmCalls(),
    Gemma4Calls(),
    Lfm2Calls(),
)

# What a user or a tool must not be able to type. A tokenizer may have them as tokens that are not special.
TAGS = frozenset(tag for call_format in FORMATS for tag in call_format.tags)
