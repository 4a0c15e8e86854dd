"""What has to be installed and built before a test can run."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from find_tests import NEEDS_FULL, Test

# A need is a tool of tools.py, a program of the workspace, or one of these two builds.
STATIC_WRAPPER = "static wrapper"
DIRECT_WRAPPER = "direct wrapper"
NODE_AGENT = "cloudtaser-node-agent"

# In the order of the PATH, where Helm 4 must come before Helm 3.
TOOLS = ["openssl", "kubernetes", "helm", "helm3", "openbao", "vault", "tini", "postgresql", "runtimes", "musl"]
TOOLS += ["node", "runtime", "promtool", "skopeo", "busybox", "servers", "qemu", "guest"]
TOOLS += ["opentofu", "qemu-user", "qemu-arm64", "arm64-guest", "disk-tools"]
TOOLS += ["minio", "garage", "s3-clients", "boto3"]

RIG = {"kubernetes", "helm", "openbao", STATIC_WRAPPER}
RIG |= {"cloudtaser-rig", "cloudtaser-cli", "cloudtaser-port", "cloudtaser-relay", "cloudtaser-operator"}
LAB = RIG | {"node", "runtime", "skopeo", "tini", "busybox", "cloudtaser-images", DIRECT_WRAPPER}
LAB |= {"cloudtaser-node-service", "cloudtaser-s3-proxy"}
GUEST = LAB | {"qemu", "guest", "cloudtaser-release", NODE_AGENT, "cloudtaser-volume-plugin", "disk-tools"}

BY_PROGRAM = {"black_box": RIG, "node": LAB, "agent": GUEST, "guest": GUEST, "trial": LAB | {NODE_AGENT}}
BY_PROGRAM["arm64"] = RIG | {"qemu-user", "qemu-arm64", "arm64-guest", "busybox"}
BY_PROGRAM["agent"] = GUEST | {"minio", "servers"}
# In place of the program's entry.
BY_MODULE = {
    ("black_box", "chart"): {"kubernetes", "helm", "cloudtaser-rig"},
    ("black_box", "installer"): {"cloudtaser-rig", "cloudtaser-cli"},
    ("black_box", "upgrade_in_the_lab"): LAB,
    ("node", "lifecycle"): LAB | {"helm3"},
}
# A module also needs whatever its source, or that of a module that it uses, shows a sign of.
BY_SIGN = {
    "postgresql": r"\bPostgresql\b|\bdatabase::",
    "tini": r"\btini\b",
    "promtool": r"\bpromtool\b",
    "servers": r'"servers"',
    "runtimes": r'"(node|java)"',
    "musl": r'"musl"',
    "opentofu": r"\btofu\b",
    "minio": r"\bMinio\b|\bstart_minio\b|\bLoad::|\bchaos::run\b",
    "garage": r"\bGarage\b",
    "s3-clients": r"\brclone\b",
    "boto3": r"\bpython-with-boto3\b",
    "cloudtaser-s3-proxy": r"\bS3Proxy\b|\bLoad::|\bchaos::run\b",
    "cloudtaser-release": r"\bcloudtaser-release\b",
    DIRECT_WRAPPER: r"\bis_direct\b(?!: false)|wrapper-direct",
}
# A sign of these counts only for the module's tests that need root, which it takes to fetch Debian's packages,
ONLY_WITH_ROOT = {"promtool", "servers"}
# and of these only for those that need --full.
ONLY_WITH_FULL = {"runtimes", "musl", "opentofu", "garage"}


def needs_full(test: Test) -> bool:
    return test.ignored == NEEDS_FULL or not test.target.is_tested


def needs_root(test: Test) -> bool:
    """Both reasons to ignore a test say so, since --full needs root."""
    return test.ignored is not None or test.target.name in ("node", "agent", "guest", "trial", "arm64")


def needs_of(test: Test) -> set[str]:
    if test.target.is_unit:
        return set()
    program = test.target.name
    module = test.name.split("::")[0]
    source = source_with_used_modules(test.file, test.target.source.parent)
    signs = {need for need, sign in BY_SIGN.items() if re.search(sign, source)}
    if not needs_root(test):
        signs -= ONLY_WITH_ROOT
    if not needs_full(test):
        signs -= ONLY_WITH_FULL
    return BY_MODULE.get((program, module), BY_PROGRAM.get(program, RIG)) | signs


@cache
def source_with_used_modules(file: Path, program_folder: Path) -> str:
    """Without `support`, which every module uses and which shows a sign of everything."""
    files = [file]
    for current in files:
        for module in re.findall(r"\bcrate::(\w+)", current.read_text()):
            used = program_folder / f"{module}.rs"
            if module != "support" and used.exists() and used not in files:
                files.append(used)
    return "\n".join(current.read_text() for current in files)
