"""Tuning the fused GEMM template for a model's weights."""

import numpy as np
import pytest
from berts import save_encoder
from fake_stopwatch import favouring
from llamas import save_llama
from support import normal, pack

import tilewright as tw
from tilewright.backends.cpu import gemm, native
from tilewright.backends.cpu.isa import choose_isa
from tilewright.formats import FORMATS
from tilewright.ir.types import Type
from tilewright.tuning import fused


def compiled_settings(executable):
    templates = (each for each in executable.code.templates if isinstance(each, gemm.Gemm))
    return {gemm.weights_name(each.rights[0].type): each.settings for each in templates}


def test_a_model_gets_its_tuned_settings_and_the_same_bits(tmp_path, clock, monkeypatch):
    folder, tokens = save_llama(tmp_path / "model"), list(range(40))
    model = tw.load(folder)
    before, prefetch = model.logits(tokens), gemm.GemmSettings().prefetch // 2
    clock(favouring(prefetch=prefetch), sample=1)
    monkeypatch.setattr(fused, "BLOCKING", {"prefetch": range(-1, 1)})
    monkeypatch.setattr(fused, "tile_knobs", lambda _: {})
    outcomes = tw.tune(folder, seconds=500).outcomes
    rows = {each.shape: list(each.speedup_by_rows) for each in outcomes}
    layers = {f"float32 {shape}": [1, 16, 256] for shape in ("120x72", "72x72", "172x72", "72x172")}
    assert rows == layers | {"float32 211x72": [1, 16]}

    monkeypatch.setattr(native, "compile_object", None)  # the next start has nothing to compile
    model = tw.load(folder)
    used = compiled_settings(model.engine.forward.compile()[0])
    assert {name: each.prefetch for name, each in used.items()} == dict.fromkeys(rows, prefetch)
    assert np.array_equal(model.logits(tokens), before)


def test_an_encoders_shapes_are_tuned(tmp_path, clock, monkeypatch):
    clock(favouring(prefetch=gemm.GemmSettings().prefetch), sample=1)
    monkeypatch.setattr(fused, "BLOCKING", {"prefetch": range(-1, 1)})
    monkeypatch.setattr(fused, "tile_knobs", lambda _: {})
    outcomes = tw.tune(save_encoder(tmp_path), seconds=500).outcomes
    assert [list(each.speedup_by_rows) for each in outcomes] == [[1, 16, 256]] * 4


def test_records_reach_only_packed_weights_of_their_format_and_shape():
    isa, x, w = choose_isa(), normal(30, 64), normal(64, 96)

    def identity(weights):
        return tw.jit(lambda x: x @ weights).executable(x).code.identity

    weights = pack(w, isa), w, pack(w.astype("float16"), isa), pack(w[:, :80], isa)
    before = list(map(identity, weights))
    gemm.records(isa).put("float32 96x64", {"rows": 3, "block_tiles": 32})
    changed = [identity(each) != old for each, old in zip(weights, before, strict=True)]
    assert changed == [True, False, False, False]


def problem_for(dtype, model_bytes=1):
    kind = Type((1152, 200), dtype, choose_isa().layout(FORMATS[dtype]))
    return fused.FusedProblem(fused.Weights(kind, 2, True, model_bytes))


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_corners_of_the_space_give_the_default_bits(dtype):
    problem = problem_for(dtype)
    assert {len(kernel.products) for kernel in problem._plan.kernels} == {2}
    for end in 0, -1:
        point = {name: knob[end] for name, knob in problem.stages[0].knobs.items()}
        assert problem.candidate(problem.settings(point)).is_correct()


def test_calls_go_through_as_many_bytes_as_the_model_has():
    problem, seen = problem_for("int8", model_bytes=30 << 20), {}
    for _ in range(50):
        problem._run(
            lambda inputs, _: seen.update({w.ctypes.data: w.nbytes for w in inputs[1:]}), 1
        )
    assert 30 << 20 <= sum(seen.values()) < 40 << 20
