"""Builds the disk, kernel and initramfs of a plain Debian host for qemu. It needs root."""

from __future__ import annotations

import hashlib
import lzma
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

PACKAGES = (
    "systemd systemd-sysv dbus udev kmod procps iproute2 busybox-static openssh-server sudo curl ca-certificates "
    "containerd runc containernetworking-plugins iptables gdb-minimal bpftool cryptsetup-bin dmsetup"
)
# Debian's kernel has these as modules, so an initramfs must mount the disk.
BOOT_MODULES = ["virtio_pci", "virtio_blk", "virtio_net", "virtio_rng", "crc32c_generic", "ext4"]
UNUSED_MODULES = [
    "kernel/sound",
    *(f"drivers/{name}" for name in ["gpu", "media", "iio", "infiniband", "scsi", "staging", "usb"]),
    *(f"drivers/net/{name}" for name in ["ethernet", "wireless"]),
]
UNUSED_UNITS = [
    *(f"{name}.service" for name in ["getty-static", "getty@tty1", "serial-getty@ttyS0", "systemd-firstboot"]),
    *(f"{name}.service" for name in ["ldconfig", "e2scrub_reap"]),
    *(f"{name}.timer" for name in ["apt-daily", "apt-daily-upgrade", "dpkg-db-backup", "fstrim"]),
]
INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
mount -t ext4 /dev/vda /new
mount --move /dev /new/dev
exec switch_root /new /sbin/init
"""
# It comes last, so that services under test start before there is a network. The boot options set CABLE.
NETWORK_UNIT = """[Unit]
After=multi-user.target
[Service]
Type=oneshot
ExecStart=/bin/sh -ec 'ip address add $$CABLE.2/24 dev eth0; ip link set eth0 up; ip route add default via $$CABLE.1'
"""


def revision() -> str:
    """Changes whenever this recipe does."""
    return hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]


def build(suite: str, folder: Path) -> None:
    """Writes disk.img, vmlinuz, initrd and root's ssh key into the folder."""
    root = folder / "root"
    folder.mkdir()
    bootstrap(suite, root)
    kernel = unpack_kernel(root)
    configure(root)
    write_initramfs(root, kernel)
    (root / f"boot/vmlinuz-{kernel}").rename(folder / "vmlinuz")
    output(["mke2fs", "-q", "-t", "ext4", "-d", root, folder / "disk.img", "4G"])
    shutil.rmtree(root)


def output(command: list[str | Path], folder: Path | None = None, feed: bytes = b"") -> bytes:
    return subprocess.run(command, cwd=folder, input=feed, stdout=subprocess.PIPE, check=True).stdout


def debian_mirror() -> str:
    mirrors = output(["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]).decode().split()
    mirror = os.environ.get("CLOUDTASER_DEBIAN_MIRROR") or next(iter(mirrors), "")
    return mirror or sys.exit("tools.py: apt knows no Debian mirror. Set CLOUDTASER_DEBIAN_MIRROR to one")


def bootstrap(suite: str, root: Path) -> None:
    kernel = """export APT_CONFIG=$MMDEBSTRAP_APT_CONFIG
        apt-get download $(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')"""
    # Private namespaces keep its mounts off the host.
    apart = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    options = ["--quiet", "--mode=root", "--variant=apt", f"--include={PACKAGES}", f"--customize-hook={kernel}"]
    output([*apart, "mmdebstrap", *options, suite, root, debian_mirror()], root.parent)


def unpack_kernel(root: Path) -> str:
    """Returns its version. Installing the package would pull in initramfs-tools, which takes minutes."""
    package = next(root.parent.glob("linux-image-*.deb"))
    unused = [f"--exclude=*/{name}" for name in UNUSED_MODULES]
    output(["tar", "-x", "--keep-directory-symlink", *unused], root, output(["dpkg-deb", "--fsys-tarfile", package]))
    package.unlink()
    kernel = next((root / "boot").glob("vmlinuz-*")).name.removeprefix("vmlinuz-")
    output(["chroot", root, "depmod", kernel])
    return kernel


def configure(root: Path) -> None:
    key = root.parent / "ssh-key"
    output(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
    files = {
        "root/.ssh/authorized_keys": key.with_suffix(".pub").read_text(),
        "etc/machine-id": f"{uuid.uuid4().hex}\n",
        "etc/hostname": "guest\n",
        "etc/hosts": "127.0.0.1 localhost guest\n",
        "etc/resolv.conf": "",
        "etc/.updated": "",
        "var/.updated": "",
        "etc/systemd/system/rig-network.service": NETWORK_UNIT,
    }
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(content)
    units = root / "etc/systemd/system"
    (units / "multi-user.target.wants/rig-network.service").symlink_to("../rig-network.service")
    # Only a guest that becomes a node starts it.
    (units / "multi-user.target.wants/containerd.service").unlink()
    for unit in UNUSED_UNITS:
        (units / unit).symlink_to("/dev/null")


def write_initramfs(root: Path, kernel: str) -> None:
    tree = root.parent / "initramfs"
    for name in ["bin", "dev", "modules", "new"]:
        (tree / name).mkdir(parents=True)
    busybox = Path(shutil.copy(root / "bin/busybox", tree / "bin"))
    steps = output(["chroot", root, "modprobe", "-S", kernel, "--show-depends", "-a", *BOOT_MODULES]).decode()
    modules = dict.fromkeys(line.split()[1] for line in steps.splitlines() if line.startswith("insmod"))
    for place, module in enumerate(module for module in modules if "crc32c-intel" not in module):
        content = (root / module.lstrip("/")).read_bytes()
        (tree / f"modules/{place:02}.ko").write_bytes(lzma.decompress(content) if module.endswith(".xz") else content)
    (tree / "init").write_text(INIT)
    (tree / "init").chmod(0o755)
    archive = output([busybox, "cpio", "-o", "-H", "newc"], tree, output(["find", "."], tree))
    (root.parent / "initrd").write_bytes(archive)
    shutil.rmtree(tree)
