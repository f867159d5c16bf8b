"""Writing a GGUF file, which llama.cpp and Ollama run."""
