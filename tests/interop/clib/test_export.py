"""The command, its files, and the builds that use them."""

import re
import shlex
from pathlib import Path

import pytest
from c_library import STRICT, run

import tilewright as tw
from tilewright.backends.cpu.isa import AVX512, AVX512_BF16
from tilewright.cli import app
from tilewright.interop.clib import kernels
from tilewright.interop.clib.export import instruction_sets

EXAMPLE = Path(__file__).parents[3] / "examples/cpp"


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def export(folder):
    return app.run(["export", "blas", "--out", str(folder)])


def test_only_the_header_s_functions_are_exported(exported):
    symbols = run(
        "nm", "--dynamic", "--defined-only", "--format=just-symbols", exported.path
    ).stdout
    assert sorted(symbols.split()) == sorted(exported.declarations())


def test_it_needs_only_the_c_library(exported):
    dynamic = run("readelf", "--dynamic", exported.path).stdout
    needed = re.findall(r"NEEDED.*\[(\w+)", dynamic)
    assert set(needed) <= {"libc", "libm", "libpthread"}
    assert re.search(r"SONAME.*\[libtilewright\.so\.0\]", dynamic)


def test_an_extension_compiles_only_the_kernels_that_it_changes():
    isas = instruction_sets("x86_64")
    owners = {kernel: kernels.owner(kernel, AVX512_BF16, isas) for kernel in kernels.KERNELS}
    for kernel, owner in owners.items():
        assert owner == (AVX512_BF16 if kernel.precision == "bfloat16" else AVX512)


def test_a_second_export_replaces_its_own_files_and_no_others(exported, tmp_path, capsys):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libother.so").write_bytes(b"other")
    (tmp_path / "lib/libtilewright.so.0").write_bytes(b"old")
    with (tmp_path / "lib/libtilewright.so.0").open("rb") as in_use:
        assert export(tmp_path) == export(tmp_path) == 0
        assert in_use.read() == b"old"
    assert contents(tmp_path) == contents(exported.folder) | {"lib/libother.so": b"other"}
    out, err = capsys.readouterr()
    assert {*out.splitlines()} == {str(tmp_path / name) for name in contents(exported.folder)}
    assert err.startswith("Compiling for ")


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("no-such-cc -m64", "cannot run the linker 'no-such-cc -m64' (No such file or directory)"),
        ("cc 'unclosed", "cannot run the linker"),
        ("false", "the linker 'false' failed: status 1"),
        ("sh -c 'echo arm64-apple-darwin'", "links for 'arm64-apple-darwin'"),
        ("cc -lno-such-library", "no-such-library"),
    ],
)
def test_a_bad_linker_is_one_line(exported, tmp_path, monkeypatch, capsys, compiler, message):
    monkeypatch.setenv("CC", compiler)
    assert export(tmp_path) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "Compiling" not in line)
    assert line.startswith("error: ") and message in line
    assert not contents(tmp_path)


def test_a_folder_that_cannot_be_written_is_one_line_before_any_work(exported, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "include/tilewright.h").mkdir(parents=True)
    assert export(tmp_path / "file") == export(tmp_path) == 1
    assert capsys.readouterr().err.splitlines() == [
        f"error: cannot write to {tmp_path}/file: Not a directory",
        f"error: cannot write {tmp_path}/include/tilewright.h: it is a folder",
    ]


@pytest.mark.parametrize("language", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++17")])
@pytest.mark.parametrize(
    "headers", [["tilewright.h"], ["tilewright.h", "cblas.h"], ["cblas.h", "tilewright.h"]], ids=str
)
def test_the_header_is_strict_and_lives_beside_cblas_h(exported, language, headers):
    options = [*language, *STRICT, "-I", exported.folder / "include", "-fsyntax-only", "-"]
    if "cblas.h" not in headers:  # leave only the compiler's own headers
        own = run("cc", "-print-file-name=include").stdout.strip()
        options += ["-ffreestanding", "-nostdinc", "-isystem", own]
    elif not any(Path("/usr/include").glob("**/cblas.h")):
        pytest.skip("needs a cblas.h, such as libblas-dev's")
    source = "".join(f"#include <{name}>\n" for name in headers * 2) + (
        "void f(float *x) {"
        "cblas_sgemm(CblasRowMajor, CblasTrans, CblasNoTrans, 1, 1, 1, 1, x, 1, x, 1, 0, x, 1); }"
    )
    run(*options, stdin=source)


def assert_example_works(output):
    figures = dict(re.findall(r"(\w+): (?:error )?(\S+)", output))
    assert float(figures["lossless"]) < 1e-6 < float(figures["int8"]) < 0.03
    assert figures["exact"] == str(2 * 255 * -128 + 7)


def test_the_example_builds_with_cmake(exported, tmp_path):
    run("cmake", "-S", EXAMPLE, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={exported.folder}")
    run("cmake", "--build", tmp_path)
    assert_example_works(run(tmp_path / "layer").stdout)


def test_the_example_builds_with_pkg_config(exported, tmp_path):
    def ask(*options):
        path = exported.folder / "lib/pkgconfig"
        return shlex.split(run("pkg-config", *options, "tilewright", PKG_CONFIG_PATH=path).stdout)

    assert ask("--modversion") == [tw.__version__]
    program, flags = tmp_path / "layer", ask("--cflags", "--libs")
    run("c++", "-std=c++17", *STRICT, EXAMPLE / "layer.cpp", *flags, "-o", program)
    assert_example_works(run(program, LD_LIBRARY_PATH=exported.path.parent).stdout)


def test_the_wrapper_multiplies_and_refuses(exported, tmp_path):
    program = exported.build("wrapper.cpp", tmp_path, "-std=c++17", compiler="c++")
    assert run(program).stdout.splitlines() == [
        "tilewright: shapes differ: a is (2, 3), b is (2, 3), c is (2, 2)",
        "tilewright: a leading dimension is smaller than the row or column that it spans",
        "tilewright: only b may be transposed",
        "tilewright: an order, a precision or a thread count is out of range",
    ]
