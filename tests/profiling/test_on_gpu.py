import asyncio
import json

import devices
import pytest
import torch
from llamas import save_llama
from support import normal

import tilewright as tw
from tilewright.backends.gpu.launch import Launch
from tilewright.profiling import gpu_trace
from tilewright.profiling.gpu_trace import work_by_call
from tilewright.profiling.models import profile_model

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["real" if devices.HAS_GPU else "simulated"])
def tracer(request, monkeypatch):
    """With no GPU, PyTorch's profiler times interpreted launches, which then pose as NVIDIA's."""
    if request.param == "real":
        return
    run = Launch.run

    def annotated(launch):
        with torch.profiler.record_function(f"launch {launch.kernel.__name__}"):
            run(launch)

    def with_kernels(events):
        for number, event in enumerate(list(events)):
            if event.get("name", "").startswith("launch "):
                own = event | {"args": {"correlation": number}}
                kernel = own | {"cat": "kernel", "name": event["name"].split()[1], "tid": 7}
                events += own | {"cat": "cuda_driver"}, kernel
        return work_by_call(events)

    monkeypatch.setattr(Launch, "run", annotated)
    monkeypatch.setattr(gpu_trace, "work_by_call", with_kernels)
    monkeypatch.setattr(gpu_trace, "IS_INTERPRETED", False)


def test_work_belongs_to_the_call_that_asked_for_it():
    def event(category, name, ts, correlation=0, tid=1):
        args = {"correlation": correlation}
        return {"cat": category, "name": name, "ts": ts, "dur": 10, "tid": tid, "args": args}

    events = [
        event("user_annotation", "tilewright call 7", 100),
        event("cuda_runtime", "cudaGraphLaunch", 105, 1),
        event("cuda_driver", "cuLaunchKernel", 106, 2, tid=9),  # another thread's
        event("cuda_driver", "cuLaunchKernel", 120, 3),  # after the call
        *(
            event("kernel", name, 900 - ts, cause)
            for ts, (name, cause) in enumerate(zip("abcd", (1, 1, 2, 3), strict=True))
        ),
    ]
    assert [each["name"] for each in work_by_call(events)[7]] == ["b", "a"]
    events[0]["tid"] = 5  # as in PyTorch's issue 159771
    assert [each["name"] for each in work_by_call(events)[7]] == ["c", "b", "a"]


def test_a_timeline_has_kernels_and_copies(tmp_path, tracer):
    function = tw.jit(lambda x, w: tw.softmax(x @ w), device="cuda")
    tw.viz.gpu_timeline(function, normal(64, 96), normal(96, 80), path=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = " ".join(each["name"] for each in events)
    copies = ["HtoD", "DtoH"] if devices.HAS_GPU else []
    assert all(name in names for name in ("gemm 64x80x96", "map exp", *copies))


def test_another_threads_calls_do_not_start_the_profiler(hardware, tracer):
    function, x = tw.jit(lambda x: x * 2, device="cuda"), normal(2, 64)
    function(x)

    async def profiled():
        with tw.profile() as run:
            await asyncio.to_thread(function, x)  # which takes the listener along
            function(x)
            await asyncio.to_thread(function, x)
        return run.report()

    assert len(asyncio.run(profiled()).calls) == 1


def test_a_full_trace_keeps_the_calls_that_it_has(hardware, tracer, monkeypatch):
    monkeypatch.setattr(gpu_trace, "MOST_LAUNCHES", 3)
    function, x = tw.jit(lambda x: x * 2, device="cuda"), normal(2, 64)
    function(x)
    with tw.profile() as run:
        for _ in range(5):
            function(x)
    assert len(run.report().calls) == 3 and "became full" in str(run.report())


def test_every_kernel_is_found_inside_a_graph(tmp_path, hardware, tracer):
    model = tw.load(save_llama(tmp_path), "float16", device="cuda")
    for part in profile_model(model, prompt=20, new_tokens=4).parts:
        assert all(heard.timing().elapsed.all() for heard in part.calls)
    with tw.profile() as run:
        tw.jit(lambda x: x * 2, device="cuda")(torch.ones(1000, device=devices.TORCH_DEVICE))
    assert run.report().kernels[0].bytes == 8000


@pytest.mark.parametrize("precision", ["int8", "float8"])
def test_the_librarys_products_are_heard_even_after_they_were_recorded(precision, hardware, tracer):
    a, b = (torch.ones(shape, device=devices.TORCH_DEVICE) for shape in ((40, 64), (2, 64, 32)))
    packed = tw.pack(b[0], precision, device="cuda")

    def products():
        tw.matmul(a, packed, device="cuda")
        tw.grouped_matmul(a, b, [30, 10], device="cuda")

    products()
    with tw.profile() as run:
        products()
    plain, grouped = sorted(run.report().kernels, key=lambda row: row.origin.line)
    assert (plain.name, grouped.name) == (f"matmul 40x32x64 {precision}", "matmul 40x32x64 float32")
    assert (plain.flops, plain.bytes) == (2 * 40 * 32 * 64, 4 * 40 * (64 + 32) + 64 * 32)
    assert plain.is_exact and not grouped.is_exact


def test_cusparselts_products_are_heard(monkeypatch, hardware, tracer):
    devices.stand_in_for_cusparselt(monkeypatch)
    if not devices.HAS_GPU:
        linear = torch.profiler.record_function("launch sm90_sparse")(torch.nn.functional.linear)
        monkeypatch.setattr(torch.nn.functional, "linear", linear)
    a, b = (torch.ones(s, device=devices.TORCH_DEVICE).half() for s in ((48, 128), (128, 64)))
    b[::2] = 0
    packed = tw.pack(b, sparse=True, device="cuda")
    with tw.profile() as run:
        tw.matmul(a, packed, device="cuda")
    (row,) = run.report().kernels
    assert (row.name, row.flops) == ("sparse matmul 48x64x128 float16", 48 * 64 * 128)
    assert row.seconds > 0
