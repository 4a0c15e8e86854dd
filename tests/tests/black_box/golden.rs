//! What a release stored opens whole in this one. `tests/golden/` has a folder for each format, which never changes.

use std::fs;
use std::time::Duration;

use cloudtaser_link::quic::Close;
use cloudtaser_rig::eu::EuHost;
use cloudtaser_rig::store::{Storage, Store};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/golden/1");

fn golden(file: &str) -> String {
    fs::read_to_string(format!("{GOLDEN}/{file}")).unwrap()
}

#[test]
fn settings_and_audit_records_open_whole() {
    let folder = tempfile::tempdir().unwrap();
    let shell = EuHost::shell_for(folder.path())
        .unwrap()
        .with("GOLDEN", GOLDEN)
        .with("CLOUDTASER_RELAY_DIR", ".");
    fs::write(
        folder.path().join("store-ca.pem"),
        cloudtaser_rig::certificates::Authority::new()
            .unwrap()
            .pem(),
    )
    .unwrap();
    let checked =
        shell.run(r#"cp -r "$GOLDEN"/* . && cloudtaser-port validate --without-key && cloudtaser-relay validate"#);
    assert_has!(checked.unwrap(), "port.toml is valid", "Tenants: 1");
    let records = |text: String| {
        Vec::from_iter(
            text.lines()
                .map(|line| serde_json::from_str::<Value>(line).unwrap()),
        )
    };
    assert_eq!(
        records(shell.run("cloudtaser-cli source audit --json").unwrap()),
        records(golden("audit.jsonl"))
    );
    let archive = "audit-archive/000001-2026-01-02";
    let archived = shell.run(&format!(
        "mkdir -p {archive} && gzip < audit.jsonl > {archive}/prod.shop.allowed.jsonl.gz && : > audit.jsonl && \
         cloudtaser-cli source audit --json"
    ));
    assert_eq!(records(archived.unwrap()), records(golden("audit.jsonl")));
}

#[test]
fn registry_records_come_through_a_change_whole() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
    let eu = EuHost::bootstrap(&folder.path().join("eu"), &store, &[]).unwrap();
    for (record, file, command, changed) in [
        (
            "roster",
            "roster",
            "relay remove relay.example.eu --force",
            "/relays",
        ),
        (
            "clusters/prod",
            "prod",
            "clusters resume prod",
            "/suspended_at",
        ),
        ("tickets", "tickets", "ports rotate-ticket-key", "/keys"),
    ] {
        let path = format!("cloudtaser-registry/data/{record}");
        let mut before: Value =
            serde_json::from_str(&golden(&format!("registry/{file}.json"))).unwrap();
        store
            .admin("POST", &path, json!({ "data": before }))
            .unwrap();
        eu.shell
            .run(&format!("cloudtaser-cli source {command}"))
            .unwrap();
        let mut after = store.admin("GET", &path, "").unwrap()["data"]["data"].take();
        let [old, new] =
            [&mut before, &mut after].map(|object| object.pointer_mut(changed).unwrap().take());
        assert!(
            old != new && (record != "tickets" || new[1] == old[0]),
            "{record}"
        );
        before
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(field, value)| assert_eq!(after[field], *value));
    }

    // Another release's command holds the lock for a moment.
    let (path, until) = (
        "cloudtaser-registry/data/locks/admin",
        Timestamp::now() + Duration::from_secs(3),
    );
    store
        .admin(
            "POST",
            path,
            format!(
                r#"{{"data":{}}}"#,
                golden("registry/lock.json").replace("2026-01-02T03:04:05Z", &until.to_string())
            ),
        )
        .unwrap();
    eu.grant("prod shop/web secret/data/shop").unwrap();
    assert!(Timestamp::now() > until);
}

#[test]
fn the_ports_copy_of_the_registry_opens_whole() {
    let stored = golden("registry-cache.json");
    let written = cloudtaser_registry::Snapshot::from_json(&stored)
        .unwrap()
        .to_json();
    assert_eq!(
        written.parse::<Value>().unwrap(),
        stored.parse::<Value>().unwrap()
    );
}

#[test]
fn what_a_port_remembers_opens_whole() {
    let stored = golden("withdrawals.json");
    let written = cloudtaser_registry::RememberedWithdrawals::from_json(&stored)
        .unwrap()
        .to_json();
    assert_eq!(
        written.parse::<Value>().unwrap(),
        stored.parse::<Value>().unwrap()
    );
}

