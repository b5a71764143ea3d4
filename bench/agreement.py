"""`python bench/agreement.py CHECKPOINT MODEL --photos PHOTO...`: how far a quantised SmolVLM is from float32.

Foveal serves MODEL, and other arguments go to `foveal serve`. $PEERS is as for `make bench`. Each server
answers the questions of `precision.py` greedily, at one tile, and transformers then scores those answers in
float32: on the CHECKPOINT's weights, and for a GGUF file also on its own, which leaves only the server's error.
"""

import argparse
import base64
import contextlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import openai
import torch
import transformers
from peers import read_peers
from PIL import Image
from precision import QUESTIONS, TOKENS
from serving import PORT, foveal_serve, peer_serve
from torch import Tensor

from foveal.models.download import find_model
from foveal_engine.models.files import open_files

_TOP = 20


@dataclass(frozen=True)
class Answer:
    prompt_tokens: int
    tokens: Tensor
    logprobs: Tensor  # [tokens, the largest]


def ask(url: str, photos: Sequence[Image.Image]) -> list[Answer]:
    client: Any = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    fields = {"model": client.models.list().data[0].id, "max_tokens": TOKENS, "temperature": 0}
    extras = {"return_token_ids": True, "mm_processor_kwargs": {"do_image_splitting": False}}
    answers = []
    for photo in photos:
        photo.save(file := io.BytesIO(), "png")
        image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
        for question in QUESTIONS:
            parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
            reply = client.chat.completions.create(
                **fields, messages=[{"role": "user", "content": parts}], logprobs=True, top_logprobs=_TOP, extra_body=extras
            )
            steps = reply.choices[0].logprobs.content
            tokens = getattr(reply.choices[0], "token_ids", None) or [step.id for step in steps]  # llama.cpp's
            tops = [[top.logprob for top in step.top_logprobs] for step in steps]
            answers.append(Answer(reply.usage.prompt_tokens, torch.tensor(tokens[: len(tops)]), torch.tensor(tops)))
    return answers


class Judge:
    def __init__(self, checkpoint: str, photos: Sequence[Image.Image]) -> None:
        library: Any = transformers
        folder = find_model(checkpoint)
        processor = library.AutoProcessor.from_pretrained(folder)
        self.model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._prompts = []
        for photo in photos:
            for question in QUESTIONS:
                chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
                text = processor.apply_chat_template(chat, add_generation_prompt=True)
                self._prompts.append(processor(text=text, images=[[photo]], do_image_splitting=False, return_tensors="pt"))

    def scores(self, servers: dict[str, list[Answer]]) -> dict[str, list[Tensor]]:
        """The log probabilities before each token of each answer."""
        scores: dict[str, list[Tensor]] = {name: [] for name in servers}
        for index, inputs in enumerate(self._prompts):
            if index % len(QUESTIONS) == 0:
                rows = self.model.get_image_features(inputs["pixel_values"], return_dict=True).pooler_output
            prompt, known = inputs["input_ids"][0], dict[tuple[int, ...], Tensor]()
            for name, answers in servers.items():
                if (given := answers[index].prompt_tokens) != len(prompt):
                    raise SystemExit(f"{name} made a prompt of {given} tokens, and transformers of {len(prompt)}")
                if (key := tuple((tokens := answers[index].tokens).tolist())) not in known:
                    whole = torch.cat([prompt, tokens[:-1]])[None]
                    out = self.model(whole, image_hidden_states=rows, logits_to_keep=len(tokens))
                    known[key] = out.logits[0].log_softmax(1)
                scores[name].append(known[key])
        return scores


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint")
    parser.add_argument("model")
    parser.add_argument("--photos", nargs="+", required=True)
    arguments, flags = parser.parse_known_args()
    # Servers resize in their own ways, so they get the tile itself.
    photos = [Image.open(path).convert("RGB").resize((512, 512), Image.Resampling.LANCZOS) for path in arguments.photos]
    with foveal_serve(arguments.model, *flags) as server:
        servers = {"Foveal": ask(server.url, photos)}
    for name, place in read_peers(os.environ.get("PEERS", "")).items():
        with contextlib.ExitStack() as stack:
            servers[name] = ask(stack.enter_context(peer_serve(place)).url if PORT in place else place, photos)

    judge = Judge(arguments.checkpoint, photos)
    for name, scores in judge.scores(servers).items():
        same = [score.argmax(1) == answer.tokens for score, answer in zip(scores, servers[name], strict=True)]
        print(
            f"{name}: same top token {torch.cat(same).sum()} of {sum(map(len, same))}, same first token "
            f"{sum(int(s[0]) for s in same)} and same answer {sum(int(s.all()) for s in same)} of {len(same)}",
            flush=True,
        )
    if (files := open_files(find_model(arguments.model))).is_quantised:
        judge.model.load_state_dict({name: files.tensor(name) for name in files.names})
        for name, scores in judge.scores(servers).items():
            error = (torch.cat(scores).topk(_TOP).values - torch.cat([a.logprobs for a in servers[name]])).abs()
            print(f"{name}, on the file's own weights: mean error {error.mean():.2g}, largest {error.max():.2g}")


if __name__ == "__main__":
    main()
