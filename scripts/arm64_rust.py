"""Finds or builds Rust's standard library for arm64."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pins

TRIPLE = "aarch64-unknown-linux-gnu"


def rustc(*arguments: str) -> str:
    return subprocess.run(["rustc", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def installed_sysroot() -> Path | None:
    """The compiler's own, after `rustup target add`."""
    if Path(rustc("--print=target-libdir", f"--target={TRIPLE}")).is_dir():
        return Path(rustc("--print=sysroot"))
    if rustc("--version").split()[1] != pins.RUST_VERSION:
        sys.exit(f"tools.py: this Rust has no standard library for arm64. Run: rustup target add {TRIPLE}")
    return None


def build_sysroot(source: Path, folder: Path) -> None:
    """Only the library itself is built with unstable features. The programs are then built as with rustup's."""
    work = folder / "work"
    shutil.copytree(source / "lib/rustlib/src/rust/library", work)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CARGO_", "RUSTFLAGS"))}
    environment |= {name: os.environ[name] for name in ["CARGO_HOME"] if name in os.environ}
    environment |= {
        "RUSTC_BOOTSTRAP": "1",
        # The bitcode is for link-time optimisation.
        "RUSTFLAGS": "-Zforce-unstable-if-unmarked -Cembed-bitcode=yes -Clinker=aarch64-linux-gnu-gcc",
    }
    command = ["cargo", "build", "--locked", "--release", f"--target={TRIPLE}", "--package=sysroot"]
    command += ["--features=backtrace,panic-unwind", "--target-dir=target"]
    subprocess.run(command, cwd=work, env=environment, stdout=sys.stderr, check=True)
    libraries = folder / "lib/rustlib" / TRIPLE / "lib"
    libraries.mkdir(parents=True)
    for library in (work / "target" / TRIPLE / "release/deps").glob("*.rlib"):
        shutil.copy(library, libraries)
    shutil.rmtree(work)
