"""The GEMM library as a shared library for C, C++ and Fortran. Start reading at `export.py`."""
