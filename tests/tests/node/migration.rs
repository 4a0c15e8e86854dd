//! Workloads move from Secrets, with the commands of `docs/guides/migration.md`.

use cloudtaser_rig::lab::registries::{OPEN, from_packages, push};
use cloudtaser_rig::shell::{Shell, printed_command};
use serde_json::{Value, json};

use crate::support::*;
use crate::workloads::SERVER_FILES;

const STORE_THE_VALUES: &str =
    "cloudtaser-cli target export-secrets | cloudtaser-cli source import-secrets";
/// All that the app can see of its secrets. Names that differ with each pod are left out.
/// A connection to a database pod that is being replaced can hang, so each attempt has a deadline.
const REPORT: &str = r#"env | grep -vE '^(HOSTNAME|KUBERNETES_|DB_SERVICE|DB_PORT)' | sort
    for file in /etc/tls/*; do stat -Lc '%n %a %s' $file; sha256sum < $file; done
    until timeout 5 psql -h db -U postgres -Atc "select 'logged' || ' in'" 2> /dev/null; do sleep 0.5; done; exec sleep inf"#;

/// A namespace that is not enrolled, and a folder of its own for the plan.
fn before_the_move(team: &Team) -> Shell {
    team.sh(&format!(
        "mkdir {0} && kubectl label namespace {0} cloudtaser.io/inject-",
        team.namespace
    ));
    team.with("NAMESPACE", &team.namespace)
}

fn in_its_folder(line: &str) -> String {
    format!("cd $NAMESPACE && {line}")
}

fn plain(team: &Team, kind: &str, spec: Value) -> Value {
    workload(
        kind,
        &team.pod(json!({ "metadata": { "annotations": null }, "spec": spec })),
    )
}

fn by_key(name: &str, secret: &str) -> Value {
    json!({ "name": name, "valueFrom": { "secretKeyRef": { "name": secret, "key": "password" } } })
}

/// `chart_unchanged` has a plan of today's version.
#[test]
fn with_a_plan_of_version_1_an_app_and_its_database_see_the_same_after_their_secrets_are_deleted() {
    let team = team!();
    let (shell, image) = (
        before_the_move(&team),
        format!("{OPEN}/{}/postgres:1", team.namespace),
    );
    let start = json!([
        "/start-postgres",
        "postgres",
        "-D",
        "/tmp/data",
        "-h",
        "*",
        "-k",
        "/tmp"
    ]);
    let config = json!({ "Entrypoint": start, "Env": ["PATH=/usr/lib/postgresql/current/bin:/bin"], "User": "999" });
    push(
        &team,
        &[from_packages("servers", SERVER_FILES, config).unwrap()],
        &image,
    )
    .unwrap();
    let pem = "-----BEGIN KEY-----\nkey\n-----END KEY-----\n";
    for (name, rest) in [
        (
            "db",
            json!({ "stringData": { "password": unique("password") } }),
        ),
        (
            "settings",
            json!({ "stringData": { "TOKEN": "a=b,c==", "EMPTY": "", "LEVEL": "secret", "MODE": "secret" } }),
        ),
        (
            "tls",
            json!({ "type": "kubernetes.io/tls", "stringData": { "tls.key": pem, "tls.crt": "crt" }, "data": { "store.p12": "AP/+AA==" } }),
        ),
    ] {
        team.create(&merged(
            json!({ "apiVersion": "v1", "kind": "Secret", "metadata": { "name": name } }),
            rest,
        ));
    }
    team.kubectl("create configmap plain --from-literal APP_MODE=plain");
    let probe = json!({ "tcpSocket": { "port": 5432 }, "periodSeconds": 1 });
    let server = json!({ "name": "db", "image": image, "env": [by_key("POSTGRES_PASSWORD", "db")], "readinessProbe": probe });
    team.create(&plain(
        &team,
        "StatefulSet",
        json!({ "containers": [server] }),
    ));
    team.create(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": "db" }, "spec": { "selector": { "app": "statefulset" }, "ports": [{ "port": 5432 }] } }));
    let app = json!({
        "image": image,
        "envFrom": [{ "prefix": "APP_", "secretRef": { "name": "settings" } }, { "configMapRef": { "name": "plain" } }],
        "env": [by_key("PGPASSWORD", "db"), { "name": "URL", "value": "pg://:$(PGPASSWORD)@db" }, { "name": "APP_LEVEL", "value": "plain" }],
        "volumeMounts": [{ "name": "tls", "mountPath": "/etc/tls" }],
    });
    let containers = [
        merged(script("app", REPORT), app),
        script("bystander", "exec sleep inf"),
    ];
    team.create(&plain(
        &team,
        "Deployment",
        json!({ "containers": containers, "volumes": [{ "name": "tls", "secret": { "secretName": "tls" } }] }),
    ));
    let report = || {
        team.kubectl("rollout status deployment/deployment --timeout 90s");
        let pod = team.wait_until("one pod", || {
            Some(team.kubectl("get pods -l app=deployment -o name"))
                .filter(|pods| pods.lines().count() == 1)
        });
        team.wait_for_log(&format!("{} -c app", pod.trim()), "logged in");
        team.output(pod.trim(), "app")
    };
    let before = report();
    assert_has!(
        before,
        "APP_TOKEN=a=b,c==",
        "APP_MODE=plain",
        "APP_LEVEL=plain",
        "URL=pg://:password-",
        "/etc/tls/store.p12 644 4"
    );

    let run = |line: &str| shell.run(&in_its_folder(line)).unwrap();
    run(printed_command(
        &run("cloudtaser-cli target discover -n $NAMESPACE"),
        "cloudtaser-cli source apply-plan",
    )
    .unwrap());
    run("sed -i 's/^version = 2/version = 1/' cloudtaser-plan.toml");
    run(STORE_THE_VALUES);
    let protect = run("cloudtaser-cli source verify-plan");
    let protect = printed_command(&protect, "cloudtaser-cli target protect").unwrap();

    // What Git would get is what the cluster gets.
    let in_git = run(
        r#"mkdir git && kubectl -n $NAMESPACE get deployment deployment -o yaml > git/app.yaml &&
        cloudtaser-cli target protect --kustomize git/moved > /dev/null &&
        printf 'resources: [app.yaml]\ncomponents: [moved/%s]\n' $NAMESPACE > git/kustomization.yaml &&
        kubectl kustomize git | kubectl create --dry-run=client -o jsonpath={.spec.template} -f -"#,
    );
    let rehearsal: Value = run(&format!("{protect} --dry-run --json")).parse().unwrap();
    assert_eq!(
        (
            rehearsal["left"].as_array().unwrap().len(),
            &rehearsal["unused_secrets"]
        ),
        (2, &json!([]))
    );
    assert_eq!(
        team.get("deployment deployment")["metadata"]["generation"],
        1
    );
    let printed = run(&format!("{protect} --settle 2s"));
    let in_git = in_git
        .replace(r#","volumeMounts":[]"#, "")
        .replace(r#","volumes":[]"#, "");
    assert_eq!(
        team.get("deployment deployment")["spec"]["template"],
        serde_json::from_str::<Value>(&in_git).unwrap()
    );
    assert_has!(printed, "rotate them");
    assert_eq!(
        run(&format!("{protect} --json | grep -c /")),
        "5\n",
        "a repeat finds both protected, and the Secrets unused"
    );

    // As a Gateway of another namespace names a certificate.
    let secret = team.kubectl("get secrets -o jsonpath={.items[0].metadata.name}");
    let version = json!({ "name": "v1", "served": true, "storage": true, "schema": { "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } } });
    let group = format!("{}.example.com", team.namespace);
    team.create(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": { "name": format!("doors.{group}") },
        "spec": { "group": group, "scope": "Namespaced", "names": { "plural": "doors", "kind": "Door" }, "versions": [version] },
    }));
    team.sh(&format!(
        "kubectl wait --for condition=Established crd/doors.{group}"
    ));
    for (namespace, is_unused) in [("another", true), (team.namespace.as_str(), false)] {
        let spec = json!({ "listeners": [{ "tls": { "certificateRefs": [{ "name": secret, "namespace": namespace }] } }] });
        let door = json!({ "apiVersion": format!("{group}/v1"), "kind": "Door", "metadata": { "name": "front" }, "spec": spec });
        team.feed("kubectl -n default apply -f -", &door.to_string())
            .unwrap();
        assert_eq!(
            run(protect).contains(&format!("delete secret {secret}\n")),
            is_unused
        );
    }
    team.sh(&format!("kubectl delete crd doors.{group}"));

    printed
        .lines()
        .filter(|line| line.contains("delete secret"))
        .for_each(|line| _ = team.sh(line));
    assert_eq!(team.kubectl("get secrets -o name"), "");
    team.kubectl("delete pods --all");
    assert_eq!(report(), before);
}

#[test]
fn a_workload_that_fails_is_rolled_back_and_the_next_is_left_alone() {
    let team = team!();
    let shell = before_the_move(&team);
    team.kubectl("create secret generic db --from-literal password=x");
    team.kubectl("create secret generic other --from-literal password=x");
    let container = |line, secret| json!({ "containers": [merged(script("app", line), json!({ "env": [by_key("PW", secret)] }))] });
    team.create(&plain(
        &team,
        "Deployment",
        container("exec sleep inf", "db"),
    ));
    team.create(&plain(
        &team,
        "StatefulSet",
        container("[ ! -e /cloudtaser ] && exec sleep inf", "other"),
    ));
    let templates = || {
        team.kubectl("rollout status deployment/deployment statefulset/statefulset --timeout 90s");
        ["deployment deployment", "statefulset statefulset"]
            .map(|workload| team.get(workload)["spec"]["template"].take())
    };
    let (before, protect) = (
        templates(),
        in_its_folder("cloudtaser-cli target protect --settle 5s"),
    );
    shell
        .run(&in_its_folder(&format!(
            "cloudtaser-cli target discover -n $NAMESPACE && {STORE_THE_VALUES}"
        )))
        .unwrap();

    // No grant has been made.
    assert_has!(
        error_of(&shell, &protect),
        "it is rolled back",
        "the store denied",
        "source grant"
    );
    assert_eq!(templates(), before);
    let stand_ins = || team.kubectl("get cloudtasersecrets -o jsonpath={.items[*].metadata.name}");
    assert_eq!(stand_ins(), "");
    assert_eq!(
        team.get("statefulset statefulset")["metadata"]["generation"],
        1
    );
    assert!(
        !team
            .sh(&format!(
                "kubectl get namespace {} --show-labels",
                team.namespace
            ))
            .contains("inject")
    );

    shell
        .run(&in_its_folder("cloudtaser-cli source apply-plan"))
        .unwrap();
    let mut unplanned = plain(
        &team,
        "CronJob",
        merged(
            container("true", "db"),
            json!({ "serviceAccountName": "unplanned" }),
        ),
    );
    unplanned["spec"]["suspend"] = json!(true);
    team.create(&unplanned);
    assert_has!(
        error_of(&shell, &protect),
        "nothing was changed",
        "uses the Secret db too"
    );
    team.kubectl("delete cronjob cronjob");

    let ran = shell.attempt(&protect, "").unwrap();
    assert!(
        ran.stdout.contains("delete secret db") && !ran.stdout.contains("delete secret other"),
        "{}",
        ran.stdout
    );
    assert_has!(
        failed(ran),
        format!(
            "StatefulSet {}/statefulset: it is rolled back",
            team.namespace
        ),
        "ended by itself"
    );
    let after = templates();
    assert!(after[0] != before[0] && after[1] == before[1]);
    assert_eq!(stand_ins(), "db");
}

#[test]
fn other_injectors_and_kinds_move_in_batches_and_a_slow_one_times_out() {
    let team = team!();
    let shell = before_the_move(&team);
    let run = |line: &str| shell.run(&in_its_folder(line)).unwrap();
    let app = |line| {
        merged(
            script("app", line),
            json!({ "env": [{ "name": "PW", "value": format!("vault:{}#PW", team.path) }] }),
        )
    };
    // Without the store, `discover` cannot tell that this `data` is a folder's name.
    let stored = team.put("data/db", json!({ "PW": team.marker }));
    let written = stored.replacen("/data/", "/", 1);
    let injector = json!({
        "vault.hashicorp.com/agent-inject": "true",
        "vault.hashicorp.com/agent-inject-template-pw": format!(r#"{{{{ with secret "{written}" }}}}{{{{ .Data.data.PW }}}}{{{{ end }}}}"#),
        "vault.hashicorp.com/agent-inject-secret-all": written,
        "vault.hashicorp.com/agent-inject-file-all": "conf/all.txt",
        "vault.hashicorp.com/agent-inject-perms-all": "0440",
        "vault.hashicorp.com/secret-volume-path-all": "/etc/app",
    });
    let reader = plain(
        &team,
        "DaemonSet",
        json!({ "containers": [script("app", "sha256sum < /vault/secrets/pw; stat -Lc %a /etc/app/conf/all.txt; cut -d[ -f1 /etc/app/conf/all.txt; exec sleep inf")] }),
    );
    team.create(&merged(
        reader,
        json!({ "spec": { "template": { "metadata": { "annotations": injector } } } }),
    ));
    team.create(&merged(
        plain(&team, "CronJob", json!({ "containers": [app(PROVE)] })),
        json!({ "spec": { "suspend": true } }),
    ));
    team.kubectl("rollout status daemonset/daemonset --timeout 90s");
    run(
        "BAO_TOKEN= cloudtaser-cli target discover -n $NAMESPACE && cloudtaser-cli source apply-plan && cloudtaser-cli source verify-plan",
    );
    let moved = run(
        "cloudtaser-cli target protect --kustomize git && cloudtaser-cli target protect --settle 1s",
    );
    assert_has!(
        moved,
        "Protected:\n  DaemonSet",
        "since no pod has run:\n  CronJob"
    );
    team.wait_for_log(
        "daemonset/daemonset -c app",
        &format!("{}440\ndata: map\nmetadata: map\n", team.proof()),
    );
    assert_has!(
        run("cat git/*/cloudtasersecret-vault-daemonset-daemonset.yaml"),
        ".Data.data.PW"
    );
    assert!(
        !team
            .get("daemonset daemonset")
            .to_string()
            .contains("hashicorp")
    );
    team.kubectl("create job once --from cronjob/cronjob");
    team.wait_for_log("job/once -c app", &team.proof());

    // Admission only looks an image up for a pod, and only for one that no node service would serve.
    let unknown = merged(
        app("true"),
        json!({ "image": format!("{OPEN}/absent:1"), "command": null }),
    );
    let refused = merged(
        plain(
            &team,
            "CronJob",
            json!({ "containers": [unknown], "schedulerName": "fargate-scheduler" }),
        ),
        json!({ "metadata": { "name": "refused" }, "spec": { "suspend": true } }),
    );
    team.create(&refused);
    let protect =
        "cloudtaser-cli target discover -n $NAMESPACE --force && cloudtaser-cli target protect";
    assert_has!(
        error_of(&shell, &in_its_folder(protect)),
        "it is rolled back",
        "its pods would be refused",
        "cannot learn the entrypoint"
    );
    team.kubectl("delete cronjob refused");

    let probe = json!({ "readinessProbe": { "exec": { "command": ["test", "!", "-e", "/cloudtaser"] }, "periodSeconds": 1 } });
    team.create(&plain(
        &team,
        "Deployment",
        json!({ "containers": [merged(app("exec sleep inf"), probe)] }),
    ));
    team.kubectl("rollout status deployment/deployment --timeout 90s");
    run(
        "cloudtaser-cli target discover -n $NAMESPACE --force && cloudtaser-cli target protect --kustomize git",
    );
    assert_has!(
        run("cat git/*/kustomization.yaml"),
        "cronjob-cronjob.yaml",
        "deployment-deployment.yaml"
    );
    assert_has!(
        error_of(
            &shell,
            &in_its_folder("cloudtaser-cli target protect --timeout 8s")
        ),
        "not healthy within 8s"
    );
    assert!(
        !team.get("deployment deployment")["spec"]
            .to_string()
            .contains("cloudtaser.io")
    );
}
