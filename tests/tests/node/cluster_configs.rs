//! One config for many namespaces.

use serde_json::{Value, json};

use crate::support::*;

fn apply(team: &Team, name: &str, spec: Value) {
    let spec = merged(
        json!({ "namespaceSelector": { "matchLabels": { team.namespace.as_str(): "member" } } }),
        spec,
    );
    let object = json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "ClusterCloudTaserConfig", "metadata": { "name": name }, "spec": spec });
    team.feed("kubectl apply -f -", &object.to_string())
        .unwrap();
}

fn join(team: &Team, namespace: &str) {
    team.sh(&format!(
        "kubectl label namespace {namespace} {}=member",
        team.namespace
    ));
}

#[test]
fn a_later_namespace_gets_the_shared_secret_and_a_label_alone_grants_nothing() {
    let team = team!();
    let (name, later) = (unique("smtp"), format!("{}-later", team.namespace));
    let common = format!("secret/data/{name}");
    team.feed(
        &format!("bao write {common} -"),
        &json!({ "data": { "SMTP": "shared" } }).to_string(),
    )
    .unwrap();
    team.sh(&format!(
        "cloudtaser-cli source grant lab '{}-*/default' {common}",
        team.namespace
    ));
    apply(
        &team,
        &name,
        json!({ "template": { "secretPaths": [common] } }),
    );
    team.make_namespace(&later, true);
    for namespace in [&later, &team.namespace] {
        join(&team, namespace);
        team.wait(
            &format!("kubectl -n {namespace} get cloudtaserconfigs"),
            &name,
        );
    }
    let pod = |annotations| {
        let changes = json!({ "metadata": { "name": "reader", "annotations": annotations } });
        merged(
            team.pod_of(json!([script("app", "echo got $SMTP")])),
            changes,
        )
    };
    let by_config = pod(json!({ PATHS: null, CONFIG: name }));
    team.feed(
        &format!("kubectl -n {later} create -f -"),
        &by_config.to_string(),
    )
    .unwrap();
    team.wait(
        &format!("kubectl -n {later} logs reader -c app"),
        "got shared",
    );
    team.create(&by_config);
    team.why("reader", &format!("the store denied {common}"));
    assert_has!(
        team.refusal(&pod(json!({ PATHS: null }))),
        "A copy has to be named"
    );

    team.sh(&format!(
        "kubectl delete clustercloudtaserconfig {name} && kubectl -n {later} delete pod reader"
    ));
    team.wait(
        &format!("kubectl -n {later} get cloudtaserconfigs"),
        "No resources",
    );
}

#[test]
fn with_sync_copies_follow_and_without_it_they_are_made_once_and_neither_overwrites() {
    let team = team!();
    let [synced, once, taken] = ["synced", "once", "taken"].map(unique);
    let spec = |sync, path, labels| json!({ "sync": sync, "template": { "secretPaths": [path] }, "labels": labels, "annotations": { "note": path } });
    let copy = |name: &str| {
        format!(
            "kubectl -n {} get cloudtaserconfig {name} -o json",
            team.namespace
        )
    };
    let status =
        |name: &str| format!("kubectl get clustercloudtaserconfig {name} -o jsonpath={{.status}}");
    team.create(&config(&taken, json!({ "secretPaths": ["kv/own"] })));
    join(&team, &team.namespace);
    for (name, sync) in [(&synced, true), (&once, false), (&taken, true)] {
        apply(
            &team,
            name,
            spec(sync, "kv/first", json!({ "old": "label" })),
        );
        team.wait(&status(name), &team.namespace);
    }
    assert_has!(
        team.sh(&status(&taken)),
        format!(r#""conflicts":["{}"]"#, team.namespace),
        r#""namespaces":[]"#
    );

    team.kubectl(&format!("label cloudtaserconfig {synced} others=label"));
    for (name, sync) in [(&once, false), (&taken, true), (&synced, true)] {
        apply(
            &team,
            name,
            spec(sync, "kv/second", json!({ "new": "label" })),
        );
    }
    let followed: Value = serde_json::from_str(&team.wait(&copy(&synced), "kv/second")).unwrap();
    assert_eq!(
        followed["metadata"]["labels"],
        json!({ "new": "label", "others": "label" })
    );
    assert_eq!(followed["metadata"]["annotations"]["note"], "kv/second");
    assert!(!(team.sh(&copy(&once)) + &team.sh(&copy(&taken))).contains("kv/second"));

    team.kubectl(&format!(
        "delete cloudtaserconfig {once} {synced} --wait=false"
    ));
    team.wait(&copy(&synced), "kv/second");
    apply(&team, &synced, spec(true, "sys/mounts", json!({})));
    team.wait(&status(&synced), "spec.template.secretPaths");
    apply(&team, &synced, spec(true, "kv/second", json!({})));
    team.sh(&format!("kubectl label namespace {0} {0}-", team.namespace));
    team.wait(&copy(&synced), "NotFound");
    assert_eq!(
        team.kubectl("get cloudtaserconfigs -o jsonpath={.items[*].metadata.name}"),
        taken
    );
    team.sh(&format!(
        "kubectl delete clustercloudtaserconfig {synced} {once} {taken}"
    ));
}
