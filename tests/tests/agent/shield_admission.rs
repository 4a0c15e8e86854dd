//! What admission makes of shielded claims and their pods.

use serde_json::{Value, json};

use crate::disks::{KEY, SHIELD, claim, pod};
use crate::scene::{Scene, failed, merged, succeeded};

pub fn no_claim_that_asks_to_be_shielded_stays_in_the_clear(scene: &Scene) {
    let attempt = |words: &str, object: &Value| scene.kubectl(&format!("{words} -f -"), object);
    let annotated = |annotations: Value| {
        merged(
            claim("tried"),
            json!({ "metadata": { "annotations": annotations } }),
        )
    };
    for (mistaken, words) in [
        (annotated(json!({ SHIELD: "true" })), "transit/keys/NAME"),
        (
            annotated(json!({ SHIELD: null, "cloudtaser.io/Sheild": KEY })),
            "would not be encrypted",
        ),
        (
            annotated(json!({ "cloudtaser.io/shield-filesystem": "zfs" })),
            "neither ext4 nor xfs",
        ),
        (
            merged(
                claim("tried"),
                json!({ "spec": { "accessModes": ["ReadWriteMany"] } }),
            ),
            "two nodes",
        ),
    ] {
        assert_has!(failed(attempt("create", &mistaken)), words);
    }
    assert_has!(
        failed(attempt("create -n default", &claim("tried"))),
        "cloudtaser.io/inject=true"
    );

    // A pod that is older than its claim is made again.
    let template = json!({ "metadata": { "labels": { "app": "early" } }, "spec": pod("", "tried", "true")["spec"] });
    let spec = json!({ "selector": { "matchLabels": { "app": "early" } }, "template": template });
    scene.create(&json!({ "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": "early" }, "spec": spec }));
    scene.wait("kubectl -n demo get pods -l app=early", "Pending");
    let as_a_chart_has_it = merged(
        claim("tried"),
        json!({ "spec": { "volumeMode": "Filesystem" } }),
    );
    for _ in 0..2 {
        assert_eq!(
            succeeded(attempt(
                "apply -o jsonpath={.spec.volumeMode}",
                &as_a_chart_has_it
            )),
            "Block"
        );
    }
    scene.wait(
        "kubectl -n demo get pods -l app=early -o yaml",
        "shield.cloudtaser.io",
    );

    scene.create(&merged(
        claim("plain"),
        json!({ "metadata": { "name": "data-old-7", "annotations": null } }),
    ));
    let annotate =
        |words: &str| scene.kubectl(&format!("annotate --overwrite pvc {words}"), &Value::Null);
    succeeded(annotate("data-old-7 example.com/other=1"));
    assert_has!(
        failed(annotate(&format!("data-old-7 {SHIELD}={KEY}"))),
        "shield-copy"
    );
    assert_has!(
        failed(annotate(&format!("tried {SHIELD}-"))),
        "cannot be changed or removed"
    );
    let stateful_set = |name: &str| {
        let spec = merged(
            spec.clone(),
            json!({ "volumeClaimTemplates": [claim("data")] }),
        );
        attempt(
            "create --dry-run=server",
            &json!({ "apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": { "name": name }, "spec": spec }),
        )
    };
    succeeded(stateful_set("new"));
    assert_has!(failed(stateful_set("old")), "data-old-7 exists without");

    let mut raw = pod("raw", "tried", "true");
    raw["spec"]["containers"][0] = merged(
        raw["spec"]["containers"][0].take(),
        json!({ "volumeMounts": null, "volumeDevices": [{ "name": "data", "devicePath": "/dev/x" }] }),
    );
    assert_has!(failed(attempt("create", &raw)), "in the clear");
    raw["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"] = "later".into();
    succeeded(attempt("create --dry-run=server", &claim("later")));
    scene.create(&raw);
    assert_has!(
        failed(attempt("create", &claim("later"))),
        "the pod raw waits"
    );

    scene.sh("kubectl create namespace strict && kubectl label namespace strict cloudtaser.io/inject=true pod-security.kubernetes.io/enforce=restricted");
    let mut ephemeral = pod("scratch", "", "true");
    let template =
        json!({ "metadata": { "annotations": { SHIELD: KEY } }, "spec": claim("scratch")["spec"] });
    ephemeral["spec"]["volumes"] =
        json!([{ "name": "data", "ephemeral": { "volumeClaimTemplate": template } }]);
    scene.wait_for("shield.cloudtaser.io", || {
        attempt("create -n strict --dry-run=server -o yaml", &ephemeral)
    });
    scene.sh(
        "kubectl -n demo delete --wait=false deployment/early pod/raw pvc/tried pvc/data-old-7",
    );
}
