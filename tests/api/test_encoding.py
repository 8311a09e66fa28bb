"""Small random encoders against sentence-transformers and transformers' pipeline."""

import json
import pickle
import shutil
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from berts import CONTEXT, FAMILIES, PROSE, TEXTS, edit_json, save_encoder
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from support import relative_error
from transformers import pipeline

import tilewright as tw
from tilewright.backends.cpu.executable import Executable

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
PROMPTS = {"query": "Find this: ", "passage": "P "}


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def assert_same_predictions(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual == expected | {"score": pytest.approx(expected["score"], abs=1e-4)}
    else:
        for pair in zip(actual, expected, strict=True):
            assert_same_predictions(*pair)


def assert_embeds_alike(folder, **options):
    expected = SentenceTransformer(str(folder)).encode(TEXTS, **options)
    assert_close(tw.load(folder).embed(TEXTS, **options), expected)


def assert_ranks_alike(folder, query="Where is the ferry?"):
    expected = CrossEncoder(str(folder)).predict([(query, document) for document in TEXTS])
    assert_close(tw.load(folder).rerank(query, TEXTS), expected)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def model(plain):
    return tw.load(plain)


def save_modules(plain, folder, *modules, **settings):
    SentenceTransformer(modules=[Transformer(str(plain)), *modules], **settings).save(
        str(folder), create_model_card=False
    )
    return folder


def save_older_layout(plain, folder, *kinds, **pooling):
    shutil.copytree(plain, folder, dirs_exist_ok=True)
    modules = [
        {
            "name": str(n),
            "path": f"{n}_{kind}" if n else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for n, kind in enumerate(["Transformer", *kinds])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=72, **pooling)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds(family, tmp_path):
    assert_embeds_alike(save_encoder(tmp_path, family))
    exact, quick = (tw.load(tmp_path, precision).embed(TEXTS) for precision in (None, "int8"))
    assert 0 < relative_error(quick, exact) < 0.02


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_ranks_and_classifies(family, tmp_path):
    assert_ranks_alike(save_encoder(tmp_path, family, labels=1))
    expected = pipeline("text-classification", str(tmp_path))(TEXTS, truncation=True)
    assert_same_predictions(tw.load(tmp_path).classify(TEXTS), expected)


def test_a_head_in_int8(tmp_path):
    save_encoder(tmp_path, labels=1)
    exact, quick = (tw.load(tmp_path, each).rerank("Where?", TEXTS) for each in (None, "int8"))
    assert 0 < relative_error(quick, exact) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_on_a_gpu(gpu, family, tmp_path):
    texts, plain, ranker = TEXTS[:4], tmp_path / "plain", tmp_path / "ranker"
    expected = SentenceTransformer(str(save_encoder(plain, family))).encode(texts)
    assert_close(tw.load(plain).embed(texts), expected)
    scores = CrossEncoder(str(save_encoder(ranker, family, labels=1))).predict(
        [("Where?", texts[0])]
    )
    assert relative_error(tw.load(ranker, "float16").rerank("Where?", texts[:1]), scores) < 2e-3


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("modes", [["cls"], list(Pooling.POOLING_MODES[::-1])], ids=len)
def test_pooling_modes_and_prompts(modes, include_prompt, plain, tmp_path):
    pooling = Pooling(72, modes, include_prompt)
    save_modules(plain, tmp_path, pooling, prompts=PROMPTS, default_prompt_name="passage")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "So: "}, {"prompt": ""}):
        assert_embeds_alike(tmp_path, **options)


def test_dense_and_normalize_modules(plain, tmp_path):
    torch.manual_seed(0)
    modules = [
        Dense(72, 50),
        Normalize(),
        Dense(50, 50, bias=False, activation_function=None, use_residual=True),
        Dense(50, 33, activation_function=torch.nn.GELU(), use_residual=True),
    ]
    save_modules(plain, tmp_path, Pooling(72), *modules, truncate_dim=20)
    assert_embeds_alike(tmp_path)
    assert_embeds_alike(tmp_path, truncate_dim=7, normalize_embeddings=True)
    assert_embeds_alike(tmp_path, truncate_dim=99)
    model = tw.load(tmp_path)
    assert np.array_equal(model.embed(TEXTS), [model.embed(text) for text in TEXTS])


def test_the_older_layout(tmp_path):
    cased = save_encoder(tmp_path / "cased", "roberta")
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_max_tokens": True}
    folder = save_older_layout(cased, tmp_path / "older", "Pooling", "Normalize", **flags)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=30, do_lower_case=True)
    assert_embeds_alike(folder)
    assert_embeds_alike(folder, prompt_name="document")

    reference = SentenceTransformer(str(folder))
    for reference.max_seq_length in (8, CONTEXT):
        model = tw.load(folder, max_context=reference.max_seq_length)
        assert_close(model.embed(TEXTS), reference.encode(TEXTS))


