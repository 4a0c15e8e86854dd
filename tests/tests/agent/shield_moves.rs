//! A disk as a cloud has it: made for its claim, and attached to one node after another.

use serde_json::json;

use crate::disks::{claim, pod};
use crate::scene::{Scene, merged};

const NAME: &str = "moving";
const PROVISIONER: &str = "disks.example.eu";

pub fn a_provisioned_disk_is_formatted_once_and_follows_its_pod_between_nodes(scene: &Scene) {
    let disk = scene.guest.disk_file(NAME);
    scene.on_disks(&format!("truncate --size 400M {NAME}"));
    provision(scene);
    let start_on = |node: &str| {
        let script = format!(
            "echo {} on {node} >> /data/log; sync; cat /data/log",
            scene.marker
        );
        scene.start(&merged(
            pod(NAME, NAME, &script),
            json!({ "spec": { "nodeSelector": { "rig": node } } }),
        ))
    };

    // Nobody has run `allow-format`.
    scene.guest.attach(NAME, &disk).unwrap();
    start_on("guest");
    scene.delete(&format!("pod {NAME}"));
    scene.wait_until_nothing_is_open();
    scene.guest.detach(NAME).unwrap();

    let spare = scene.lab.add_spare_node().unwrap();
    spare.attach(NAME, &disk).unwrap();
    scene.wait("kubectl get csinode spare -o yaml", "shield.cloudtaser.io");
    assert_has!(
        start_on("spare"),
        format!("on guest\n{} on spare\n", scene.marker)
    );

    // That node fails with the volume mounted.
    scene.lab.lose_spare_node().unwrap();
    scene.sh(&format!(
        "kubectl delete node spare && kubectl -n demo delete pod {NAME} --force --ignore-not-found && \
         kubectl -n cloudtaser-system delete pods --field-selector spec.nodeName=spare --force"
    ));
    scene.guest.attach(NAME, &disk).unwrap();
    assert_eq!(
        start_on("guest").replace(&scene.marker, "-"),
        "- on guest\n- on spare\n- on guest\ndone\n"
    );
    assert!(!scene.disk_shows_marker(NAME));
    let records = scene.sh("cloudtaser-cli source audit");
    assert_eq!(
        records.matches(&format!("claim={NAME} format")).count(),
        1,
        "{records}"
    );
    assert!(records.lines().any(|line| line.contains("node=spare") && line.contains(&format!("claim={NAME} open"))), "{records}");

    scene.delete(&format!("pod/{NAME} pvc/{NAME}"));
    scene.wait_until_nothing_is_open();
    scene.guest.detach(NAME).unwrap();
}

/// The cluster's controller asks for a volume, and this answers as a CSI driver's provisioner does.
fn provision(scene: &Scene) {
    scene.create(&json!({ "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": { "name": NAME }, "provisioner": PROVISIONER }));
    scene.create(&claim(NAME));
    scene.wait(
        &format!("kubectl -n demo get pvc {NAME} -o jsonpath={{.metadata.annotations}}"),
        PROVISIONER,
    );
    let uid = scene.sh(&format!(
        "kubectl -n demo get pvc {NAME} -o jsonpath={{.metadata.uid}}"
    ));
    let on_a_guest = json!({ "key": "rig", "operator": "Exists" });
    let spec = json!({
        "accessModes": ["ReadWriteOnce"], "storageClassName": NAME, "capacity": { "storage": "400Mi" }, "volumeMode": "Block",
        "claimRef": { "namespace": "demo", "name": NAME, "uid": uid }, "local": { "path": format!("/dev/disk/by-id/virtio-{NAME}") },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_a_guest] }] } },
    });
    let metadata = json!({ "name": format!("pvc-{uid}"), "annotations": { "pv.kubernetes.io/provisioned-by": PROVISIONER } });
    scene.create(&json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec }));
    scene.wait(&format!("kubectl -n demo get pvc {NAME}"), "Bound");
}
