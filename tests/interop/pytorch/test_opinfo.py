import opinfos
import pytest
import torch

from tilewright.interop.pytorch.lowering.table import TABLE


def test_every_row_has_samples():
    """PyTorch has none for these two, which other tests reach."""
    assert {*opinfos.ROWS, "tilewright::call", "prims::convert_element_type"} == set(TABLE)


@pytest.mark.parametrize("row", opinfos.ROWS)
def test_pytorchs_own_samples(row):
    """Of those in which the row runs in our kernels, the largest. A fallback is no pass."""
    info = opinfos.INFOS[opinfos.ROWS[row]]
    dtype = torch.int64 if row.startswith(("bitwise", "remainder")) else torch.float32
    samples = opinfos.samples(info, dtype, is_thorough=row == "remainder")
    # Only a constant divisor is ours.
    samples = [s for s in samples if row != "remainder" or not torch.is_tensor(s.args[0])]
    name = row.replace("::", ".") if "::" in row else f"aten.{row}"
    for sample in sorted(samples, key=opinfos.size, reverse=True):
        report = opinfos.check(info, sample)
        if report and any(f"{each}.".startswith(f"{name}.") for each in report.operations):
            return
    pytest.fail("it fell back on every sample")
