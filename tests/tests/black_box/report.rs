//! `source report`.

use serde_json::{Value, json};

use crate::support::app::App;
use crate::support::{Rig, failed};

const HOSTILE: &str = "=cmd|'/C calc'!A0/<img src=x onerror=alert(1)>\";@SUM(A1)";

#[test]
fn it_joins_the_grants_with_the_reads_of_two_ports_and_text_stays_text() {
    let rig = Rig::new();
    rig.store
        .put("secret/data/shop/db", r#"{"PW":"plain"}"#)
        .unwrap();
    rig.source("grant prod shop/web 'secret/data/shop/*' secret/data/never");
    rig.source("grant prod shop/old secret/data/shop/db");
    rig.source("grant prod shop/idle secret/data/shop/db");
    rig.eu
        .admin
        .with("HOSTILE", HOSTILE)
        .run(r#"cloudtaser-cli source grant prod shop/web "$HOSTILE""#)
        .unwrap();
    let [web, old, stranger] = ["web", "old", "stranger"].map(|name| {
        App::new(
            &rig.operator,
            &format!("shop/{name}"),
            "secret/data/shop/db",
        )
    });
    web.is_served();
    old.is_served();
    stranger.refused();
    rig.source("grants remove prod shop/old");
    let (second, _port) = rig.second_port();
    rig.port.stop().unwrap();
    web.is_served();

    let logs = format!("audit.jsonl . {}", second.shell.folder.display());
    let report: Value = rig
        .source(&format!("report --json {logs}"))
        .parse()
        .unwrap();
    let of_db = report["access"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["path"] == "secret/data/shop/db");
    let last_read = second.audit().unwrap().pop().unwrap()["time"].take();
    assert_eq!(of_db.clone().next_back().unwrap()["last_read"], last_read);
    assert_eq!(
        Value::from_iter(of_db.map(|row| json!([row["workload"], row["roles"], row["reads"]]))),
        json!([
            ["shop/idle", ["shop.idle"], 0],
            ["shop/old", [], 1],
            ["shop/web", ["shop.web"], 2]
        ])
    );
    let refusal = |line: &str| failed(rig.eu.admin.attempt(line, "").unwrap());
    let in_copy =
        "mkdir copy && cp audit.jsonl copy/audit.jsonl.000001 && cloudtaser-cli source report copy";
    assert_has!(rig.eu.admin.run(in_copy).unwrap(), "shop/old");
    for (line, words) in [
        (
            "cloudtaser-cli source report . copy",
            "copies of one Port's log",
        ),
        (
            "gzip copy/* && cloudtaser-cli source report copy",
            "Unpack it",
        ),
        (
            "cloudtaser-cli source report --path secret/never",
            "Use --path secret/data/never",
        ),
        (
            "cloudtaser-cli source report --since 1d --until 5d",
            "Swap them",
        ),
    ] {
        assert_has!(refusal(line), words);
    }
    let unused = |report: &Value| {
        Value::from_iter(
            report["unused_grants"]
                .as_array()
                .unwrap()
                .iter()
                .map(|row| json!([row["workload"], row["path"]])),
        )
    };
    assert_eq!(
        unused(&report),
        json!([
            ["shop/web", HOSTILE],
            ["shop/web", "secret/data/never"],
            ["shop/idle", "secret/data/shop/db"]
        ])
    );

    // An auditor needs no token.
    rig.source("grants list --json > grants.json");
    let as_auditor = |options: &str| {
        rig.eu
            .shell
            .run(&format!(
                "cloudtaser-cli source report --grants grants.json {logs} {options}"
            ))
            .unwrap()
    };
    assert_eq!(
        unused(&as_auditor("--json").parse().unwrap()),
        unused(&report)
    );
    assert_has!(as_auditor("--since 2099-01-01 --json"), r#""records": 0"#);
    assert_has!(as_auditor(""), "no grant now", "never");
    let first_cell = "| python3 -c 'import csv, sys; print(list(csv.reader(sys.stdin))[1][0])'";
    assert_eq!(
        as_auditor(&format!("--format csv {first_cell}")).trim(),
        format!("'{}", HOSTILE.replace(";@", ";'@"))
    );
    let page = as_auditor("--format html");
    assert!(
        page.contains("&lt;img src=x") && !page.contains("<img") && !page.contains("<script"),
        "{page}"
    );
    assert_has!(
        rig.source_error("report port.toml"),
        "holds no audit record"
    );
    assert_has!(rig.source_error("report typo"), "cannot read typo");
}
