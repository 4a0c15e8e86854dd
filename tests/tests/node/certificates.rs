//! A stand-in's certificate in real pods. The black-box tests have the kinds of keys and the refusals.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use cloudtaser_rig::lab::Part;
use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use serde_json::{Value, json};

use crate::rotation::NGINX_FILES;
use crate::support::*;

/// Mounts a PKI engine with the store's default kind of key, and grants its role. Its root goes into the file `MOUNT.pem`.
fn pki(team: &Team) -> String {
    let mount = unique("pki");
    team.sh(&format!(
        "set -e; bao secrets enable -path {mount} pki
        bao write -field certificate {mount}/root/generate/internal common_name=root key_type=ec ttl=100h > {mount}.pem
        bao write {mount}/roles/web allowed_domains=shop.svc allow_subdomains=true ttl=1h"
    ));
    team.grant(&format!("{mount}/sign/web"));
    mount
}

fn mounting_tls(team: &Team, container: Value) -> Value {
    let container = merged(
        container,
        json!({ "volumeMounts": [{ "name": "tls", "mountPath": "/etc/tls" }] }),
    );
    let spec = json!({ "restartPolicy": "Always", "containers": [container], "volumes": [{ "name": "tls", "secret": { "secretName": "tls" } }] });
    team.pod(json!({ "metadata": { "name": "web", "annotations": null }, "spec": spec }))
}

