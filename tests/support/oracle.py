"""The reference answers, from transformers, by default in float32."""

import base64
import io
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata, load_video

from tests.support.families import model_class


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    text: str
    logits: torch.Tensor  # one row a generated token

    @property
    def texts(self):
        """The acceptable texts. Foveal drops an incomplete last character, and transformers marks it."""
        return self.text, self.text.removesuffix("\ufffd")


def sampled(data, **options):
    """A video file as the processor's arguments. transformers decodes all of it, and picks the frames."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        file.write(data)
        file.flush()
        frames, metadata = load_video(file.name, backend="pyav")
    return {"videos": [[frames]], "video_metadata": [[metadata]], "do_sample_frames": True} | options


def listed(pictures, fps=1, positions=None, duration=None):
    """A list of frames as the processor's arguments."""
    positions = positions or list(range(len(pictures)))
    metadata = VideoMetadata(
        len(pictures), fps, duration=duration or len(pictures) / fps, frames_indices=positions
    )
    return {"videos": [[np.stack(pictures)]], "video_metadata": [[metadata]], "do_sample_frames": False}


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        config = transformers.AutoConfig.from_pretrained(folder)
        self.reads_media = config.get_text_config() is not config
        loader = model_class(config) if self.reads_media else transformers.AutoModelForCausalLM
        self.model = loader.from_pretrained(folder, dtype=dtype)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def chat(self, messages, max_tokens, ignore_eos=False, **options):
        return self.generate(self.inputs(messages, **options), max_tokens, ignore_eos)

    def inputs(self, messages, **options):
        """`options` go to the processor. For video parts they include `videos` and their metadata."""
        if not self.reads_media:
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        parts = [part for message in messages for part in message["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        plain = [
            message | {"content": [p | {"type": p["type"].removesuffix("_url")} for p in message["content"]]}
            for message in messages
        ]
        text = self.processor.apply_chat_template(plain, add_generation_prompt=True)
        if "{'type': 'text'" in text:  # GLM-4.1V's template takes only a user's turn in parts
            plain = [m if m["role"] == "user" else m | {"content": m["content"][0]["text"]} for m in plain]
            text = self.processor.apply_chat_template(plain, add_generation_prompt=True)
        options |= {"images": [images]} if images else {}
        # This is what `apply_chat_template` does when it tokenizes.
        if self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token):
            options["add_special_tokens"] = False
        inputs = self.processor(text=text, return_tensors="pt", **options)
        if images and "videos" in options:
            self._take_frames_as_images(inputs, images, options.get("images_kwargs", {}))
        return inputs

    def _take_frames_as_images(self, inputs, images, options):
        """Work around transformers failing on an image and then a clip, where one token stands for both."""
        if self.model.config.model_type == "smolvlm":
            for name, tensor in self.processor.image_processor(
                [images], return_tensors="pt", **options
            ).items():
                inputs[name] = torch.cat([tensor, inputs[name]], 1)
        elif self.model.config.model_type in ("glm4v", "glm_ocr"):
            ((pairs, height, width),) = inputs.pop("video_grid_thw").tolist()
            inputs["image_grid_thw"] = torch.tensor(
                inputs["image_grid_thw"].tolist() + [[1, height, width]] * pairs
            )
            inputs["pixel_values"] = torch.cat([inputs["pixel_values"], inputs.pop("pixel_values_videos")])
            inputs["mm_token_type_ids"].clamp_(max=1)

    def generate(self, inputs, max_tokens, ignore_eos=False):
        out = self.model.generate(
            **inputs,
            do_sample=False,
            use_cache=True,
            max_new_tokens=max_tokens,
            eos_token_id=-1 if ignore_eos else self.tokenizer.eos_token_id,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = out.sequences[0, len(prompt) :].tolist()
        return Answer(
            prompt, tokens, self.tokenizer.decode(tokens, skip_special_tokens=True), torch.cat(out.logits)
        )
