"""JSON schemas of the replies, and of the objects inside a body. Tests hold real ones to them."""

from foveal.server.service import Json

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_NUMBER, _FLAG = {"type": "number"}, {"type": "boolean"}
_OBJECT, _NULL = {"type": "object"}, {"type": "null"}


def ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(required: str = "", /, **fields: Json) -> Json:
    return {"type": "object", "properties": fields, "required": required.split()}


def _list(entry: Json) -> Json:
    return {"type": "array", "items": entry}


def _any(*shapes: Json) -> Json:
    return {"anyOf": list(shapes)}


def _word(*words: str) -> Json:
    return {"type": "string", "enum": list(words)}


def _said(shape: Json, description: str) -> Json:
    return shape | {"description": description}


_BESIDE = {
    "uuid": _said(_TEXT, "A name for the media. Once it is known, the media may be left out."),
    "mm_processor_kwargs": ref("ProcessorOptions"),
}
_DETAIL = _word("auto", "low", "high", "original")
_URL = _any(_object(url=_said(_TEXT, "data:, http(s): or file:"), detail=_DETAIL), _TEXT, _NULL)
_CONTENT = _any(_TEXT, _list(ref("Part")), _NULL)
_BLOCKS = _any(_TEXT, _list(ref("Block")))
_DETAILS = {"prompt_tokens_details": ref("PromptTokensDetails")}
_WARNINGS = {"warnings": _said(_list(_TEXT), "The unknown fields that were ignored.")}
_ENVELOPE = {
    "id": _TEXT,
    "model": _TEXT,
    "kv_transfer_params": _OBJECT,
    "ec_transfer_params": _OBJECT,
    **_WARNINGS,
}
_ERROR = {"message": _TEXT, "type": _TEXT, "param": _any(_TEXT, _NULL)}


def _completion(kind: str, field: str, answer: Json) -> Json:
    choice = _object(
        f"index finish_reason {field}",
        index=_INTEGER,
        finish_reason=_word("stop", "length", "tool_calls"),
        stop_reason=_any(_TEXT, _NULL),
        logprobs=_any(_OBJECT, _NULL),
        token_ids=_list(_INTEGER),
        **{field: answer},
    )
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _INTEGER)
    return _object(
        "id object created model choices usage",
        object=_word(kind),
        created=_INTEGER,
        choices=_list(choice),
        usage=_object(" ".join([*counts, *_DETAILS]), **counts, **_DETAILS),
        prompt_token_ids=_list(_INTEGER),
        **_ENVELOPE,
    )


_USAGE = _object("input_tokens output_tokens", input_tokens=_INTEGER, output_tokens=_INTEGER, **_DETAILS)

