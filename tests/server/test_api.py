"""Real checkpoints in a real process, through the official clients, against transformers."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pydantic
import pytest
import torch
from fuzzing import fuzz
from llamas import SMOL_135M, reference, reference_greedy, reference_logits
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatCreateParams
from sentence_transformers import CrossEncoder, SentenceTransformer
from servers import serving
from transformers import AutoTokenizer

from tilewright.server import bodies

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
ASK = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = ["Paris is the capital of France.", "Der Zug fällt aus.", "", "def f(x): return x + 1"]


@pytest.fixture(scope="module")
def server():
    with serving(SMOL_135M, MINI_LM, RANKER, GPT2, "--max-context", 2048) as server:
        yield server
        assert server.metric("kv_pages_in_use") == server.metric("requests") == 0
        assert "France" not in server.log() and "Traceback" not in server.log()


@pytest.fixture(scope="module")
def smol():
    return reference(SMOL_135M)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL_135M)


def chat(server, messages=ASK, **options):
    return server.client.chat.completions.create(model=SMOL_135M, messages=messages, **options)


def complete(server, prompt, model=SMOL_135M, **options):
    return server.lax_client.completions.create(model=model, prompt=prompt, **options)


def test_chat_is_that_of_transformers(server, smol, tokenizer):
    ids = tokenizer.apply_chat_template(ASK, add_generation_prompt=True)["input_ids"]
    new = reference_greedy(smol, ids, 20)
    reply = chat(server, temperature=0, max_completion_tokens=20, logprobs=True, top_logprobs=3)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (tokenizer.decode(new[:-1]), "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), len(new))
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    expected = torch.tensor(reference_logits(smol, ids + new[:-2])[len(ids) - 1 :]).log_softmax(-1)
    actual = [[each.logprob for each in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(actual, expected.topk(3).values, atol=2e-4)

    parts = [{"role": "user", "content": [{"type": "text", "text": ASK[0]["content"]}]}]
    again = chat(server, parts, temperature=0, n=2, user="a", store=False, modalities=["text"])
    assert [each.message.content for each in again.choices] == [choice.message.content] * 2
    assert again.usage.prompt_tokens_details.cached_tokens == len(ids) - 1


def test_a_streamed_chat_adds_up_to_the_whole(server):
    options = {"n": 3, "seed": 5, "max_tokens": 25, "stop": [" is the", "zzz"], "logprobs": True}
    whole = chat(server, temperature=1.3, **options)
    assert len({choice.message.content for choice in whole.choices}) > 1
    usage = {"include_usage": True}
    *chunks, last = chat(server, temperature=1.3, stream=True, stream_options=usage, **options)
    assert not last.choices and last.usage.total_tokens == whole.usage.total_tokens
    assert {chunk.usage for chunk in chunks} == {None}
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [
            choice.finish_reason
        ]
        entries = [entry for each in own if each.logprobs for entry in each.logprobs.content]
        assert entries == choice.logprobs.content and " is the" not in choice.message.content


def test_a_bias_and_ignore_eos(server, tokenizer):
    bias = {str(tokenizer.encode(" cat")[0]): 100}
    assert chat(server, logit_bias=bias, max_tokens=3).choices[0].message.content == " cat" * 3
    reply = chat(server, temperature=0, max_tokens=30, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (30, "length")


def test_a_final_message_is_continued(server):
    begun = [*ASK, {"role": "assistant", "content": "The capital of France is"}]
    reply = chat(server, begun, temperature=0, extra_body={"continue_final_message": True})
    assert reply.choices[0].message.content.startswith(" Paris")


def test_the_client_parses_structured_output(server):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)
        is_large: bool

    parse = server.client.chat.completions.parse
    reply = parse(model=SMOL_135M, messages=ASK, response_format=Capital, temperature=0)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_batched_prompts_of_text_or_ids(server, smol, tokenizer):
    prompts = ["Once upon a time", "def add(a, b):"]
    ids = tokenizer(prompts)["input_ids"]
    expected = [tokenizer.decode(reference_greedy(smol, each, 16)) for each in ids]
    create = server.client.completions.create
    for form in (prompts, ids):
        reply = create(model=SMOL_135M, prompt=form, temperature=0, n=2)
        assert [(c.index, c.text) for c in reply.choices] == list(enumerate(np.repeat(expected, 2)))
        assert reply.usage.prompt_tokens == sum(map(len, ids))
    streamed = ["", ""]
    for chunk in complete(server, ids, temperature=0, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompt + text for prompt, text in zip(prompts, expected, strict=True)]
    assert complete(server, ids[0], temperature=0).choices[0].text == expected[0]


def test_echo_scores_a_cached_prompt_in_full(server, smol, tokenizer):
    prompt = "<|im_start|>Café: " + "the quick brown fox jumps over a lazy dog, " * 10
    ids = tokenizer.encode(prompt)
    expected = torch.tensor(reference_logits(smol, ids[:-1])).log_softmax(-1)
    options = {"echo": True, "logprobs": 1, "temperature": 0}
    first, second = (complete(server, prompt, max_tokens=2, **options).choices[0] for _ in "12")
    table = first.logprobs
    assert first == second and len(ids) > 100 and table.token_logprobs[0] is None
    actual = table.token_logprobs[1:-2]
    np.testing.assert_allclose(actual, expected[range(len(actual)), ids[1:]], atol=2e-4)
    for token, start in zip(table.tokens, table.text_offset, strict=True):
        assert first.text.startswith(token, start)
    only = complete(server, ids, max_tokens=0, **options)
    assert (only.choices[0].text, only.usage.completion_tokens) == (prompt, 0)
    assert only.choices[0].logprobs.token_logprobs == table.token_logprobs[:-2]
    chunks = complete(server, prompt, max_tokens=2, stream=True, **options)
    assert [t for chunk in chunks for t in chunk.choices[0].logprobs.tokens] == table.tokens


@pytest.mark.parametrize("length", [1024, 1025])
def test_a_prompt_that_fills_the_context_is_refused(server, length):
    with pytest.raises(openai.BadRequestError, match="holds 1024") as caught:
        complete(server, [5] * length, GPT2)
    assert caught.value.code == "context_length_exceeded"


def test_an_answer_ends_with_the_context(server):
    reply = complete(server, [5] * 1020, GPT2, max_tokens=10, temperature=0)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")


def test_tokens_depend_on_neither_company_nor_preemption_nor_the_cache():
    draw = random.Random(0)
    shared = draw.choices(range(1000, 9000), k=30)
    endless = {"ignore_eos": True, "prompt_lookup_num_tokens": 0}
    requests = [
        {"prompt": shared[: 10 * (n % 4)] + draw.choices(range(1000, 9000), k=30), "seed": n}
        | {"temperature": n % 2, "max_tokens": 80, "extra_body": endless}
        for n in range(6)
    ]
    with serving(SMOL_135M, "--precision", "int8", "--kv-memory", "11MiB") as small:
        assert small.metric("kv_pages") == 7  # four requests get in, and then need two each

        def ask(request):
            return complete(small, logprobs=0, **request).choices[0]

        alone = list(map(ask, requests))
        reply = complete(small, logprobs=0, **requests[-1])
        assert reply.choices[0] == alone[-1]
        assert reply.usage.prompt_tokens_details.cached_tokens == 39
        with ThreadPoolExecutor(6) as threads:
            assert list(threads.map(ask, requests)) == alone
        assert small.metric("preemptions_total") > 0 == small.metric("kv_pages_in_use")


def test_embeddings_in_every_encoding_and_any_company(server):
    def embed(texts, **options):
        reply = server.lax_client.embeddings.create(model=MINI_LM, input=texts, **options)
        return [each.embedding for each in reply.data]

    peer = SentenceTransformer(MINI_LM, device="cpu")
    vectors = np.float32(embed(TEXTS))
    np.testing.assert_allclose(vectors, peer.encode(TEXTS), atol=1e-5)
    reply = server.client.embeddings.create(model=MINI_LM, input=TEXTS, encoding_format="float")
    assert np.array_equal([each.embedding for each in reply.data], vectors)
    coded = embed(TEXTS, encoding_format="base64")
    assert np.array_equal([np.frombuffer(base64.b64decode(each), "<f4") for each in coded], vectors)
    ids = peer.tokenizer(TEXTS)["input_ids"]
    assert np.array_equal(embed(ids), vectors) and reply.usage.total_tokens == sum(map(len, ids))
    short = peer.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(embed(TEXTS, dimensions=32), short, atol=1e-5)

    def attempt(texts):
        try:
            return np.array_equal(embed(texts), [vectors[TEXTS.index(text)] for text in texts])
        except openai.BadRequestError as error:
            return error.body["message"]

    calls = [TEXTS * 60, [TEXTS[0], "long " * 300], *([text] for text in TEXTS * 5)]
    with ThreadPoolExecutor(16) as threads:
        first, bad, *rest = threads.map(attempt, calls)
    assert (first, *rest) == (True,) * 21
    assert bad == "input[1]: it has 302 tokens, but the limit is 256"
    cut = embed("long " * 300, extra_body={"truncate": True})
    np.testing.assert_allclose(cut[0], peer.encode("long " * 300), atol=1e-5)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_clients_rerank(server, kind):
    query, documents = "capital of France", ["Berlin is big.", TEXTS[0], "rain " * 600, "France"]
    peer = CrossEncoder(RANKER, device="cpu", activation_fn=torch.nn.Sigmoid())
    expected = peer.predict([(query, document) for document in documents])
    with kind(api_key="none", base_url=server.url) as client:
        reply = client.rerank(model=RANKER, query=query, documents=documents, top_n=3)
    assert [each.index for each in reply.results] == list(np.argsort(-expected)[:3])
    scores = [each.relevance_score for each in reply.results]
    np.testing.assert_allclose(scores, np.sort(expected)[:0:-1], rtol=1e-3)
    assert reply.meta.warnings == ["cut 1 of 4 texts to 512 tokens (index 2)"]
    body = {"query": query, "documents": [{"text": "Paris", "id": 7}], "return_documents": True}
    assert server.ask("/v1/rerank", body)[1]["results"][0]["document"] == body["documents"][0]


def test_models_are_listed_and_routed(server):
    assert [model.id for model in server.client.models.list()] == [SMOL_135M, MINI_LM, RANKER, GPT2]
    assert server.client.models.retrieve(MINI_LM).max_model_len == 256
    with pytest.raises(openai.NotFoundError, match="there is HuggingFaceTB") as caught:
        complete(server, "a", "gpt-4")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError, match="answers only at /v1/embeddings"):
        complete(server, "a", MINI_LM)
    with pytest.raises(openai.BadRequestError, match="has no chat template"):
        server.client.chat.completions.create(model=GPT2, messages=ASK)
    assert (
        "model is required" in server.ask("/v1/completions", {"prompt": "a"})[1]["error"]["message"]
    )


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
PLAIN = {
    "chat/completions": {"messages": ASK, "max_tokens": 1},
    "completions": {"model": SMOL_135M, "prompt": "a", "max_tokens": 1},
    "embeddings": {"input": "a"},
    "rerank": {"query": "a", "documents": ["b"]},
}


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        ("chat/completions", {"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        ("chat/completions", {"max_new_tokens": 5}, "max_new_tokens is not supported"),
        ("chat/completions", {"messages": None}, "messages is required"),
        ("chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "is image_url"),
        ("chat/completions", {"messages": [{"role": "king", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"top_logprobs": 2}, "needs logprobs"),
        ("chat/completions", {"n": 129}, "n is 129"),
        ("chat/completions", {"temperature": "1"}, "temperature is '1'"),
        ("chat/completions", {"logit_bias": {"49152": 1}}, "outside the vocabulary"),
        ("chat/completions", {"response_format": {"a": "b" * 300_000}}, "limit is 256.0 KiB"),
        ("completions", {"suffix": "b"}, "suffix is not supported"),
        ("completions", {"best_of": 2}, "best_of is not supported"),
        ("completions", {"prompt": ["a"] * 9, "n": 128}, "must have 1 to 8"),
        ("completions", {"prompt": [1, "a"]}, "token ids are integers"),
        ("completions", {"prompt": [[1], [-1]]}, "prompt 1: the prompt has token id -1"),
        ("completions", {"prompt": [49152]}, "the prompt has token id 49152"),
        ("completions", {"prompt": "a " * 4_000_000}, "the context holds 2048"),
        ("completions", {"prompt": [1] * 999, "n": 128, "echo": True, "logprobs": 20}, "limit"),
        ("embeddings", {"input": ["a"] * 2049}, "must have 1 to 2,048"),
        ("embeddings", {"input": []}, "has 0 entries"),
        ("embeddings", {"input": ["a", 5]}, "input[1]: it must be a str"),
        ("embeddings", {"input": [[9906, 1917]]}, "its ids are not this model's"),
        ("embeddings", {"input": [101, 2**40, 102]}, "which the model lacks"),
        ("embeddings", {"input": [101, -1, 102]}, "not a list of token ids"),
        ("embeddings", {"input": [101, 30522, 102]}, "which the model lacks"),
        ("embeddings", {"dimensions": 385}, "has 384"),
        ("rerank", {"documents": ["a", {"title": "b"}]}, "documents[1]"),
        ("rerank", {"rank_fields": ["title"]}, "rank_fields is not supported"),
    ],
)
def test_refusals_name_their_cause(server, path, fields, message):
    status, body = server.ask(f"/v1/{path}", PLAIN[path] | fields)
    assert status == 400 and message in body["error"]["message"]
    assert list(body["error"]) == ["message", "type", "param", "code"]


def test_no_value_of_any_field_is_a_server_error(server):
    odd = [-1, 0.5, 10**30, 1e308, True, "", "\ud800", [], [[]], [None], [{}], {"type": 1}]
    kinds = bodies.Chat, bodies.Completion, bodies.Embedding, bodies.Rerank
    for (path, plain), kind in zip(PLAIN.items(), kinds, strict=True):
        for name in kind.model_fields.keys() - {"max_tokens", "max_completion_tokens"}:
            for value in odd:
                assert server.ask(f"/v1/{path}", plain | {name: value})[0] < 500, (name, value)
    for name in ("role", "content", "tool_calls", "refusal"):
        for value in odd:
            messages = [{"role": "assistant", "content": "a", name: value}]
            body = PLAIN["chat/completions"] | {"messages": messages}
            assert server.ask("/v1/chat/completions", body)[0] < 500, (name, value)
    for body in (b"", b"[]", b"{", b"[" * 100_000, b'{"input": NaN}', b"\xff"):
        assert server.ask("/v1/embeddings", body)[0] == 400
    assert server.ask("/v1/embeddings", json.dumps({"input": "a"}).encode("utf-8-sig"))[0] == 200


def test_damaged_requests_to_encoders_are_answered_or_refused(server):
    options = {"dimensions": 8, "encoding_format": "base64", "truncate": True}
    for texts in (["a", "b"], [[101, 5, 102], [101, 102]]):
        fuzz(server, "/v1/embeddings", options | {"input": texts}, 30)
    ranking = {"query": "a", "documents": ["b", {"text": "c", "id": 1}], "top_n": 1}
    fuzz(server, "/v1/rerank", ranking | {"return_documents": True, "truncate": True}, 30)


def test_every_field_of_openais_is_taken_or_knowingly_refused():
    def missing(body, params):
        known = {*body.model_fields, *body.ignored, *body.neutral}
        return getattr(params, "__args__", [params])[0].__annotations__.keys() - known

    assert missing(bodies.Completion, CompletionCreateParams) == set()
    assert missing(bodies.Embedding, EmbeddingCreateParams) == set()
    refused = {"audio", "function_call", "moderation", "reasoning_effort", "web_search_options"}
    assert missing(bodies.Chat, ChatCreateParams) == refused


@pytest.mark.slow
def test_lm_eval_scores_as_it_does_through_transformers(server, smol, tokenizer, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    cities = ["Paris", "Rome", "Oslo", "Lima", "Accra", "Apia"]
    countries = ["France", "Italy", "Norway", "Peru", "Ghana", "Samoa"]
    rows = [{"country": country, "city": n} for n, country in enumerate(countries)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)}
    task = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"doc_to_text": "The capital of {{country}} is", "doc_to_target": "city"}
    task |= {"doc_to_choice": cities}
    ending = {"until": [".", ","], "max_gen_toks": 5, "do_sample": False}

    def run(model):
        tasks = [
            task | {"task": "choose", "output_type": "multiple_choice"},
            task | {"task": "write", "output_type": "generate_until", "generation_kwargs": ending},
        ]
        return simple_evaluate(model, tasks=tasks, bootstrap_iters=0)

    url = f"{server.url}/v1/completions"
    ours = run(LocalCompletionsAPI(model=SMOL_135M, base_url=url, batch_size=6))
    theirs = run(HFLM(smol, tokenizer=tokenizer, batch_size=6))
    assert ours["results"] == theirs["results"] and ours["results"]["choose"]["acc,none"] > 0.5
    for name in ("choose", "write"):
        actual, expected = (
            [s["filtered_resps"] for s in r["samples"][name]] for r in (ours, theirs)
        )
        if name == "write":
            assert actual == expected
        else:  # each is a log-likelihood, and whether greedy decoding gives that choice
            np.testing.assert_allclose(
                np.array(actual, float), np.array(expected, float), atol=2e-4
            )
