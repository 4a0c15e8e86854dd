#!/usr/bin/env python3
"""Writes scripts/locks/ from pins.py: each file that a tool or its dependencies consist of, with its hash.

Usage: lock_tools.py [TOOL...]
The locks for conda-forge are those of this machine's architecture.
"""

from __future__ import annotations

import asyncio
import os
import platform
import subprocess
import sys
import tempfile
from hashlib import sha256
from pathlib import Path

import pins
import tools

# What the oldest machine that runs the tests has: Debian 12.
GLIBC_MINOR = 36
PYTHON_VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]


def lock_pypi(tool: str) -> None:
    """pip picks the wheels that each Python would install on each machine."""
    hashes: dict[str, set[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        for machine in pins.PLATFORMS:
            tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))]
            for python in PYTHON_VERSIONS:
                command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", folder]
                command += ["--python-version", python, *(f"--platform={tag}_{machine}" for tag in tags)]
                subprocess.run([*command, *pins.PYPI[tool]], check=True)
        for wheel in Path(folder).iterdir():
            name, version = wheel.name.split("-")[:2]
            hashes.setdefault(f"{name}=={version}", set()).add(sha256(wheel.read_bytes()).hexdigest())
    entries = [
        " \\\n    ".join([pin, *(f"--hash=sha256:{digest}" for digest in sorted(hashes[pin]))])
        for pin in sorted(hashes)
    ]
    write(pins.pypi_lock(tool), entries)


async def lock_conda_forge(machine: str, wanted: dict[str, list[str]]) -> None:
    rattler = tools.import_rattler()
    gateway = rattler.Gateway(cache_dir=tools.cache_folder() / "conda/index")
    system = {"__unix": "0", "__linux": "6.1", "__glibc": f"2.{GLIBC_MINOR}"}
    virtual = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in system.items()
    ]
    subdirs = [pins.PLATFORMS[machine], "noarch"]
    for tool, specs in wanted.items():
        records = await rattler.solve(["conda-forge"], specs, gateway, subdirs, virtual_packages=virtual)
        if tool == "rust-source":
            # It depends on a second compiler, which is not used.
            records = [record for record in records if record.name.normalized == "rust-src"]
        records.sort(key=lambda record: record.file_name)
        lines = [f"{record.sha256.hex()} {record.subdir}/{record.file_name}" for record in records]
        write(pins.conda_lock(tool, machine), lines)


def write(lock: Path, lines: list[str]) -> None:
    lock.parent.mkdir(parents=True, exist_ok=True)
    lock.write_text("".join(f"{line}\n" for line in lines))


def main() -> None:
    machine = platform.machine()
    known = [*pins.PYPI, *pins.conda_forge(machine)]
    names = sys.argv[1:] or known
    for name in names:
        if name not in known:
            sys.exit(f"lock_tools.py: no tool is named {name}. There are: {', '.join(known)}")
    tools.cache_folder().mkdir(parents=True, exist_ok=True)
    for tool in pins.PYPI:
        if tool in names:
            lock_pypi(tool)
    wanted = {tool: specs for tool, specs in pins.conda_forge(machine).items() if tool in names}
    asyncio.run(lock_conda_forge(machine, wanted))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)


if __name__ == "__main__":
    main()
