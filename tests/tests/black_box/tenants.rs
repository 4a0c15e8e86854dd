//! One tenant's file is that tenant's trouble, and a removal removes or fails.

use std::fs;

use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::free_address;
use cloudtaser_rig::shell::printed_command;
use rustix::process::Signal;

use crate::support::{Rig, error_of, shown_by};

const STATUS: &str = "cloudtaser-relay status";

#[test]
fn a_bad_file_affects_one_tenant_and_no_removal_and_a_missing_folder_is_a_fault() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let shell = &rig.relay.shell;
    let relay = |words: &str| shell.run(&format!("cloudtaser-relay {words}")).unwrap();
    let [kept, stolen] = [(); 2].map(|()| SecretKey::generate().public());
    for name in ["acme", "leaving", "last"] {
        relay(&format!(
            "tenant add {name} --port-key {kept} --port-key {stolen}"
        ));
    }
    let admitted = || {
        shell
            .attempt(&format!("{STATUS} --json"), "")
            .unwrap()
            .stdout
            .parse::<serde_json::Value>()
            .unwrap()["tenants"]
            .to_string()
    };
    let metrics = free_address();
    fs::write(
        shell.folder.join("relay.toml"),
        format!("version = 1\nmetrics_listen = '{metrics}'"),
    )
    .unwrap();
    shown_by(shell, STATUS, "4 tenants");

    shell.run("cp tenants/acme.toml tenants/acme.old.toml; echo 'max_streams = 5,000' >> tenants/acme.toml").unwrap();
    relay("tenant remove leaving");
    assert!(admitted().contains("acme") && !admitted().contains("leaving"));
    relay(&format!("tenant remove acme --port-key {stolen}"));
    assert_eq!(
        [kept, stolen].map(|key| admitted().matches(&key.to_string()).count()),
        [2, 1]
    );
    assert!(
        !fs::read_to_string(shell.folder.join("tenants/acme.toml"))
            .unwrap()
            .contains(&stolen.to_string())
    );

    rig.relay.daemon.restart().unwrap();
    app.is_served();
    shown_by(shell, STATUS, "2 tenants");
    assert_has!(
        error_of(shell, STATUS),
        "acme.toml:",
        "acme.old.toml: rename this file"
    );
    assert_has!(
        shell
            .run(&format!("curl -s http://{metrics}/metrics"))
            .unwrap()
            .replace("{}", ""),
        "cloudtaser_relay_bad_files 2"
    );

    shell.run("mv tenants away").unwrap();
    rig.relay.daemon.signal(Signal::HUP).unwrap();
    shown_by(shell, STATUS, "cannot read the folder");
    error_of(shell, STATUS);
    relay("tenant remove last");
    assert!(!admitted().contains("last"));
    app.is_served();

    shell.run("mv away tenants; rm tenants/acme*").unwrap();
    rig.relay.daemon.restart().unwrap();
    shown_by(shell, STATUS, "was removed while its folder was away");
    assert!(!admitted().contains("last"));
    relay("tenant remove last");
    cloudtaser_rig::eventually("no fault", || shell.run(STATUS)).unwrap();
}

#[test]
fn a_removal_that_removed_nothing_fails_and_one_that_leaves_the_key_elsewhere_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let shell = cloudtaser_rig::shell::Shell::new("relay", folder.path())
        .unwrap()
        .with("CLOUDTASER_RELAY_DIR", ".");
    let [kept, stolen, stranger] = [(); 3].map(|()| SecretKey::generate().public());
    shell
        .run(&format!(
            "cloudtaser-relay tenant add acme --port-key {kept} --port-key {stolen}"
        ))
        .unwrap();
    shell
        .run(&format!(
            "cloudtaser-relay tenant add twin --port-key {stolen}"
        ))
        .unwrap();
    for words in [
        "acmee".into(),
        format!("acmee --port-key {stolen}"),
        format!("acme --port-key {stranger}"),
    ] {
        assert_has!(
            error_of(&shell, &format!("cloudtaser-relay tenant remove {words}")),
            "nothing was removed"
        );
    }
    let printed = shell
        .run(&format!(
            "cloudtaser-relay tenant remove acme --port-key {stolen}"
        ))
        .unwrap();
    assert_has!(printed, "still admitted as tenant twin");
    shell
        .run(printed_command(&printed, "cloudtaser-relay tenant remove").unwrap())
        .unwrap();
    assert_eq!(
        shell.run("cloudtaser-relay tenant list").unwrap(),
        format!("acme  {kept}\n")
    );
}
