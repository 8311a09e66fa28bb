"""Steps as graphs, and what can go wrong when a model is put on a GPU."""

import numpy as np
import pytest
import torch
from llamas import save_llama
from support import relative_error, run_python

import tilewright as tw
from tilewright import store
from tilewright.api import calibration, int4, on_gpu
from tilewright.backends.gpu import attention
from tilewright.backends.gpu.launch import Launch

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)


def test_decoding_replays_a_graph_for_each_bucket_and_fetches_no_logits(gpu, folder, monkeypatch):
    recorded, record, made = [], gpu.record, []
    monkeypatch.setattr(gpu, "record", lambda launch: recorded.append(launch) or record(launch))
    monkeypatch.setattr(on_gpu.backend, "download", lambda _: pytest.fail("fetched the logits"))
    model, on_cpu = tw.load(folder), tw.load(folder, device="cpu")
    assert model.device == "cuda:0"
    # Sequences of three lengths, one of which takes a new page, end one after another.
    prompts, options = [[1], [2, 3, 4], [*range(62)]], {"temperature": 1.0, "top_k": 9, "seed": 1}
    options |= {"repetition_penalty": 1.3, "max_new_tokens": 4}
    expected = [each.token_ids for each in on_cpu.generate(prompts, **options)]
    assert [each.token_ids for each in model.generate(prompts, **options)] == expected
    assert len(recorded) == 1

    initialize = Launch.__init__
    monkeypatch.setattr(Launch, "__init__", lambda *a, **k: made.append(a) or initialize(*a, **k))
    step = model.engine.forward.step.compiled._replay
    known = len(step._steps)
    four = [[5], [6], [7], [8]]
    ours, theirs = (each.generate(four, max_new_tokens=2) for each in (model, on_cpu))
    assert [each.token_ids for each in ours] == [each.token_ids for each in theirs]
    assert (len(recorded), len(step._steps), made) == (1, known, [])


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs": 2, "presence_penalty": 1.0},
        {"num_return_sequences": 2, "temperature": 1.0, "seed": 0},
        {"prompt_lookup_num_tokens": 4, "logit_bias": {9: 99.0}},
        {"prompt_lookup_num_tokens": 4},
    ],
    ids=str,
)
def test_every_way_to_decode_agrees_with_the_cpu(gpu, folder, options):
    ours, theirs = (
        tw.load(folder, device=device).generate([9] * 8, max_new_tokens=4, **options)
        for device in ("cuda", "cpu")
    )
    assert [s.token_ids for s in ours.sequences] == [s.token_ids for s in theirs.sequences]
    for own, other in zip(ours.logprobs or (), theirs.logprobs or (), strict=True):
        assert own.top == pytest.approx(other.top, abs=1e-4)


@pytest.mark.parametrize("kv_precision", [None, "int8"])
def test_queries_that_are_stored_first_give_the_same(gpu, folder, monkeypatch, kv_precision):
    fused = tw.load(folder, kv_precision=kv_precision).logits([*range(70)])
    monkeypatch.setattr(attention, "MOST_COMPUTED", 0)
    assert (
        relative_error(tw.load(folder, kv_precision=kv_precision).logits([*range(70)]), fused)
        < 1e-6
    )


def test_pytorchs_modes_leave_no_trace(gpu, folder):
    with torch.inference_mode(), torch.device("meta"):
        model = tw.load(folder)
        first = model.generate([1, 2], max_new_tokens=2, num_beams=2)
    assert model.generate([1, 2], max_new_tokens=2, num_beams=2).token_ids == first.token_ids


def test_int8_without_a_cache_gets_the_final_weights(gpu, folder, monkeypatch):
    """They are then written over those that calibration has copied to the device."""
    monkeypatch.setattr(calibration, "LENGTH", 2)
    monkeypatch.setattr(store, "write", lambda *_: False)
    exact = tw.load(folder, device="cpu").logits([1, 2])
    assert relative_error(tw.load(folder, "int8").logits([1, 2]), exact) < 0.05


@pytest.mark.parametrize(("precision", "most"), [("int16", 2e-3), ("int4", 0.03)])
def test_integers_and_an_int8_cache_agree_with_the_cpu(gpu, folder, monkeypatch, precision, most):
    monkeypatch.setattr(int4, "SEQUENCES", 4)
    ours, theirs = (tw.load(folder, precision, device=each) for each in ("cuda", "cpu"))
    assert relative_error(ours.logits([1, 2, 3]), theirs.logits([1, 2, 3])) < most
    if precision == "int16":
        small = tw.load(folder, precision, kv_precision="int8")
        beams = [m.generate([1, 2], max_new_tokens=3, num_beams=2) for m in (small, theirs)]
        assert small.page_bytes < ours.page_bytes and beams[0].token_ids == beams[1].token_ids


def test_options_that_leave_no_token_fail_alone(gpu, folder):
    model = tw.load(folder)
    with pytest.raises(tw.ModelError, match="rule out every token"):
        model.generate([1], logit_bias=dict.fromkeys(range(211), -np.inf))
    assert len(model.generate([1], max_new_tokens=1).token_ids) == 1


def test_too_little_memory_says_how_much_is_needed(gpu, folder, monkeypatch):
    monkeypatch.setattr(gpu, "free_bytes", lambda: 5 << 20)
    with pytest.raises(tw.ModelError, match=r"needs 1\.0 GiB of memory on cuda:0, but 5\.0 MiB"):
        tw.load(folder)

    def refuse(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(tw.DeviceError, match=r"4\.0 MiB of memory is needed on cuda:0.* 5\.0 MiB"):
        tw.matmul(*np.ones((2, 1024, 1024), "f"))


def test_weights_that_float16_cannot_hold_are_refused(gpu, tmp_path):
    from safetensors.torch import load_file, save_file

    path = save_llama(tmp_path, num_hidden_layers=1) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"][3, 3] = 1e6
    save_file(tensors, path)
    with pytest.raises(tw.ModelError, match=r"lm_head\.weight has values that float16 cannot"):
        tw.load(tmp_path, "float16")


def test_no_gpu_and_no_extra_are_named():
    script = """
        import sys, numpy as np, tilewright as tw
        x = np.ones((2, 2), "f")
        calls = lambda: tw.load("x", device="cuda"), lambda: tw.matmul(x, x, device="cuda")
        for missing in (["triton"], []):
            sys.modules.update(dict.fromkeys(missing))
            for call in (*calls, lambda: tw.jit(tw.exp, device="cuda")(x)):
                try:
                    call()
                except tw.DeviceError as error:
                    print(error)
            sys.modules.pop("triton", None) if missing else None
    """
    hidden = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "-1")
    lines = run_python(script, TRITON_INTERPRET=0, **hidden).splitlines()
    assert ["needs triton: install the gpu extra" in line for line in lines[:3]] == [True] * 3
    assert ["no GPU can be used: PyTorch" in line for line in lines[3:]] == [True] * 3
