//! A Debian host under qemu, with its own kernel and systemd. Whatever happens to its own disk is forgotten.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::eventually_within;
use crate::process::{Daemon, image_root};
use crate::shell::{Ran, Shell};

/// The two ends of the first guest's cable.
pub const HOST_ADDRESS: &str = "10.87.0.1";
pub const GUEST_ADDRESS: &str = "10.87.0.2";

/// Its other disks, which start blank. Each is a file of that name in its folder.
const DISKS: [&str; 6] = ["vdb", "vdc", "vdd", "vde", "vdf", "vdg"];
const DISK_BYTES: u64 = 400 << 20;

const SSH: &str = r#"ssh -F "$SETTINGS" guest "$LINE""#;
const BOOT_PATIENCE: Duration = Duration::from_secs(240);

/// The first three parts of both addresses on a guest's cable. The guest's ends in 2.
pub fn cable(number: u8) -> String {
    format!("10.87.{number}")
}

pub struct Guest {
    /// On the machine that runs qemu.
    outside: Shell,
    folder: PathBuf,
    /// Absent where another process runs it.
    qemu: Option<Daemon>,
}

impl Guest {
    /// Call it in a private network namespace, where each guest has a `number` of its own, from 0. It returns at once: see
    /// [`Guest::wait_until_up`].
    pub fn start(folder: &Path, number: u8, boot_options: &str) -> Result<Self> {
        let cable = cable(number);
        let (qemu, image) = (image_root("qemu")?, image_root("guest")?);
        let (qemu, image) = (qemu.display(), image.display());
        let outside = Shell::new("guest", folder)?.with(
            "QEMU_MODULE_DIR",
            format!("{qemu}/usr/lib/x86_64-linux-gnu/qemu"),
        );
        ensure!(
            !outside.run("ip route show default")?.contains("via"),
            "this network namespace has a route out"
        );
        outside.run(&format!(
            "ip tuntap add tap{number} mode tap && ip address add {cable}.1/24 dev tap{number} && ip link set tap{number} up"
        ))?;
        // One connection carries every command, since a handshake takes seconds under emulation.
        fs::write(
            folder.join("ssh"),
            format!(
                "HostName {cable}.2\nUser root\nIdentityFile \"{image}/ssh-key\"\nBatchMode yes\nLogLevel error\n\
                 StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nConnectTimeout 10\nServerAliveInterval 15\n\
                 ControlMaster auto\nControlPath \"{}/socket\"\nControlPersist 60\n",
                folder.display()
            ),
        )?;
        let mut disks = String::new();
        for name in DISKS {
            File::create(folder.join(name))?.set_len(DISK_BYTES)?;
            disks += &format!("-drive=file={name},id={name},format=raw,if=virtio\n");
        }
        let command = format!(
            "{qemu}/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2
            --library-path={qemu}/lib/x86_64-linux-gnu:{qemu}/usr/lib/x86_64-linux-gnu
            {qemu}/usr/bin/qemu-system-x86_64
            -L={qemu}/usr/share/qemu
            -L={qemu}/usr/share/seabios
            -accel=tcg
            -smp=2
            -m=2048
            -nodefaults
            -display=none
            -serial=stdio
            -kernel={image}/vmlinuz
            -initrd={image}/initrd
            -drive=file={image}/disk.img,format=raw,if=virtio,snapshot=on
            {disks}-monitor=unix:monitor,server=on,wait=off
            -device=virtio-rng-pci
            -netdev=tap,id=cable,ifname=tap{number},script=no,downscript=no
            -device=virtio-net-pci,netdev=cable,romfile=
            -append=console=ttyS0 quiet net.ifnames=0 maxcpus=1 systemd.setenv=CABLE={cable} {boot_options}"
        );
        let words: Vec<_> = command
            .lines()
            .flat_map(|line| line.trim().splitn(2, '='))
            .collect();
        let qemu = outside.with("TMPDIR", folder).daemon("console", &words)?;
        Ok(Self {
            qemu: Some(qemu),
            ..Self::started_in(folder, &outside)
        })
    }

    /// `outside` must be on the guest's network.
    pub fn started_in(folder: &Path, outside: &Shell) -> Self {
        Self {
            outside: outside.with("SETTINGS", folder.join("ssh")),
            folder: folder.into(),
            qemu: None,
        }
    }

