"""Launch arithmetic. Triton's own versions also serve inside kernels, and take microseconds a call on the host."""


def ceil_div(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
