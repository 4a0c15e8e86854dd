//! The patch is small, repeatable, and gets along with other webhooks and with meshes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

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
        .map(|item| item["name"].as_str().unwrap())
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
    let drop_ours = |list: &mut Value| {
        list.as_array_mut().unwrap().retain(|item| {
            !item["name"]
                .as_str()
                .unwrap()
                .to_lowercase()
                .starts_with("cloudtaser")
        })
    };
    drop_ours(&mut stripped["initContainers"]);
    drop_ours(&mut stripped["volumes"]);
    assert_has!(
        stripped
            .as_object_mut()
            .unwrap()
            .remove("affinity")
            .unwrap()
            .to_string(),
        r#""kubernetes.io/arch","operator":"In","values":["amd64"]"#
    );
    stripped["containers"][0]
        .as_object_mut()
        .unwrap()
        .remove("startupProbe")
        .unwrap();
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

/// Answers every review with the patch in `PATCH`, prints its port, and ends with its standard input.
const OTHER_WEBHOOK: &str = "
import base64, http.server, json, os, ssl, sys, threading
class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers['Content-Length'])))['request']
        patch = base64.b64encode(os.environ['PATCH'].encode()).decode()
        response = {'uid': request['uid'], 'allowed': True, 'patchType': 'JSONPatch', 'patch': patch}
        self.send_response(200); self.send_header('Content-Type', 'application/json'); self.end_headers()
        self.wfile.write(json.dumps({'apiVersion': 'admission.k8s.io/v1', 'kind': 'AdmissionReview', 'response': response}).encode())
server = http.server.HTTPServer(('', 0), Handler)
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER); tls.load_cert_chain(os.environ['KEY'])
server.socket = tls.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
";

/// Another tool's webhook, for the team's pods with the label `name`. The API server calls them in the order of their names.
struct OtherWebhook(Child);

impl OtherWebhook {
    fn start(team: &Team, name: &str, patch: Value) -> Self {
        let (authority, key) = (Authority::new().unwrap(), unique("webhook"));
        let identity = authority.issue(&[WORKSTATION_ADDRESS.into()]).unwrap();
        std::fs::write(team.folder.join(&key), identity.certificate + &identity.key).unwrap();
        let mark =
            json!({ "op": "add", "path": format!("/metadata/labels/{name}"), "value": "called" });
        let patch = json!([patch.as_array().unwrap().as_slice(), &[mark]].concat());
        let shell = team
            .with("PATCH", patch.to_string())
            .with("KEY", &key)
            .with("SERVER", OTHER_WEBHOOK);
        let mut server = shell.command(r#"python3 -c "$SERVER""#);
        let mut server = server
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let port = BufReader::new(server.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        let webhook = json!({
            "name": "other.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": { "url": format!("https://{WORKSTATION_ADDRESS}:{port}"), "caBundle": data_encoding::BASE64.encode(authority.pem().as_bytes()) },
            "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": team.namespace } },
            "objectSelector": { "matchLabels": { name: "" } },
            "rules": [{ "apiGroups": ["", "apps"], "apiVersions": ["v1"], "resources": ["pods", "deployments"], "operations": ["CREATE"] }],
        });
        team.create(&json!({ "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": { "name": unique(name) }, "webhooks": [webhook] }));
        cloudtaser_rig::until("the other webhook", || {
            // A patch that is meant for a workload fails on a pod.
            let ran = team.dry_run(&labelled(team, &[name]));
            ran.stdout.contains("called") || ran.stderr.contains("/spec/template")
        })
        .unwrap();
        Self(server)
    }
}

impl Drop for OtherWebhook {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        _ = self.0.wait();
    }
}

/// It has the copy step, so that there is a list of init containers for the other webhook to add to.
fn labelled(team: &Team, labels: &[&str]) -> Value {
    let labels = Value::from_iter(labels.iter().map(|label| (*label, "")));
    team.pod(merged(
        with_copy_step(),
        json!({ "metadata": { "labels": labels } }),
    ))
}

fn adding(path: &str, value: Value) -> Value {
    json!({ "op": "add", "path": path, "value": value })
}

