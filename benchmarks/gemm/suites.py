"""What is measured: the operands and shapes of each suite, its contenders and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .operands import Kind
from .shapes import STANDARD, Shape, random_shapes


@dataclass(frozen=True)
class Match:
    """One of ours against the fastest of its rivals, with targets for that ratio."""

    title: str
    ours: str
    rivals: tuple[str, ...]
    worst: float
    few_rows: float | None = None
    mean: float | None = None


@dataclass(frozen=True)
class Suite:
    kind: Kind
    matches: tuple[Match, ...]
    fixed: tuple[Shape, ...] = STANDARD
    random: int = 30  # how many shapes are drawn
    smallest: int = 1  # size among them
    transposed: bool = False
    peak_share: float | None = None  # the target from PEAK_ROWS up
    float16: bool = False  # errors are compared with that of float16 inputs
    errors: bool = False  # they are reported

    @property
    def contenders(self) -> list[str]:
        ours = [match.ours for match in self.matches]
        return list(dict.fromkeys(ours + [name for m in self.matches for name in m.rivals]))

    def shapes(self, seed: int, count: int | None = None) -> list[Shape]:
        count = self.random if count is None or not self.random else count
        drawn = random_shapes(count, seed, self.smallest)
        return [*self.fixed, *(s if self.transposed else replace(s, layout="NN") for s in drawn)]


PEAK_ROWS = 128
PLAIN, PACKED, INT8 = ("numpy", "torch"), ("onednn", "ort"), ("onednn-int8", "ort-int8")
SPARSE_A = "512x512x512 1024x1024x1024 2048x256x2048 4096x32x4096 3072x128x768"
SPARSE_B = "1x3072x768 16x3072x768 128x3072x768 1024x1024x1024 32x4096x4096"


def plain(kind: Kind) -> Suite:
    match = Match(f"plain {kind}", "tw", PLAIN, worst=0.97, few_rows=2, mean=1.3)
    return Suite(kind, (match,), transposed=True)


def sparse(kind: Kind, title: str, shapes: str, dense: str, *peers: str) -> Suite:
    matches = (
        Match(title, "tw-sparse", ("scipy", "torch-csr", *peers), 2),
        Match(title, "tw-sparse", (dense,), 1),
    )
    return Suite(kind, matches, tuple(map(Shape.parse, shapes.split())), random=0)


SUITES = {
    "plain-float32": plain("float32"),
    "plain-float64": plain("float64"),
    "packed": Suite(
        "float32", (Match("packed float32", "tw-packed", PACKED, 0.97),), peak_share=0.9
    ),
    "int8": Suite(
        "float32",
        (
            Match("packed int8, float32 input", "tw-int8", INT8, 0.97),
            Match("packed int8, exact", "tw-exact", INT8, 0.97),
        ),
    ),
    "int16": Suite(
        "float32",
        (
            Match("plain int16", "tw-int16", PLAIN, 1.7),
            Match("packed int16", "tw-packed-int16", PLAIN + PACKED, 1.7),
        ),
        fixed=tuple(shape for shape in STANDARD if min(shape.sizes) >= 256),
        random=5,
        smallest=256,
        float16=True,
        errors=True,
    ),
    "fast": Suite(
        "float32",
        (Match('`algorithm="fast"`', "tw-fast", ("tw",), 1.15),),
        fixed=(Shape(4096, 4096, 4096),),
        random=0,
        errors=True,
    ),
    "sparse-csr": sparse("csr", "CSR times dense", SPARSE_A, "tw"),
    "sparse-bsr": sparse("bsr", "BSR times dense", SPARSE_A, "tw", "torch-bsr"),
    "sparse-pruned": sparse("pruned", "pruned weights", SPARSE_B, "tw-packed"),
}


def family(name: str) -> str:
    return name.split("-")[0]


CHOICES = tuple(dict.fromkeys(choice for name in SUITES for choice in (family(name), name)))


def choose(choices: Sequence[str]) -> list[str]:
    """The suites named by themselves or by their family."""
    return [name for name in SUITES if name in choices or family(name) in choices]
