"""Blanks the GPU code that a library never launches, so that the library compresses well.

CUDA loads a module when one of its kernels is first launched, so the blanked images are never read.
"""

import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import triton

from kernel_bench.packing.elf import section

MAGIC = 0xBA55ED50


def keep_kernels(library: Path, names: Sequence[str]) -> None:
    """Zeroes, in place, every module of `library` but those with an sm_90 kernel that mentions one of `names`."""
    data = bytearray(library.read_bytes())
    missing = set(names)
    for start, first_image, end in _modules(data):
        code = _hopper_code(data[start:end])
        found = {name for name in names if name.encode() in code}
        missing -= found
        if not found:
            _blank_images(data, first_image, end)
    if missing:
        raise ValueError(f"{library.name} has no sm_90 kernel named {', '.join(sorted(missing))}")
    library.write_bytes(data)


def _modules(elf: bytearray) -> Iterator[tuple[int, int, int]]:
    """Where each fat binary (one for a source file) starts, where its images start, and where it ends."""
    start, size = section(elf, ".nv_fatbin")
    stop = start + size
    while start < stop:
        magic, header, body = struct.unpack_from("<I2xHQ", elf, start)
        if magic != MAGIC:
            raise ValueError(f"no fat binary starts at byte {start}")
        yield start, start + header, start + header + body
        start += header + body


def _hopper_code(module: bytearray) -> bytes:
    # The images are compressed, and Triton ships the tool that unpacks them.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "module.fatbin").write_bytes(module)
        command = [triton.knobs.nvidia.cuobjdump.path, "--extract-elf", "all", "module.fatbin"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return b"".join(path.read_bytes() for path in Path(folder).glob("*.sm_90*.cubin"))


def _blank_images(data: bytearray, start: int, end: int) -> None:
    while start < end:
        header, body = struct.unpack_from("<4xIQ", data, start)
        data[start + header : start + header + body] = bytes(body)
        start += header + body
