"""Non-temporal stores, which spare memory the read of each line that is about to be overwritten.

They need no fence of their own: a thread ends its tasks with an atomic update, which drains them.
"""

import math

from tilery.support.target import CACHE_LINE

STREAMED_BYTES = 16
"""They need at least this alignment, which NumPy's arrays have."""


def streaming_store(kind: str, nbytes: int, align: int) -> tuple[str, str]:
    """The symbol and the text of a function that stores a vector non-temporally, if its address allows.

    LLVM splits the vector into pieces as long as its alignment, so the widest alignment is tried first.
    """
    symbol = f'@"stream {kind}"'
    lines = [
        f"define internal void {symbol}({kind} %value, ptr %place) alwaysinline #0 {{",
        "  %address = ptrtoint ptr %place to i64",
    ]
    for piece in dict.fromkeys([math.gcd(nbytes, CACHE_LINE), STREAMED_BYTES]):
        lines += [
            f"  %excess{piece} = and i64 %address, {piece - 1}",
            f"  %is_aligned{piece} = icmp eq i64 %excess{piece}, 0",
            f"  br i1 %is_aligned{piece}, label %bypass{piece}, label %misaligned{piece}",
            f"bypass{piece}:",
            f"  store {kind} %value, ptr %place, align {piece}, !nontemporal !{{i32 1}}",
            "  ret void",
            f"misaligned{piece}:",
        ]
    lines += [f"  store {kind} %value, ptr %place, align {align}", "  ret void", "}"]
    return symbol, "\n".join(lines)
