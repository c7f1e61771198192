"""The embedded model: llama.cpp in a child process that foldrun starts and stops."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EXTRA_MODULES = ("xllamacpp", "huggingface_hub", "gguf", "numpy")

# The server has one slot, so that each request has the whole window and reuses the last one's prefix.
CONCURRENCY = 1
