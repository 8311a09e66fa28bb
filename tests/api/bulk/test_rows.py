import gzip
import json

import numpy as np
import pytest

from tilewright.api.bulk import rows
from tilewright.api.bulk.floats import json_arrays
from tilewright.api.bulk.rows import Input
from tilewright.errors import InputError

BOM = "\ufeff"
TEXTS = ["one", " two\u2028and\x0cmore\x85 ", "três", "a\rb"]


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.txt", fields=("text",), **settings):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with path.open("rb") as file:
            return list(Input(file, name, fields, **settings).rows)

    return read


@pytest.mark.parametrize("name", ["in.txt", "in", "in.jsonl", "IN.JSONL", "in.ndjson"])
@pytest.mark.parametrize(
    ("layout", "numbers"),
    [
        ("{}\n{}\n{}\n{}\n", [1, 2, 3, 4]),
        ("{}\r\n{}\r\n{}\r\n{}", [1, 2, 3, 4]),
        (BOM + "{}\n{}\n" + BOM + "{}\r\r\n{}\n", [1, 2, 3, 4]),
        (BOM + "\r\n{}\n \t\n{}\n\n\n{}\n{}\n\n", [2, 4, 7, 8]),
        ("\u00a0\n{}\n\u3000 \n{}\n{}\n{}", [2, 4, 5, 6]),
    ],
)
def test_how_a_file_was_saved_makes_no_difference(read, name, layout, numbers):
    lines = TEXTS
    if "json" in name.lower():
        lines = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
    found = read(layout.format(*lines), name)
    assert [(row.line, row.value) for row in found] == list(zip(numbers, TEXTS, strict=True))


def test_nesting_past_the_stack_is_named(read):
    (row,) = read(b"[" * 900_000, "in.jsonl")
    assert "nested too deeply" in row.error


def test_each_bad_row_is_named_and_the_rest_go_on(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE_BYTES", 10_000)
    cases = [
        (b'{"text": "caf\xe9"}', "byte 14 is not UTF-8"),
        (b'{"text": "open', "not valid JSON at column 10"),
        (b'{"id": 7, "body": "x"}', "no value under 'text'; --field takes one of ['id', 'body']"),
        (b'{"text": null}', "the value under 'text' is null"),
        (b'{"id": NaN, "text": "x"}', "the id nan cannot be written"),
        (b'["a", "b"]', "write one object a line"),
        (b"9" * 9000, "huge number"),
        (b"x" * 10_001, "longer than the limit of 9.8 KiB"),
        (b"x" * 55_555, "longer than the limit"),
        (b" " * 55_555 + b"x", "longer than the limit"),
    ]
    found = read(b"".join(b'"good"\n' + line + b"\n" for line, _ in cases), "in.jsonl")
    assert [row.line for row in found] == list(range(1, 2 * len(cases) + 1))
    assert {(row.value, row.error) for row in found[::2]} == {("good", None)}
    for row, (_, cause) in zip(found[1::2], cases, strict=True):
        assert cause in row.error
    assert found[5].id == 7


def test_fields_and_ids(read):
    content = '{"_id": 12345678901234567890123, "id": 0, "body": "b", "text": "t", "prompt": "p"}'
    (row,) = read(content, field="body", id_field="_id")
    assert (row.value, row.id) == ("b", 12345678901234567890123)
    assert read(content, format="jsonl")[0].id == 0
    assert read(content, "in.jsonl", format="lines")[0].value == content
    assert "no value under 'key'" in read(content, id_field="key")[0].error
    assert "choose with --field" in read(content, "in.jsonl", ("prompt", "text"))[0].error


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *[("in.txt", "a\nb\n".encode(f"utf-{kind}"), "UTF-16") for kind in ("16", "16-be", "32")],
        ("in.txt", "\n中\n".encode("utf-16"), "UTF-16"),
        ("in.txt", gzip.compress(b"a", mtime=0), "binary"),
        ("in.CSV", "id,text\n1,a\n", ".csv table"),
        ("in.jsonl.gz", "", "compressed"),
        ("in.txt", "a\rb\r", "CR alone"),
        ("in.txt", '{"text": "a"}', "--format jsonl"),
        ("in.txt", ' { "text": "a" }', "--format jsonl"),
        ("in.txt", json.dumps([{"text": "a"}, {"text": "b"}]), "one JSON document"),
        ("in.txt", json.dumps(["a", "b"]), "one JSON document"),
        ("in.json", json.dumps([{"text": "a"}, {"text": "b"}]) + "\n", "one JSON document"),
        ("in.json", json.dumps([{"text": "a"}], indent=1), "one JSON document"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content, name)


@pytest.mark.parametrize("text", ["[1] A note", '["Hello"] she said', "{name} is here", '"Yes"'])
def test_text_may_begin_with_a_bracket(read, text):
    assert read(text)[0].value == text


def test_floats_in_json_read_back_bit_for_bit():
    patterns = np.random.default_rng(0).integers(2**32, size=100_000, dtype=np.uint32)
    tens = np.float32(10.0 ** np.arange(-45, 39))
    edges = np.float32([0, -0.0, np.finfo(np.float32).max, 1e-45])
    near = [np.nextafter(tens, np.float32(way)) for way in (0, np.inf)]
    values = np.concat([tens, *near, edges, patterns.view(np.float32)])
    values = values[np.isfinite(values)][:99_000].reshape(-1, 9)
    assert np.float32([*map(json.loads, json_arrays(values))]).tobytes() == values.tobytes()
