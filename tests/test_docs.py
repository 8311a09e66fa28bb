import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAMES = "language training distributed loading generation structured encoders matmul gpu hardware"
PAGES = ["README.md", *(f"docs/{name}.md" for name in NAMES.split())]


@pytest.mark.parametrize(
    "page", [*PAGES, pytest.param("docs/migrating.md", marks=pytest.mark.slow)]
)
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), page, "exec", dont_inherit=True), {})
