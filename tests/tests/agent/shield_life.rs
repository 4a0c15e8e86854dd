//! The rest of a volume's life: XFS, sharing, clones, the copy of a plain claim, rotation, recovery and destruction.

use cloudtaser_rig::manual::blocks;
use serde_json::{Value, json};

use crate::disks::{KEY, claim, pod};
use crate::scene::{Scene, error_of, files_with, merged};

pub fn xfs_is_shared_read_only_cloned_and_grown(scene: &Scene) {
    scene.bind(
        &merged(
            claim("xfs"),
            json!({ "metadata": { "annotations": { "cloudtaser.io/shield-filesystem": "XFS" } } }),
        ),
        "/dev/vdc",
    );
    scene.volumes("allow-format lab demo/xfs");
    assert_has!(
        scene.start(&pod(
            "writer",
            "xfs",
            "echo shared > /data/file; sync; grep /data /proc/mounts"
        )),
        " xfs rw"
    );
    let mut reader = pod(
        "reader",
        "xfs",
        "cat /data/file; touch /data/other 2>&1 || :",
    );
    reader["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    assert_has!(scene.start(&reader), "shared", "Read-only file system");

    // A snapshot of a mounted disk, restored to a larger one, beside its source.
    scene.on_disks("dd if=vdc of=vdd bs=1M conv=notrunc,sparse");
    scene.guest.grow_disk("vdd", "800M").unwrap();
    scene.bind(&claim("clone"), "/dev/vdd");
    let printed = scene.with_claim("clone", "cat /data/file; echo changed > /data/file; df -m /data | awk 'NR > 1 && $2 > 700 {print \"grown\"}'");
    assert_has!(printed, "shared\ngrown");
    assert_has!(scene.volumes("list"), "lab demo/clone, lab demo/xfs");

    scene.delete("pod writer");
    assert_has!(
        scene.sh("kubectl -n demo exec reader -- cat /data/file"),
        "shared"
    );
    scene.delete("pod reader");
    scene.discard("clone", "vdd");
    scene.discard("xfs", "vdc");
}

pub fn a_claim_with_data_is_copied_and_verified(scene: &Scene) {
    scene.node(&format!(
        "mkdir -p /mnt/plain/folder && cd /mnt/plain && echo {} > 'folder/a b' && ln 'folder/a b' hard && ln -s /nowhere soft && \
         mkdir lost+found && echo found > lost+found/1 && truncate -s 1G sparse && mkfifo pipe && chown -R 999:998 . && chmod 2750 folder && touch -d 2020-01-01 hard",
        scene.marker
    ));
    scene.offer("plain", "/mnt/plain", "Filesystem");
    scene.create(&merged(
        claim("plain"),
        json!({ "metadata": { "annotations": null } }),
    ));
    let describe = "cd /data; stat -c '%n %A %u:%g %h %Y' folder folder/* hard soft pipe; stat -c '%A %u:%g' .; stat -c %s sparse; cat hard lost+found/1; ls -A";
    let look_at = |claim: &str| {
        merged(
            pod(claim, claim, describe),
            json!({ "spec": { "securityContext": { "fsGroup": null } } }),
        )
    };
    let original = scene.start(&look_at("plain"));
    let copy = format!(
        "cloudtaser-cli target shield-copy plain copied --key {KEY} --storage-class copied -n demo"
    );
    assert_has!(
        error_of(&scene.workstation, &copy),
        "the pod plain uses plain"
    );
    scene.delete("pod plain");

    scene.offer("copied", "/dev/vdc", "Block");
    scene.volumes("allow-format lab demo/copied");
    // A file changes between the copy and its verification, and keeps its size and time.
    scene.node("echo 1 > /mnt/plain/changing && touch -d 2020-01-01 /mnt/plain/changing");
    let run = |name: &str| scene.start_in_background(name, &format!("{copy}; echo status $?"));
    let log_has = |name: &str, words: &str| scene.wait(&format!("cat {name}.log"), words);
    run("first-copy");
    log_has("first-copy", "Verifying");
    scene.node("echo 2 > /mnt/plain/changing && touch -d 2020-01-01 /mnt/plain/changing");
    assert_has!(
        log_has("first-copy", "status 1"),
        "differs from its source",
        "changing"
    );
    scene.node("rm /mnt/plain/changing");
    // An app was started on the unfinished copy.
    scene.with_claim("copied", "echo mine > /data/app");
    run("refused-copy");
    assert_has!(log_has("refused-copy", "status 1"), "has files already");
    assert_has!(
        scene.with_claim("copied", "cat /data/app; rm /data/app"),
        "mine"
    );
    run("second-copy");
    assert_has!(
        log_has("second-copy", "status "),
        "verified copy",
        "status 0"
    );
    assert_eq!(scene.start(&look_at("copied")), original);
    scene.delete("pod copied");
    assert!(!scene.disk_shows_marker("vdc"));

    run("third-copy");
    log_has("third-copy", "has files already");
    log_has("third-copy", "status 1");
    scene.delete("pvc/plain pv/plain");
    scene.discard("copied", "vdc");
}

pub fn a_rewrapped_volume_opens_with_the_manuals_lines_until_its_key_is_trimmed(scene: &Scene) {
    scene.bind(&claim("aged"), "/dev/vdc");
    scene.volumes("allow-format lab demo/aged");
    scene.with_claim("aged", "echo recovered > /data/file");
    let listed = || {
        let all: Value = serde_json::from_str(&scene.volumes("list --json")).unwrap();
        all["volumes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|volume| volume["claims"][0] == "lab demo/aged")
            .unwrap()
            .clone()
    };
    let id = listed()["id"].as_str().unwrap().to_owned();

    // The manual's machine has the disk and reaches the store. Here those are two, so its disk commands go to the guest.
    scene.lab.open_the_route_to_the_store().unwrap();
    let on_the_guest = r#"set -e -o pipefail
        guest() { ssh -F "$SETTINGS" guest "$@"; }
        cryptsetup() { guest cryptsetup "$@"; }
        mount() { guest mount "$@"; }"#;
    let lines = blocks("guides/volume-shield.md", Some("Open a disk without"), "sh").unwrap()[0]
        .replace("/dev/sdb", "/dev/vdc")
        .replace("/mnt", "/media");
    let node = scene
        .lab
        .node()
        .unwrap()
        .with("SETTINGS", scene.guest.disk_file("ssh"));
    let bash = |script: &str| {
        node.with("SCRIPT", format!("{on_the_guest}\n{script}"))
            .attempt(r#"bash -c "$SCRIPT""#, "")
            .unwrap()
    };
    let recover = || {
        scene.wait_until_nothing_is_open();
        bash(&format!(
            "{lines}\nguest 'cat /media/file && umount /media && cryptsetup close recovered'"
        ))
    };
    let recovered = recover();
    assert_has!(format!("{recovered:?}"), "recovered\\n");

    let unwrap = format!(
        "bao write -field plaintext transit/decrypt/db context=$(printf 'cloudtaser volume:{id}' | base64 -w0) ciphertext=$(bao kv get -field wrapped_key cloudtaser-registry/volumes/keys/{id})"
    );
    let passphrase = scene.sh(&unwrap);
    assert_eq!(passphrase.len(), 88);
    let without_a_header = &blocks("reference/volumes.md", Some("Format"), "sh").unwrap()[0];
    let plain = bash(&format!(
        "disk=/dev/vdc passphrase=$({unwrap})\n{without_a_header}\nguest 'blkid -p /dev/mapper/recovered; cryptsetup close recovered'"
    ));
    assert_has!(format!("{plain:?}"), id, "ext4");
    assert_eq!(files_with(&scene.lab.folder, &passphrase), [""; 0]);
    assert_eq!(
        scene
            .guest
            .feed(
                "cat > /run/log/planted; grep -rlF -f /run/log/planted /var/log /var/lib/kubelet /run/log --devices=skip; rm /run/log/planted",
                &passphrase
            )
            .unwrap(), "/run/log/planted\n");

    scene.sh(&blocks("guides/volume-shield.md", Some("Rotate"), "sh").unwrap()[0]);
    assert_eq!(
        [&listed()["key_version"], &listed()["header_key_version"]],
        [2, 1]
    );
    assert_has!(scene.with_claim("aged", "cat /data/file"), "recovered");
    assert_eq!(listed()["header_key_version"], 2);
    scene.sh(&format!("bao write {KEY}/config min_decryption_version=2"));
    assert_has!(recover().stdout, "recovered\n");

    scene.start(&pod("last", "aged", "true"));
    scene.volumes(&format!("destroy-key {id} --yes"));
    assert_has!(
        scene.sh("kubectl -n demo exec last -- cat /data/file"),
        "recovered"
    );
    scene.delete("pod last");
    scene.refusal_of("aged", "was destroyed");
    assert_has!(recover().stdout, "recovered\n");
    scene.sh(&blocks("guides/volume-shield.md", Some("Rotate"), "sh").unwrap()[0]);
    scene.sh(
        &blocks("guides/volume-shield.md", Some("Destroy"), "sh").unwrap()[1].replace("=2", "=3"),
    );
    assert_has!(recover().stderr, "too old");
    scene.lab.close_the_route_to_the_store().unwrap();
    scene.discard("aged", "vdc");
}
