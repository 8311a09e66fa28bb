import os
import pickle
import threading

import numpy as np
import pytest
from llamas import edit_config, save_llama
from safetensors.numpy import load_file, save_file
from support import run_python

import tilewright as tw
from tilewright.api import memory
from tilewright.backends.cpu import executable
from tilewright.models import hub
from tilewright.models.checkpoint import Checkpoint


@pytest.fixture
def folder(tmp_path):
    return save_llama(tmp_path / "model")


def change_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors["model.layers.1.mlp.down_proj.weight"])
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "the architecture 'mamba' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "mish"}, 'hidden_act="mish", which Tilewright does not implement'),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 100}, r"gate_proj.weight .* has shape \(172, 72\)"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"vocab_size": None}, "does not set vocab_size"),
    ],
)
def test_a_config_that_cannot_be_honoured_gives_one_line(folder, settings, message):
    edit_config(folder, **settings)
    with pytest.raises(tw.ModelError, match=message) as caught:
        tw.load(folder)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int3"}, "the precision 'int3' is not supported"),
        ({"device": "tpu"}, "the device 'tpu' is not supported"),
        ({"max_context": 701}, "takes 1 to 700 tokens"),
        ({"max_context": 0}, "takes 1 to 700 tokens"),
        ({"kv_memory": 1000}, "64 tokens of context need"),
        ({"kv_memory": "50KiB", "max_context": 700}, "700 tokens of context need"),
        ({"kv_memory": "900TiB"}, "is left beside the weights"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.load(folder, **options)


def test_the_context_is_what_the_model_and_the_memory_allow(folder):
    model = tw.load(folder)
    assert model.max_context == 700
    assert tw.load(folder, max_context=100).max_context == 100
    assert tw.load(folder, kv_memory=2 * model.page_bytes).max_context == 128
    with pytest.raises(tw.InputError, match="700"):
        model.generate([1] * 701)
    with pytest.raises(IndexError, match="211"):
        model.generate([1, 211])


@pytest.mark.parametrize(
    ("precision", "gibibytes", "message"),
    [
        (None, 9, r"precision int8 \(.*\) would fit"),
        (None, 4, "does not fit either"),
        ("int8", 4, "no precision is smaller"),
    ],
)
def test_a_model_too_large_is_refused_before_its_weights_are_fetched(
    folder, monkeypatch, precision, gibibytes, message
):
    seven_billion = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    edit_config(folder, dtype="bfloat16", num_attention_heads=32, head_dim=128, **seven_billion)
    monkeypatch.setattr(memory, "available_memory", lambda: gibibytes << 30)
    monkeypatch.setattr(Checkpoint, "weights", lambda self: pytest.fail("fetched the weights"))
    with pytest.raises(tw.ModelError, match=f"needs .* of memory, but .* is available.*{message}"):
        tw.load(folder, precision)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_weights_are_prepared_once_and_again_when_they_change(folder, precision):
    def logits_and_stages():
        stages = set()
        model = tw.load(folder, precision, progress=lambda stage, *_: stages.add(stage))
        return model.logits([1, 2, 3]), stages

    (first, cold), (second, warm) = logits_and_stages(), logits_and_stages()
    assert ("Calibrating" in cold, "Saving" in cold, warm) == (precision == "int8", True, set())
    np.testing.assert_array_equal(first, second)
    change_weights(folder, lambda weight: np.negative(weight, out=weight))
    assert not np.allclose(logits_and_stages()[0], first, atol=0.1)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_weights_that_are_not_numbers_give_an_error(folder, precision):
    change_weights(folder, lambda weight: weight.fill(np.nan))
    with pytest.raises(tw.TilewrightError, match="damaged"):
        tw.load(folder, precision).generate([1], max_new_tokens=1)


def test_no_length_or_batch_size_compiles(folder, monkeypatch):
    model = tw.load(folder)
    monkeypatch.setattr(executable, "Library", lambda *_: pytest.fail("compiled"))
    for count, length in [(1, 1), (1, 600), (3, 65), (70, 9)]:
        assert len(model.generate([[7] * length] * count, max_new_tokens=3)) == count
    assert model.engine.pages_in_use == 0


def test_preemption_changes_nothing(folder):
    prompts, options = (
        [[n] * (40 + n) for n in range(6)],
        {"max_new_tokens": 100, "temperature": 1.0, "seed": 1},
    )
    roomy = tw.load(folder)
    tight = tw.load(folder, kv_memory=4 * roomy.page_bytes)
    results = [
        [one.token_ids for one in model.generate(prompts, **options)] for model in (roomy, tight)
    ]
    assert results[0] == results[1]


def test_a_forked_child_does_not_share_the_parents_pages(folder):
    script = """
    import os, sys, tilewright as tw
    model = tw.load(sys.argv[1])
    expected = model.generate([1, 2, 3], max_new_tokens=90).token_ids
    if not (child := os.fork()):
        runs = [model.generate([n], max_new_tokens=90).token_ids for n in (9, 8) * 10]
        os._exit(runs != runs[:2] * 10)
    runs = [model.generate([1, 2, 3], max_new_tokens=90).token_ids for _ in range(20)]
    print(runs == [expected] * 20, os.waitpid(child, 0)[1])
    """
    assert run_python(script, folder) == "True 0"


def test_a_full_disk_leaves_no_partial_files_and_the_model_still_runs(folder, tmp_path):
    script = """
    import resource, sys, tilewright as tw
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    print(list(tw.load(sys.argv[1]).generate([1], max_new_tokens=5).token_ids))
    """
    printed = run_python(script, folder, TILEWRIGHT_CACHE=tmp_path / "cache")
    assert printed == str(list(tw.load(folder).generate([1], max_new_tokens=5).token_ids))
    assert not [
        path for path in (tmp_path / "cache").rglob("*") if path.is_file() and os.path.getsize(path)
    ]


def test_a_model_with_no_cache_does_not_depend_on_its_checkpoint(folder, tmp_path):
    script = """
    import os, sys, tilewright as tw
    model = tw.load(sys.argv[1])
    expected = model.logits([1, 2, 3])
    os.truncate(sys.argv[1] + "/model.safetensors", 0)
    print((model.logits([1, 2, 3]) == expected).all())
    """
    assert run_python(script, folder, TILEWRIGHT_CACHE=os.devnull) == "True"


def test_nothing_is_cached_of_a_file_that_differs_from_the_hubs(folder, monkeypatch):
    monkeypatch.setattr(hub, "fetch_small_files", lambda name: folder)
    monkeypatch.setattr(hub, "fetch_files", lambda *_: None)
    monkeypatch.setattr(hub, "checksums", lambda *_: {"model.safetensors": "0" * 64})
    for load in tw.load, tw.load, tw.load_trainable:
        with pytest.raises(tw.ModelError, match="differs from the file on the Hub"):
            load("owner/tiny")


def test_a_model_refuses_to_be_pickled_before_copying_anything(folder):
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(tw.load(folder, kv_memory="1MiB", progress=None).generate)


def test_the_default_budget_fits_a_limit_on_address_space(folder):
    script = """
    import resource, sys, tilewright as tw
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    print(len(tw.load(sys.argv[1]).generate([1], max_new_tokens=5).token_ids))
    """
    assert run_python(script, folder, TILEWRIGHT_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1) == "5"


def test_unused_tensors_draw_a_warning(folder):
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="leaves 9 tensors unused, such as model.layers.1"):
        tw.load(folder)


def test_a_damaged_tokenizer_is_named_before_the_weights_are_fetched(folder, monkeypatch):
    (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1")
    monkeypatch.setattr(Checkpoint, "weights", lambda self: pytest.fail("fetched the weights"))
    with pytest.raises(tw.ModelError, match=r"tokenizer\.json is a Git LFS pointer"):
        tw.load(folder)


def test_a_stream_is_closed_while_another_thread_reads_it(folder):
    model = tw.load(folder)
    runner, started, closed = model.engine.forward, threading.Event(), threading.Event()
    step, steps = runner.step, []
    runner.step = lambda *batch: (steps.append(started.set()), closed.wait(30), step(*batch))[-1]
    stream = model.stream([1])
    reader = threading.Thread(target=list, args=[stream])
    reader.start()
    assert started.wait(30)
    stream.close()
    closed.set()
    reader.join()
    assert (len(steps), model.engine.pages_in_use) == (1, 0)


def test_generating_imports_nothing_heavy(folder):
    script = """
    import sys, tilewright as tw
    tw.load(sys.argv[1]).generate([1], max_new_tokens=1)
    print({"torch", "transformers", "rich", "jinja2", "click", "httpx2"} & set(sys.modules))
    """
    assert run_python(script, folder) == "set()"
