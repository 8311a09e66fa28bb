import pytest

from tilewright.errors import ModelError
from tilewright.models.config import Config


@pytest.mark.parametrize(
    ("reader", "value", "expected"),
    [
        ("integer", 576, 576),
        ("integer", 8192.0, 8192),
        ("number", 10000, 10000.0),
        ("number", 0, 0.0),
        ("flag", False, False),
        ("flag", 1, True),
        ("text", "", ""),
    ],
)
def test_a_value_comes_back_in_the_readers_type(reader, value, expected):
    found = getattr(Config({"x": value}), reader)("x", "default")
    assert (found, type(found)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("reader", "value"),
    [
        *[("integer", value) for value in (0, -1, 1.5, True, "3", [3], float("inf"))],
        *[("number", value) for value in ("1e-5", True, float("nan"))],
        *[("flag", value) for value in ("false", 2)],
        ("text", 3),
    ],
)
def test_a_value_of_the_wrong_kind_is_named_even_with_a_default(reader, value):
    with pytest.raises(ModelError, match=r"^config\.json sets x=.*, which is not "):
        getattr(Config({"x": value}), reader)("x", 1)


@pytest.mark.parametrize("reader", ["integer", "number", "flag", "text"])
@pytest.mark.parametrize("values", [{}, {"x": None}])
def test_null_is_absent(reader, values):
    read = getattr(Config(values), reader)
    assert (read("x", 7), read("x", None)) == (7, None)
    with pytest.raises(ModelError, match="does not set x"):
        read("x")


def test_require_refuses_only_what_is_set_and_not_allowed():
    config = Config({"hidden_act": "gelu", "window": None, "quantization_config": {"a": "b" * 999}})
    config.require("hidden_act", "silu", "gelu")
    config.require("window")
    config.require("absent", 1)
    with pytest.raises(ModelError, match='hidden_act="gelu", which Tilewright does not implement'):
        config.require("hidden_act", "silu")
    with pytest.raises(ModelError, match=r"^.{,160}$"):
        config.require("quantization_config")
