//! `tests/charts/shop` moves to stand-ins and back, with the commands of `docs/guides/migration.md`.

use cloudtaser_rig::shell::printed_command;
use serde_json::{Value, json};

use crate::support::*;

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/shop");

/// What the app sees, once it has only the pod of its present template. The second is whether that pod is injected.
fn report(team: &Team) -> (String, bool) {
    team.kubectl("rollout status deployment/web --timeout 90s");
    let pod = team.wait_until("one pod", || {
        let pods = team.get("pods -l app=web")["items"].take();
        let mut live = pods
            .as_array()?
            .iter()
            .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        live.next().filter(|_| live.next().is_none()).cloned()
    });
    let name = pod["metadata"]["name"].as_str().unwrap();
    team.wait_for_log(&format!("{name} -c app"), "reported");
    (
        team.output(name, "app"),
        pod["metadata"]["labels"]["cloudtaser.io/injected"] == "true",
    )
}

#[test]
fn it_moves_and_survives_an_upgrade_a_rollback_and_a_rotation_and_moves_back() {
    let team = team!();
    let namespace = &team.namespace;
    team.sh(&format!(
        "mkdir {namespace} && kubectl label namespace {namespace} cloudtaser.io/inject-"
    ));
    let old_password = unique("password");
    let shell = team
        .with("NAMESPACE", namespace)
        .with("SHOP", SHOP)
        .with("OLD", &old_password);
    let in_its_folder = |line: &str| format!("cd $NAMESPACE && {line}");
    let run = |line: &str| shell.run(&in_its_folder(line)).unwrap();
    run(r#"helm install shop "$SHOP" -n $NAMESPACE --set password=$OLD"#);
    let (before, is_injected) = report(&team);
    assert!(!is_injected);
    assert_has!(
        before,
        "/etc/shop/folder/server.key 400",
        "/etc/shop/chosen 440 12",
        "/etc/shop/projected/namespace",
        "DB_password "
    );

    let discovered = run("cloudtaser-cli target discover -n $NAMESPACE");
    assert_has!(
        discovered,
        "2 workloads can move, with 3 Secrets",
        "/db: a command has LEVEL, password, user",
        "/db: a value survives in Helm's history: sh.helm.release.v1.shop.v1"
    );
    let granted = run("cloudtaser-cli source apply-plan");
    let path = |name| format!("secret/data/lab/{namespace}/{name}");
    assert_has!(
        granted,
        format!("{namespace}/schema may read {}\n", path("db")),
        format!("{}, {}, {}\n", path("db"), path("tls"), path("unfilled"))
    );
    run(
        "cloudtaser-cli target export-secrets | cloudtaser-cli source import-secrets && cloudtaser-cli source verify-plan",
    );
    let spec = || team.get("deployment web")["spec"]["template"]["spec"].take();
    let unchanged = spec();
    let in_git = run(
        r#"cloudtaser-cli target protect --kustomize git/moved > /dev/null &&
        printf 'components: [moved/%s]\n' $NAMESPACE > git/kustomization.yaml &&
        kubectl kustomize git | kubectl create --dry-run=client -o jsonpath='{.spec}' -f -"#,
    );
    let moved = run("cloudtaser-cli target protect --settle 1s");
    assert_eq!(spec(), unchanged);
    assert_eq!(
        in_git,
        team.kubectl("get cloudtasersecrets -o jsonpath='{range .items[*]}{.spec}{end}'")
    );
    assert_has!(
        moved,
        "Protected:\n  Deployment",
        "no pod has run:\n  Job",
        "sh.helm.release.v1.shop.v1"
    );
    let served = (before, true);
    assert_eq!(report(&team), served);

    // As after an interruption: the stand-ins are there, and stay as they are.
    let stand_ins = || {
        team.kubectl(
            "get cloudtasersecrets -o jsonpath='{.items[*].metadata.uid} {.items[*].spec}'",
        )
    };
    let made = stand_ins();
    assert_has!(
        run("cloudtaser-cli target protect --settle 1s"),
        "Deployment"
    );
    run(
        "cloudtaser-cli target discover -n $NAMESPACE -o again.toml && cloudtaser-cli target protect again.toml --settle 1s",
    );
    assert_eq!(stand_ins(), made);
    assert_eq!(report(&team), served);

    let deletions = Vec::from_iter(moved.lines().filter(|line| line.contains("delete secret")));
    assert_eq!(deletions.len(), 3);
    deletions.iter().for_each(|line| _ = team.sh(line));
    team.kubectl("delete pods -l app=web");
    assert_eq!(report(&team), served);
    let unprotect = "cloudtaser-cli target unprotect -n $NAMESPACE --settle 1s";
    let refusal = || shell.attempt(&in_its_folder(unprotect), "").unwrap().stdout;
    assert_has!(refusal(), "/db: it does not exist");

    // The chart brings its Secret back, with a value that no pod is to get. Its hook has to succeed too.
    run(r#"helm upgrade shop "$SHOP" -n $NAMESPACE --set password=unused,release=second"#);
    assert_eq!(report(&team), served);
    run("helm rollback shop 1 -n $NAMESPACE");
    assert_eq!(report(&team), served);

    let marker = unique("marker");
    team.feed(
        &format!("bao kv patch -mount=secret lab/{namespace}/db password=-"),
        &marker,
    )
    .unwrap();
    let rotated = team.wait_until("the rotation", || {
        // The old pod's log grows too, when it asks to be replaced.
        Some(report(&team)).filter(|(log, _)| !log.starts_with(&served.0))
    });
    assert_has!(team.files_on_the_node_with(&old_password), "/etcd/");
    let holders = team.files_on_the_node_with(&marker);
    assert_has!(holders, "/cloudtaser-run/app/");
    let file_systems = team
        .lab
        .node()
        .unwrap()
        .feed("xargs stat -fc %T | sort -u", &holders)
        .unwrap();
    assert_eq!(file_systems, "tmpfs\n");
    assert!(
        holders
            .lines()
            .all(|file| file.contains("/cloudtaser-run/")),
        "{holders}"
    );

    assert_has!(
        refusal(),
        "/db: it has no value, or not the store's, for password\n"
    );
    assert_eq!(
        team.get("cloudtasersecrets")["items"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    let current = json!({ "stringData": { "password": marker } }).to_string();
    succeeded(team.try_kubectl("patch secret db --patch-file /dev/stdin", &current));
    // As on a workstation that does not reach the store.
    let from_afar = error_of(
        &shell,
        &in_its_folder(&format!("BAO_TOKEN= {unprotect} --json")),
    );
    let from_afar = printed_command(&from_afar, "ssh EU_HOST").unwrap();
    let outcome: Value = run(&format!(r#"ssh() {{ shift; sh -c "$*"; }}; {from_afar}"#))
        .parse()
        .unwrap();
    assert_eq!(outcome["deleted"], json!(["db", "tls", "unfilled"]));
    assert_eq!(report(&team), (rotated.0, false));
    // Other tests list the lab's releases.
    run("helm uninstall shop -n $NAMESPACE");
    team.wait_until("the namespace's marks to go", || {
        Some(()).filter(|()| {
            !team.get(&format!("namespace {namespace}"))["metadata"]
                .to_string()
                .contains("stand-ins")
        })
    });
}
