"""One Transformer built from one ModelConfig, its flavours, and its Hugging Face names."""