#[test]
fn another_webhooks_containers_get_no_secret_unless_the_author_lists_them() {
    let team = team!();
    let container = |path: &str, name: &str| adding(path, script(name, PROVE));
    let _earlier = OtherWebhook::start(
        &team,
        "aa",
        json!([container("/spec/containers/0", "early")]),
    );
    let later = [
        container("/spec/initContainers/0", "late-init"),
        container("/spec/containers/0", "istio-proxy"),
        container("/spec/containers/-", "daprd"),
    ];
    let _later = OtherWebhook::start(&team, "zz", json!(later));
    let all = ["early", "app", "late-init", "istio-proxy", "daprd"];
    let served = |pod: &Value| {
        let name = team.complete(pod);
        assert_eq!(
            names(&team.get(&format!("pod {name}"))["spec"]["initContainers"]),
            ["cloudtaser-init", "late-init"]
        );
        Vec::from_iter(
            all.into_iter()
                .filter(|container| team.output(&name, container) == team.proof()),
        )
    };
    let pod = labelled(&team, &["aa", "zz"]);
    assert_eq!(served(&pod), ["app"]);
    let listing = merged(
        labelled(&team, &["aa", "zz"]),
        json!({ "metadata": { "annotations": { CONTAINERS: "app, +early, +late-init" } } }),
    );
    assert_eq!(served(&listing), ["early", "app", "late-init"]);
    team.admitted(&workload("Deployment", &listing));

    // As a restore makes it, with every container sent by the client.
    let stored = team.admitted(&merged(pod, json!({ "metadata": { "name": "stored" } })));
    let copy = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "copy", "annotations": stored["metadata"]["annotations"] }, "spec": stored["spec"] });
    assert_eq!(served(&copy), ["app"]);
    let mut edited = merged(copy, json!({ "metadata": { "name": "edited" } }));
    let mut containers = edited["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .iter_mut();
    let app = containers
        .find(|container| container["name"] == "app")
        .unwrap();
    (app["command"], app["args"]) = (json!(["sh"]), Value::Null);
    assert_has!(team.refusal(&edited), "keep the command");

    let _of_templates = OtherWebhook::start(
        &team,
        "templates",
        json!([container("/spec/template/spec/containers/-", "agent")]),
    );
    let deployment = |annotations| {
        merged(
            workload("Deployment", &team.pod_with(annotations)),
            json!({ "metadata": { "labels": { "templates": "" } } }),
        )
    };
    assert_has!(
        team.refusal(&deployment(json!({}))),
        "another webhook adds the container agent"
    );
    team.admitted(&deployment(json!({ CONTAINERS: "app" })));

    let with_proxy = team.pod_of(json!([
        script("app", "true"),
        script("queue-proxy", "true")
    ]));
    let is_served =
        |pod: &Value| setting(&team.admitted(pod)["spec"]["containers"][1], "BROKER").is_some();
    assert!(is_served(&with_proxy));
    assert!(!is_served(&merged(
        with_proxy,
        json!({ "metadata": { "labels": { "serving.knative.dev/revision": "web-1" } } })
    )));
}

#[test]
fn the_brokers_port_joins_what_a_mesh_excludes_and_replaces_nothing() {
    let team = team!();
    let exclusions = |pod: Value| {
        let admitted = team.admitted(&pod);
        [ISTIO, LINKERD].map(|key| {
            admitted["metadata"]["annotations"][key]
                .as_str()
                .unwrap_or("none")
                .to_owned()
        })
    };
    assert_eq!(exclusions(team.pod(json!({}))), ["none", "none"]);
    assert_eq!(
        exclusions(team.pod_with(json!({ ISTIO: "5432, 78430", LINKERD: "25,7843" }))),
        ["5432, 78430,7843", "25,7843"]
    );

    let init = |name: &str, words: Value| {
        adding(
            "/spec/initContainers/-",
            json!({ "name": name, "image": "mesh", "args": words }),
        )
    };
    let redirections = [
        init(
            "linkerd-init",
            json!(["--outbound-ports-to-ignore", "4567,4568", "-x"]),
        ),
        init("istio-init", json!(["istio-iptables"])),
    ];
    let _classic = OtherWebhook::start(&team, "zz-classic", json!(redirections));
    let steps = team.admitted(&labelled(&team, &["zz-classic"]))["spec"]["initContainers"].take();
    assert_eq!(
        steps[1]["args"],
        json!(["--outbound-ports-to-ignore", "4567,4568,7843", "-x"])
    );
    assert_eq!(steps[2]["args"], json!(["istio-iptables", "-o", "7843"]));

    let mesh_wide = adding(
        &format!("/metadata/annotations/{}", ISTIO.replace('/', "~1")),
        json!("3306"),
    );
    let _plugin = OtherWebhook::start(
        &team,
        "zz-plugin",
        json!([
            mesh_wide,
            init("istio-validation", json!([])),
            init("linkerd-network-validator", json!([]))
        ]),
    );
    let pod = labelled(&team, &["zz-plugin"]);
    assert_eq!(exclusions(pod.clone()), ["3306,7843", "none"]);
    assert_eq!(
        exclusions(merged(
            pod,
            json!({ "spec": { "initContainers": [script("migrate", "true")] } })
        )),
        ["3306,7843", "7843"]
    );
}

