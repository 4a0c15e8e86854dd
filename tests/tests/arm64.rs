//! The arm64 programs, under emulation. They are cross-built first, so only `scripts/test --full` runs this.
#![allow(clippy::unwrap_used)]

#[macro_use]
#[path = "common/checks.rs"]
mod checks;

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::eu::{EuHost, RelayHost};
use cloudtaser_rig::free_address;
use cloudtaser_rig::kubernetes::Kubernetes;
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::{build_folder, image_root, search_path};
use cloudtaser_rig::shell::Shell;
use cloudtaser_rig::store::{Storage, Store};

static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/build-arm64");
    let shell = Shell::new("build", &build_folder().unwrap()).unwrap();
    let target = build_folder().unwrap().join("..");
    shell
        .for_cargo()
        .with("CARGO_TARGET_DIR", target)
        .run(script)
        .unwrap()
        .trim()
        .into()
});

/// The agent runs as in its DaemonSet: with two capabilities, which on Debian do not allow `perf_event_open`.
const INIT: &str = r#"#!/usr/bin/busybox sh
/usr/bin/busybox mkdir -p /commands /proc /sys /dev && /usr/bin/busybox --install -s /commands
export PATH=/commands
mount -t proc proc /proc && mount -t sysfs sys /sys && mount -t devtmpfs dev /dev
mkdir /dev/shm && mount -t tmpfs shm /dev/shm
mount -t bpf bpf /sys/fs/bpf && mount -t securityfs security /sys/kernel/security
ip link set lo up
echo "on $(uname -m), with perf_event_paranoid $(cat /proc/sys/kernel/perf_event_paranoid)"
CLOUDTASER_LOG_LEVEL=debug /usr/bin/setpriv --bounding-set=-all,+bpf,+perfmon /agent run --cert-dir /tls --require-lsm false > /log 2>&1 &
while kill -0 $! && ! grep -q tier= /log; do sleep 1; done
cat /log
poweroff -f
"#;

#[test]
fn the_wrapper_the_port_and_the_relay_deliver_a_secret() {
    let folder = tempfile::tempdir().unwrap();
    let place = |name: &str| folder.path().join(name);
    let shims = Shell::new("shims", &place("bin"))
        .unwrap()
        .with("BUILT", &*PROGRAMS);
    shims
        .run(
            r#"for name in cloudtaser-cli cloudtaser-operator cloudtaser-port cloudtaser-relay cloudtaser-wrapper; do
              printf '#!/bin/sh\nexec qemu-aarch64-static -L "%s/root" "%s/%s" "$@"\n' "$BUILT" "$BUILT" $name > $name && chmod +x $name
            done"#,
        )
        .unwrap();
    let path = format!(
        "{}:{}",
        shims.folder.display(),
        search_path().unwrap().display()
    );
    let emulated = |shell: Shell| shell.with("PATH", &path);

    let store = Store::start(&place("store"), Storage::Memory).unwrap();
    let kubernetes = Arc::new(Kubernetes::start(&place("kubernetes")).unwrap());
    let relay = RelayHost::start_from(
        &emulated(Shell::new("relay", &place("relay")).unwrap()),
        free_address(),
    )
    .unwrap();
    let mut eu = EuHost::bootstrap(&place("eu"), &store, &[]).unwrap();
    eu.shell = emulated(eu.shell);
    eu.admin = emulated(eu.admin);
    eu.add_relay(&relay).unwrap();
    let token = eu.introduce("prod").unwrap();
    let port = eu.start_port().unwrap();
    let operator_shell = emulated(Shell::new("operator", &place("operator")).unwrap());
    let operator = Operator::start_from(
        &kubernetes,
        &operator_shell,
        "operator",
        free_address(),
        &[],
    )
    .unwrap();
    kubernetes
        .shell
        .step(&operator.activate_command(), &token)
        .unwrap();

    store
        .put("secret/data/shop/db", r#"{"PW":"from arm64"}"#)
        .unwrap();
    eu.grant("prod shop/web secret/data/shop/db").unwrap();
    let pod = kubernetes.pod("shop/web").unwrap();
    let pod_token = kubernetes.pod_token(&pod, POD_TOKEN_AUDIENCE).unwrap();
    let mut container = emulated(shims);
    for (name, value) in operator
        .wrapper_settings(&pod, &pod_token, "secret/data/shop/db")
        .unwrap()
    {
        container = container.with(&name, value);
    }
    assert_eq!(
        container.run("cloudtaser-wrapper printenv PW").unwrap(),
        "from arm64\n"
    );
    assert_has!(
        eu.shell.run("cloudtaser-cli source audit verify").unwrap(),
        "Checked 2 records"
    );
    for daemon in [&port, &relay.daemon, &operator.daemon] {
        let command =
            fs::read_to_string(format!("/proc/{}/cmdline", daemon.pid().unwrap())).unwrap();
        assert!(command.starts_with("qemu-aarch64-static"), "{command}");
    }
}

#[test]
fn the_agent_passes_its_self_test_and_fails_it_without_bpf_lsm() {
    let folder = tempfile::tempdir().unwrap();
    let shell = Shell::new("guest", folder.path()).unwrap();
    let shell = shell
        .with("BUILT", &*PROGRAMS)
        .with("GUEST", image_root("arm64-guest").unwrap());
    let shell = shell
        .with("QEMU", image_root("qemu-arm64").unwrap())
        .with("BUSYBOX", image_root("busybox").unwrap());
    shell.run(r#"mkdir -p root/tls && cp -a "$GUEST/usr" root && ln -s usr/lib root/lib && cp "$BUILT/cloudtaser-node-agent" root/agent"#).unwrap();
    let authority = Authority::new().unwrap();
    let identity = authority.issue(&["127.0.0.1".into()]).unwrap();
    for (name, content) in [
        ("tls/ca.crt", authority.pem()),
        ("tls/tls.crt", identity.certificate),
        ("tls/tls.key", identity.key),
        ("init", INIT.into()),
    ] {
        fs::write(folder.path().join("root").join(name), content).unwrap();
    }
    shell.run(r#"cd root && chmod +x init && find . | PATH=$PATH:$BUSYBOX/bin:$BUSYBOX/usr/bin busybox cpio -o -H newc > ../initrd"#).unwrap();

    // The guest has no network device and no disk.
    let boot = |options: &str| {
        let qemu = r#"libraries=$QEMU/lib/x86_64-linux-gnu:$QEMU/usr/lib/x86_64-linux-gnu
            timeout 900 "$QEMU/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2" --library-path "$libraries" "$QEMU/usr/bin/qemu-system-aarch64" \
              -machine virt -cpu neoverse-n1 -m 1024 -nodefaults -display none -serial stdio -no-reboot \
              -kernel "$GUEST/vmlinuz" -initrd initrd -append "console=ttyAMA0 quiet panic=-1 $OPTIONS""#;
        shell.with("OPTIONS", options).run(qemu).unwrap()
    };
    let log = boot("");
    assert_has!(
        log,
        "on aarch64, with perf_event_paranoid 3",
        "a breakpoint is tried",
        "tier=1"
    );
    assert_has!(boot("lsm=landlock,lockdown,yama"), "tier=3");
}
