"""Tiny random embedders and rerankers, saved by sentence-transformers, and tiny CLIPs and SigLIPs."""

import io
import json
import string

import sentencepiece
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Normalize, Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import pre_tokenizers

from tests.support.checkpoints import CORPUS, randomize

PROMPTS = {"default": "Represent the input.", "query": "Find a picture of this.", "document": ""}
YES, NO = 70, 90
TEXT_TOKENS = 24  # of the two towers
PAIRS_TEMPLATE = (
    "{% macro content(role) %}{% for m in messages if m.role == role %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|' + p.type + '_pad|><|vision_end|>' }}"
    "{% endfor %}{% endfor %}{% endmacro %}"
    "<|im_start|>user\n<Instruct>: {{ content('system') }}<Query>:{{ content('query') }}\n"
    "<Document>:{{ content('document') }}<end_of_utterance>\n"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
# As vLLM's users write one: each content is a string.
FLAT_PAIRS_TEMPLATE = (
    "{% macro content(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') "
    "| first | default('') }}{% endmacro %}"
    "<|im_start|>user\n<Instruct>: {{ instruction }}<Query>:{{ content('query') }}\n"
    "<Document>:{{ content('document') }}<end_of_utterance>\n<|im_start|>assistant\n\n"
)


def save_embedder(source, folder, mode="lasttoken", normalizes=True, **settings):
    """As Qwen3-VL-Embedding is published, its prompt is a system message and it ends in an open turn."""
    first = Transformer(str(source), **settings)
    if "message" in first.modality_config:
        first.processing_kwargs = {"chat_template": {"add_generation_prompt": True}} | first.processing_kwargs
    parts = [first, Pooling(first.get_embedding_dimension(), mode), *[Normalize()] * normalizes]
    model = SentenceTransformer(modules=parts, prompts=PROMPTS, default_prompt_name="default", device="cpu")
    model.save_pretrained(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu")


def save_reranker(source, folder, activation=None):
    """Its template for pairs stands beside the one for chats."""
    named = {"chat_template": {"chat_template": "reranker", "add_generation_prompt": True}}
    first = Transformer(str(source), transformer_task="any-to-any", processing_kwargs=named)
    first.processor.chat_template = {"default": first.processor.chat_template, "reranker": PAIRS_TEMPLATE}
    prompts = {"prompts": {"query": PROMPTS["query"]}, "default_prompt_name": "query"}
    model = CrossEncoder(
        modules=[first, LogitScore(YES, NO)], activation_fn=activation, device="cpu", **prompts
    )
    model.save_pretrained(str(folder), create_model_card=False)
    return CrossEncoder(str(folder), device="cpu")


def edit_json(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def save_two_towers(folder, kind, exact_in_bf16=True):
    tower = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    square, sizes = {"size": {"height": 32, "width": 32}}, {"image_size": 32, "patch_size": 8}
    if kind == "clip":
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        pieces = [*alphabet, *(f"{letter}</w>" for letter in alphabet), "<|startoftext|>", "<|endoftext|>"]
        tokenizer = hf.CLIPTokenizer({piece: number for number, piece in enumerate(pieces)}, [])
        processor = hf.CLIPProcessor(
            hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32), tokenizer
        )
    elif kind == "siglip":
        trained, ids = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        settings = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2} | ids
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([CORPUS.lower()]), model_writer=trained, **settings
        )
        (folder / "spiece.model").write_bytes(trained.getvalue())
        tokenizer = hf.SiglipTokenizer(str(folder / "spiece.model"))
        processor = hf.SiglipProcessor(hf.SiglipImageProcessor(**square), tokenizer)
    else:
        pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *"\u2581,!/", *string.ascii_lowercase]
        tokenizer = hf.Siglip2Tokenizer({piece: n for n, piece in enumerate(pieces)}, [], add_eos_token=True)
        processor = hf.Siglip2Processor(hf.Siglip2ImageProcessor(patch_size=8, max_num_patches=20), tokenizer)
        sizes = {"num_patches": 16, "patch_size": 8}
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = tower | ends | {"vocab_size": len(tokenizer), "max_position_embeddings": TEXT_TOKENS}
    more = {"projection_dim": 20} if kind == "clip" else {}
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=tower | sizes, **more)
    model = hf.AutoModel.from_config(config)
    for part in (model.text_model, model.vision_model):
        randomize(part, exact_in_bf16)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


class TowersOracle:
    def __init__(self, folder):
        self.model = hf.AutoModel.from_pretrained(folder, dtype=torch.float32)
        self.processor = hf.AutoProcessor.from_pretrained(folder)

    @torch.no_grad()
    def text(self, text, **options):
        length = self.model.config.text_config.max_position_embeddings
        padding = "max_length" if self.model.config.model_type != "clip" else False
        ids = self.processor.tokenizer(
            [text], padding=padding, max_length=length, return_tensors="pt", **options
        )
        return unit(self.model.get_text_features(input_ids=ids["input_ids"]).pooler_output[0])

    @torch.no_grad()
    def image(self, picture, **options):
        inputs = self.processor.image_processor([picture], return_tensors="pt", **options)
        return unit(self.model.get_image_features(**inputs).pooler_output[0])


def unit(vector):
    return torch.nn.functional.normalize(torch.as_tensor(vector), dim=-1)


async def embedded(server, **fields):
    """The vectors, and the reply's account of reuse."""
    reply = await server.http.post("/v1/embeddings", json=fields)
    assert reply.status_code == 200, reply.text
    vectors = torch.tensor([entry["embedding"] for entry in reply.json()["data"]])
    return vectors, reply.json()["usage"]["prompt_tokens_details"]


def assert_close(got, expected):
    expected = torch.stack(expected) if isinstance(expected, list) else torch.as_tensor(expected)
    torch.testing.assert_close(torch.as_tensor(got), expected, atol=2e-5, rtol=1e-5)


async def error_of(server, route, **fields):
    reply = await server.http.post(route, json=fields)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["param"], reply.json()["error"]["message"]
