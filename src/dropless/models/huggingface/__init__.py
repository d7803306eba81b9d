"""Hugging Face's model folders, read and written. Only JSON and safetensors are opened, so no file can run code."""
