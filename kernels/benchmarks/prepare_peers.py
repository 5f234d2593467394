"""Packs the peers that run.py compares with into small archives, from their PyPI wheels. Needs no GPU."""

import argparse
import re
import shutil
import tarfile
import tempfile
from pathlib import Path

from kernel_bench.archive import FOLDER, PYTHON, archive_path
from kernel_bench.packing import attention, blocks, gemm
from kernel_bench.packing.wheels import download

FAMILIES = {"gemm": gemm, "attention": attention, "blocks": blocks}


def prepare(family: str, python: str) -> Path:
    with tempfile.TemporaryDirectory() as scratch:
        wheels, tree, packed = Path(scratch, "wheels"), Path(scratch, "tree"), Path(scratch, "packed")
        download(FAMILIES[family].WHEELS, python, wheels)
        FAMILIES[family].fill(wheels, tree)
        with tarfile.open(packed, "w:xz") as archive:
            for entry in sorted(tree.iterdir()):
                archive.add(entry, entry.name)
        FOLDER.mkdir(exist_ok=True)
        for old in FOLDER.glob(archive_path(family, "*").name):
            old.unlink()
        return Path(shutil.move(packed, archive_path(family, python)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--python-version", default=PYTHON, metavar="3.N", help="of the machine with the GPU (default: %(default)s)")
    add(
        "--only",
        choices=FAMILIES,
        help="gemm: for moe-*, mega-* and dense-*; blocks: for index-* and block-*; attention: for the rest",
    )
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+", options.python_version):
        parser.error(f"--python-version takes a version such as 3.12, not {options.python_version!r}")
    for family in [options.only] if options.only else FAMILIES:
        path = prepare(family, options.python_version)
        print(f"{path}: {path.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
