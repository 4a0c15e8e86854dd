//! No setting makes the Port destroy its own files.

use std::fs;

use rustix::process::Signal;

use crate::support::{Rig, error_of};

#[test]
fn a_setting_that_would_overwrite_a_file_or_keep_no_log_is_refused_and_nothing_is_written() {
    let rig = Rig::new();
    let app = rig.plain_app();
    app.is_served();
    let shell = &rig.eu.shell;
    let file = shell.folder.join("port.toml");
    let good = fs::read_to_string(&file).unwrap();
    shell.run("ln -s port.key link; ln port.key hard; ln -s . here; ln -s /dev/null nowhere; echo notes > notes").unwrap();
    fs::write(shell.folder.join("other.json"), "{\n  \"storage\": {}\n}\n").unwrap();
    let precious = || {
        shell
            .run("cat port.key store-ca.pem notes audit.jsonl")
            .unwrap()
    };
    let before = precious();
    let set = |name: &str, value: &str| {
        let others = good.lines().filter(|line| !line.starts_with(name));
        fs::write(
            &file,
            format!("{name} = '{value}'\n{}", Vec::from_iter(others).join("\n")),
        )
        .unwrap();
    };
    let cases = [
        ("cache_file", "port.key"),
        ("cache_file", "audit.jsonl"),
        ("cache_file", "audit.jsonl.000001"),
        ("cache_file", "audit-archive/x"),
        ("cache_file", "here/absent/../port.toml"),
        ("cache_file", "store-ca.pem"),
        ("cache_file", "withdrawals.json"),
        ("cache_file", "notes"),
        ("audit_file", "link"),
        ("audit_file", "hard"),
        ("audit_file", "status.json"),
        ("audit_file", "registry-cache.json"),
        ("audit_file", "notes"),
        ("audit_file", "other.json"),
        ("audit_file", "withdrawals.json.damaged"),
        ("audit_file", "/dev/null"),
        ("audit_file", "nowhere"),
        ("key_file", "audit.jsonl"),
    ];
    for (reloads, (name, value)) in (1..).zip(cases) {
        set(name, value);
        assert_has!(error_of(shell, "cloudtaser-port validate"), name);
        assert_has!(error_of(shell, "cloudtaser-port run"), name);
        rig.port.signal(Signal::HUP).unwrap();
        rig.port.wait_for_log("not reloaded", reloads).unwrap();
    }
    assert_has!(
        error_of(shell, "cloudtaser-port key import --replace < port.key"),
        "key_file"
    );
    set("cache_file", "elsewhere.json");
    assert_has!(
        rig.source_error("bootstrap --audit-file port.key"),
        "audit_file"
    );
    assert_eq!(precious(), before);

    rig.port.signal(Signal::HUP).unwrap();
    rig.port.wait_for_log("reloaded the settings", 1).unwrap();
    shell
        .run("test -s elsewhere.json && cloudtaser-port validate")
        .unwrap();
    app.is_served();
}
