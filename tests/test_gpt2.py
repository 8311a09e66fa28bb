"""The real GPT-2, by name."""

import textwrap
from pydoc_data.topics import topics

import pytest
from llamas import divergence, reference, reference_greedy, reference_logits
from support import relative_error
from torch import tensor
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import tilewright as tw

GPT2 = "openai-community/gpt2"


@pytest.mark.filterwarnings("error:.*tensors unused")
@pytest.mark.slow
def test_lossless_matches_transformers_and_int8_is_close():
    tokenizer, expected = AutoTokenizer.from_pretrained(GPT2), reference(GPT2)
    lossless, prompt = tw.load(GPT2), "The café's owner,  who"
    tokens = reference_greedy(expected, tokenizer(prompt).input_ids, 16)
    result = lossless.generate(prompt, max_new_tokens=16)
    assert (list(result.token_ids), result.text) == (tokens, tokenizer.decode(tokens))

    text = tokenizer(" ".join(topics["objects"].split())).input_ids[:512]
    exact = reference_logits(expected, text)
    assert relative_error(lossless.logits(text), exact) < 1e-4
    int8 = tw.load(GPT2, "int8")
    rounded = int8.logits(text)
    assert divergence(exact, rounded) < 0.003
    losses = [cross_entropy(tensor(each[:-1]), tensor(text[1:])) for each in (rounded, exact)]
    assert (losses[0] - losses[1]).exp() < 1.01  # the ratio of perplexities
    indented = tokenizer(textwrap.indent(topics["types"][:2000], " " * 6)).input_ids[:384]
    assert divergence(lossless.logits(indented), int8.logits(indented)) < 0.003

    # The table of positions ends at 1,024.
    assert int8.generate((text * 2)[:1020], max_new_tokens=10).finish_reason == "length"
    with pytest.raises(tw.InputError, match="1024"):
        int8.generate([*text, *text, 0])
