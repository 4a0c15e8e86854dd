//! A `CloudTaserSecret` takes a Secret's place. The differential suite compares each kind of reference.

use cloudtaser_rig::until;
use serde_json::{Value, json};

use crate::support::*;

const AS_THE_OPERATOR: &str = "--as system:serviceaccount:cloudtaser-system:cloudtaser-operator";

fn by_key(name: &str, secret: &str, key: &str) -> Value {
    json!({ "name": name, "valueFrom": { "secretKeyRef": { "name": secret, "key": key } } })
}

/// It has no annotation, and its one container gets `PW` from the Secret `db`.
fn pod(team: &Team, line: &str) -> Value {
    let container = merged(
        script("app", line),
        json!({ "env": [by_key("PW", "db", "PW")] }),
    );
    team.pod(json!({ "metadata": { "annotations": null }, "spec": { "containers": [container] } }))
}

fn apply(team: &Team, object: &Value) {
    succeeded(team.try_kubectl("apply -f -", &object.to_string()));
}

#[track_caller]
fn wait_for_condition(team: &Team, name: &str, text: &str) -> String {
    team.wait_at(
        "cloudtasersecret db",
        &format!(r#"{{.status.conditions[?(@.type=="{name}")]}}"#),
        text,
    )
}

#[test]
fn each_container_gets_only_its_keys_beside_other_secrets_and_annotations() {
    let team = team!();
    let other = team.put("other", json!({ "token": "annotated", "unasked": "no" }));
    let path = team.put("pair", json!({ "a": "1", "b": "2", "binary": "AP8=" }));
    let keys = json!({ "renamed": { "field": "b" }, "binary": { "base64": true }, "far": { "path": other, "field": "token" } });
    team.create(&stand_in("pair", json!({ "path": path, "keys": keys })));
    team.create(&config("default", json!({ "secretPaths": [team.path] })));
    team.kubectl("create secret generic pair --from-literal a=from-etcd");
    team.kubectl("create secret generic plain --from-literal c=3");
    let show = "env | grep '^[A-Z]=' | sort | xargs; find /cloudtaser-run -type f -path '*mount*' 2> /dev/null | xargs -r od -An -tx1; true";
    let with = |name, changes| merged(script(name, show), changes);
    let containers = json!([
        with(
            "first",
            json!({ "env": [by_key("A", "pair", "a"), by_key("C", "plain", "c"), { "name": "U", "value": "$(A)+$(C)+$(T)" }] })
        ),
        with(
            "second",
            json!({ "env": [by_key("B", "pair", "renamed"), by_key("F", "pair", "far")] })
        ),
        with(
            "third",
            json!({ "volumeMounts": [{ "name": "pair", "mountPath": "/key", "subPath": "binary" }] })
        ),
        with("bystander", json!({ "env": [by_key("C", "plain", "c")] })),
    ]);
    let volumes = json!([{ "name": "pair", "secret": { "secretName": "pair" } }]);
    let annotations = json!({ PATHS: other, ENV_MAP: "token=T", CONTAINERS: "first" });
    let mixed = team.pod(json!({ "metadata": { "annotations": annotations }, "spec": { "containers": containers, "volumes": volumes } }));
    let unannotated = merged(
        mixed.clone(),
        json!({ "metadata": { "name": "unannotated", "annotations": null } }),
    );
    for (pod, of_first) in [
        (mixed, "A=1 C=3 T=annotated U=1+3+annotated\n"),
        (unannotated, "A=1 C=3 U=1+3+$(T)\n"),
    ] {
        let name = team.complete(&pod);
        let outputs = ["first", "second", "third", "bystander"]
            .map(|container| team.output(&name, container));
        assert_eq!(
            outputs,
            [of_first, "B=2 F=annotated\n", "\n 00 ff\n", "C=3\n"]
        );
        let admitted = team.get(&format!("pod {name}"));
        assert_eq!(admitted["spec"]["containers"][3]["command"][0], "sh");
        assert!(!admitted["spec"].to_string().contains(r#""secret":"#));

        // As a restore from a backup makes it again.
        let copy = merged(
            admitted.clone(),
            json!({ "metadata": { "name": "copy", "resourceVersion": null, "managedFields": null } }),
        );
        assert_eq!(team.admitted(&copy)["spec"], admitted["spec"]);
    }
}

#[test]
fn a_command_line_has_a_key_only_where_the_stand_in_allows_it() {
    let team = team!();
    team.create(&stand_in("db", json!({ "path": team.path })));
    let arguments = json!({ "args": ["sh", "$(PW)"] });
    let mut named = pod(&team, r#"printf %s "$1" | sha256sum; exec sleep inf"#);
    named["spec"]["containers"][0] = merged(named["spec"]["containers"][0].take(), arguments);
    assert_has!(team.refusal(&named), "add PW to spec.allowInArguments");

    // Only the store knows that `envFrom` gives this name.
    let mut unnamed = merged(named.clone(), json!({ "metadata": { "name": "unnamed" } }));
    unnamed["spec"]["containers"][0]["env"].take();
    unnamed["spec"]["containers"][0]["envFrom"] = json!([{ "secretRef": { "name": "db" } }]);
    team.create(&unnamed);
    team.why("unnamed", "add PW to spec.allowInArguments");
    team.kubectl("delete pod unnamed");
    wait_for_condition(&team, "Ready", "Serving");

    let controller = team.try_kubectl("create -f -", &workload("Deployment", &named).to_string());
    assert_has!(
        controller.stderr,
        "Warning",
        "Its pods are refused until then"
    );
    assert_has!(
        wait_for_condition(&team, "Ready", "Refused"),
        "deployment/deployment",
        "allowInArguments"
    );
    assert_has!(
        team.kubectl("get cloudtasersecrets"),
        "False",
        "the command refers to $(PW)"
    );

    apply(
        &team,
        &stand_in(
            "db",
            json!({ "path": team.path, "allowInArguments": ["PW"] }),
        ),
    );
    team.wait_for_log("deployment/deployment -c app", &team.proof());
    wait_for_condition(&team, "Ready", "Serving");
    assert_eq!(team.files_on_the_node_with(&team.marker), "");
}

#[test]
fn pods_that_came_first_and_pods_of_a_mistaken_stand_in_heal() {
    let team = team!();
    let serving = pod(&team, &format!("{PROVE}; exec sleep inf"));
    team.create(&workload("StatefulSet", &serving));
    team.create(&merged(
        workload("Job", &pod(&team, PROVE)),
        json!({ "spec": { "backoffLimit": 0 } }),
    ));
    let mut optional = serving.clone();
    optional["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]["optional"] =
        json!(true);
    team.create(&workload("Deployment", &optional));
    team.create(&merged(
        serving.clone(),
        json!({ "metadata": { "name": "bare" } }),
    ));
    team.kubectl("rollout status deployment/deployment --timeout 90s");
    team.wait_at(
        "pod statefulset-0",
        "{.status.containerStatuses}",
        "CreateContainerConfigError",
    );

    team.create(&stand_in("db", json!({ "path": team.path })));
    for workload in [
        "statefulset/statefulset",
        "job/job",
        "deployment/deployment",
    ] {
        team.wait_for_log(&format!("{workload} -c app"), &team.proof());
    }
    team.kubectl("wait --for condition=Complete job/job --timeout 60s");
    wait_for_condition(&team, "PodsCurrent", "restarted: pod/bare.");
    team.why("bare", "it was made before the stand-in db");
    team.kubectl("delete pod bare");
    team.wait_at(
        "cloudtasersecret db",
        "{.status.workloads}",
        r#""deployment/deployment","job/job""#,
    );

    team.kubectl("delete deployment deployment");

    // No pod of a workload is ready, so its disruption budget would allow no eviction.
    team.kubectl("create poddisruptionbudget all --selector app=statefulset --min-available 1");
    apply(
        &team,
        &stand_in(
            "db",
            json!({ "path": team.path, "keys": { "PW": { "field": "misspelt" } } }),
        ),
    );
    // The operator may be first, since this pod could have come with the edit.
    team.kubectl("delete pod statefulset-0 --ignore-not-found --wait=false");
    assert_has!(
        wait_for_condition(&team, "Ready", "Refused"),
        "statefulset/statefulset",
        "misspelt"
    );
    assert_has!(
        team.why("cloudtasersecret/db", "misspelt"),
        "FAIL",
        "spec.keys"
    );
    let validated = team
        .attempt("cloudtaser-cli target validate", "")
        .unwrap()
        .stdout;
    assert_has!(validated, format!("FAIL  stand-in {}/db", team.namespace));
    apply(&team, &stand_in("db", json!({ "path": team.path })));
    team.wait_for_log("statefulset-0 -c app", &team.proof());
    wait_for_condition(&team, "Ready", "Serving");
    team.kubectl("delete poddisruptionbudget all");
}

/// The test does the part of the other operator: it makes the pod again whenever it is gone.
#[test]
fn a_pod_that_a_custom_resource_owns_heals_and_takes_a_rotation() {
    let team = team!();
    let group = format!("{}.example.com", team.namespace);
    let schema = json!({ "openAPIV3Schema": { "type": "object" } });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("databases.{group}") },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": { "kind": "Database", "plural": "databases" },
            "versions": [{ "name": "v1", "served": true, "storage": true, "schema": schema }],
        },
    });
    team.create(&definition);
    team.kubectl(&format!(
        "wait --for condition=Established crd/databases.{group}"
    ));
    let mut owner = json!({ "apiVersion": format!("{group}/v1"), "kind": "Database" });
    team.create(&merged(
        owner.clone(),
        json!({ "metadata": { "name": "orders" } }),
    ));
    let made = team.get(&format!("databases.{group} orders"));
    owner = merged(
        owner,
        json!({ "name": "orders", "uid": made["metadata"]["uid"], "controller": true }),
    );
    let member = merged(
        pod(&team, &format!("{PROVE}; exec sleep inf")),
        json!({ "metadata": { "name": "orders-0", "ownerReferences": [owner] }, "spec": { "restartPolicy": "Always" } }),
    );
    let make_again = || {
        team.kubectl("wait --for delete pod/orders-0 --timeout 90s");
        team.create(&member);
    };

    team.create(&member);
    team.wait_at(
        "pod orders-0",
        "{.status.containerStatuses}",
        "CreateContainerConfigError",
    );
    team.create(&stand_in("db", json!({ "path": team.path })));
    make_again();
    team.wait_for_log("orders-0 -c app", &team.proof());
    team.wait_at(
        "cloudtasersecret db",
        "{.status.workloads}",
        "database/orders",
    );

    team.put("db", json!({ "PW": "second" }));
    make_again();
    team.wait_for_log(
        "orders-0 -c app",
        &team.with("PW", "second").run(PROVE).unwrap(),
    );
    assert_eq!(team.get(&format!("databases.{group} orders")), made);
    team.kubectl(&format!("delete crd databases.{group}"));
}

/// Helm 4 reads conditions with the library that Flux uses.
#[test]
fn helm_waits_until_a_stand_in_is_ready() {
    let team = team!();
    let namespace = &team.namespace;
    let unenrolled = format!("{namespace}-unenrolled");
    team.make_namespace(&unenrolled, false);
    team.feed(
        &format!(
            "mkdir -p {namespace}/templates && cat > {namespace}/templates/db.yaml &&
            printf 'apiVersion: v2\nname: db\nversion: 1.0.0\n' > {namespace}/Chart.yaml"
        ),
        &stand_in("db", json!({ "path": team.path })).to_string(),
    )
    .unwrap();
    let install = |target: &str, timeout: &str| {
        let line = format!("helm install db ./{namespace} -n {target} --wait --timeout {timeout}");
        let ran = team.attempt(&line, "").unwrap();
        // Other tests list the lab's releases.
        team.sh(&format!("helm uninstall db -n {target}"));
        ran
    };
    succeeded(install(namespace, "60s"));
    assert_has!(
        failed(install(&unenrolled, "5s")),
        "CloudTaserSecret",
        "InProgress"
    );
}

#[test]
fn a_change_restarts_a_workload_or_signals_it_as_each_stand_in_says() {
    let team = team!();
    let tls = format!("secret/data/{}/tls", team.namespace);
    team.create(&stand_in("db", json!({ "path": team.path })));
    team.create(&stand_in(
        "tls",
        json!({ "path": tls, "rotation": "signal", "rotationSignal": "USR1" }),
    ));
    let line = format!(
        r#"load() {{ echo "has [$(ls /tls | xargs)]"; }}; trap load USR1; {PROVE}; load; while sleep 1; do :; done"#
    );
    let mut app = pod(&team, &line);
    app["spec"]["containers"][0]["volumeMounts"] = json!([{ "name": "tls", "mountPath": "/tls" }]);
    app["spec"]["volumes"] =
        json!([{ "name": "tls", "secret": { "secretName": "tls", "optional": true } }]);
    team.create(&workload("Deployment", &app));
    let log_has = |text: &str| team.wait_for_log("deployment/deployment -c app", text);
    log_has("has []");
    team.put("tls", json!({ "a": "1", "b": "2" }));
    log_has("has [a b]");
    team.put("tls", json!({ "b": "2", "c": "3" }));
    assert_has!(log_has("has [b c]"), "has []");

    team.put("db", json!({ "PW": "second" }));
    assert!(!log_has(&team.with("PW", "second").run(PROVE).unwrap()).contains("has []"));

    // The app runs on without its key, and the status says that no new pod would start.
    team.put("db", json!({ "other": "third" }));
    assert_has!(
        wait_for_condition(&team, "Ready", "Refused"),
        "deployment/deployment",
        "PW"
    );
}

#[test]
fn the_secret_is_never_used_and_other_namespaces_do_not_need_the_operator() {
    let team = team!(alone);
    let untouched = format!("{}-other", team.namespace);
    team.make_namespace(&untouched, true);
    team.kubectl("create secret generic db --from-literal PW=from-etcd");
    let app = pod(&team, PROVE);
    let is_injected =
        |admitted: Value| admitted["metadata"]["labels"]["cloudtaser.io/injected"] == "true";
    assert!(!is_injected(team.admitted(&app)));
    let debuggable = merged(app.clone(), json!({ "metadata": { "name": "debuggable" } }));
    team.create(&debuggable);

    team.create(&stand_in("db", json!({ "path": team.path })));
    assert_eq!(team.output(&team.complete(&app), "app"), team.proof());
    assert_has!(
        wait_for_condition(&team, "InEtcd", "True"),
        "The Secret db still rests in etcd"
    );
    let debug = |secret| {
        let container = merged(
            script("debug", "true"),
            json!({ "env": [by_key("PW", secret, "PW")] }),
        );
        let changes = json!({ "metadata": { "resourceVersion": null }, "spec": { "ephemeralContainers": [container] } });
        // The oldest kubectl cannot patch this subresource.
        let url = format!(
            "/api/v1/namespaces/{}/pods/debuggable/ephemeralcontainers?dryRun=All",
            team.namespace
        );
        team.try_kubectl(
            &format!("replace --raw '{url}' -f -"),
            &merged(team.get("pod debuggable"), changes).to_string(),
        )
    };
    assert_has!(failed(debug("db")), "cannot be served a stand-in");
    succeeded(debug("other"));

    team.sh(&format!("kubectl scale {OPERATOR} --replicas 0"));
    team.wait(
        "kubectl -n cloudtaser-system get pods -l app.kubernetes.io/name=cloudtaser-operator",
        "No resources",
    );
    let next = pod(&team, PROVE);
    let elsewhere = |object: &Value| {
        team.attempt(
            &format!("kubectl -n {untouched} create --dry-run=server -f -"),
            &object.to_string(),
        )
        .unwrap()
    };
    assert_has!(team.refusal(&next), "failed calling webhook");
    team.admitted(&team.pod(json!({ "metadata": { "annotations": null } })));
    succeeded(elsewhere(&next));
    assert_has!(
        failed(elsewhere(&stand_in("db", json!({ "path": team.path })))),
        "failed calling webhook"
    );

    // As after an uninstall.
    team.sh("kubectl delete mutatingwebhookconfiguration,validatingwebhookconfiguration cloudtaser-operator-webhook");
    until("the policy to speak", || {
        team.dry_run(&next)
            .stderr
            .contains("refers to a Secret that has a stand-in")
    })
    .unwrap();
    team.sh(&format!(
        "kubectl annotate namespace {} cloudtaser.io/stand-ins-",
        team.namespace
    ));
    until("the pod to pass without the policy", || {
        team.dry_run(&next).status == Some(0)
    })
    .unwrap();

    // Helm 4 would not take the number of replicas back from kubectl.
    team.sh(&format!("kubectl delete {OPERATOR}"));
    team.upgrade("");
    team.wait_at(
        &format!("namespace {}", team.namespace),
        "{.metadata.annotations}",
        r#"stand-ins":"db""#,
    );
    team.kubectl("delete secret db");
    wait_for_condition(&team, "InEtcd", "NoSecret");
}

#[test]
fn the_operator_can_only_mark_a_namespace_and_delete_a_stuck_pod() {
    let team = team!();
    let unscheduled = json!({ "spec": { "schedulerName": "nobody" } });
    let plain = |changes| {
        merged(
            team.pod_of(json!([script("app", "exec sleep inf")])),
            changes,
        )
    };
    team.create(&workload("StatefulSet", &plain(unscheduled.clone())));
    team.create(&workload("Deployment", &plain(json!({}))));
    team.create(&merged(
        plain(unscheduled),
        json!({ "metadata": { "name": "bare" } }),
    ));
    team.kubectl("rollout status deployment/deployment --timeout 90s");
    let attempt =
        |words: &str, who: &str| team.try_kubectl(&format!("{words} --dry-run=server {who}"), "");
    let is_only_refused_to_the_operator = |words: &str| {
        assert_has!(
            failed(attempt(words, AS_THE_OPERATOR)),
            "CloudTaser's operator"
        );
        succeeded(attempt(words, ""));
    };
    is_only_refused_to_the_operator("delete pod statefulset-0");

    team.create(&stand_in("db", json!({ "path": team.path })));
    until("the label to count", || {
        attempt("delete pod statefulset-0", AS_THE_OPERATOR).status == Some(0)
    })
    .unwrap();
    let namespace = &team.namespace;
    for words in [
        "delete pod bare".to_owned(),
        "delete pod -l app=deployment".to_owned(),
        r#"patch pod bare -p '{"metadata": {"finalizers": ["example.com/kept"]}}'"#.to_owned(),
        format!("label namespace {namespace} cloudtaser.io/inject-"),
        format!("label namespace {namespace} pod-security.kubernetes.io/enforce=privileged"),
        format!("annotate namespace {namespace} note=new"),
    ] {
        is_only_refused_to_the_operator(&words);
    }
}

#[test]
fn one_stand_in_is_copied_into_many_namespaces() {
    let team = team!();
    let later = format!("{}-later", team.namespace);
    let name = unique("smtp");
    let spec = json!({ "namespaceSelector": { "matchLabels": { name.as_str(): "member" } }, "sync": true, "template": { "path": team.path } });
    let source = json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "ClusterCloudTaserSecret", "metadata": { "name": name }, "spec": spec });
    apply(&team, &source);
    team.make_namespace(&later, false);
    team.sh(&format!(
        "kubectl label namespace {later} {} {name}=member",
        team.namespace
    ));
    team.wait(
        &format!("kubectl get clustercloudtasersecret {name}"),
        "Namespaces with a copy: 2",
    );
    let mut app = pod(&team, PROVE);
    app["spec"]["containers"][0]["env"] = json!([by_key("PW", &name, "PW")]);
    assert_eq!(team.output(&team.complete(&app), "app"), team.proof());
    team.wait(
        &format!("kubectl -n {later} get cloudtasersecret {name} -o wide"),
        "unless its namespace is enrolled",
    );
    let unenrolled = json!({ "metadata": { "namespace": later } });
    let unenrolled = merged(app.clone(), unenrolled).to_string();
    let create_unenrolled = || {
        team.attempt("kubectl create --dry-run=server -f -", &unenrolled)
            .unwrap()
    };
    team.wait_until("the refusal", || {
        Some(()).filter(|()| {
            create_unenrolled()
                .stderr
                .contains("needs the label cloudtaser.io/inject=true")
        })
    });

    apply(
        &team,
        &merged(
            source,
            json!({ "spec": { "template": { "path": "sys/mounts" } } }),
        ),
    );
    team.wait(
        &format!("kubectl get clustercloudtasersecret {name}"),
        "spec.template.path",
    );
    assert_has!(
        team.refusal(&stand_in("db", json!({ "path": "sys/mounts" }))),
        "spec.path",
        "never delivered"
    );
    team.sh(&format!("kubectl delete clustercloudtasersecret {name}"));
    team.wait(
        &format!("kubectl -n {later} get cloudtasersecrets"),
        "No resources",
    );
    team.wait_until("a pod without a stand-in", || {
        Some(()).filter(|()| create_unenrolled().status == Some(0))
    });
}
