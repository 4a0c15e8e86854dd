//! The patch is small, repeatable, and gets along with other webhooks and with meshes.

use std::process::Stdio;

use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::lab::WORKSTATION_ADDRESS;
use serde_json::{Value, json};

use crate::support::*;

const ISTIO: &str = "traffic.sidecar.istio.io/excludeOutboundPorts";
const LINKERD: &str = "config.linkerd.io/skip-outbound-ports";

fn names(list: &Value) -> Vec<&str> {
    list.as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap())
        .collect()
}

#[test]
fn taking_our_additions_away_leaves_the_pod_as_it_was_and_twice_equals_once() {
    let team = team!();
    let extras = json!({
        "env": [{ "name": "A", "value": "1" }],
        "volumeMounts": [{ "name": "data", "mountPath": "/data" }],
        "resources": { "limits": { "cpu": "1500m", "memory": "1Gi" } },
        "workingDir": "/data",
    });
    let spec = json!({
        "automountServiceAccountToken": false,
        "initContainers": [merged(script("first", "true"), extras.clone())],
        "containers": [merged(script("app", "true"), extras)],
        "volumes": [{ "name": "data", "emptyDir": {} }],
    });
    let pod = team.pod(json!({ "metadata": { "labels": { "mine": "x" } }, "spec": spec }));
    let once = team.admitted(&pod);
    let again = merged(
        once.clone(),
        json!({ "status": null, "metadata": { "uid": null, "creationTimestamp": null } }),
    );
    let twice = team.admitted(&again);
    assert_eq!(
        (&twice["spec"], &twice["metadata"]["annotations"]),
        (&once["spec"], &once["metadata"]["annotations"])
    );

    let mut stripped = once["spec"].clone();
    assert_eq!(
        stripped["initContainers"].as_array_mut().unwrap().remove(0)["name"],
        "cloudtaser-init"
    );
    let drop_ours = |list: &mut Value| {
        list.as_array_mut().unwrap().retain(|it| {
            !it["name"]
                .as_str()
                .unwrap()
                .to_lowercase()
                .starts_with("cloudtaser")
        })
    };
    drop_ours(&mut stripped["volumes"]);
    for list in ["initContainers", "containers"] {
        let container = &mut stripped[list][0];
        drop_ours(&mut container["env"]);
        drop_ours(&mut container["volumeMounts"]);
        container["command"] = container
            .as_object_mut()
            .unwrap()
            .remove("args")
            .unwrap()
            .as_array()
            .unwrap()[1..]
            .into();
    }
    assert_eq!(
        stripped,
        team.admitted(&merged(pod, json!({ "metadata": { "annotations": null } })))["spec"]
    );

    let other_path = format!("{}-2", team.path);
    let edited = team.admitted(&merged(
        again,
        json!({ "metadata": { "annotations": { PATHS: other_path } } }),
    ));
    assert_eq!(
        setting(&edited["spec"]["containers"][0], "SECRET_PATHS"),
        Some(other_path.as_str())
    );
}

/// Answers every review with the patch in `PATCH`, and ends with its standard input.
const LATER_WEBHOOK: &str = "
import base64, http.server, json, os, ssl, sys, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers['Content-Length'])))['request']
        patch = base64.b64encode(os.environ['PATCH'].encode()).decode()
        response = {'uid': request['uid'], 'allowed': True, 'patchType': 'JSONPatch', 'patch': patch}
        self.send_response(200); self.send_header('Content-Type', 'application/json'); self.end_headers()
        self.wfile.write(json.dumps({'apiVersion': 'admission.k8s.io/v1', 'kind': 'AdmissionReview', 'response': response}).encode())
server = http.server.HTTPServer(('', 9443), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.load_cert_chain('later.pem')
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()
";

#[test]
fn containers_that_a_later_webhook_adds_are_injected_and_a_meshs_are_not() {
    let team = team!();
    let authority = Authority::new().unwrap();
    let identity = authority.issue(&[WORKSTATION_ADDRESS.into()]).unwrap();
    std::fs::write(
        team.folder.join("later.pem"),
        identity.certificate + &identity.key,
    )
    .unwrap();
    let add =
        |path: &str, name: &str| json!({ "op": "add", "path": path, "value": script(name, PROVE) });
    let patch = json!([
        add("/spec/initContainers/0", "late-init"),
        add("/spec/containers/0", "istio-proxy"),
        add("/spec/containers/-", "late")
    ]);
    let mut server = team
        .with("PATCH", patch.to_string())
        .with("SERVER", LATER_WEBHOOK)
        .command(r#"python3 -c "$SERVER""#);
    let mut server = server
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let webhook = json!({
        "name": "later.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": { "url": format!("https://{WORKSTATION_ADDRESS}:9443"), "caBundle": data_encoding::BASE64.encode(authority.pem().as_bytes()) },
        "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": team.namespace } },
        "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"] }],
    });
    team.create(&json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": { "name": "zz-later" }, "webhooks": [webhook] }));
    let pod = team.pod(json!({}));
    cloudtaser_rig::until("the later webhook", || {
        team.dry_run(&pod).stdout.contains("late-init")
    })
    .unwrap();

    let name = team.complete(&pod);
    let spec = &team.get(&format!("pod {name}"))["spec"];
    assert_eq!(
        names(&spec["initContainers"]),
        ["cloudtaser-init", "late-init"]
    );
    for (container, is_served) in [
        ("late-init", true),
        ("app", true),
        ("late", true),
        ("istio-proxy", false),
    ] {
        assert_eq!(
            team.output(&name, container) == team.proof(),
            is_served,
            "{container}"
        );
    }
    drop(server.stdin.take());
    server.wait().unwrap();
}

#[test]
fn the_brokers_port_joins_each_meshs_outbound_exclusions() {
    let team = team!();
    let exclusions = |annotations: Value| {
        let admitted = team.admitted(&team.pod_with(annotations));
        [ISTIO, LINKERD].map(|key| {
            admitted["metadata"]["annotations"][key]
                .as_str()
                .unwrap()
                .to_owned()
        })
    };
    assert_eq!(exclusions(json!({})), ["7843", "7843"]);
    assert_eq!(
        exclusions(json!({ ISTIO: "5432, 78430", LINKERD: "25,7843" })),
        ["5432, 78430,7843", "25,7843"]
    );
    team.sh(&format!(
        "kubectl annotate namespace {} {LINKERD}=3306",
        team.namespace
    ));
    assert_eq!(exclusions(json!({})), ["7843", "3306,7843"]);
}

#[test]
fn only_pods_that_opt_in_are_touched_and_only_in_enrolled_namespaces() {
    let team = team!();
    let is_injected = |namespace: &str, pod: Value| {
        team.feed(
            &format!("kubectl -n {namespace} create --dry-run=server -o json -f -"),
            &pod.to_string(),
        )
        .unwrap()
        .contains("/cloudtaser/wrapper")
    };
    assert!(is_injected(&team.namespace, team.pod(json!({}))));
    assert!(!is_injected(
        &team.namespace,
        team.pod_with(json!({ INJECT: "false" }))
    ));
    for (namespace, enrolled) in [
        (unique("plain"), false),
        (unique("gke"), true),
        ("kube-system".into(), true),
    ] {
        team.make_namespace(&namespace, enrolled);
        assert!(!is_injected(&namespace, team.pod(json!({}))), "{namespace}");
    }
}
