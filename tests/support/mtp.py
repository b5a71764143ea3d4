"""Give a tiny checkpoint an MTP head, made of transformers' modules and saved under the published names."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.support.checkpoints import randomize
from tests.support.oracle import Oracle

QWEN = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


class WithHead:
    def __init__(self, source, folder):
        self.folder, self.model = shutil.copytree(source, folder), Oracle(source).model
        self.decoder = self.model.get_decoder()
        text, is_qwen = copy.deepcopy(self.decoder.config), "qwen" in self.model.config.model_type
        if is_qwen:
            text.layer_types = ["full_attention"] * text.num_hidden_layers
        layer = MtpLayer(text, type(self.decoder.layers[0]), type(self.decoder.norm), 0)
        self.head, tensors = (
            randomize(layer, exact_in_bf16=True).eval(),
            load_file(folder / "model.safetensors"),
        )
        for name, weight in self.head.state_dict().items():
            part, rest = name.split(".", 1)
            if is_qwen:
                tensors[f"mtp.{QWEN[part]}.{rest}"] = weight
            else:
                name = {"mtp_block": rest, "post_norm": f"shared_head.norm.{rest}"}.get(part, name)
                tensors[f"model.language_model.layers.{text.num_hidden_layers}.{name}"] = weight
        save_file(tensors, folder / "model.safetensors")

    @torch.no_grad()
    def guesses(self, tokens, count):
        """Each position reads its token and the row before. A guess is read with the head's own last row."""
        tokens = list(tokens)
        rows = self.decoder(input_ids=torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded, places = (
                self.decoder.embed_tokens(torch.tensor([tokens[1:]])),
                torch.arange(len(tokens) - 1),
            )
            angles = self.decoder.rotary_emb(embedded, places.expand(3, 1, -1))
            mask = torch.full((1, 1, len(places), len(places)), -torch.inf).triu(1)
            last = self.head(embedded, rows, angles, mask, places[None], None)[:, -1:]
            tokens.append(int(self.model.lm_head(last).argmax()))
            rows = torch.cat([rows, last], 1)
        return tokens[-count:]
