//! The S3 proxy in pods. `docs/guides/s3.md` has the steps.

use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use cloudtaser_rig::lab::s3::start_minio;
use cloudtaser_rig::manual::blocks;
use serde_json::{Value, json};

use crate::support::*;

const MANUAL: &str = "guides/s3.md";

fn rclone_image(team: &Team) -> String {
    let copy = r#"cp -L "$(command -v rclone)" bin/ && mkdir -p lib64 && cp -L /lib64/ld-linux-x86-64.so.2 lib64/"#;
    let image = from_packages("busybox", copy, json!({ "Entrypoint": ["rclone"] })).unwrap();
    let name = format!("{OPEN}/{}/rclone:1", team.namespace);
    push(team, &[image], &name).unwrap();
    name
}

fn rclone(name: &str, image: &str, words: &[&str]) -> Value {
    let variables = json!([{ "name": "RCLONE_CONFIG", "value": "/dev/null" }, { "name": "RCLONE_S3_PROVIDER", "value": "Other" }, { "name": "RCLONE_S3_ENV_AUTH", "value": "true" }]);
    json!({ "name": name, "image": image, "args": words, "env": variables })
}

fn object_from_the_manual(team: &Team, kind: &str, annotations: &Value) -> Value {
    let mut objects = blocks(MANUAL, None, "yaml")
        .unwrap()
        .into_iter()
        .map(|text| serde_saphyr::from_str::<Value>(&text).unwrap());
    let object = objects.find(|object| object["kind"] == kind).unwrap();
    let object = merged(
        object,
        json!({ "metadata": { "namespace": team.namespace } }),
    );
    if kind == "Service" {
        object
    } else {
        merged(
            object,
            json!({ "spec": { "template": { "metadata": { "annotations": annotations } } } }),
        )
    }
}

