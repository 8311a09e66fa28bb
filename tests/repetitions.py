"""Cases that repeat a test on one more instruction set, type or family.

`make test` has twenty minutes on two cores, so it leaves them to `make test-slow`. Every test here
keeps at least one case in `make test`.
"""

import re

_PATTERNS = [
    # The portable and emulated kernels are tested by themselves, but not again in whole models.
    r"(api|models|tuning)/.*\[(portable|avx512-emulated)",
    r"lang/.*\[portable",
    r"test_(attention|matmul|precision|routed_gemm|sparse)\.py.*\[portable",
    r"test_any_shape_and_strides\[avx512-emulated-.*float(16|64)",
    r"test_the_library_on_arm\[portable",
    r"need_no_compilers_runtime\[riscv64-(float|uint8)",
    r"test_compile\.py.*\[(gfx942|sm_80)",
    # Families that differ from a tested one in a few lines.
    r"test_decoders\.py::test_int8\[(qwen|mistral|gemma)",
    r"test_float32_on_a_gpu\[(?!gpt2|mixtral|gemma3_text)",
    r"test_each_family_(embeds|on_a_gpu)\[(distilbert|mpnet|.*roberta)",
    r"test_a_decoder\[(gpt2|mixtral)",
    r"test_logits_and_gradients_match.*\[(bert|gpt2)",
    r"test_embeddings_equal_sentence_transformers\[(FacebookAI|google-bert)",
    r"test_t5\.py::test_real_checkpoints\[google/flan-t5-small-(None|float16)",
    r"test_t5\.py::test_random_models\[cuda",
    r"test_t5s_beams_are_those_of_transformers\[.*(never|False)",
    r"gives_the_bits_of_its_source_without_it\[save_mixture",
    r"test_ranks_give_what_one_does\[(4 ranks|.*both ways|interpreted)",
    r"test_other_precisions_survive.*\[(int4|int16)",
    r"test_an_int8_llama\[avxvnni",
    r"test_dropout_acts_where.*\[(distilbert|mpnet|mistral)",
    r"test_queries_that_are_stored_first.*\[None",
    r"test_widths_of_no_round_size\[int4",
]
is_slow = re.compile("|".join(_PATTERNS)).search
