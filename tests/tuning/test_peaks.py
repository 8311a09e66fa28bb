from tilewright.tuning import peaks


def test_the_limits_are_those_of_some_real_machine(isa, monkeypatch):
    monkeypatch.setattr(peaks, "STREAM_BYTES", 64 << 20)
    measured = peaks.measure(seconds=0.1)
    # A kernel that the compiler had optimised away would beat any hardware.
    threads = peaks.shared_pool().threads
    assert 1e8 < measured.float32_flops < 5e11 * threads
    assert 1e8 < measured.int16_ops < 1e12 * threads
    assert 1e8 < measured.int8_ops < 2e12 * threads
    assert 1e8 < measured.memory_bandwidth < 5e11 * threads
