"""Operations, their shapes, the verifier, and a NumPy evaluator."""
