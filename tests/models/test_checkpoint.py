import json
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tilewright.errors import ModelError
from tilewright.models.checkpoint import Checkpoint, read_json

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:5af5\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 4}')
    return tmp_path


def save(folder, file="model.safetensors", **tensors):
    safetensors.numpy.save_file(tensors, folder / file, metadata={"format": "pt"})
    return folder / file


def index(folder, **homes):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def refusal(action, *args):
    with pytest.raises(ModelError) as caught:
        action(*args)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_tensors_are_read_only_views_in_their_own_type(folder):
    tensors = {
        "single": GRID,
        "half": GRID.astype(np.float16),
        "brain": GRID.astype(ml_dtypes.bfloat16),
        "scalar": np.array(3, np.float32),
        "empty": np.zeros((0, 2), np.float16),
    }
    save(folder, **tensors)
    checkpoint = Checkpoint(folder)
    assert (checkpoint.name, checkpoint.folder) == (str(folder), folder)
    assert checkpoint.config.integer("hidden_size") == 4
    weights = checkpoint.weights()
    assert sorted(weights) == sorted(tensors)
    for name, tensor in tensors.items():
        view = weights.read(name, tensor.shape)
        assert (view.dtype, view.tobytes()) == (tensor.dtype, tensor.tobytes())
        assert not view.flags.writeable
        assert not view.flags.owndata


def test_a_missing_misshapen_or_quantised_tensor_is_named_when_read(folder):
    save(folder, grid=GRID, packed=np.zeros(3, np.int8))
    weights = Checkpoint(folder).weights()
    assert "head" not in weights
    assert "has no tensor head" in refusal(weights.read, "head", (3, 4))
    assert "(3, 4), but config.json implies (4, 3)" in refusal(weights.read, "grid", (4, 3))
    assert "is I8" in refusal(weights.read, "packed", (3,))


def test_only_what_the_index_names_is_read(folder):
    save(folder, "one.safetensors", a=GRID)
    second = save(folder, "two.safetensors", a=-GRID, b=GRID + 1)
    save(folder, "consolidated.safetensors", a=-GRID, b=-GRID, c=-GRID)
    index(folder, a="one.safetensors", b="two.safetensors")
    weights = Checkpoint(folder).weights()
    assert sorted(weights) == ["a", "b"]
    assert np.array_equal(weights.read("a", (3, 4)), GRID)
    assert np.array_equal(weights.read("b", (3, 4)), GRID + 1)
    second.unlink()
    assert "lacks two.safetensors" in refusal(Checkpoint(folder).weights)


def test_an_index_left_over_from_an_earlier_save_is_ignored(folder):
    index(folder, a="old.safetensors")
    save(folder, b=GRID)
    assert list(Checkpoint(folder).weights()) == ["b"]
    save(folder, "old.safetensors", a=GRID)  # transformers takes the single file even so
    assert list(Checkpoint(folder).weights()) == ["b"]


@pytest.mark.parametrize("file", ["../model.safetensors", "a/../../b", "/model.safetensors", 3])
def test_an_index_cannot_leave_the_folder(folder, file):
    index(folder, a=file)
    assert "not a file inside its folder" in refusal(Checkpoint(folder).weights)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content[:20], "is truncated"),
        (lambda content: b"", "is truncated"),
        (lambda content: LFS_POINTER, "git lfs pull"),
        (lambda content: b"<!doctype html><html>Sign in</html>", "is not a safetensors file"),
        (lambda content: bytes(len(content)), "damaged header"),
        (lambda content: content.replace(b"{", b"\xff", 1), "damaged header"),
        (lambda content: content.replace(b"[3,4]", b"[3,5]"), "damaged header"),
        (lambda content: content.replace(b"[0,48]", b"[48,0]"), "damaged header"),
        (lambda content: content.replace(b"dtype", b"dtyqe"), "damaged header"),
        (lambda content: content[:-40] + b"\r" + content[-40:], "bytes that belong to none"),
        (lambda content: content.replace(b"[0,48]", b"[4,52]") + bytes(4), "belong to none"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, cause):
    path = save(folder, a=GRID)
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(Checkpoint(folder).weights)
    assert str(path) in message
    assert cause in message


def test_tensors_that_overlap_are_refused_as_the_library_refuses_them(folder):
    path = save(folder, a=GRID, b=GRID + 1)
    path.write_bytes(path.read_bytes().replace(b"[48,96]", b"[44,92]")[:-4])
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(path)
    assert "overlap" in refusal(Checkpoint(folder).weights)


def test_the_usual_file_does_not_stand_in_for_one_that_the_config_names(folder):
    (folder / "config.json").write_text('{"transformers_weights": "tuned.safetensors"}')
    save(folder, a=GRID)
    assert "tuned.safetensors" in refusal(Checkpoint(folder).weights)


def test_pickled_weights_are_refused(folder):
    (folder / "pytorch_model.bin").touch()
    assert "reads only safetensors" in refusal(Checkpoint(folder).weights)


def test_what_is_not_a_models_folder_is_explained(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "empty").mkdir()
    assert "is a file: give the folder" in refusal(Checkpoint, save(folder, a=GRID))
    assert "GGUF" in refusal(Checkpoint, "owner/model.Q8_0.gguf")
    assert "has no config.json" in refusal(Checkpoint, "empty")
    for name in ["./typo", "~/no/such/model", "a/b/c", "typo/", "", Path("typo"), f"{folder}/typo"]:
        assert "there is no folder" in refusal(Checkpoint, name)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_file_in_the_hubs_cache_is_known_by_its_hash_and_not_its_time(folder, is_shared):
    from huggingface_hub.utils._shared_blobs import shared_blob_path

    def fingerprint(time, digit):
        blob = shared_blob_path(folder, digit * 64) if is_shared else folder / "blobs" / digit
        blob.parent.mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").unlink(missing_ok=True)
        link = save(folder, a=GRID)
        os.utime(link.replace(blob), (time, time))
        link.symlink_to(blob)
        return Checkpoint(folder).weights().fingerprint()

    assert fingerprint(1, "a") == fingerprint(2, "a") != fingerprint(2, "b")


def test_the_fingerprint_follows_times_and_contents(folder):
    def fingerprint(time, tensor):
        os.utime(save(folder, a=GRID, b=tensor), (time, time))
        return Checkpoint(folder).weights().fingerprint()

    original = fingerprint(1, GRID)
    assert fingerprint(1, GRID) == original
    assert fingerprint(2, GRID) != original
    assert fingerprint(1, GRID + 1) != original
    assert fingerprint(1, GRID.reshape(4, 3)) != original


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_release_empties_the_resident_set_and_keeps_views_valid(folder):
    def resident_kib():
        region = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        return int(region.partition("Rss:")[2].split()[0])

    path = save(folder, a=np.ones(1 << 20, np.float32))
    weights = Checkpoint(folder).weights()
    weights.fingerprint()
    view = weights.read("a", (1 << 20,))
    assert resident_kib() == 0
    assert view.all()
    assert resident_kib() >= 4096
    weights.release()
    assert resident_kib() == 0
    assert view.all()


def test_read_json_accepts_a_byte_order_mark(tmp_path):
    (tmp_path / "a.json").write_text('{"é": 1}', encoding="utf-8-sig")
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize("content", [None, b"", b'{"a": ', b"[1]", b"\xff{}", LFS_POINTER])
def test_read_json_names_a_bad_file(tmp_path, content):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    assert "a.json" in refusal(read_json, tmp_path / "a.json")
