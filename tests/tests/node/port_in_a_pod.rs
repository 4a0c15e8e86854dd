//! The Port and the relay in pods, from their charts. The lab has one cluster, so the Port is told to serve its own.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use cloudtaser_rig::lab::registries::OPEN;
use cloudtaser_rig::lab::{Lab, Part};
use cloudtaser_rig::process::product_folder;
use cloudtaser_rig::shell::{Shell, printed_command};
use serde_json::{Value, json};

use crate::support::*;
use crate::turns::Turn;

const PORT: &str = "-n cloudtaser-port statefulset/cloudtaser-port";

/// Volumes on the node, as a storage class would make them.
fn make_volumes(shell: &Shell, lab: &Lab) {
    for number in 0..5 {
        let (name, path) = (format!("volume-{number}"), format!("/run/volumes/{number}"));
        lab.node()
            .unwrap()
            .run(&format!("mkdir -p {path}"))
            .unwrap();
        let on_node = json!({ "nodeSelectorTerms": [{ "matchExpressions": [{ "key": "kubernetes.io/os", "operator": "Exists" }] }] });
        let spec = json!({ "capacity": { "storage": "10Gi" }, "accessModes": ["ReadWriteOnce"], "local": { "path": path }, "nodeAffinity": { "required": on_node } });
        let volume = json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": spec });
        shell
            .feed("kubectl create -f -", &volume.to_string())
            .unwrap();
    }
}

