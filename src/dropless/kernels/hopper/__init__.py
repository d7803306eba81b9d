"""The experts' products in CUDA C++ for Hopper GPUs, compiled by NVRTC at first use."""
