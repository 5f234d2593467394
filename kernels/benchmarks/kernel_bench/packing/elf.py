"""Reads and edits 64-bit shared libraries."""

import struct
from pathlib import Path

SYMBOL_BYTES = 24
WEAK, UNIQUE = 2, 10  # a symbol's binding: the upper half of its fifth byte


def section(elf: bytearray, name: str) -> tuple[int, int]:
    """The offset and size of a section."""
    table, stride, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    sections = [struct.unpack_from("<I20xQQ", elf, table + index * stride) for index in range(count)]
    for name_offset, offset, size in sections:
        if elf.startswith(name.encode() + b"\0", sections[names_index][1] + name_offset):
            return offset, size
    raise ValueError(f"the library has no {name} section")


def unshare_symbols(library: Path) -> None:
    """Lets `library` load beside another build of the same source.

    GCC marks C++'s inline variables as unique in the process, so the second build would read the first one's.
    """
    data = bytearray(library.read_bytes())
    start, size = section(data, ".dynsym")
    for place in range(start + 4, start + size, SYMBOL_BYTES):
        if data[place] >> 4 == UNIQUE:
            data[place] = WEAK << 4 | data[place] & 15
    library.write_bytes(data)
