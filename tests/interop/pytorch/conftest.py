import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def programs(monkeypatch):
    """Every program that is compiled during the test."""
    from tilewright.lang import tracing

    made, make_plan = [], tracing.make_plan
    monkeypatch.setattr(tracing, "make_plan", lambda g: (made.append(make_plan(g)), made[-1])[1])
    return made
