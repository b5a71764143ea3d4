"""What a start imports and refuses."""

import subprocess
import sys

import pytest
import torch

from foveal.inputs.template import Conversation, Message
from foveal.models.checkpoint import load_checkpoint
from foveal_engine.kernels.device import Placement
from foveal_engine.models.loader import load_model, warm_imports
from tests.support.checkpoints import save_text_model

FRONTEND = "import foveal.server.server, foveal.models.checkpoint as module; module.load_checkpoint(folder)"
ENGINE = (
    "import foveal_engine.core, foveal_engine.models.loader as loader; loader.warm_imports(folder, 'auto')"
)


@pytest.mark.parametrize(
    ("code", "needed"),
    [(FRONTEND, "transformers"), (f"{ENGINE}; import foveal.media.workers.main", "torch")],
    ids=["the frontend", "the fork servers"],
)
def test_a_later_start_imports_only_one_of_the_slow_libraries(tiny_vision, code, needed):
    load_checkpoint(tiny_vision)
    warm_imports(tiny_vision, "auto")
    script = f"import sys, pathlib; folder = pathlib.Path(sys.argv[1]); {code}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_vision], text=True).split()
    assert {"torch", "torchvision", "transformers"} & set(modules) == {needed}


def test_a_template_that_is_edited_takes_effect_at_the_next_start(tmp_path):
    before = load_checkpoint(save_text_model(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("edited")
    chat = Conversation((Message("user", ("hello",)),))
    assert "hello" in before.template.render(chat, before.tokenizer.escape)
    assert load_checkpoint(tmp_path).template.render(chat, before.tokenizer.escape) == "edited"


@pytest.mark.parametrize(("impl", "settings"), [("transformers", {}), ("auto", {"hidden_act": "relu"})])
def test_int8_is_refused_on_the_reference_path(tmp_path, impl, settings):
    placement = Placement(torch.device("cpu"), torch.float32, "int8")
    with pytest.raises(ValueError, match="only the tuned path has --quantization"):
        load_model(save_text_model(tmp_path, **settings), placement, impl)
