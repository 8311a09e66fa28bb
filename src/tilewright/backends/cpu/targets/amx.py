"""AMX: products of whole tiles of bytes or bfloat16, for the GEMM library."""

from dataclasses import replace

from tilewright.backends.cpu.targets.vnni import AVX512_BF16

AMX = replace(
    AVX512_BF16,
    name="amx",
    features=(*AVX512_BF16.features, "amx-tile", "amx-int8", "amx-bf16"),
    l2_bytes=2 << 20,
    on_request=True,  # until it has passed on real hardware
)
