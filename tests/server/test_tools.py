"""A real model under a template with tools, through the official client."""

import json

import jsonschema
import openai
import pytest
import toolboxes
from llamas import SMOL_135M
from servers import serving
from toolboxes import TOOLS, WEATHER

from tilewright.models.checkpoint import Checkpoint

ASK = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Rain in Oslo?"}]


def test_a_call_and_its_result_make_the_round_trip(tmp_path):
    checkpoint = Checkpoint(SMOL_135M)
    checkpoint.weights()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(checkpoint.folder / name)
    toolboxes.save(tmp_path, "tags as text")

    with serving(tmp_path, "--name", "caller") as server:
        chat = server.client.chat.completions
        options = {"model": "caller", "tools": TOOLS[:1], "temperature": 0}
        (choice,) = chat.create(messages=ASK, tool_choice=TOOLS[0], **options).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), WEATHER)

        forced = {"tool_choice": "required", "parallel_tool_calls": False}
        with chat.stream(messages=ASK, **forced, **options) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.parsed_arguments == json.loads(call.function.arguments)

        result = {"role": "tool", "tool_call_id": call.id, "content": "Snow."}
        history = [*ASK, choice.message.model_dump(), result]
        extra = {"chat_template_kwargs": {"opening": "It will"}}
        reply = chat.create(messages=history, max_tokens=4, extra_body=extra, **options)
        assert reply.choices[0].message.content.startswith(" ")
        first = chat.create(messages=ASK, tool_choice=TOOLS[0], **options).usage
        assert reply.usage.prompt_tokens > first.total_tokens > first.prompt_tokens
        assert reply.usage.prompt_tokens_details.cached_tokens >= first.prompt_tokens

        history[2]["tool_calls"][0]["function"]["arguments"] = "{"
        with pytest.raises(openai.BadRequestError, match=r"tool_calls\[0\] are not JSON"):
            chat.create(messages=history, **options)
