//! Disks that are not what they should be. None is written to, until an administrator says so.

use crate::disks::claim;
use crate::scene::Scene;

const SECTORS: u32 = 400 << 11;

/// Runs `work`, and checks that the disk is byte for byte as it was.
#[track_caller]
fn leaves_as_it_was(scene: &Scene, disk: &str, work: impl FnOnce()) {
    scene.on_disks(&format!("cp {disk} before"));
    work();
    scene.wait_until_nothing_is_open();
    scene.node("sync");
    scene.on_disks(&format!("cmp {disk} before && rm before"));
}

pub fn a_disk_that_reads_as_zeros_or_fails_is_left_as_it_was(scene: &Scene) {
    // Reads come from one device, while writes always reach the real disk.
    let table = |reads: &str| format!("'0 {SECTORS} delay {reads} 0 0 /dev/vdc 0 0'");
    let read_from = |reads: &str| {
        scene.node(&format!("dmsetup reload flaky --table {} && dmsetup resume flaky && blockdev --flushbufs /dev/mapper/flaky", table(reads)))
    };
    scene.node(&format!(
        "dmsetup create zeros --table '0 {SECTORS} zero' && dmsetup create errors --table '0 {SECTORS} error' && dmsetup create flaky --table {}",
        table("/dev/mapper/errors")
    ));
    scene.bind(&claim("flaky"), "/dev/mapper/flaky");
    scene.volumes("allow-format lab demo/flaky");
    leaves_as_it_was(scene, "vdc", || {
        _ = scene.refusal_of("flaky", "cannot read the disk")
    });
    read_from("/dev/vdc");
    scene.with_claim("flaky", "echo kept > /data/file");
    scene.wait_until_nothing_is_open();

    leaves_as_it_was(scene, "vdc", || {
        read_from("/dev/mapper/errors");
        scene.refusal_of("flaky", "cannot read the disk");
        read_from("/dev/mapper/zeros");
        scene.volumes("allow-format lab demo/flaky --replaces-a-volume");
        scene.refusal_of("flaky", "does not show that one's header");
        scene.volumes("restore-header lab demo/flaky");
        scene.create(&crate::disks::pod("flaky", "flaky", "true"));
        scene.wait(
            "kubectl -n demo get events",
            "does not decrypt to the volume",
        );
        scene.delete("pod flaky");
    });
    read_from("/dev/vdc");
    assert_has!(scene.with_claim("flaky", "cat /data/file"), "kept");
    scene.discard("flaky", "vdc");
    scene.node("dmsetup remove --retry flaky && dmsetup remove --retry zeros errors");
}

/// Puts the null cipher into both copies of the metadata, with checksums that fit.
const NULL_CIPHER: &str = r#"python3 -c '
import hashlib
with open("vdc", "r+b") as disk:
    for start in [0, 16384]:
        disk.seek(start)
        copy = bytearray(disk.read(16384).replace(b"aes-xts-plain64", b"cipher_null-ecb"))
        copy[448:512] = bytes(64)
        copy[448:480] = hashlib.sha256(copy).digest()
        disk.seek(start)
        disk.write(copy)
'"#;

pub fn a_foreign_signature_and_an_altered_header_are_refused_and_a_header_is_restored(
    scene: &Scene,
) {
    scene.on_disks("/sbin/mke2fs -q -t ext4 -E nodiscard vdc");
    scene.bind(&claim("altered"), "/dev/vdc");
    scene.volumes("allow-format lab demo/altered");
    leaves_as_it_was(scene, "vdc", || {
        _ = scene.refusal_of("altered", "it has the signature ext4")
    });
    scene.on_disks("dd if=/dev/zero of=vdc bs=1M count=1 conv=notrunc");
    scene.with_claim("altered", "echo kept > /data/file");
    scene.wait_until_nothing_is_open();

    // The first header's first sector never reached the disk, so the EU has not heard that it is complete.
    let id = scene.sh("kubectl -n demo get pvc altered -o jsonpath={.metadata.uid}");
    scene.sh(&format!(
        "bao kv patch cloudtaser-registry/volumes/keys/{id} state=formatting"
    ));
    scene.on_disks("dd if=/dev/zero of=vdc bs=4k count=1 conv=notrunc");
    assert_has!(scene.with_claim("altered", "cat /data/file"), "kept");
    scene.wait_until_nothing_is_open();

    for (damage, words) in [
        (NULL_CIPHER, "a LUKS header that has been altered"),
        (
            "dd if=/dev/zero of=vdc bs=4k seek=10 count=1 conv=notrunc",
            "key slot is damaged",
        ),
        (
            "dd if=/dev/urandom of=vdc bs=1M count=16 conv=notrunc",
            "does not show that one's header",
        ),
    ] {
        scene.on_disks(damage);
        if damage == NULL_CIPHER {
            assert_has!(
                scene.node("cryptsetup luksDump /dev/vdc"),
                "cipher: cipher_null-ecb"
            );
        }
        leaves_as_it_was(scene, "vdc", || {
            assert_has!(scene.refusal_of("altered", words), "restore-header")
        });
        scene.volumes("restore-header lab demo/altered");
        assert_has!(scene.with_claim("altered", "cat /data/file"), "kept");
        scene.wait_until_nothing_is_open();
    }
    scene.discard("altered", "vdc");
}