#[test]
#[ignore = "needs --full"]
fn it_serves_through_its_own_rolling_upgrade_and_every_source_command_works() {
    // It has a lab of its own, which needs both cores.
    let _turn = Turn::wait_to_be_alone();
    let folder = tempfile::tempdir().unwrap();
    let lab = Lab::at(folder.path().join("lab"));
    let _supervisor = lab.start_tethered().unwrap();
    lab.wait_until_ready().unwrap();
    lab.open_the_route_to_the_store().unwrap();
    let admin = lab
        .workstation()
        .unwrap()
        .with("BUILT", product_folder().unwrap());
    make_volumes(&admin, &lab);
    admin.run(&format!(
        r#"set -e; mkdir programs && for name in cli port relay; do strip -o programs/cloudtaser-$name "$BUILT/cloudtaser-$name"; done
        cloudtaser-images --programs programs {OPEN}/eu && cloudtaser-images --programs programs --tag next {OPEN}/eu
        kubectl config view --flatten > kubeconfig && kubectl --kubeconfig kubeconfig config rename-context "$(kubectl config current-context)" eu"#
    )).unwrap();
    let admin = admin
        .with("KUBECONFIG", admin.folder.join("kubeconfig"))
        .without("CLOUDTASER_PORT_CONFIG");
    let sh = |line: &str| {
        admin.run(line).unwrap_or_else(|error| {
            panic!(
                "{error:#}\n{}",
                admin
                    .run("kubectl get pods,events -A | tail -n 40")
                    .unwrap()
            )
        })
    };

    let install = format!(
        r#"cloudtaser-cli target install --install-port --port-context eu --port-set image.repository={OPEN}/eu/port \
          --secretstore-address "$BAO_ADDR" --secretstore-ca-cert "$BAO_CACERT" -f "$CLOUDTASER_LAB_VALUES""#
    );
    let refused = admin.attempt(&install, "").unwrap();
    assert_has!(refused.stdout, "it is the one that the Port would serve");
    failed(refused);
    let installed = sh(&format!("{install} --port-set serveOwnCluster=true 2>&1"));
    assert_has!(
        sh("kubectl get namespace cloudtaser-port --show-labels"),
        "enforce=restricted"
    );
    assert_eq!(
        sh("kubectl -n cloudtaser-port get services,secrets -o name | grep -v sh.helm || true"),
        ""
    );
    let bootstrapped = sh(printed_command(&installed, "cloudtaser-cli source bootstrap").unwrap());
    let tenant_add = printed_command(&bootstrapped, "cloudtaser-relay tenant add").unwrap();
    assert_eq!(tenant_add.matches("--port-key").count(), 2);
    sh(tenant_add);
    sh(&format!("kubectl rollout status {PORT} --timeout 120s"));
    lab.stop(Part::Port).unwrap();

    // From here on, only what a command asks for is given to it.
    let tokenless = admin
        .without("BAO_TOKEN")
        .without("BAO_ADDR")
        .without("BAO_CACERT")
        .with("CLOUDTASER_PORT_CONTEXT", "eu");
    let with_token = admin
        .without("BAO_ADDR")
        .without("BAO_CACERT")
        .with("CLOUDTASER_PORT_CONTEXT", "eu");
    let source = |shell: &Shell, words: &str| {
        shell
            .run(&format!("cloudtaser-cli source {words} 2>&1"))
            .unwrap()
    };
    sh(
        "bao kv put secret/shop/db PW=from-a-pod && kubectl create namespace shop && kubectl label namespace shop cloudtaser.io/inject=true",
    );
    source(&with_token, "grant lab shop/default secret/data/shop/db");
    let app = merged(
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "app", "annotations": { INJECT: "true", PATHS: "secret/data/shop/db" } } }),
        json!({ "spec": { "containers": [script("app", "exec sleep inf")] } }),
    );
    cloudtaser_rig::eventually("the pod", || {
        admin.feed("kubectl -n shop apply -f -", &app.to_string())
    })
    .unwrap();
    sh(
        "kubectl -n shop wait --for condition=Ready pod/app --timeout 90s && cloudtaser-cli target allow-exec pod/app -n shop",
    );

    // A wrapper in that pod starts again and again, which is far more often than pods could.
    let is_done = AtomicBool::new(false);
    let starts = thread::scope(|scope| {
        let starter = scope.spawn(|| {
            let mut starts = 0;
            while !is_done.load(Relaxed) {
                // At most ten a second: the broker allows a pod twenty, and a fast machine would start more.
                let ten = "for n in 0 1 2 3 4 5 6 7 8 9; do sleep 0.1 & /cloudtaser/wrapper env || exit; wait; done";
                let ran = admin
                    .attempt(
                        &format!("kubectl -n shop exec app -c app -- sh -c '{ten}'"),
                        "",
                    )
                    .unwrap();
                assert!(
                    ran.stdout.matches("PW=from-a-pod\n").count() == 10
                        && !ran.stderr.contains("retrying"),
                    "{ran:?}"
                );
                starts += 10;
            }
            starts
        });
        let upgraded = admin.run(&format!(
            "{install} --port-set image.tag=next && kubectl rollout status {PORT} --timeout 180s"
        ));
        is_done.store(true, Relaxed);
        upgraded.unwrap();
        starter.join().unwrap()
    });
    assert!(starts >= 50, "{starts}");
    assert_eq!(
        sh(
            "kubectl -n cloudtaser-port get pods -o jsonpath='{.items[*].spec.containers[0].image}'"
        )
        .matches(":next")
        .count(),
        2
    );

    let report: Value = with_token
        .run("cloudtaser-cli source report --json --path secret/data/shop/db")
        .unwrap()
        .parse()
        .unwrap();
    assert!(
        report["logs"].as_array().unwrap().len() == 2
            && report["access"][0]["exec_reads"] == starts,
        "{report}"
    );
    for (words, shown) in [
        ("status", "cloudtaser-port-1:"),
        ("audit --since 1h --workload shop", "allowed delivery"),
        ("audit verify", "None was changed"),
        ("ports list", "yes"),
        ("ports rotate-ticket-key", "a new key"),
        ("relay list", "tenant"),
        ("clusters suspend lab", "resume lab --port-context eu"),
        ("clusters resume lab", "lab"),
        ("clusters list", "lab"),
        ("introduce another", "target activate"),
    ] {
        assert_has!(source(&tokenless, words), shown);
    }
    source(&with_token, "grants export > grants.toml");
    for (words, shown) in [
        ("grants apply grants.toml --dry-run", "matches"),
        ("teardown --dry-run", "auth/cloudtaser"),
        ("bootstrap", "trusts cloudtaser-port-1"),
    ] {
        assert_has!(source(&with_token, words), shown);
    }

    serve_through_a_relay_in_a_pod(&admin, &tokenless, tenant_add);
    lab.stop(Part::Relay).unwrap();
    let start = "kubectl -n shop exec app -c app -- /cloudtaser/wrapper env";
    assert_has!(sh(start), "PW=from-a-pod\n");

    sh(
        "cloudtaser-cli source install port && helm upgrade cloudtaser-port ./cloudtaser-port -n cloudtaser-port --reuse-values --set serveOwnCluster=false",
    );
    sh(&format!("kubectl rollout status {PORT} --timeout 180s"));
    let refused = admin
        .attempt(
            &start.replace("-- ", "-- env CLOUDTASER_WRAPPER_START_DEADLINE=5s "),
            "",
        )
        .unwrap();
    assert_has!(refused.stderr, "this Port runs in lab");
}

fn serve_through_a_relay_in_a_pod(admin: &Shell, for_the_port: &Shell, tenant_add: &str) {
    let install = format!(
        r#"set -e; kubectl create namespace relay && kubectl label namespace relay pod-security.kubernetes.io/enforce=restricted
        cloudtaser-cli source install relay --type=kubernetes
        helm install relay ./cloudtaser-relay -n relay --wait --timeout 120s --set image.repository={OPEN}/eu/relay,service.type=ClusterIP,address=relay.relay.svc.cluster.local"#
    );
    admin.run(&install).unwrap();
    let printed = admin
        .run(&format!("kubectl -n relay exec relay-0 -- {tenant_add}"))
        .unwrap();
    for_the_port
        .run(printed_command(&printed, "cloudtaser-cli source relay add").unwrap())
        .unwrap();
    cloudtaser_rig::eventually("the cluster at the new relay", || admin.run("kubectl -n relay exec relay-0 -- cloudtaser-relay status | grep -i cluster | grep -q '10[.]88[.]'")).unwrap();
}
