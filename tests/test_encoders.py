"""Real encoders, end to end."""

import multiprocessing
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from berts import MINI_LM, MS_MARCO, PROSE, SST2, TEXTS
from huggingface_hub import constants
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

import tilewright as tw
from tilewright.models.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.TruncationWarning")
MPNET = "sentence-transformers/all-mpnet-base-v2"
WITH_LONG = [*TEXTS, " ".join(PROSE) * 6]


@pytest.fixture(scope="module")
def load():
    return cache(tw.load)


def folder(name):
    """The references would ask the Hub about many files that they do not need."""
    return str(Checkpoint(name).folder)


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.mark.parametrize(
    "name", [MINI_LM, MPNET, "google-bert/bert-base-uncased", "FacebookAI/roberta-base"]
)
def test_embeddings_equal_sentence_transformers(name):
    texts = WITH_LONG if name == MINI_LM else TEXTS[::3]
    actual = tw.load(name).embed(texts)
    expected = SentenceTransformer(folder(name)).encode(texts, batch_size=4)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_scores_equal_the_cross_encoders():
    query = "Why did we wait on the pier?"
    actual = tw.load(MS_MARCO).rerank(query, WITH_LONG)
    expected = CrossEncoder(folder(MS_MARCO)).predict([(query, d) for d in WITH_LONG], batch_size=4)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_labels_equal_the_pipelines():
    actual = tw.load(SST2).classify(TEXTS)
    expected = pipeline("text-classification", folder(SST2))(TEXTS)
    assert actual == [best | {"score": pytest.approx(best["score"], abs=1e-4)} for best in expected]


def test_a_cache_left_by_sentence_transformers_loads_offline(tmp_path, monkeypatch, load):
    expected = load(MINI_LM, None).embed(PROSE)
    repository = Checkpoint(MINI_LM).folder.parents[1]
    for part in ("refs", "snapshots"):  # but no listing of the revision's files
        shutil.copytree(
            repository / part, tmp_path / repository.name / part, copy_function=os.symlink
        )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert np.array_equal(tw.load(MINI_LM).embed(PROSE), expected)
    next(tmp_path.glob("*/snapshots/*/modules.json")).unlink()  # as transformers leaves it
    with pytest.raises(tw.ModelError, match=r"cached without modules\.json"):
        tw.load(MINI_LM)


def test_int8_keeps_every_embedding(load):
    few_tokens = ["Yes.", "-" * 40, "." * 20, "long " * 200]
    texts = few_tokens[:2] + WITH_LONG + few_tokens[2:]
    exact, quick = (load(MINI_LM, precision).embed(texts) for precision in (None, "int8"))
    assert 0.999 <= cosines(exact, quick).min() < 1 - 1e-6
    shortest = [0, 1, -2, -1]
    np.testing.assert_array_equal(quick[shortest], load(MINI_LM, "int16").embed(few_tokens))
    assert cosines(exact, quick)[shortest].min() > 1 - 1e-5


@pytest.mark.parametrize("precision", [None, "int8"])
def test_an_embedding_depends_on_neither_order_nor_company(load, precision):
    model = load(MINI_LM, precision)
    alone = {text: model.embed(text) for text in WITH_LONG}
    draw = random.Random(0)
    calls = [draw.choices(WITH_LONG, k=count) for count in (2, 9, 30, 70)]
    with ThreadPoolExecutor(4) as threads:
        for texts, vectors in zip(calls, threads.map(model.embed, calls), strict=True):
            assert np.array_equal(vectors, [alone[text] for text in texts])


def test_a_forked_process_embeds_alike(load, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")  # the library then trusts its dead threads
    model = load(MINI_LM, None)
    expected = model.embed(PROSE)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(model.embed(PROSE), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