#[test]
#[ignore = "needs --full"]
fn nginx_serves_through_three_renewals_and_a_ports_restart_with_no_failed_handshake() {
    let team = team!(alone);
    let seconds = if is_full_run() { 120 } else { 24 };
    let image = format!("{OPEN}/debian/nginx:renewed");
    let config = json!({ "Cmd": ["/usr/sbin/nginx"], "User": "999" });
    push(
        &team,
        &[from_packages("servers", NGINX_FILES, config).unwrap()],
        &image,
    )
    .unwrap();
    let mount = pki(&team);
    let certificate = json!({
        "path": format!("{mount}/sign/web"),
        "dnsNames": ["$(POD_NAME).$(POD_NAMESPACE).shop.svc"],
        "ipAddresses": ["$(POD_IP)"],
        "ttl": format!("{seconds}s"),
    });
    team.create(&stand_in(
        "tls",
        json!({ "certificate": certificate, "rotation": "signal" }),
    ));
    team.create(&mounting_tls(
        &team,
        json!({ "name": "nginx", "image": image }),
    ));
    let address = team.wait_at("pod web", "{.status.podIP}", "10.");
    let ask = |name: &str| {
        format!(
            "curl -sS --cacert {mount}.pem --resolve {name}:8443:{address} -w '\\n%{{certs}}' https://{name}:8443"
        )
    };
    team.wait(&ask(&address), "welcome");

    let name = format!("web.{}.shop.svc", team.namespace);
    let serial_number = || {
        let answer = team.sh(&ask(&name));
        let line = answer
            .lines()
            .find_map(|line| line.strip_prefix("Serial Number:"));
        line.unwrap_or_else(|| panic!("{answer}"))
            .trim()
            .replace(':', "")
    };
    let mut seen = BTreeSet::new();
    let mut serve_until = |what: &str, is_done: &dyn Fn(usize) -> bool| {
        let deadline = Instant::now() + Duration::from_secs(2 * seconds);
        while !is_done(seen.len()) {
            assert!(Instant::now() < deadline, "waited in vain for {what}");
            seen.insert(serial_number());
        }
    };
    serve_until("the first renewal", &|certificates| certificates == 2);
    // The second one meets a Port that is down. In direct mode, that changes nothing.
    team.lab.stop(Part::Port).unwrap();
    if !is_direct_run() {
        serve_until("a renewal to fail", &|_| {
            team.kubectl("logs web -c nginx")
                .contains("is not renewed yet")
        });
    }
    team.lab.start(Part::Port).unwrap();
    serve_until("two more renewals", &|certificates| certificates == 4);
    assert_eq!(
        team.get("pod web")["status"]["containerStatuses"][0]["restartCount"],
        0
    );

    if !is_direct_run() {
        let recorded = team.sh("cloudtaser-cli source audit").replace(':', "");
        seen.iter()
            .for_each(|serial_number| assert_has!(recorded, serial_number));
    }
    let holders = team.files_on_the_node_with("BEGIN PRIVATE KEY");
    let pod = team.get("pod web")["metadata"]["uid"].take();
    let own = holders
        .lines()
        .find(|file| file.contains(pod.as_str().unwrap()))
        .unwrap();
    let key = team
        .lab
        .node()
        .unwrap()
        .with("KEY", own)
        .run(r#"sed -n 9p "$KEY""#)
        .unwrap();
    let holders = team.files_on_the_node_with(key.trim());
    assert!(
        !holders.is_empty()
            && holders
                .lines()
                .all(|file| file.contains("/cloudtaser-run/")),
        "{holders}"
    );
}

#[test]
fn one_command_has_a_pod_signalled_and_a_deployment_replaced_with_new_certificates() {
    let team = team!();
    let certificate =
        json!({ "path": format!("{}/sign/web", pki(&team)), "commonName": "web.shop.svc" });
    team.create(&stand_in("tls", json!({ "certificate": certificate })));
    team.create(&stand_in("db", json!({ "path": team.path })));
    let line = "show() { echo $1 $(sha256sum < /etc/tls/tls.key); }; trap 'show signalled' HUP; show started; while sleep 1; do :; done";
    let pod = mounting_tls(&team, script("app", line));
    team.create(&workload("Deployment", &pod));
    team.create(&merged(
        pod,
        json!({ "metadata": { "annotations": { ROTATION: "signal" } } }),
    ));
    let first_key = team
        .wait_for_log("web -c app", "started")
        .rsplit("started")
        .next()
        .unwrap()
        .trim()
        .to_owned();
    team.wait_for_log("deployment/deployment -c app", "started");
    let first_pod = team.kubectl("get pods -l app=deployment -o name");

    let reissue =
        |name: &str| format!("cloudtaser-cli target reissue {name} -n {}", team.namespace);
    assert_has!(error_of(&team, &reissue("db")), "gives no certificate");
    assert_has!(team.sh(&reissue("tls")), "Asked 2 pods");
    let log = team.wait_for_log("web -c app", "\nsignalled");
    assert_eq!(log.matches(&first_key).count(), 1, "{log}");
    team.kubectl(&format!(
        "wait --for delete {} --timeout 90s",
        first_pod.trim()
    ));
    team.wait_for_log("deployment/deployment -c app", "started");
    team.wait(
        &format!("kubectl -n {} get events", team.namespace),
        "there are new values for tls.crt, tls.key",
    );
}

#[test]
fn a_pod_that_is_not_replaced_restarts_its_app_with_the_certificate_that_it_got_in_time() {
    let team = team!();
    let mount = pki(&team);
    let certificate =
        json!({ "path": format!("{mount}/sign/web"), "commonName": "web.shop.svc", "ttl": "30s" });
    team.create(&stand_in("tls", json!({ "certificate": certificate })));
    let line = "echo key $(sha256sum < /etc/tls/tls.key); exec sleep inf";
    let pod = mounting_tls(&team, script("app", line));
    team.create(&workload("Deployment", &pod));
    team.wait_for_log("deployment/deployment -c app", "key ");
    team.kubectl("rollout pause deployment/deployment");

    team.wait_for_log("deployment/deployment -c app", "asks to be replaced");
    team.sh(&format!("bao delete {mount}/roles/web"));
    team.wait_until("the app to start with another key", || {
        let log = team.kubectl("logs deployment/deployment -c app");
        let keys = BTreeSet::from_iter(log.lines().filter(|line| line.starts_with("key ")));
        (keys.len() > 1).then_some(())
    });
}