@pytest.mark.parametrize(
    ("kinds", "file", "settings", "cause"),
    [
        (["Pooling", "LayerNorm"], "", {}, "LayerNorm in 2_LayerNorm after pooling"),
        (["LSTM", "Pooling"], "", {}, "LSTM in 1_LSTM before pooling"),
        ([], "", {}, "has no Pooling"),
        (["Pooling"], "1_Pooling/config.json", {"pooling_mode": "median"}, '1_Pooling.*"median"'),
        (["Pooling"], "sentence_bert_config.json", {"max_seq_length": "9"}, "max_seq_length"),
        (["Pooling"], "sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        (["Pooling"], "config_sentence_transformers.json", {"default_prompt_name": "x"}, '"x"'),
        (["Pooling"], "config_sentence_transformers.json", {"prompts": ["x"]}, "prompts"),
        (["Pooling", "Dense"], "2_Dense/config.json", {"out_features": 3}, "only safetensors"),
        (
            ["Pooling", "Dense"],
            "2_Dense/config.json",
            {"out_features": 3, "activation_function": "mine.Tanh"},
            "mine.Tanh",
        ),
    ],
)
def test_other_settings_are_refused_before_the_weights(
    kinds, file, settings, cause, plain, tmp_path
):
    save_older_layout(plain, tmp_path, *kinds)
    (tmp_path / "model.safetensors").unlink()
    if file:
        edit_json(tmp_path / file, **settings)
    with pytest.raises(tw.ModelError, match=cause):
        tw.load(tmp_path)


def test_missing_pooling_settings_are_not_guessed(plain, tmp_path):
    shutil.rmtree(save_older_layout(plain, tmp_path, "Pooling") / "1_Pooling")
    with pytest.raises(tw.ModelError, match=r"cannot read .*1_Pooling/config.json"):
        tw.load(tmp_path)


def test_each_place_that_names_the_ranking_activation(tmp_path):
    folder = save_encoder(tmp_path / "older", labels=1)
    identity, tanh = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
    edit_json(folder / "config.json", sbert_ce_default_activation_function=identity)
    assert_ranks_alike(folder)
    edit_json(folder / "config.json", sentence_transformers={"activation_fn": tanh})
    assert_ranks_alike(folder)
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 50}
    newer = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **settings)
    newer.save(str(tmp_path / "newer"), create_model_card=False)
    assert_ranks_alike(tmp_path / "newer")


@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_longest_first(side, tmp_path):
    save_encoder(tmp_path, labels=1)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=14, truncation_side=side)
    # The last two are too long to be read at the first try.
    texts = [(" " * 6).join(("abcdefg" * 50)[:count]) for count in (0, 4, 5, 6, 7, 12, 170, 190)]
    ours, theirs = tw.load(tmp_path), CrossEncoder(str(tmp_path))
    for query in texts:
        assert_close(ours.rerank(query, texts), theirs.predict([(query, text) for text in texts]))


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_labels_and_scores_have_the_pipelines_shapes(problem, tmp_path):
    names = dict(enumerate(["sport", "law", "travel"]))
    save_encoder(tmp_path, labels=3, id2label=names, problem_type=problem)
    ours, theirs = tw.load(tmp_path).classify, pipeline("text-classification", str(tmp_path))
    pairs = [{"text": PROSE[0], "text_pair": second} for second in (PROSE[3], "")]
    for texts in (PROSE[0], PROSE[:1], PROSE, pairs):
        for options in ({}, {"top_k": 1}, {"top_k": 2}, {"top_k": None}, {"top_k": 9}):
            assert_same_predictions(ours(texts, **options), theirs(texts, **options))
    raw = {"function_to_apply": "none"}
    assert_same_predictions(ours(PROSE, **raw), theirs(PROSE, **raw))
    rows = [tuple(pair.values()) for pair in pairs]
    assert ours(rows) == ours(np.array(rows)) == ours(pairs)
    assert (ours(pairs[0]), ours([])) == (ours(pairs[:1]), [])
    with pytest.raises(tw.InputError, match="text 1: it must be a str, not tuple"):
        ours(["a", ("a", "b", "c")])
    with pytest.raises(tw.InputError, match="top_k is 0"):
        ours("a", top_k=0)


