"""A hand schedule for a matrix product. It imports nothing, since Tilery and XTC both take it."""


def schedule_by_hand(s, packs: bool = True) -> None:
    s.tile("i", {"i1": 6})
    s.tile("j", {"j1": 128, "j2": 16})
    s.tile("k", {"k1": 256})
    s.interchange(["j", "k", "i", "j1", "k1", "i1", "j2"])
    if packs:
        s.pack_at("k", 1)
    s.unroll({"i1": 6})
    s.vectorize(["j2"])
