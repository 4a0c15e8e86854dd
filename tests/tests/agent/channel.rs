//! The control channel, and an agent that runs as a service of its host.

use std::fs;

use cloudtaser_rig::certificates::Authority;
use cloudtaser_rig::guest::GUEST_ADDRESS;
use cloudtaser_rig::release;
use serde_json::{Value, json};

use crate::scene::Scene;
use crate::vectors::{PROTECTED, child};

pub const OWN_SECRETS: &str =
    "--set mtls.secretRefs.controller.secretName=own,mtls.secretRefs.agent.secretName=unused";
pub const HOST_PORT: u16 = 7900;

/// The body, and then the status code.
pub fn call(scene: &Scene, port: u16, path: &str, options: &str) -> String {
    let curl =
        format!("curl -sk -w ' %{{http_code}}' {options} https://{GUEST_ADDRESS}:{port}{path}");
    scene.workstation.attempt(&curl, "").unwrap().stdout
}

pub fn only_the_operator_gives_orders(scene: &Scene) {
    let secret = |name: &str, entry: &str| {
        scene.sh(&format!(
            "kubectl -n cloudtaser-system get secret {name} -o jsonpath='{{.data.{}}}' | base64 -d",
            entry.replace('.', r"\.")
        ))
    };
    let own: Value =
        serde_json::from_str(&secret("cloudtaser-control-certificates", "operator.json")).unwrap();
    let own = ["pem", "key_pem"]
        .map(|field| own["certificates"][0][field].as_str().unwrap())
        .concat();
    fs::write(scene.workstation.folder.join("operator.pem"), own).unwrap();
    fs::write(
        scene.workstation.folder.join("agent.pem"),
        ["tls.crt", "tls.key"]
            .map(|key| secret("cloudtaser-ebpf-tls", key))
            .concat(),
    )
    .unwrap();

    let call = |path, options| call(scene, 7844, path, options);
    assert_has!(
        call("/status", "--cert operator.pem"),
        r#""kernel_tier":1"#,
        r#""lsm_count":13"#,
        " 200"
    );
    assert_has!(
        call("/healthz", "--cert operator.pem"),
        r#"{"enforcement_vectors":{"agent_maps":"enforced""#
    );
    assert_has!(
        call("/readyz", "--cert operator.pem"),
        r#""enforcement_gaps":[]"#
    );
    assert_eq!(
        [call("/healthz", ""), call("/readyz", "")],
        [" 200", " 200"]
    );
    for (path, method) in [
        ("/status", "GET"),
        ("/v1/protect", "POST"),
        ("/v1/attempts", "POST"),
        ("/v1/retire", "POST"),
    ] {
        assert!(
            self::call(scene, 7844, path, &format!("-X {method}")).ends_with(" 401"),
            "{path}"
        );
    }
    assert_eq!(
        [
            call("/status", "--cert agent.pem"),
            call("/status", "--cert operator.pem --tls-max 1.2")
        ],
        [" 000", " 000"]
    );
}

