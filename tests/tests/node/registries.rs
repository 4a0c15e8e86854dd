//! Entrypoints: from the node and, where no DaemonSet may run, from real registries.

use cloudtaser_images::{Image, host_platform};
use cloudtaser_rig::lab::registries::{CREDENTIALS, OPEN, PRIVATE, WITH_TOKENS, busybox, push};
use serde_json::{Value, json};

use crate::support::*;

fn image(platform: &str, word: &str) -> Image {
    Image {
        platform: platform.into(),
        ..busybox(json!({ "Entrypoint": ["echo", word] })).unwrap()
    }
}

fn pod(team: &Team, image: &str, spec: Value) -> Value {
    merged(
        team.pod_of(json!([{ "name": "app", "image": image }])),
        json!({ "spec": spec }),
    )
}

fn word_of(team: &Team, pod: &Value) -> Value {
    team.admitted(pod)["spec"]["containers"][0]["args"][2].clone()
}

pub fn pull_secret(team: &Team, namespace: &str, name: &str, registry: &str, credentials: &str) {
    let (user, password) = credentials.split_once(':').unwrap();
    let options =
        format!("--docker-server {registry} --docker-username {user} --docker-password {password}");
    team.sh(&format!(
        "kubectl -n {namespace} create secret docker-registry {name} {options}"
    ));
}

#[test]
fn the_node_tells_the_entrypoint_and_the_digest_of_an_image_that_only_it_has() {
    let team = team!();
    let (pushed, local) = (
        format!("{OPEN}/{}/app:1", team.namespace),
        format!("nowhere.lab/{}:1", team.namespace),
    );
    push(&team, &[image(&host_platform(), "local")], &pushed).unwrap();
    let digest = team.sh(&format!(
        "skopeo inspect --format '{{{{.Digest}}}}' docker://{pushed}"
    ));
    let by_digest = format!("{local}@{}", digest.trim());
    let repository = by_digest.replace(":1@", "@");
    let import = format!(
        "ctr -n k8s.io images pull {pushed} && ctr -n k8s.io images tag {pushed} {local} {repository}"
    );
    team.lab.node().unwrap().run(&import).unwrap();
    if !is_direct_run() {
        team.sh(&format!(
            "cloudtaser-cli source grant lab {}/default {} --image {by_digest} --yes",
            team.namespace, team.path
        ));
    }
    let ran = team
        .complete(&team.pod_of(json!([{ "name": "app", "image": local, "args": ["$(NONE)"] }])));
    assert_eq!(team.output(&ran, "app"), "local $(NONE)\n");
}

#[test]
#[ignore = "needs --full"]
fn without_the_node_service_the_operator_reads_the_registry() {
    let team = &team!(alone);
    team.upgrade("--set node.enabled=false");
    the_pod_runs_the_image_that_was_inspected_and_a_moved_tag_is_seen(team);
    with_a_command_there_is_no_look_up_and_without_one_the_fix_is_named(team);
    each_pull_secret_is_tried_and_the_service_accounts_too(team);
    an_index_is_read_for_the_platform_that_the_pod_can_run_on(team);
    the_wrapper_can_be_private_and_the_operator_can_have_credentials_of_its_own(team);
}

fn the_pod_runs_the_image_that_was_inspected_and_a_moved_tag_is_seen(team: &Team) {
    let name = format!("{OPEN}/{}/app:1", team.namespace);
    push(team, &[image(&host_platform(), "first")], &name).unwrap();
    let waiting = pod(
        team,
        &name,
        json!({ "schedulingGates": [{ "name": "wait" }] }),
    );
    team.create(&waiting);
    push(
        team,
        &[Image {
            config: json!({ "Entrypoint": ["echo", "second"], "Env": ["PATH=/nowhere"] }),
            ..image(&host_platform(), "")
        }],
        &name,
    )
    .unwrap();
    assert_eq!(word_of(team, &pod(team, &name, json!({}))), "second");

    let waiting = waiting["metadata"]["name"].as_str().unwrap();
    team.kubectl(&format!(
        r#"patch pod {waiting} --type json -p '[{{"op":"remove","path":"/spec/schedulingGates"}}]'"#
    ));
    team.wait_for_log(&format!("{waiting} -c app"), "first\n");
    assert_has!(
        team.get(&format!("pod {waiting}"))["spec"]["containers"][0]["image"].to_string(),
        format!("{name}@sha256:")
    );
}

fn with_a_command_there_is_no_look_up_and_without_one_the_fix_is_named(team: &Team) {
    for (name, cause) in [
        (format!("{OPEN}/absent:1"), "has no such image"),
        ("nowhere.lab/app:1".into(), "cannot reach nowhere.lab"),
    ] {
        assert_has!(
            team.refusal(&pod(team, &name, json!({}))),
            cause,
            "set the container's `command`"
        );
        let with_command = team
            .admitted(&team.pod_of(json!([{ "name": "app", "image": name, "command": ["run"] }])));
        assert_eq!(with_command["spec"]["containers"][0]["image"], name);
    }
    // The registry's certificate does not name its address.
    assert_has!(
        team.refusal(&pod(team, "10.93.0.1/lab/busybox:1", json!({}))),
        "certificate",
        "operator.registries.caCert"
    );
    assert_eq!(
        team.admitted(&pod(team, "lab/busybox:1", json!({})))["spec"]["containers"][0]["args"],
        json!(["--", "sh"])
    );
}

