"""What disks and careless programs do to files."""

DAMAGES = ("zeroed", "flipped", "cut")


def damage(path, how, rng):
    data = bytearray(path.read_bytes())
    if not data:
        return
    at = int(rng.integers(len(data)))
    if how == "zeroed":
        start = at - at % 4096
        data[start : start + 4096] = bytes(len(data[start : start + 4096]))
    elif how == "flipped":
        data[at] ^= 1 << int(rng.integers(8))
    else:
        del data[at:]
    path.unlink()  # A map that an earlier part of the test left open must not be cut.
    path.write_bytes(data)