def test_a_model_names_what_it_can_do(model, tmp_path):
    with pytest.raises(tw.InputError, match=r"not support classify; it supports embed$"):
        model.classify("a")
    with pytest.raises(tw.InputError, match=r"not support generate; it supports embed$"):
        model.generate("a")
    with pytest.raises(tw.InputError, match=r"not support rerank; it supports classify$"):
        tw.load(save_encoder(tmp_path, labels=3)).rerank("a", ["b"])


def test_each_call_reports_its_own_truncation(model):
    fits, over = "a " * (CONTEXT - 2), "a " * (CONTEXT - 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for texts in ([fits], [over, fits, over], [over, fits, over], [fits] * 70 + [over], over):
            model.embed(texts)
    assert [w.message.indices for w in caught] == [[0, 2], [0, 2], [70], [0]]
    assert {(w.category, w.filename) for w in caught} == {(tw.TruncationWarning, __file__)}
    assert pickle.loads(pickle.dumps(caught[0].message)).indices == [0, 2]
    with pytest.raises(tw.InputError, match=r"^text 1: it has 161 tokens, but the limit is 160$"):
        model.embed([fits, over], truncate=False)


def test_only_the_start_of_a_huge_text_is_read(model):
    words = "one two " * 12_500_000
    assert np.array_equal(model.embed(words), model.embed(words[:999]))
    with pytest.raises(tw.InputError, match=r"text 0: it has over \d{4} tokens"):
        model.embed(words, truncate=False)
    assert np.array_equal(model.embed(" " * 50_000 + "a", truncate=False), model.embed("a"))
    with pytest.warns(tw.TruncationWarning):
        model.embed(" " * len(words) + "a")
    with pytest.raises(tw.InputError, match="text 0: it has over 524,288 characters"):
        model.embed("a" * len(words), truncate=False)


def test_any_ordered_collection_will_do(model):
    expected = model.embed(PROSE)
    for texts in (tuple(PROSE), iter(PROSE), np.array(PROSE), np.array(PROSE, object)):
        assert np.array_equal(model.embed(texts), expected)
    assert np.array_equal(model.embed(PROSE[1]), expected[1])
    assert (model.embed([]).shape, model.embed([]).dtype) == ((0, 72), np.float32)
    assert expected.flags.writeable and expected.flags.c_contiguous


class Table(list):
    """Like a data frame, it iterates over the names of its columns."""

    columns = ("text",)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (["a"] * 99 + [None], {}, "^text 99: it must be a str, not NoneType"),
        (["a", float("nan")], {}, "^text 1: it must be a str, not float"),
        (["a", "bc\ud800"], {}, "^text 1: it is not valid Unicode at character 2"),
        (None, {}, "must be a list of texts, not NoneType"),
        (b"a", {}, "must be a list of texts, not bytes"),
        ({"a", "b"}, {}, "must be a list of texts, not set"),
        (Table(["text"]), {}, "must be a list of texts, not Table"),
        ("a", {"prompt_name": "title"}, "no prompt named 'title'; it has 'query', 'document'"),
        ("a", {"prompt_name": "query", "prompt": "b"}, "not both"),
        ("a", {"prompt": 1}, "the prompt must be a str"),
        ("a", {"truncate_dim": -1}, "truncate_dim is -1"),
    ],
)
def test_bad_input_is_named(model, texts, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        model.embed(texts, **options)


def test_a_tokenizer_that_does_not_fit_is_named(plain, tmp_path):
    with pytest.raises(tw.InputError, match="max_context is 2, but special tokens alone take 2"):
        tw.load(plain, max_context=2)
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(tw.InputError, match=r"has no tokenizer\.json, which embed needs"):
        tw.load(tmp_path).embed("a")
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *map(str, range(300))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    with pytest.raises(tw.InputError, match="text 1: it has token 270, which the model lacks"):
        tw.load(tmp_path).embed(["264", "265"])


def test_new_lengths_and_batch_sizes_compile_nothing_and_keep_little(tmp_path, monkeypatch):
    model = tw.load(save_encoder(tmp_path, max_position_embeddings=512), max_context=512)
    model.embed("a")
    monkeypatch.setattr(Executable, "__init__", lambda *_: pytest.fail("compiled again"))
    tracemalloc.start()
    try:
        for length in range(511):
            texts = ["a " * length, *["b"] * (length % 32)]
            assert np.isfinite(model.embed(texts, truncate=False)).all()
        kept = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        result = model.embed("a b c d e f" for _ in range(5000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept < 4 << 20
    assert peak - kept < 1.5 * result.nbytes + (2 << 20)  # all the tokens' states would be 11 MiB
