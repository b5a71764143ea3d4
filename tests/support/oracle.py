"""What transformers itself answers, in float32."""

import base64
import io
from dataclasses import dataclass

import torch
import transformers
from PIL import Image


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    text: str
    logits: torch.Tensor  # one row a generated token


class Oracle:
    def __init__(self, folder):
        self.reads_images = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
        loader = "AutoModelForImageTextToText" if self.reads_images else "AutoModelForCausalLM"
        self.model = getattr(transformers, loader).from_pretrained(folder, dtype=torch.float32)
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)

    def chat(self, messages, max_tokens, ignore_eos=False):
        return self.generate(self.inputs(messages), max_tokens, ignore_eos)

    def inputs(self, messages):
        if not self.reads_images:
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        parts = [part for message in messages for part in message["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        plain = [
            message
            | {"content": [p if p["type"] == "text" else {"type": "image"} for p in message["content"]]}
            for message in messages
        ]
        text = self.processor.apply_chat_template(plain, add_generation_prompt=True)
        return self.processor(text=text, images=[images] if images else None, return_tensors="pt")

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