#[test]
fn the_copy_step_follows_an_autoscaler_and_has_no_setting_that_the_pod_lacks() {
    let team = team!();
    let lowered = json!({ "requests": { "cpu": "5m", "memory": "12Mi" }, "limits": { "cpu": "10m", "memory": "24Mi" } });
    let _autoscaler = OtherWebhook::start(
        &team,
        "vpa",
        json!([adding("/spec/containers/0/resources", lowered.clone())]),
    );
    let step_of = |labels: &[&str], changes: Value| {
        let pod = merged(
            labelled(&team, labels),
            json!({ "spec": { "containers": [merged(script("app", "true"), changes)] } }),
        );
        team.admitted(&pod)["spec"]["initContainers"][0].take()
    };
    let large = json!({ "resources": { "requests": { "cpu": "2", "memory": "4Gi" }, "limits": { "cpu": "4", "memory": "8Gi" } } });
    assert_eq!(step_of(&["vpa"], large.clone())["resources"], lowered);
    // A later resize in place cannot change it.
    assert_eq!(
        step_of(&[], large)["resources"]["requests"],
        json!({ "cpu": "10m", "memory": "16Mi" })
    );

    // OpenShift's anyuid allows no profile, and Pod Security's restricted level wants one.
    assert_eq!(
        step_of(&[], json!({}))["securityContext"]["seccompProfile"],
        Value::Null
    );
    let profile = json!({ "type": "RuntimeDefault" });
    assert_eq!(
        step_of(
            &[],
            json!({ "securityContext": { "seccompProfile": profile } })
        )["securityContext"]["seccompProfile"],
        profile
    );
}

#[test]
fn our_volumes_stay_out_of_backups_and_in_no_autoscalers_way() {
    const EXCLUDED: &str = "backup.velero.io/backup-volumes-excludes";
    let team = team!();
    let annotations = json!({ COPY_STEP: "true", EXCLUDED: "cache", FILES: format!("{}#PW=/etc/tls/key", team.path) });
    let name = team.complete(&team.pod_with(annotations));
    let pod = team.get(&format!("pod {name}"));
    let excluded = Vec::from_iter(
        pod["metadata"]["annotations"][EXCLUDED]
            .as_str()
            .unwrap()
            .split(','),
    );
    assert!(excluded.contains(&"cache"));
    // Velero never copies a projected volume, and Cluster Autoscaler only minds an emptyDir that is on a disk.
    for volume in pod["spec"]["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|volume| volume["projected"].is_null())
    {
        assert!(
            excluded.contains(&volume["name"].as_str().unwrap())
                && volume["emptyDir"]["medium"] == "Memory",
            "{volume}"
        );
    }

    let refusal = failed(team.try_kubectl(
        &format!("annotate --overwrite pod {name} {EXCLUDED}=logs"),
        "",
    ));
    team.kubectl(&format!(
        "annotate --overwrite pod {name} {}",
        refusal.rsplit_once("Set ").unwrap().1
    ));
    assert_has!(
        team.refusal(
            &team.pod_with(json!({ "backup.velero.io/backup-volumes": "data,cloudtaser-run" }))
        ),
        "must not reach a backup"
    );
}

#[test]
fn only_pods_that_opt_in_are_touched_and_only_in_enrolled_namespaces() {
    let team = team!();
    let is_injected = |namespace: &str, pod: Value| {
        let line = format!("kubectl -n {namespace} create --dry-run=server -o json -f -");
        team.attempt(&line, &pod.to_string())
            .unwrap()
            .stdout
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
