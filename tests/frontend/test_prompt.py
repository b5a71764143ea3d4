"""Laying out a prompt, with no engine."""

from unittest.mock import patch

from foveal.inputs.prompt import Prompt, Raw
from foveal.media.content import Size
from foveal.media.item import MediaPart
from foveal.media.units import Item
from foveal.models.checkpoint import load_checkpoint
from foveal.pipeline.rendering import lay_out


def test_a_prompt_is_tokenized_again_only_when_its_unexpanded_ids_are_read(tiny):
    checkpoint = load_checkpoint(tiny("gemma3"))  # its plans add plain text around the placeholder
    tokenizer, planner = checkpoint.tokenizer, checkpoint.family.planners["image"]
    part = MediaPart("image", None, "image", planner.resolve({}))
    item = Item(part, b"", b"", (), planner.plan(Size(40, 60), part.options), None)
    text = f"a{checkpoint.family.placeholders['image']}b"
    expected = tokenizer.encode(text)
    with patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode:
        prepared = lay_out(Prompt(Raw(text, (part,)), "prompt"), [item], checkpoint, 4096)
        assert encode.call_count == 1
        assert [prepared.unexpanded, prepared.unexpanded] == [expected, expected]
        assert encode.call_count == 2
