"""Streams that are long enough to be hit by a fault."""

LONG = 500
POISON = {"vllm_xargs": {"fault": "crash"}}


async def read(client, messages, begun=None, **fields):
    """A stream's tokens, its text and its usage."""
    extra = {"ignore_eos": True, "return_token_ids": True, "stream_options": {"include_usage": True}}
    stream = await client.chat.completions.create(
        model="", messages=messages, max_tokens=LONG, stream=True, extra_body=extra | fields
    )
    tokens, text = [], ""
    async for chunk in stream:
        for choice in chunk.choices:
            tokens, text = tokens + choice.token_ids, text + choice.delta.content
        if begun:
            begun.set()
    return tokens, text, chunk.usage
