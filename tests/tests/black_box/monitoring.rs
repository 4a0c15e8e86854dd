//! Metrics, health, and the rules and dashboard that use them.

use std::fs;

use cloudtaser_rig::free_address;
use serde_json::{Value, json};

use crate::support::{Rig, shown_by};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[test]
#[ignore = "needs root"]
fn each_daemon_serves_what_the_alerts_and_the_dashboard_ask_for() {
    let (rig, relay, number) = (Rig::new(), free_address(), cloudtaser_rig::free_port());
    let (app, shell) = (rig.plain_app(), rig.eu.shell.with("ROOT", ROOT));
    shell
        .run(&format!("sed -i '1i metrics_port = {number}' port.toml"))
        .unwrap();
    fs::write(
        rig.relay.shell.folder.join("relay.toml"),
        format!("version = 1\nmetrics_listen = '{relay}'"),
    )
    .unwrap();
    rig.relay.daemon.restart().and(rig.port.restart()).unwrap();
    rig.operator.daemon.kill();
    let (namespace, broker) = (&rig.operator.namespace, rig.operator.broker);
    let line = format!(
        "cloudtaser-operator run --namespace {namespace} --broker-listen {broker} --metrics-port {number}"
    );
    let _operator = rig.operator.shell.daemon_line("operator", &line).unwrap();
    app.is_served();
    app.with("ENV_MAP", "absent=X").refused();

    let places = [
        format!("127.0.0.1:{number}"),
        relay.to_string(),
        format!("{}:{number}", broker.ip()),
    ];
    let code = |place: &str, path| {
        format!("curl -s -o /dev/null -w '%{{http_code}}' http://{place}/{path}")
    };
    places
        .iter()
        .for_each(|place| _ = shown_by(&shell, &code(place, "readyz"), "200"));
    assert_eq!(
        shell
            .attempt(&code(&format!("127.0.0.2:{number}"), "readyz"), "")
            .unwrap()
            .stdout,
        "000",
        "the Port binds loopback"
    );
    let metrics = String::from_iter(places.iter().map(|place| {
        shell
            .run(&format!("curl -sf http://{place}/metrics"))
            .unwrap()
    }));
    assert_has!(
        metrics,
        r#"cloudtaser_port_requests_total{cluster="prod",event="delivery",result="allowed"} 1"#,
        r#"cloudtaser_port_requests_total{cluster="prod",event="delivery",result="FieldMissing"} 1"#,
        format!(r#"cloudtaser_relay_ports{{tenant="{}"}} 1"#, rig.tenant()),
        r#"cloudtaser_broker_requests_total{result="allowed"}"#,
    );
    assert!(!metrics.contains(&app.pod.namespace) && !metrics.contains("plain"));

    let read = |file| fs::read_to_string(format!("{ROOT}/{file}")).unwrap();
    let (alerts, dashboard) = (
        read("packaging/monitoring/alerts.yaml"),
        read("packaging/monitoring/dashboard.json"),
    );
    let words = [&alerts, &dashboard]
        .map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
    for name in words
        .into_iter()
        .flatten()
        .filter(|word| word.starts_with("cloudtaser_"))
    {
        assert!(
            metrics
                .lines()
                .any(|line| line.split(['{', ' ']).next() == Some(name)),
            "nothing serves {name}"
        );
    }
    let headings = read("docs/guides/runbook.md")
        .to_lowercase()
        .replace(' ', "-");
    let anchors = Vec::from_iter(
        alerts
            .lines()
            .filter_map(|line| line.split_once("runbook_url: docs/guides/runbook.md#")),
    );
    assert_eq!(anchors.len(), alerts.matches("- alert:").count());
    anchors
        .iter()
        .for_each(|(_, anchor)| assert!(headings.contains(&format!("#-{anchor}\n")), "{anchor}"));
    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let as_rule = |panel: &Value| json!({ "record": "panel", "expr": panel["targets"][0]["expr"].as_str().unwrap().replace("$__rate_interval", "5m") });
    let rules = json!({ "groups": [{ "name": "panels", "rules": Vec::from_iter(panels.as_array().unwrap().iter().map(as_rule)) }] });
    // It comes from Debian's packages, which take root to fetch.
    let check = r#"cat > panels.json && promtool check rules panels.json "$ROOT/packaging/monitoring/alerts.yaml""#;
    shell.feed(check, &rules.to_string()).unwrap();
    shell
        .run(r#"promtool test rules "$ROOT/packaging/monitoring/alerts-test.yaml""#)
        .unwrap();

    rig.store.admin("PUT", "sys/seal", "").unwrap();
    for place in [&places[0], &places[2]] {
        shown_by(&shell, &code(place, "readyz"), "503");
        assert_eq!(shell.run(&code(place, "healthz")).unwrap(), "200");
    }
}
