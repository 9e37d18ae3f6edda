"""Git LFS pointers: the lines of text that a clone holds in place of a large file until it is fetched."""

POINTER = "a Git LFS pointer; run `git lfs pull` to fetch the file itself"
"""What a message says was found."""

_FIRST_WORDS = (b"version https://git-lfs", b"version https://hawser")

START_BYTES = max(map(len, _FIRST_WORDS))
"""How much of a file `is_pointer` needs."""


def is_pointer(start: bytes) -> bool:
    return start.startswith(_FIRST_WORDS)