pub fn a_host_service_runs_on_the_users_own_certificates(scene: &Scene) {
    release::gather_programs(&scene.workstation).unwrap();
    let build = "set -e; openssl genpkey -algorithm ed25519 -out release.key
        cloudtaser-release --key release.key --url https://r.example --programs programs release";
    scene.workstation.for_cargo().run(build).unwrap();
    scene
        .guest
        .install(
            &scene
                .workstation
                .folder
                .join("release/0.1.0/cloudtaser-node-agent_0.1.0_amd64.deb"),
            "/srv/agent.deb",
        )
        .unwrap();
    scene.sh("kubectl label node guest cloudtaser.io/host-agent=true");
    scene.wait_on_node(
        "pgrep -f '^[^ ]*cloudtaser-node-agent ' || echo gone",
        "gone",
    );
    scene.node("dpkg -i /srv/agent.deb && mkdir -p /etc/cloudtaser-node-agent");

    // One CA for both sides, and certificates that allow any use.
    let authority = Authority::new().unwrap();
    let put = |name: &str, text: &str| {
        scene
            .guest
            .feed(&format!("cat > /etc/cloudtaser-node-agent/{name}"), text)
            .unwrap()
    };
    let give = |name: &str| {
        let identity = authority.issue(&[name.into()]).unwrap();
        put(
            "tls.crt",
            &format!("\u{feff}{}", identity.certificate.replace('\n', "\r\n")),
        );
        put("tls.key", &identity.key);
        identity.certificate + &identity.key
    };
    give("192.0.2.1");
    assert_has!(
        scene
            .guest
            .attempt("cloudtaser-node-agent run", "")
            .unwrap()
            .stderr,
        "it lacks ca.crt"
    );
    put("ca.crt", &authority.pem());
    put("options", &format!("OPTIONS=--port={HOST_PORT}"));
    scene.node("systemctl enable --now cloudtaser-node-agent");

    let operator = authority.issue(&["operator.example".into()]).unwrap();
    fs::write(
        scene.workstation.folder.join("operator.pem"),
        operator.certificate.clone() + &operator.key,
    )
    .unwrap();
    let data = json!({ "tls.crt": operator.certificate, "tls.key": operator.key, "ca.crt": authority.pem() });
    let secret = json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": "own" }, "stringData": data });
    scene
        .workstation
        .feed(
            "kubectl -n cloudtaser-system create -f -",
            &secret.to_string(),
        )
        .unwrap();
    scene.sh(&format!(r#"kubectl patch cloudtasernode guest --type merge -p '{{"spec": {{"address": "{GUEST_ADDRESS}:{HOST_PORT}"}}}}'"#));
    assert_has!(
        scene.node_is("AgentConnected", "TLSHandshakeFailed"),
        "did not sign the agent's certificate"
    );
    scene.upgrade(OWN_SECRETS);
    scene.wait(
        "kubectl get cloudtasernodes -o wide",
        "must name mtls.serverName or, without that, the node's address",
    );

    let (process, agents) = (
        scene.node("pgrep -f '^[^ ]*cloudtaser-node-agent '"),
        give(GUEST_ADDRESS),
    );
    scene.node_is("Ready", "Enforced");
    assert_eq!(
        scene.node("pgrep -f '^[^ ]*cloudtaser-node-agent '"),
        process
    );
    fs::write(scene.workstation.folder.join("agent.pem"), agents).unwrap();
    assert_has!(
        call(scene, HOST_PORT, "/v1/retire", "-X POST --cert agent.pem"),
        "gives no orders 403"
    );
    assert!(!scene.can_read(&child(scene, PROTECTED)));
    scene.create(&scene.pod("hosted", json!({}), &[("app", "exec sleep 4000001")]));
    assert!(!scene.can_read(&scene.process("sleep 4000001")));
}

/// No package source of the rig has cert-manager. So this fills the Secrets that the chart's `Certificate` objects ask
/// for, in its default encodings.
pub fn the_secrets_that_cert_manager_is_asked_for_serve_the_channel(scene: &Scene) {
    let definition = |kind: &str| {
        let (plural, anything) = (
            format!("{}s", kind.to_lowercase()),
            json!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true }),
        );
        let version = json!({ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": anything } });
        let spec = json!({ "group": "cert-manager.io", "scope": "Namespaced", "names": { "kind": kind, "plural": plural }, "versions": [version] });
        let metadata = json!({ "name": format!("{plural}.cert-manager.io") });
        json!({ "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec })
    };
    ["Certificate", "Issuer"]
        .iter()
        .for_each(|kind| scene.create(&definition(kind)));
    scene.sh(r#"set -e; kubectl wait --for condition=Established crd --all
        helm upgrade cloudtaser "$CHART" -n cloudtaser-system -f "$CLOUDTASER_LAB_VALUES" --set mtls.certManager.enabled=true
        mkdir issued && cd issued && key() { openssl ecparam -genkey -noout -name prime256v1 -out $1; }
        key ca.key && openssl req -x509 -key ca.key -subj /CN=cloudtaser-ca -out ca.crt
        kubectl -n cloudtaser-system get certificates -o jsonpath='{range .items[*]}{.spec.secretName} {.spec.dnsNames[0]} {.spec.usages[1]}{"\n"}{end}' |
        while read -r secret name side _; do
          [ "$name" ] || continue
          key tls.key && openssl req -x509 -key tls.key -CA ca.crt -CAkey ca.key -subj / -out tls.crt \
            -addext "subjectAltName=critical,DNS:$name" -addext "extendedKeyUsage=${side}Auth" \
            -addext keyUsage=critical,digitalSignature -addext basicConstraints=critical,CA:FALSE
          kubectl -n cloudtaser-system create secret generic $secret --type kubernetes.io/tls \
            --from-file tls.crt --from-file tls.key --from-file ca.crt
        done"#);
    scene.upgrade("--set mtls.certManager.enabled=true");
    let verified = format!(
        "curl -sS --cacert issued/ca.crt --resolve cloudtaser-ebpf:7844:{GUEST_ADDRESS} https://cloudtaser-ebpf:7844/status"
    );
    assert_eq!(
        scene.sh(&format!("{verified} -o /dev/null -w '%{{http_code}}'")),
        "401"
    );
    scene.create(&scene.pod("issued", json!({}), &[("app", "exec sleep 4000002")]));
    assert!(!scene.can_read(&scene.process("sleep 4000002")));
    scene.upgrade("");
}
