"""Chat templates that write tool calls in each of the usual ways, and tools to call."""

import json

import tokenizers
from fake_model import smol_tokenizer

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"type": "function", "function": {"name": "weather_now", "description": "Looks outside."}},
]

_TAGGED = (
    '<tool_call>\n{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}\n'
    "</tool_call>{{ '' if loop.last else '\n' }}"
)
CALLS = {
    "tags as text": _TAGGED,
    "tags as tokens": _TAGGED,
    "special tokens": "[CALL]{{ call.name }}[ARGS]{{ call.arguments | tojson }}",
    "bare": (
        "{{ raise_exception('one at a time') if not loop.first }}"
        '{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}'
    ),
}


def template(style):
    return (
        "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% for call in message.tool_calls | default([]) | map(attribute='function') %}"
        + CALLS[style]
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
    )


def save(folder, style):
    """SmolLM2's tokenizer, with the template of a style and the tokens that it needs."""
    tokenizer = tokenizers.Tokenizer.from_str(smol_tokenizer().to_str())
    if style == "tags as tokens":
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>"])
    if style == "special tokens":
        tokenizer.add_special_tokens(["[CALL]", "[ARGS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template(style))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    return tokenizer
