import json

import pytest
import transformers
from fake_model import answering, reciting, sentencepiece_folder, smol_folder, smol_model

from tilewright.api.chat import read_chat_template
from tilewright.api.conversation import Conversation
from tilewright.api.sentence_files import settings_files
from tilewright.errors import InputError, ModelError

MESSAGES = [
    {"role": "system", "content": "a <b> é"},
    {"role": "user", "content": " b a "},
    {"role": "assistant", "content": "{{ a }}"},
    {"role": "user", "content": "🦙"},
]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt and tools is none %}{{ strftime_now('%%') }}{% endif %}
"""


def transformers_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


def write_checkpoint(folder, template, place="chat_template.jinja"):
    tokenizer = sentencepiece_folder(folder)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<s>", "special": True},
    }
    if place == "chat_template.jinja":
        (folder / place).write_text(template)
    elif place == "chat_template.json":
        (folder / place).write_text(json.dumps({"chat_template": template}))
    elif place == "config":
        config["chat_template"] = template
    else:
        named = {"tool_use": "wrong", "default": template}
        config["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    return tokenizer


def test_a_real_template_gives_the_ids_of_transformers():
    model, forward = smol_model()
    model.chat(MESSAGES, max_new_tokens=1)
    assert forward.batches[0].tokens.tolist() == transformers_ids(smol_folder())


@pytest.mark.parametrize("trims", [False, True])
def test_a_final_message_is_continued_as_in_transformers(tmp_path, trims):
    folder = tmp_path if trims else smol_folder()
    if trims:
        write_checkpoint(folder, TEMPLATE)
    messages = [*MESSAGES, {"role": "assistant", "content": "a b "}]
    model, forward = smol_model(folder=folder)
    model.chat(messages, max_new_tokens=1, continue_final_message=True)
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, continue_final_message=True, return_dict=False
    )
    assert forward.batches[0].tokens.tolist() == expected


@pytest.mark.parametrize("place", ["chat_template.jinja", "chat_template.json", "config", "named"])
def test_there_is_one_bos_when_template_and_tokenizer_both_add_it(tmp_path, place):
    write_checkpoint(tmp_path, TEMPLATE, place)
    ids = smol_model(folder=tmp_path)[0].chat_prompt(MESSAGES)
    write_checkpoint(tmp_path, TEMPLATE)  # transformers' tokenizers do not read the .json file
    assert ids == transformers_ids(tmp_path)
    assert ids.count(1) == 1


def test_an_answer_has_no_leading_space_but_a_continuation_has(tmp_path):
    word = write_checkpoint(tmp_path, "{{ messages[0].content }}").token_to_id("▁b")
    model, _ = smol_model(reciting([word], 300, len), tmp_path, vocabulary=300)
    assert model.chat([{"role": "user", "content": "a"}], max_new_tokens=2).text == "b b"
    assert model.generate("a", max_new_tokens=2).text == " b b"


@pytest.mark.parametrize(
    ("template", "error", "message"),
    [
        ("{{ raise_exception('no system\nrole') }}", InputError, "messages: no system role"),
        ("{% if %}", ModelError, "template failed"),
        ("{{ messages.__class__.__name__ }}", ModelError, "unsafe"),
        ("{{ messages[0].clear() }}", ModelError, "unsafe"),
        ("", InputError, "has no chat template"),
    ],
)
def test_templates_are_sandboxed_and_fail_in_one_line(tmp_path, template, error, message):
    write_checkpoint(tmp_path, template)
    with pytest.raises(error, match=message):
        smol_model(folder=tmp_path)[0].chat(MESSAGES)


def test_malformed_messages_are_refused():
    model, _ = smol_model()
    for messages in ("hi", [], MESSAGES[0], ["hi"], [{"role": "user"}], [{"content": "hi"}]):
        with pytest.raises(InputError, match="must be a"):
            model.chat(messages)


def test_chat_streams():
    model, _ = smol_model(answering("One two"))
    assert list(model.chat(MESSAGES, stream=True)) == ["One", " two"]


def test_a_conversation_drops_its_oldest_turns_and_keeps_the_system_message():
    model, _ = smol_model(max_context=64)
    conversation = Conversation(model, "Be brief.", max_new_tokens=8)
    for number in range(5):
        conversation.record(f"q{number}", f"a{number}")
    assert conversation.make_room("far too long " * 2000) == 0
    assert conversation.make_room("last") == 3
    contents = [message["content"] for message in conversation.messages("last")]
    assert contents == ["Be brief.", "q3", "a3", "q4", "a4", "last"]


def test_a_template_for_tools_is_found_where_transformers_saves_it(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder())
    tokenizer.chat_template = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    tokenizer.save_pretrained(tmp_path)
    template, tools = read_chat_template(tmp_path), [{"function": {"name": "weather"}}]
    assert (template.render(MESSAGES), template.render(MESSAGES, tools)) == ("plain", "weather")
    assert set(tmp_path.rglob("*.jinja")) <= set(settings_files(tmp_path))  # fetched, and copied
