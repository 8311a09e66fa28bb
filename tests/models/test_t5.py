"""T5 and Flan-T5 against transformers: small random models, and the real ones."""

import numpy as np
import pytest
import torch
from llamas import divergence, edit_config
from support import relative_error
from t5s import save_t5
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.models.t5.modeling_t5 import T5Attention

import tilewright as tw
from tilewright.api import int4
from tilewright.models.relative import distance_buckets

SOURCE, TARGET = np.random.default_rng(0).integers(2, 211, size=(2, 300)).tolist()
VARIANTS = {
    "original": {},
    "gated, unscaled, deeper decoder, other buckets": {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_decoder_layers": 3,
        "relative_attention_num_buckets": 12,
        "relative_attention_max_distance": 20,
    },
}


def reference_logits(name, source, target):
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_models(device, tmp_path, variant):
    source, target = (SOURCE, TARGET) if device == "cpu" else (SOURCE[:70], TARGET[:30])
    expected = reference_logits(save_t5(tmp_path, **VARIANTS[variant]), source, target).numpy()
    assert relative_error(tw.load(tmp_path).logits(source, decoder_ids=target), expected) < 1e-4


def test_the_generation_config_names_the_start_token(tmp_path):
    folder = save_t5(tmp_path, num_layers=1)
    (folder / "generation_config.json").write_text('{"decoder_start_token_id": 7}')
    expected = reference_logits(folder, SOURCE[:9], [7]).numpy()[-1]
    (first,) = tw.load(folder).generate(SOURCE[:9], max_new_tokens=1, logprobs=0).logprobs
    assert first.logprob == pytest.approx(expected.max() - np.logaddexp.reduce(expected), abs=1e-4)


@pytest.mark.gpu
def test_float16_survives_activations_beyond_its_range_and_beams_share_pages(gpu, tmp_path):
    source, target = SOURCE[:20], TARGET[:9]
    folder = save_t5(tmp_path, mlp_gain=3e4, num_layers=1, feed_forward_proj="gated-gelu")
    model, expected = tw.load(folder, "float16"), reference_logits(folder, source, target).numpy()
    assert relative_error(model.logits(source, decoder_ids=target), expected) < 3e-3
    options = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 3}
    ours, theirs = (
        each.generate(source, **options) for each in (model, tw.load(folder, device="cpu"))
    )
    assert [s.token_ids for s in ours.sequences] == [s.token_ids for s in theirs.sequences]


@pytest.mark.parametrize(
    ("precision", "most"),
    [("float16", 0.005), ("int16", 0.005), ("int4", 0.4)],
)
def test_other_precisions_survive_activations_beyond_float16(
    tmp_path, monkeypatch, precision, most
):
    monkeypatch.setattr(int4, "SEQUENCES", 2)  # to calibrate on
    expected = reference_logits(save_t5(tmp_path, mlp_gain=1e5), SOURCE, TARGET).numpy()
    logits = tw.load(tmp_path, precision).logits(SOURCE, decoder_ids=TARGET)
    assert relative_error(logits, expected) < most


@pytest.mark.slow
def test_int8_survives_activations_beyond_float16_in_any_company(tmp_path):
    expected = reference_logits(save_t5(tmp_path, mlp_gain=1e6), SOURCE, TARGET).numpy()
    model = tw.load(tmp_path, "int8")
    assert relative_error(model.logits(SOURCE, decoder_ids=TARGET), expected) < 0.05
    sources = [SOURCE[:length] for length in (1, 70, 300, 5)]
    options = {"max_new_tokens": 6, "num_beams": 3}
    assert model.generate(sources, **options) == [model.generate(s, **options) for s in sources]


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("google-t5/t5-small", None),
        ("google/flan-t5-small", None),
        ("google/flan-t5-small", "int8"),
        ("google/flan-t5-small", "float16"),
    ],
)
def test_real_checkpoints(name, precision):
    tokenizer = AutoTokenizer.from_pretrained(name)
    source = tokenizer(
        "translate English to German: My sister lives near the old bridge."
    ).input_ids
    target = [0, *tokenizer("Meine Schwester wohnt in der Nähe der alten Brücke.").input_ids]
    expected = reference_logits(name, source, target).numpy()
    logits = tw.load(name, precision).logits(source, decoder_ids=target)
    if precision:
        assert divergence(expected, logits) < 0.003
    else:
        assert relative_error(logits, expected) < 1e-4


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize(("count", "reach"), [(32, 128), (64, 256), (12, 20), (128, 1024), (9, 27)])
def test_buckets_equal_transformers_even_on_their_edges(count, reach, both_ways):
    distances = torch.arange(-reach - 9, reach + 10)
    expected = T5Attention._relative_position_bucket(distances, both_ways, count, reach)
    assert (
        np.pad(distance_buckets(count, reach, both_ways), 9, "edge").tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"architectures": ["T5EncoderModel"]}, "architectures"),
        ({"feed_forward_proj": "gated-mish"}, "feed_forward_proj"),
        ({"relative_attention_max_distance": 16}, "buckets"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(tmp_path, setting, message):
    edit_config(save_t5(tmp_path), **setting)
    with pytest.raises(tw.ModelError, match=message):
        tw.load(tmp_path)
