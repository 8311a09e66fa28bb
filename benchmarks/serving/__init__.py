"""The HTTP server, beside llama.cpp's and beside Tilewright called in process."""
