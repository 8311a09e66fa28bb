"""The GEMM library: products whose sizes and strides are all known only at run time.

All of it is generated code, the choice of algorithm included, so that C can call it too.
"""
