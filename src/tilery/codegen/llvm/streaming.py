"""Non-temporal stores, which spare memory the read of each line that is about to be overwritten.

They need no fence of their own: a thread ends its tasks with an atomic update, which drains them.
"""

STREAMED_BYTES = 16
"""They need this alignment, which NumPy's arrays have, and LLVM splits a longer vector into such pieces."""


def streaming_store(kind: str, align: int) -> tuple[str, str]:
    """The symbol and the text of a function that stores a vector so if its address allows, and else as usual."""
    symbol = f'@"stream {kind}"'
    lines = [
        f"define internal void {symbol}({kind} %value, ptr %place) alwaysinline #0 {{",
        "  %address = ptrtoint ptr %place to i64",
        f"  %excess = and i64 %address, {STREAMED_BYTES - 1}",
        "  %is_aligned = icmp eq i64 %excess, 0",
        "  br i1 %is_aligned, label %bypass, label %usual",
        "bypass:",
        f"  store {kind} %value, ptr %place, align {STREAMED_BYTES}, !nontemporal !{{i32 1}}",
        "  ret void",
        "usual:",
        f"  store {kind} %value, ptr %place, align {align}",
        "  ret void",
        "}",
    ]
    return symbol, "\n".join(lines)
