"""`python bench/agreement.py CHECKPOINT MODEL --photos PHOTO...`: a quantised SmolVLM against float32.

Foveal serves MODEL, and other arguments go to `foveal serve`. $PEERS is as for `make bench`. llama.cpp needs
an mmproj from a checkpoint whose `size.longest_edge` is 512. Each server answers the questions of
`precision.py` greedily, and transformers scores those answers in float32, after the server's own prompt. It
does so on the CHECKPOINT's weights, and then on a quantised MODEL's own, where only the server's error stays.
"""

import argparse
import contextlib
import itertools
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
from foveal.tools.bench.pictures import image_part
from foveal_engine.models.files import open_files

_TOP = 20
_EDGE, _END = "<fake_token_around_image>", "{question}<end_of_utterance>\nAssistant:"
_WHOLE = _EDGE + "<global-img>{image}" + _EDGE
# A prompt, in the pieces that are tokenized apart. llama.cpp shows even a single tile twice.
_USUAL = ["<|im_start|>User:" + _WHOLE + _END]
_LLAMA_CPP = ["<|im_start|>User: ", _EDGE + "<row_1_col_1>{image}", "\n\n" + _WHOLE, _END]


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
        image = image_part(photo, "png")
        for question in QUESTIONS:
            parts = [image, {"type": "text", "text": question}]
            reply = client.chat.completions.create(
                **fields,
                messages=[{"role": "user", "content": parts}],
                logprobs=True,
                top_logprobs=_TOP,
                extra_body=extras,
            )
            steps = reply.choices[0].logprobs.content
            # llama.cpp has no `token_ids`, and gives each step an id instead.
            tokens = getattr(reply.choices[0], "token_ids", None) or [step.id for step in steps]
            tops = [[top.logprob for top in step.top_logprobs] for step in steps]
            answers.append(
                Answer(reply.usage.prompt_tokens, torch.tensor(tokens[: len(tops)]), torch.tensor(tops))
            )
    return answers


class Reference:
    def __init__(self, checkpoint: str, photos: Sequence[Image.Image]) -> None:
        library: Any = transformers
        folder = find_model(checkpoint)
        self._processor = library.AutoProcessor.from_pretrained(folder)
        self.model = library.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self._photos, self._image = photos, self.model.config.image_token_id

    def scores(self, servers: dict[str, list[Answer]]) -> dict[str, list[Tensor]]:
        """The log probabilities before each token of each answer."""
        scores: dict[str, list[Tensor]] = {name: [] for name in servers}
        for photo in self._photos:
            tile = self._processor.image_processor([[photo]], do_image_splitting=False, return_tensors="pt")
            (rows,) = self.model.get_image_features(tile["pixel_values"], return_dict=True).pooler_output
            for question, (name, answers) in itertools.product(QUESTIONS, servers.items()):
                answer = answers[len(scores[name])]
                pieces = _LLAMA_CPP if name.startswith("llama") else _USUAL
                texts = [p.format(image="<image>" * len(rows), question=question) for p in pieces]
                prompt = torch.tensor([*itertools.chain(*self._processor.tokenizer(texts).input_ids)])
                if answer.prompt_tokens != len(prompt):
                    raise SystemExit(f"{name}'s prompt has {answer.prompt_tokens} tokens, not {len(prompt)}")
                tokens = torch.cat([prompt, answer.tokens[:-1]])
                embedded, places = self.model.get_input_embeddings()(tokens), prompt == self._image
                embedded[: len(prompt)][places] = rows.repeat(int(places.sum()) // len(rows), 1)
                out = self.model(inputs_embeds=embedded[None], logits_to_keep=len(answer.tokens))
                scores[name].append(out.logits[0].log_softmax(1))
        return scores


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint")
    parser.add_argument("model")
    parser.add_argument("--photos", nargs="+", required=True)
    arguments, flags = parser.parse_known_args()
    # Servers resize in their own ways, so they get the tile itself.
    photos = [
        Image.open(path).convert("RGB").resize((512, 512), Image.Resampling.LANCZOS)
        for path in arguments.photos
    ]
    with foveal_serve(arguments.model, *flags) as server:
        servers = {"Foveal": ask(server.url, photos)}
    for name, place in read_peers(os.environ.get("PEERS", "")).items():
        with contextlib.ExitStack() as stack:
            servers[name] = ask(
                stack.enter_context(peer_serve(place)).url if PORT in place else place, photos
            )

    reference = Reference(arguments.checkpoint, photos)
    for name, scores in reference.scores(servers).items():
        same = [score.argmax(1) == answer.tokens for score, answer in zip(scores, servers[name], strict=True)]
        print(
            f"{name}: same top token {torch.cat(same).sum()} of {sum(map(len, same))}; of {len(same)}, same "
            f"first token {sum(int(s[0]) for s in same)} and same answer {sum(int(s.all()) for s in same)}",
            flush=True,
        )
    if (files := open_files(find_model(arguments.model))).is_quantised:
        reference.model.load_state_dict({name: files.tensor(name) for name in files.names})
        for name, scores in reference.scores(servers).items():
            error = (
                torch.cat(scores).topk(_TOP).values - torch.cat([a.logprobs for a in servers[name]])
            ).abs()
            print(f"{name}, on the file's weights: mean error {error.mean():.2g}, largest {error.max():.2g}")


if __name__ == "__main__":
    main()
