//! Volume Shield on a real disk: the short path, the order of the teardown, and outages.

use cloudtaser_rig::lab::Part;
use cloudtaser_rig::shell::printed_command;
use serde_json::json;

use crate::disks::{KEY, PLUGIN, claim, pod};
use crate::scene::{Scene, error_of, merged};

/// The claim that the first step leaves, on vdb. It has the marker in `sub/file`.
pub const FIRST: &str = "data-db-0";

pub fn a_claim_is_formatted_when_the_eu_allows_it_and_its_disk_never_shows_the_data(scene: &Scene) {
    scene.sh(&format!(
        "bao secrets enable transit && cloudtaser-cli source grant lab demo/default {KEY}"
    ));
    scene.offer(FIRST, "/dev/vdb", "Block");
    // The marker comes from the store, so this pod is injected too.
    let mut template = pod(
        "db",
        FIRST,
        r#"cat /data/file || echo "$PW" > /data/file; stat -c %g /data/file"#,
    );
    let annotations = scene.pod("", json!({}), &[])["metadata"]["annotations"].take();
    template["spec"]["containers"][0]["volumeMounts"][0]["subPath"] = "sub".into();
    let template = json!({ "metadata": { "labels": { "app": "db" }, "annotations": annotations }, "spec": merged(template["spec"].take(), json!({ "volumes": null })) });
    let claims = [merged(
        claim(FIRST),
        json!({ "metadata": { "name": "data" } }),
    )];
    let spec = json!({ "selector": { "matchLabels": { "app": "db" } }, "template": template, "volumeClaimTemplates": claims });
    scene.create(&json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": { "name": "db" }, "spec": spec }));

    let why = scene.wait(
        "cloudtaser-cli target why db -n demo",
        "no record that it is new",
    );
    assert_eq!(scene.on_disks("du vdb"), "0\tvdb\n");
    let from_the_command = why.find("cloudtaser-cli source").unwrap();
    scene.sh(printed_command(
        why.split_at(from_the_command).1,
        "cloudtaser-cli source volumes allow-format",
    )
    .unwrap());
    assert_has!(scene.log_of("db-0"), "2000\ndone");
    scene.wait("kubectl -n demo get statefulset db", "1/1");
    assert_has!(
        scene.sh(&format!("kubectl -n demo get pvc {FIRST} -o yaml")),
        "cloudtaser.io/opened"
    );
    assert_has!(
        error_of(
            &scene.workstation,
            "cloudtaser-cli target install --set shield.enabled=false"
        ),
        "demo/data-db-0 would no longer open"
    );
    let record = scene.sh("cloudtaser-cli source audit");
    assert_has!(
        record,
        "claim=data-db-0 format transit/keys/db",
        "claim=data-db-0 open"
    );

    // The app has not flushed its file, and the unmount has no Port.
    scene.lab.stop(Part::Port).unwrap();
    scene.delete("statefulset/db pod/db-0");
    scene.wait_until_nothing_is_open();
    scene.lab.start(Part::Port).unwrap();
    scene.node(&format!(
        "echo {} | dd of=/dev/vdg conv=fsync",
        scene.marker
    ));
    assert_eq!(
        ["vdb", "vdg"].map(|disk| scene.disk_shows_marker(disk)),
        [false, true]
    );
    scene.node("dd if=/dev/zero of=/dev/vdg count=1 conv=fsync");
    assert_has!(scene.with_claim(FIRST, "cat /data/sub/file"), scene.marker);
}

pub fn the_disk_stays_attached_until_its_volume_is_closed(scene: &Scene) {
    // The kubelet lets the driver detach the disk once this mount is gone.
    let attached = "grep -c 'volumeDevices/data-db-0/' /proc/mounts || true";
    scene.start(&pod("held", FIRST, "echo unflushed > /data/late"));
    let uid = scene.sh("kubectl -n demo get pod held -o jsonpath={.metadata.uid}");
    scene.node(&format!("pkill -STOP -f '{PLUGIN}'"));
    scene.sh("kubectl -n demo delete pod held --wait=false");
    scene.wait_on_node("journalctl -u kubelet | grep 'target is busy'", &uid);
    assert_eq!(scene.node(attached), "1\n");

    // Without the hold, the kubelet gives the disk up under the mounted file system.
    scene.node("losetup --detach $(losetup --noheadings --output NAME,SIZELIMIT | awk '$2 == 1536 {print $1}')");
    scene.wait_on_node(attached, "0\n");
    assert_has!(
        scene.node("cat /proc/mounts"),
        "cloudtaser-shield-0/mount ext4"
    );
    scene.node(&format!("pkill -CONT -f '{PLUGIN}'"));
    scene.wait("kubectl -n demo get pod held 2>&1", "NotFound");
    scene.wait_until_nothing_is_open();
    assert_has!(
        scene.start(&pod("held", FIRST, "cat /data/late")),
        "unflushed"
    );

    // A kubelet that restarts during a hold forgets its mount.
    let uid = scene.sh("kubectl -n demo get pod held -o jsonpath={.metadata.uid}");
    scene.node(&format!("pkill -STOP -f '{PLUGIN}'"));
    scene.sh("kubectl -n demo delete pod held --wait=false");
    scene.wait_on_node("journalctl -u kubelet | grep 'target is busy'", &uid);
    scene.node(&format!(
        "systemctl restart kubelet && pkill -CONT -f '{PLUGIN}'"
    ));
    scene.wait("kubectl -n demo get pod held 2>&1", "NotFound");
    scene.wait_until_nothing_is_open();
    scene.wait("kubectl -n cloudtaser-system logs -c volumes --selector app.kubernetes.io/name=cloudtaser-node --tail 50", "the kubelet had forgotten");
}

pub fn a_mounted_volume_goes_on_through_outages_and_an_upgrade(scene: &Scene) {
    let writes = |name: &str| {
        scene.sh(&format!("kubectl -n demo exec steady -- sh -c 'echo {name} >> /data/log && sync && cat /data/log'"))
    };
    scene.start(&pod("steady", FIRST, "true"));
    scene.sh("kubectl -n demo create serviceaccount stranger");
    scene.create(&merged(
        pod("stranger", FIRST, "true"),
        json!({ "spec": { "serviceAccountName": "stranger" } }),
    ));
    scene.wait(
        "cloudtaser-cli target why stranger -n demo",
        "demo/stranger in lab has no grant",
    );
    scene.delete("pod stranger");
    assert_has!(
        scene.sh("cloudtaser-cli target uninstall --dry-run"),
        "would no longer open",
        "demo/data-db-0"
    );

    scene.lab.stop(Part::Port).unwrap();
    scene.create(&pod("waiting", FIRST, "cat /data/log"));
    assert_has!(
        scene.wait("cloudtaser-cli target why waiting -n demo", "does not open"),
        "Port"
    );
    scene.node("systemctl restart kubelet");
    scene.sh("kubectl -n cloudtaser-system rollout restart daemonset/cloudtaser-node");
    scene.wait(
        "kubectl -n cloudtaser-system rollout status daemonset/cloudtaser-node --timeout 20s",
        "successfully",
    );
    scene.wait("kubectl -n cloudtaser-system get pods -o jsonpath='[{.items[*].metadata.deletionTimestamp}]'", "[]");
    writes("in the outage");
    scene.guest.grow_disk("vdb", "600M").unwrap();
    scene.wait(
        "kubectl -n demo exec steady -- df -m /data | awk 'NR > 1 && $2 > 500 {print \"grown\"}'",
        "grown",
    );
    assert_has!(
        scene.sh("kubectl -n demo get pod steady"),
        "1/1     Running   0 "
    );

    scene.lab.start(Part::Port).unwrap();
    assert_has!(scene.log_of("waiting"), "in the outage");
    scene.delete("pod waiting");
    assert_has!(writes("after it"), "in the outage\nafter it");
    scene.delete("pod steady");
    scene.wait_until_nothing_is_open();
}
