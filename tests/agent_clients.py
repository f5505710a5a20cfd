"""The Responses and Messages routes as the official SDKs call them, and a tool to offer."""

import anthropic
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from families import write_call
from servers import HELLO

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
FUNCTION = {"type": "function", "name": "save", "parameters": SCHEMA, "strict": False}
TOOL = {"name": "save", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
THOUGHT = "<think>Hm.</think>"
CALLS = [write_call("hermes", "save", {"text": text}) for text in ("a🦊", "b")]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
ROUND_TRIP = (
    "<|im_start|>assistant\n<think>\nHm.\n</think>\nOn it.[save text=a🦊][save text=b]<|im_end|>"
    "<|im_start|>tool\nsaved 0<|im_end|><|im_start|>tool\nsaved 1<|im_end|>"
)
WITH_DELTAS = "message", "reasoning", "function_call", "custom_tool_call"
both_ways = pytest.mark.parametrize("stream", [False, True])


def respond(server, stream=False, **fields):
    """Every event and every response has to fit the SDK's own types."""
    fields = {"model": "any", "input": "Hello"} | fields
    if not stream:
        return Response.model_validate(server.openai.responses.create(**fields).to_dict())
    events = [e.to_dict() for e in server.openai.responses.create(stream=True, **fields)]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in (item for item in output if item["type"] in WITH_DELTAS):
        text = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert text == (item.get("arguments") or item.get("input") or item["content"][0]["text"])
    return Response.model_validate(events[-1]["response"])


def claude(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, timeout=120)


def ask(server, stream=False, **fields):
    fields = {"model": "any", "messages": HELLO, "max_tokens": 32000} | fields
    if not stream:
        return anthropic.types.Message.model_validate(
            claude(server).messages.create(**fields).to_dict()
        )
    with claude(server).beta.messages.stream(**fields) as events:  # with ?beta=true
        return events.get_final_message()
