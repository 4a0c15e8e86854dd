//! `target why`, `status`, `validate` and `debug`. `failures.rs` also asks why, with each part stopped.

use cloudtaser_rig::lab::Part;
use cloudtaser_rig::shell::printed_command;
use serde_json::{Value, json};

use crate::support::*;

fn named(team: &Team, name: &str, changes: Value) -> Value {
    merged(
        merged(
            team.pod_of(json!([script("app", "exec sleep inf")])),
            changes,
        ),
        json!({ "metadata": { "name": name } }),
    )
}

#[test]
fn why_names_what_is_wrong_with_one_pod() {
    let team = team!();
    let annotated = |annotations| json!({ "metadata": { "annotations": annotations } });
    let resolver = |address: &str| {
        let name = format!("at-{address}").replace('.', "-");
        team.kubectl(&format!(
            "create configmap {name} --from-literal file='nameserver {address}'"
        ));
        let mounts = json!({ "volumeMounts": [{ "name": "dns", "mountPath": "/etc/resolv.conf", "subPath": "file" }] });
        json!({ "spec": { "containers": [merged(script("app", "true"), mounts)], "volumes": [{ "name": "dns", "configMap": { "name": name } }] } })
    };
    let cases = [
        ("well", json!({}), "each container has its secrets", "ok  "),
        (
            "no-grant",
            annotated(json!({ "cloudtaser.io/secretstore-role": "none" })),
            "has no grant",
            "source grant lab",
        ),
        (
            "no-path",
            annotated(json!({ PATHS: format!("{}-2", team.path) })),
            "the store has no secret at",
            "bao kv put",
        ),
        (
            "no-field",
            annotated(json!({ ENV_MAP: "absent=X" })),
            "the field \"absent\"",
            "bao kv patch",
        ),
        // The first is on the pods' own network and never answers. The second refuses.
        (
            "silent-dns",
            resolver("10.88.255.254"),
            "DNS does not resolve",
            "Allow egress to the cluster's DNS",
        ),
        (
            "closed-dns",
            resolver("10.88.0.1"),
            "DNS does not resolve",
            "Allow egress to the cluster's DNS",
        ),
        (
            "no-opt-in",
            json!({ "metadata": { "annotations": null } }),
            "does not ask for secrets",
            INJECT,
        ),
        (
            "own-fault",
            json!({ "spec": { "containers": [script("app", "exit 3")] } }),
            "ended by itself, with status 3",
            "logs own-fault",
        ),
        (
            "no-image",
            json!({ "spec": { "containers": [{ "name": "app", "image": "absent", "command": ["a"] }] } }),
            "cannot pull absent",
            "Check the image's name",
        ),
    ];
    cases
        .iter()
        .for_each(|(name, changes, ..)| team.create(&named(&team, name, changes.clone())));
    team.create(&workload(
        "Deployment",
        &team.pod_with(json!({ CONFIG: "absent" })),
    ));
    for (name, _, cause, fix) in cases {
        assert_has!(team.why(name, cause), fix);
        let ran = team
            .attempt(
                &format!(
                    "cloudtaser-cli target why {name} -n {} --json",
                    team.namespace
                ),
                "",
            )
            .unwrap();
        assert_eq!(
            (ran.status == Some(0), json_of(ran)["state"] == "ok"),
            (name == "well", name == "well")
        );
    }
    team.why("deployment", "has no CloudTaserConfig named \"absent\"");
    team.why("nothing", "has no pod or workload named nothing");
}

