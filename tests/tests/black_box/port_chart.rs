//! The charts of the Port and the relay as `source install` writes them, and a Port that knows which cluster it runs in.
//! The tests on the node run their pods.

use cloudtaser_rig::kubernetes::Kubernetes;
use cloudtaser_rig::shell::Shell;
use serde_json::{Value, json};

use crate::support::{Rig, error_of, kubernetes};

#[test]
fn the_ports_chart_has_no_service_and_its_values_stay_values() {
    let folder = tempfile::tempdir().unwrap();
    let shell = Shell::new("workstation", folder.path())
        .unwrap()
        .with("KUBECONFIG", kubernetes().shell.folder.join("kubeconfig"));
    let install = "cloudtaser-cli source install port --secretstore-address https://bao.example.eu";
    assert_has!(
        shell.run(install).unwrap(),
        "helm upgrade --install cloudtaser-port"
    );
    assert_has!(error_of(&shell, install), "exists, and was left alone");
    assert_has!(
        error_of(&shell, "cloudtaser-cli source install port --dry-run"),
        "--type=linux"
    );
    assert_eq!(
        shell.run(&format!("{install} --dry-run")).unwrap(),
        shell
            .run("helm template cloudtaser-port ./cloudtaser-port -n cloudtaser-port")
            .unwrap()
    );

    let hostile = "x\"\naudit_file = \"/tmp/<x>";
    let values = json!({ "store": { "namespace": hostile }, "settings": { "cluster_max_streams": 1_000_000 } });
    let rendered = shell.feed("helm template p ./cloudtaser-port -f - | kubectl create --dry-run=client --validate=strict -o json -f -", &values.to_string());
    let objects: Vec<Value> = serde_json::Deserializer::from_str(&rendered.unwrap())
        .into_iter()
        .map(Result::unwrap)
        .collect();
    assert!(
        objects
            .iter()
            .all(|object| object["kind"] != "Service" && object["kind"] != "Secret")
    );
    let settings = objects
        .iter()
        .find_map(|object| object["data"]["port.toml"].as_str())
        .unwrap();
    std::fs::write(folder.path().join("port.toml"), settings).unwrap();
    let config =
        cloudtaser_port_config::PortConfig::load(&folder.path().join("port.toml")).unwrap();
    assert_eq!(
        (
            config.store.namespace.as_deref(),
            config.cluster_max_streams()
        ),
        (Some(hostile), 1_000_000)
    );

    let relay = shell.run("cloudtaser-cli source install relay --type=kubernetes --dry-run | kubectl create --dry-run=client --validate=strict -f -");
    assert_has!(
        relay.unwrap(),
        "service/cloudtaser-relay",
        "statefulset.apps/cloudtaser-relay"
    );
}

#[test]
fn a_port_refuses_the_cluster_that_it_runs_in_and_serves_another() {
    let rig = Rig::new();
    let app = rig.plain_app();
    let other_cluster = Kubernetes::start(&rig.folder.path().join("other")).unwrap();
    let run_in = |cluster: &Kubernetes| {
        let token = cluster
            .pod_token(&cluster.pod("port/port").unwrap(), "cloudtaser-port-host")
            .unwrap();
        std::fs::write(rig.eu.shell.folder.join("host-token"), token).unwrap();
        rig.port.restart().unwrap();
    };
    rig.eu
        .shell
        .run(r#"sed -i '1i host_cluster_token_file = "host-token"' port.toml"#)
        .unwrap();
    run_in(kubernetes());
    let mut waiting = app.start();
    waiting.retries("this Port runs in prod");
    waiting.never_started();
    run_in(&other_cluster);
    app.is_served();
}
