"""GGUF, the file format of llama.cpp: what is in a file, and how it relates to a model's leaves."""