#[test]
#[ignore = "needs --full"]
fn a_pod_that_was_never_injected_is_found_and_the_printed_command_mends_it() {
    let team = team!(alone);
    let validate = || {
        team.attempt(
            "cloudtaser-cli target validate --secretstore-address $BAO_ADDR",
            "",
        )
        .unwrap()
    };
    team.sh("kubectl delete pods -A --field-selector metadata.namespace!=cloudtaser-system --grace-period 1");
    assert_has!(succeeded(validate()), "warn  workloads: no pod is injected");
    team.is_served();
    assert_has!(
        succeeded(validate()),
        "ok    admission: answers",
        "ok    relay: ",
        "ok    Port and store",
        "ok    store, from here",
        "warn  nodes: ",
        "ok    workloads: 1 of 1"
    );
    team.create(&workload(
        "CronJob",
        &team.pod_with(json!({ CONFIG: "absent" })),
    ));
    assert_has!(
        validate().stdout,
        format!(
            "FAIL  CronJob {}/cronjob: its pods are refused",
            team.namespace
        )
    );
    team.kubectl("delete cronjob cronjob --cascade=foreground");

    team.sh(&format!(
        "kubectl label namespace {} cloudtaser.io/inject-",
        team.namespace
    ));
    // Only a pod from before the install, or after a purge, can be like this.
    team.sh("kubectl delete validatingadmissionpolicybinding cloudtaser-guard");
    team.wait_until("admission to leave it out", || {
        let ran = team.dry_run(&team.pod(json!({})));
        (ran.status == Some(0) && !ran.stdout.contains("/cloudtaser/wrapper")).then_some(())
    });
    team.create(&named(&team, "bare", json!({})));
    let (said, found) = (team.why("bare", "is not enrolled"), validate());
    assert_eq!(found.status, Some(1));
    assert_has!(
        found.stdout,
        format!("FAIL  pod {}/bare: the namespace", team.namespace)
    );
    team.sh(printed_command(&said, "kubectl label")
        .unwrap()
        .split('`')
        .next()
        .unwrap());
    team.sh(printed_command(
        &team.why("bare", "before its namespace was enrolled"),
        "kubectl",
    )
    .unwrap());
    succeeded(validate());
}

#[test]
#[ignore = "needs --full"]
fn why_and_status_name_what_is_wrong_with_the_cluster() {
    let team = team!(alone);
    let stops_a_pod = |name: &str, cause: &str| {
        assert_has!(team.wait("cloudtaser-cli target status", cause), " failed");
        team.create(&named(&team, name, json!({})));
        team.why(name, cause)
    };
    team.sh("cloudtaser-cli source clusters suspend lab");
    team.sh(printed_command(
        &stops_a_pod("suspended", "has suspended lab"),
        "cloudtaser-cli source clusters resume",
    )
    .unwrap());
    team.why("suspended", "each container has its secrets");

    team.sh("bao operator seal");
    assert_has!(
        stops_a_pod("sealed", "FAIL  store: the store is sealed"),
        "bao operator unseal"
    );
    team.lab
        .stop(Part::Store)
        .and_then(|()| team.lab.start(Part::Store))
        .unwrap();

    team.sh(r#"kubectl patch cloudtaserlink cloudtaser-system --type merge -p '{"spec":{"binding":null}}'"#);
    assert_has!(
        stops_a_pod("unknown", "is not introduced yet"),
        "cloudtaser-cli source introduce"
    );
    team.sh("cloudtaser-cli source introduce lab --replace | cloudtaser-cli target activate");

    // No node has the pool's label, so no agent runs.
    team.upgrade("--set ebpf.enabled=true");
    assert_has!(
        stops_a_pod("unplaced", "no node qualifies"),
        "ebpf.nodeSelector"
    );
    let plan = "echo version = 1 > empty.toml && cloudtaser-cli target protect empty.toml";
    assert_has!(team.wait(plan, "nothing was changed"), "no node qualifies");
}

#[test]
fn a_support_bundle_has_the_causes_and_no_value() {
    let team = team!();
    let leaky = "echo $PW $PLAIN | tee /dev/termination-log; echo \"[cloudtaser-wrapper] retrying: $PW\"; exit 1";
    let plain = unique("plain");
    let container = merged(
        script("app", leaky),
        json!({ "env": [{ "name": "PLAIN", "value": plain }] }),
    );
    team.feed(
        &format!("kubectl -n {} apply -f -", team.namespace),
        &named(
            &team,
            "leaky",
            json!({ "spec": { "containers": [container] } }),
        )
        .to_string(),
    )
    .unwrap();
    team.create(&named(
        &team,
        "refused",
        json!({ "metadata": { "annotations": { ENV_MAP: "unheard=X" } } }),
    ));
    team.why("leaky", "with status 1");
    team.wait(
        &format!("kubectl -n {} get events", team.namespace),
        "SecretsNotDelivered",
    );
    assert_has!(team.get("pod leaky").to_string(), team.marker, plain);

    let bundle = team.sh(&format!(
        "cloudtaser-cli target debug -o {0}.tgz && tar -tf {0}.tgz && tar -xOf {0}.tgz",
        team.namespace
    ));
    assert_has!(
        bundle,
        "checks.json",
        "logs/cloudtaser-operator-",
        "the broker is listening",
        "leaky",
        "unheard",
        "SecretsNotDelivered"
    );
    for private in [team.marker.as_str(), &plain, "PRIVATE KEY", "\"error\""] {
        assert!(!bundle.contains(private), "{private}");
    }
}