fn each_pull_secret_is_tried_and_the_service_accounts_too(team: &Team) {
    let repository = format!("{}/private:1", team.namespace);
    push(
        team,
        &[image(&host_platform(), "private")],
        &format!("{PRIVATE}/{repository}"),
    )
    .unwrap();
    let secrets = |names: &[&str]| json!({ "imagePullSecrets": names.iter().map(|name| json!({ "name": name })).collect::<Vec<_>>() });
    for registry in [PRIVATE, WITH_TOKENS] {
        let (name, wrong, right) = (
            format!("{registry}/{repository}"),
            format!("wrong-{registry}"),
            format!("right-{registry}"),
        );
        pull_secret(team, &team.namespace, &wrong, registry, "lab:outdated");
        pull_secret(team, &team.namespace, &right, registry, CREDENTIALS);
        let refusal = team.refusal(&pod(team, &name, secrets(&[&wrong, "absent"])));
        assert_has!(
            refusal,
            "credentials tried: 1",
            "the pull secret absent does not exist"
        );
        assert_eq!(
            word_of(team, &pod(team, &name, secrets(&[&wrong, &right]))),
            "private"
        );
        team.refusal(&pod(team, &name, json!({})));
    }
    let name = format!("{PRIVATE}/{repository}");
    let ran = team.complete(&pod(
        team,
        &name,
        secrets(&["wrong-private.lab", "right-private.lab"]),
    ));
    assert_eq!(team.output(&ran, "app"), "private\n");

    team.kubectl(&format!(
        "patch serviceaccount default -p '{}'",
        secrets(&["right-private.lab"])
    ));
    assert_eq!(
        word_of(team, &pod(team, &name, secrets(&["wrong-private.lab"]))),
        "private"
    );
}

fn an_index_is_read_for_the_platform_that_the_pod_can_run_on(team: &Team) {
    let (both, foreign) = (
        format!("{OPEN}/{}/both:1", team.namespace),
        format!("{OPEN}/{}/foreign:1", team.namespace),
    );
    push(
        team,
        &[
            image("linux/s390x", "theirs"),
            image("unknown/unknown", "attestation"),
            image(&host_platform(), "ours"),
        ],
        &both,
    )
    .unwrap();
    push(
        team,
        &[
            image("linux/s390x", "theirs"),
            image("unknown/unknown", "attestation"),
        ],
        &foreign,
    )
    .unwrap();
    assert_eq!(word_of(team, &pod(team, &both, json!({}))), "ours");
    assert_eq!(word_of(team, &pod(team, &foreign, json!({}))), "theirs");
    assert_has!(
        team.dry_run(&pod(team, &foreign, json!({}))).stderr,
        "Warning",
        "only for linux/s390x"
    );

    let term = json!({ "matchExpressions": [{ "key": "kubernetes.io/arch", "operator": "In", "values": ["s390x", "ppc64le"] }] });
    let affinity = json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": [term] } } });
    for (spec, named) in [
        (
            json!({ "nodeSelector": { "kubernetes.io/arch": "s390x" } }),
            "s390x",
        ),
        (json!({ "affinity": affinity }), "s390x|ppc64le"),
        (json!({ "os": { "name": "windows" } }), "windows"),
    ] {
        assert_has!(
            team.refusal(&pod(team, &both, spec)),
            "a platform that has no wrapper",
            named,
            host_platform()
        );
    }
}

fn the_wrapper_can_be_private_and_the_operator_can_have_credentials_of_its_own(team: &Team) {
    team.kubectl("patch serviceaccount default -p '{\"imagePullSecrets\":null}'");
    let name = format!("{PRIVATE}/{}/own:1", team.namespace);
    push(team, &[image(&host_platform(), "private")], &name).unwrap();
    team.refusal(&pod(team, &name, json!({})));
    let version = env!("CARGO_PKG_VERSION");
    team.sh(&format!(
        "skopeo --insecure-policy copy --all --dest-creds {CREDENTIALS} docker://{OPEN}/cloudtaser/wrapper:{version} docker://{PRIVATE}/wrapper:1"
    ));
    let secret = unique("pull");
    pull_secret(team, "cloudtaser-system", &secret, PRIVATE, CREDENTIALS);
    team.upgrade(&format!(
        "--set node.enabled=false,wrapper.image.repository={PRIVATE}/wrapper,wrapper.image.pullPolicy=Always --set-string wrapper.image.tag=1 \
         --set imagePullSecrets[0].name={secret},operator.registries.credentialsSecret={secret}"
    ));
    assert_eq!(word_of(team, &pod(team, &name, json!({}))), "private");

    team.create(&team.pod(json!({})));
    team.wait(
        &format!("kubectl -n {} get events", team.namespace),
        "Failed to pull image",
    );
    pull_secret(team, &team.namespace, &secret, PRIVATE, CREDENTIALS);
    team.is_served();
}