#[test]
fn a_pods_marker_is_nowhere_in_the_backend_and_a_deployment_reads_it_back() {
    let team = team!();
    let (backend, annotations) = start_minio(team.lab, &team.namespace).unwrap();
    let only_s3 = |changes: Value| {
        merged(
            team.pod(json!({ "metadata": { "annotations": null } })),
            merged(
                json!({ "metadata": { "annotations": annotations } }),
                changes,
            ),
        )
    };
    if is_direct_run() {
        assert_has!(team.refusal(&only_s3(json!({}))), "needs a Port");
        return;
    }
    let image = rclone_image(&team);

    // The marker is a stand-in's file, so the wrapper and the proxy share this pod.
    team.create(&stand_in("db", json!({ "path": team.path })));
    team.wait_at(
        "cloudtasersecret db",
        "{.status.conditions[0].status}",
        "True",
    );
    let endpoint = "--s3-endpoint=$(AWS_ENDPOINT_URL_S3)";
    let writer = merged(
        rclone(
            "writer",
            &image,
            &["copyto", "-L", endpoint, "/db/PW", ":s3:demo/marker"],
        ),
        json!({ "volumeMounts": [{ "name": "db", "mountPath": "/db" }] }),
    );
    let mut reader = rclone("app", &image, &["cat", endpoint, ":s3:demo/marker"]);
    let debug_level = json!({ "name": "CLOUDTASER_LOG_LEVEL", "value": "debug" });
    reader["env"].as_array_mut().unwrap().push(debug_level);
    let spec = json!({
        "initContainers": [writer],
        "containers": [reader],
        "volumes": [{ "name": "db", "secret": { "secretName": "db" } }],
    });
    let output_of = |pod: &Value| team.output(&team.complete(pod), "app");
    let pod = team.complete(&only_s3(json!({ "spec": spec })));
    assert_has!(team.output(&pod, "app"), team.marker);
    let proxys_log = team.output(&pod, cloudtaser_protocol::s3::CONTAINER);
    assert_has!(proxys_log, "carrying out a request");
    assert!(!proxys_log.contains(&team.marker) && !proxys_log.contains(&backend.secret_key));
    assert_has!(backend.shell.run("find data/demo").unwrap(), "marker");
    assert_eq!(files_with(&backend.shell.folder, &team.marker), [""; 0]);
    assert_eq!(team.files_on_the_node_with(&backend.secret_key), "");

    let authority = Authority::new().unwrap();
    let service = format!("s3.{}.svc", team.namespace);
    let identity = authority.issue(std::slice::from_ref(&service)).unwrap();
    let for_others = json!({
        "s3.cloudtaser.io/tls": team.put("tls", json!({ "tls.crt": identity.certificate, "tls.key": identity.key })),
        "s3.cloudtaser.io/clients": team.put("clients", json!({ "reader": "a-secret-key-of-some-length" })),
    });
    team.create(&object_from_the_manual(
        &team,
        "Deployment",
        &merged(annotations.clone(), for_others),
    ));
    team.create(&object_from_the_manual(&team, "Service", &Value::Null));
    team.kubectl("rollout status deployment/s3 --timeout 90s");
    team.create(&json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": { "name": "ca" }, "data": { "ca.pem": authority.pem() } }));
    let words = [
        "cat",
        &format!("--s3-endpoint=https://{service}"),
        "--ca-cert=/ca/ca.pem",
        "--s3-access-key-id=reader",
        "--s3-secret-access-key=a-secret-key-of-some-length",
        ":s3:demo/marker",
    ];
    let reader = merged(
        rclone("app", &image, &words),
        json!({ "volumeMounts": [{ "name": "ca", "mountPath": "/ca" }] }),
    );
    let spec = json!({ "containers": [reader], "volumes": [{ "name": "ca", "configMap": { "name": "ca" } }] });
    assert_has!(
        output_of(&team.pod(json!({ "metadata": { "annotations": null }, "spec": spec }))),
        team.marker
    );

    let mut job = object_from_the_manual(&team, "Job", &annotations);
    job["spec"]["template"]["spec"]["containers"][0]["args"] = json!(["rekey", "demo"]);
    team.create(&job);
    team.wait_for_log("job/encrypt", "Wrote 0 of 1 object");

    let waiting = only_s3(json!({ "spec": { "containers": [script("app", "exec sleep inf")] } }));
    team.create(&waiting);
    let name = waiting["metadata"]["name"].as_str().unwrap();
    team.wait_at(&format!("pod {name}"), "{.status.phase}", "Running");
    let forward = format!(
        "timeout 10 kubectl -n {} port-forward {name} :7848 2>&1 | head -n 1",
        team.namespace
    );
    assert_has!(team.sh(&forward), "port-forward is refused");
    team.sh(&format!(
        "cloudtaser-cli target allow-exec pod/{name} -n {}",
        team.namespace
    ));
    assert_has!(
        team.sh(&forward.replace("timeout 10", "timeout 3")),
        "Forwarding from"
    );

    let behind_a_proxy = json!({ "env": [{ "name": "http_proxy", "value": "http://proxy" }, { "name": "no_proxy", "value": "own" }] });
    let app = merged(script("app", "echo $no_proxy"), behind_a_proxy);
    assert_has!(
        output_of(&only_s3(json!({ "spec": { "containers": [app] } }))),
        "127.0.0.1,",
        ",own"
    );

    let own_keys = merged(
        script("app", ":"),
        json!({ "env": [{ "name": "AWS_ACCESS_KEY_ID", "value": "own" }] }),
    );
    for (changes, words) in [
        (
            json!({ "spec": { "containers": [own_keys] } }),
            "access-key-variables",
        ),
        (json!({ "spec": { "hostNetwork": true } }), "the whole node"),
        (
            json!({ "metadata": { "annotations": { "s3.cloudtaser.io/key": "transit/shop" } } }),
            "is no Transit key",
        ),
        (
            json!({ "metadata": { "annotations": { "s3.cloudtaser.io/credentials": null } } }),
            "also needs",
        ),
    ] {
        assert_has!(team.refusal(&only_s3(changes)), words);
    }
    let stranger = unique("stranger");
    team.make_namespace(&stranger, false);
    let refused = team.attempt(
        &format!("kubectl -n {stranger} create --dry-run=server -f -"),
        &only_s3(json!({})).to_string(),
    );
    assert_has!(failed(refused.unwrap()), "is not enrolled");
}