    /// Copies a program in.
    pub fn install(&self, program: &Path, to: &str) -> Result<()> {
        let shell = self
            .outside
            .with("FROM", program)
            .with("LINE", format!("cat > {to} && chmod 755 {to}"));
        shell.run(&format!(r#"{SSH} < "$FROM""#)).map(drop)
    }

    fn wait_until(&self, what: &str, attempt: impl FnMut() -> Result<()>) -> Result<()> {
        let console = || self.qemu.as_ref().map(Daemon::log).unwrap_or_default();
        eventually_within(BOOT_PATIENCE, Duration::from_secs(1), what, attempt)
            .with_context(console)
    }

    pub fn wait_until_up(&self) -> Result<()> {
        self.wait_until("the guest to boot", || self.run("true").map(drop))?;
        self.run("echo 1 > /sys/devices/system/cpu/cpu1/online")
            .map(drop)
    }

    pub fn reboot(&self) -> Result<()> {
        self.restart_by(|| self.attempt("systemctl reboot", "").map(drop))
    }

    /// As when its host fails: nothing is stopped first.
    pub fn reset(&self) -> Result<()> {
        let command = "sync && systemd-run --on-active 1 --timer-property AccuracySec=1ms systemctl reboot --force --force";
        self.restart_by(|| self.attempt(command, "").map(drop))
    }

    /// Whatever its kernel has not written to its other disks is lost. Only its own file system is flushed first.
    pub fn cut_power(&self) -> Result<()> {
        self.run("sync --file-system /")?;
        self.restart_by(|| self.tell_qemu("system_reset"))
    }

    pub fn disk_file(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn grow_disk(&self, name: &str, size: &str) -> Result<()> {
        self.tell_qemu(&format!("block_resize {name} {size}"))
    }

    /// As a cloud attaches a disk. It appears as `/dev/disk/by-id/virtio-NAME`.
    pub fn attach(&self, name: &str, file: &Path) -> Result<()> {
        self.tell_qemu(&format!(
            "drive_add 0 if=none,id={name},format=raw,file={}",
            file.display()
        ))?;
        self.tell_qemu(&format!(
            "device_add virtio-blk-pci,id={name}-device,drive={name},serial={name}"
        ))?;
        self.wait_until("the disk", || {
            self.run(&format!("test -b /dev/disk/by-id/virtio-{name}"))
                .map(drop)
        })
    }

    pub fn detach(&self, name: &str) -> Result<()> {
        self.tell_qemu(&format!("device_del {name}-device"))?;
        self.wait_until("the disk to go", || {
            self.run(&format!("test ! -e /dev/disk/by-id/virtio-{name}"))
                .map(drop)
        })
    }

    /// It returns once qemu has answered a second command, and so has finished the first.
    fn tell_qemu(&self, command: &str) -> Result<()> {
        let mut monitor = UnixStream::connect(self.folder.join("monitor"))?;
        monitor.set_read_timeout(Some(BOOT_PATIENCE))?;
        writeln!(monitor, "{command}\ninfo status")?;
        let mut lines = BufReader::new(monitor).lines().map_while(Result::ok);
        ensure!(
            lines.any(|line| line.contains("VM status")),
            "qemu did not take `{command}`"
        );
        Ok(())
    }

    /// It comes back with one processor. Under emulation a reset can leave the second without its timer, which stalls
    /// the kernel.
    fn restart_by(&self, cause: impl FnOnce() -> Result<()>) -> Result<()> {
        const BOOT: &str = "cat /proc/sys/kernel/random/boot_id";
        let before = self.run(BOOT)?;
        cause()?;
        self.outside
            .attempt(r#"ssh -F "$SETTINGS" -O exit guest"#, "")?;
        self.wait_until("the guest to come back", || {
            let now = self.outside.run(&format!(
                r#"ssh -F "$SETTINGS" -o ControlPath=none guest {BOOT}"#
            ))?;
            (now != before)
                .then_some(())
                .context("it has not gone down yet")
        })
    }

    /// Runs a line as root, whether or not it succeeds.
    pub fn attempt(&self, line: &str, input: &str) -> Result<Ran> {
        self.outside.with("LINE", line).attempt(SSH, input)
    }

    pub fn run(&self, line: &str) -> Result<String> {
        self.feed(line, "")
    }

    pub fn feed(&self, line: &str, input: &str) -> Result<String> {
        let ran = self.attempt(line, input)?;
        ensure!(
            ran.status == Some(0),
            "`{line}` failed in the guest:\n{}{}",
            ran.stdout,
            ran.stderr
        );
        Ok(ran.stdout)
    }

    /// Copies what is in a folder of this machine into one of the guest.
    pub fn copy(&self, from: &Path, to: &str) -> Result<()> {
        let shell = self.outside.with("FROM", from).with(
            "LINE",
            format!("mkdir -p {to} && tar -x --no-overwrite-dir -C {to}"),
        );
        shell
            .run(&format!(r#"tar -c -C "$FROM" . | {SSH}"#))
            .map(drop)
    }
}
