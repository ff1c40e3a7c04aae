"""Page counts."""

LOGICAL_PAGE_TOKENS = 256
WINDOW_TOKENS = 128  # of sliding-window attention


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def physical_page_count(size: int, physical_page_size: int, logical_page_size: int) -> int:
    """Rows to allocate for a pool of `size` slots, `physical_page_size` slots to a row.

    The allocator reserves logical page 0, so the highest index that it hands out lies
    up to `logical_page_size` past `size`. A compressed pool's slots cover several
    tokens each, which leaves it spare rows; SGLang allocates those too.
    """
    if size < 0:
        raise ValueError(f"size must be 0 or more, got {size}")
    if physical_page_size <= 0 or logical_page_size <= 0:
        raise ValueError(
            f"page sizes must be positive, got physical_page_size={physical_page_size} "
            f"and logical_page_size={logical_page_size}"
        )
    return ceil_div(size + logical_page_size, physical_page_size)


def addressed_page_count(tokens: int, logical_page_size: int = LOGICAL_PAGE_TOKENS) -> int:
    """Logical page ids in a pool of `tokens`: its whole pages and the reserved one."""
    return tokens // logical_page_size + 1


def pages_before_window(tokens: int) -> int:
    """A prompt's pages that its sliding window does not reach."""
    return max(tokens - WINDOW_TOKENS, 0) // LOGICAL_PAGE_TOKENS