#[test]
fn a_withdrawal_is_found_on_its_page_and_the_others_stay() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
    let eu = EuHost::bootstrap(&folder.path().join("eu"), &store, &[]).unwrap();
    let path = |record: &str| format!("cloudtaser-registry/data/{record}");
    for (record, file) in [
        ("clusters/prod", "prod"),
        ("withdrawals/9", "withdrawals-page"),
        ("changes", "changes"),
    ] {
        let body = format!(r#"{{"data":{}}}"#, golden(&format!("registry/{file}.json")));
        store.admin("POST", &path(record), body).unwrap();
    }
    let read = |record| store.admin("GET", &path(record), "").unwrap()["data"]["data"].take();
    let rows = || {
        read("withdrawals/9")["rows"]
            .as_str()
            .unwrap()
            .parse::<Value>()
            .unwrap()
    };
    let mut expected = rows();
    expected["prod.shop.api path secret/data/shop"]["stage"] = "lifted".into();
    eu.grant("prod shop/api secret/data/shop").unwrap();
    assert_eq!(rows(), expected);
    assert_eq!(
        read("changes")["latest"][0],
        "00000000000000a1 clusters/prod"
    );
}

#[track_caller]
fn is_kept_whole<T: Serialize + DeserializeOwned>(stored: &Value) {
    assert_eq!(json!(T::deserialize(stored).unwrap()), *stored);
}

#[test]
fn what_parts_of_different_versions_exchange_is_read_and_written_whole() {
    use cloudtaser_control::*;
    let [channel, link, port]: [Value; 3] = ["agent-channel", "link-status", "port-status"]
        .map(|name| golden(&format!("{name}.json")).parse().unwrap());
    is_kept_whole::<Status>(&channel[STATUS_PATH]);
    is_kept_whole::<(Order, Vec<Result<Protected, Refused>>)>(&channel[PROTECT_PATH]);
    is_kept_whole::<Vec<Attempt>>(&channel[ATTEMPTS_PATH]);
    assert!(channel.get(RETIRE_PATH).is_some());
    is_kept_whole::<cloudtaser_kube_api::link::LinkStatus>(&link);
    is_kept_whole::<cloudtaser_port_config::status::Report>(&port);
    let closes = [
        Close::Stopping,
        Close::NotAdmitted,
        Close::Replaced,
        Close::Busy,
        Close::ProtocolError,
    ];
    assert_eq!(
        closes.map(|close| close.code().into_inner()),
        [0, 1, 2, 3, 4]
    );
}

#[test]
fn a_stand_in_is_read_whole_and_keeps_the_fingerprint_that_its_pods_have() {
    use cloudtaser_kube_api::stand_in::CloudTaserSecret;
    let stored: Value = golden("stand-in.json").parse().unwrap();
    is_kept_whole::<CloudTaserSecret>(&stored["object"]);
    let stand_in: CloudTaserSecret = serde_json::from_value(stored["object"].clone()).unwrap();
    assert_eq!(stand_in.spec.fingerprint(), stored["fingerprint"]);
}

#[test]
fn a_chained_log_verifies() {
    let log = golden("audit-chained.jsonl");
    let last: Value = log.lines().last().unwrap().parse().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let verify = format!(
        "cloudtaser-cli source audit verify {GOLDEN}/audit-chained.jsonl --json --key {}",
        last["signer"]
    );
    let printed = EuHost::shell_for(folder.path()).unwrap().run(&verify);
    assert_has!(printed.unwrap(), r#""records": 2"#);
}

#[test]
fn a_grants_file_owns_what_it_owned() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::start(&folder.path().join("store"), Storage::Memory).unwrap();
    let eu = EuHost::bootstrap(&folder.path().join("eu"), &store, &[]).unwrap();
    for (record, file) in [("clusters/prod", "prod"), ("owners/0", "owners-page")] {
        let body = format!(r#"{{"data":{}}}"#, golden(&format!("registry/{file}.json")));
        let path = format!("cloudtaser-registry/data/{record}");
        store.admin("POST", &path, body).unwrap();
    }
    eu.grant("prod shop/web 'secret/data/shop/*' --require-enforced --image example/web:1 --token-period 4h")
        .unwrap();
    let apply = "cloudtaser-cli source grants apply --prune";
    let listed = eu.admin.run(&format!(
        "{apply} {GOLDEN}/grants.toml --dry-run >&2 && head -n 3 {GOLDEN}/grants.toml > none.toml && \
         {apply} none.toml >&2 && cloudtaser-cli source grants list --json"
    ));
    assert_eq!(listed.unwrap().trim(), "[]");
}

#[test]
fn a_namespaces_open_workloads_are_kept_whole() {
    is_kept_whole::<cloudtaser_kube_api::exec_windows::ExecWindows>(
        &golden("exec-windows.json").parse().unwrap(),
    );
}