SHAPES: dict[str, Json] = {
    "ProcessorOptions": _said(
        _object(
            max_pixels=_said(_INTEGER, "A bound on the resized area."),
            fps=_NUMBER,
            num_frames=_INTEGER,
            images_kwargs=_OBJECT,
            videos_kwargs=_OBJECT,
            audio_kwargs=_OBJECT,
        ),
        "The budget. The model's own keys, such as size, are taken too.",
    ),
    "Part": _any(
        _object("type text", type=_word("text", "input_text", "output_text"), text=_TEXT),
        _object("type", type=_word("image_url", "input_image"), image_url=_URL, detail=_DETAIL, **_BESIDE),
        _object("type", type=_word("video_url"), video_url=_URL, **_BESIDE),
        _object("type", type=_word("audio_url"), audio_url=_URL, **_BESIDE),
        _object(
            "type",
            type=_word("input_audio"),
            input_audio=_any(_object(data=_TEXT, format=_TEXT), _NULL),
            **_BESIDE,
        ),
    ),
    "ChatMessage": _object(
        "role",
        role=_word("system", "developer", "user", "assistant", "tool"),
        content=_CONTENT,
        name=_TEXT,
        reasoning=_TEXT,
        tool_call_id=_TEXT,
        tool_calls=_list(
            _object("function", id=_TEXT, function=_object("name", name=_TEXT, arguments=_TEXT))
        ),
    ),
    "Function": _object("name", name=_TEXT, description=_TEXT, parameters=_OBJECT, strict=_FLAG),
    "Item": _any(
        _object("role content", role=_TEXT, content=_CONTENT),
        _object("type", type=_word("function_call"), call_id=_TEXT, name=_TEXT, arguments=_TEXT),
        _object("type", type=_word("function_call_output"), call_id=_TEXT, output=_CONTENT),
        _object("type", type=_word("reasoning"), content=_list(_OBJECT)),
    ),
    "Block": _any(
        _object("type text", type=_word("text"), text=_TEXT),
        _object(
            "type",
            type=_word("image"),
            source=_any(_object("type", type=_word("base64", "url"), data=_TEXT, url=_TEXT), _NULL),
            **_BESIDE,
        ),
        _object("type", type=_word("thinking", "redacted_thinking"), thinking=_TEXT),
        _object("type id name", type=_word("tool_use"), id=_TEXT, name=_TEXT, input=_OBJECT),
        _object("type tool_use_id", type=_word("tool_result"), tool_use_id=_TEXT, content=_BLOCKS),
    ),
    "PromptTokensDetails": _object(
        "cached_tokens multimodal_tokens encoded_tokens",
        cached_tokens=_said(_INTEGER, "Prompt tokens whose KV was reused."),
        multimodal_tokens=_said(_OBJECT | {"additionalProperties": _INTEGER}, "Embedding rows by modality."),
        encoded_tokens=_said(_any(_INTEGER, _NULL), "Rows that the encoder computed for this request."),
    ),
    "ChatCompletion": _completion("chat.completion", "message", ref("ChatMessage")),
    "Completion": _completion("text_completion", "text", _TEXT),
    "Response": _object(
        "id object status output usage",
        object=_word("response"),
        status=_word("completed", "incomplete"),
        output=_list(ref("Item")),
        usage=_USAGE,
        **_ENVELOPE,
    ),
    "Deleted": _object("id deleted", id=_TEXT, deleted=_FLAG),
    "Message": _object(
        "id type role content stop_reason usage",
        type=_word("message"),
        role=_word("assistant"),
        content=_list(ref("Block")),
        stop_reason=_TEXT,
        usage=_USAGE,
        **_ENVELOPE,
    ),
    "InputTokens": _object("input_tokens", input_tokens=_INTEGER, **_WARNINGS),
    "Transcription": _object(
        "text usage",
        text=_TEXT,
        language=_TEXT,
        duration=_NUMBER,
        segments=_list(_object("start end text", start=_NUMBER, end=_NUMBER, text=_TEXT)),
        usage=_object("seconds", seconds=_INTEGER, **_DETAILS),
        **_WARNINGS,
    ),
    "Answer": _any(*map(ref, ("ChatCompletion", "Completion", "Response", "Transcription"))),
    "Count": _object(
        "count max_model_len tokens",
        count=_said(_INTEGER, "The prompt_tokens that the same request would have."),
        max_model_len=_INTEGER,
        tokens=_list(_INTEGER),
        token_strs=_any(_list(_TEXT), _NULL),
        **_WARNINGS,
    ),
    "Text": _object("prompt", prompt=_TEXT, **_WARNINGS),
    "Models": _object("data", data=_list(_object("id max_model_len", id=_TEXT, max_model_len=_INTEGER))),
    "Health": _object(
        "engines",
        engines=_list(_object("pid", pid=_INTEGER)),
        restarting=_list(_TEXT),
        workers=_list(_object("backend serving", backend=_TEXT, serving=_FLAG)),
    ),
    "Metrics": _TEXT,
    "Error": _object("error", error=_object("message type param code", code=_INTEGER, **_ERROR)),
    "AnthropicError": _object("type error", type=_word("error"), error=_object("message type", **_ERROR)),
}

# The other types of content that a reply may have.
_EVENTS = ("text/event-stream",)
STREAMED: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("ChatCompletion", "Completion", "Response", "Message"), _EVENTS),
    **dict.fromkeys(("Transcription", "Answer"), (*_EVENTS, "text/plain", "text/vtt")),
}

# The shapes of a body's fields, by the start of the path. A later line wins.
FIELDS: dict[str, dict[str, Json]] = {
    "/": {
        "messages": _list(ref("ChatMessage")),
        "input": _any(_TEXT, _list(ref("Item"))),
        "tools": _list(_object("function", type=_word("function"), function=ref("Function"))),
        "mm_processor_kwargs": ref("ProcessorOptions"),
        "media_io_kwargs": _OBJECT,
        "kv_transfer_params": _OBJECT,
        "ec_transfer_params": _OBJECT,
    },
    "/v1/chat/completions/batch": {"messages": _list(_list(ref("ChatMessage")))},
    "/v1/responses": {"tools": _list(ref("Function"))},
    "/invocations": {"tools": _list(_OBJECT)},
    "/v1/messages": {
        "messages": _list(
            _object("role content", role=_word("user", "assistant", "system"), content=_BLOCKS)
        ),
        "tools": _list(_object("name input_schema", name=_TEXT, description=_TEXT, input_schema=_OBJECT)),
    },
}
