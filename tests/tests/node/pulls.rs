//! Private images with no pull secret, through the real kubelet. `docs/guides/private-images.md` has the steps.

use std::fs::OpenOptions;
use std::io::Write;
use std::net::TcpListener;
use std::thread;

use cloudtaser_rig::lab::registries::{BUSYBOX, CREDENTIALS, PRIVATE, WITH_TOKENS, busybox, push};
use cloudtaser_rig::lab::{CLOUDS_PROVIDER, Part, WORKSTATION_EU_ADDRESS};
use serde_json::{Value, json};

use crate::registries::pull_secret;
use crate::support::*;

const TYPE: &str = "kubernetes.io/dockerconfigjson";
/// Each with its hash for the registry. Only one test uses them, so that it can search for them.
const PASSWORDS: [(&str, &str); 2] = [
    (
        "first-password-of-the-puller",
        "$2b$04$L2KRc9nib5VSshb8uFlYRuqwywM0tDP0FpZ8KGAw2p90fF5lC6eVS",
    ),
    (
        "second-password-of-the-puller",
        "$2b$04$Fpf7rnlBB12PII9B2DmfNuWEcK9gjxolb91X3x0UzuCYI/fjBJ3Nq",
    ),
];

/// The kubelet gives a provider its pod's token from 1.34 on.
fn has_the_provider(team: &Team) -> bool {
    let printed = team
        .attempt(
            "cloudtaser-cli target setup-nodes --platform other --registry a",
            "",
        )
        .unwrap();
    if printed.status != Some(0) {
        assert_has!(printed.stderr, "v1.30.", "the provider needs 1.34");
    }
    printed.status == Some(0)
}

/// Its layer is its own, so no other test has brought it to the node.
fn private_image(team: &Team, repository: &str) -> String {
    let name = format!("{PRIVATE}/{repository}:1");
    let run = format!("echo pulled-from {repository} $PW; [ -z \"$STAY\" ] || exec sleep inf");
    push(
        team,
        &[busybox(json!({ "Entrypoint": ["sh", "-c", run] })).unwrap()],
        &name,
    )
    .unwrap();
    name
}

fn puller(team: &Team, image: &str, secrets: &[&str]) -> Value {
    let secrets = Vec::from_iter(secrets.iter().map(|name| json!({ "name": name })));
    let spec =
        json!({ "containers": [{ "name": "app", "image": image }], "imagePullSecrets": secrets });
    team.pod(json!({ "metadata": { "annotations": null }, "spec": spec }))
}

fn create_in(team: &Team, namespace: &str, pod: &Value) -> String {
    team.feed(
        &format!("kubectl -n {namespace} create -f -"),
        &pod.to_string(),
    )
    .unwrap();
    pod["metadata"]["name"].as_str().unwrap().into()
}

fn runs_in(team: &Team, namespace: &str, pod: &Value) {
    let name = create_in(team, namespace, pod);
    team.wait(
        &format!("kubectl -n {namespace} logs {name} -c app"),
        "pulled-from ",
    );
}

fn login(username: &str, password: &str) -> Value {
    json!({ "registry": PRIVATE, "username": username, "password": password })
}

fn labs_login() -> Value {
    let (username, password) = CREDENTIALS.split_once(':').unwrap();
    login(username, password)
}

/// Of a user's lines, the registry takes the last.
fn set_password(team: &Team, number: usize) -> String {
    let (password, hash) = PASSWORDS[number];
    let mut file = OpenOptions::new()
        .append(true)
        .open(team.lab.folder.join("registries/passwords"))
        .unwrap();
    write!(file, "\npuller:{hash}").unwrap();
    team.put("registry", login("puller", password))
}

#[test]
fn one_entry_serves_every_namespace_that_has_the_grant_and_no_other() {
    let team = team!();
    if !has_the_provider(&team) {
        return;
    }
    let home = &team.namespace;
    let image = private_image(&team, home);
    let path = set_password(&team, 0);
    let [second, later, stranger] = [format!("{home}-2"), format!("{home}-3"), unique("stranger")];
    let add_namespace = |name: &str| {
        team.make_namespace(name, false);
        team.sh(&format!("kubectl label namespace {name} pulls={home}"));
    };
    team.sh(&format!("cloudtaser-cli source grant lab '{home}-*/default' {path} && kubectl label namespace {home} pulls={home}"));
    add_namespace(&second);
    add_namespace(&stranger);
    let spec = json!({ "namespaceSelector": { "matchLabels": { "pulls": home } }, "template": { "type": TYPE, "path": path } });
    team.create(&json!({ "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "ClusterCloudTaserSecret", "metadata": { "name": home }, "spec": spec }));
    let wait_for_copy = |namespace: &str| {
        team.wait(
            &format!("kubectl -n {namespace} get cloudtasersecrets"),
            "True",
        )
    };

    // With the wrapper, and without a `command`.
    wait_for_copy(home);
    let injected = merged(
        puller(&team, &image, &[home]),
        json!({ "metadata": team.pod(json!({}))["metadata"] }),
    );
    let ran = team.complete(&injected);
    assert_eq!(
        team.output(&ran, "app"),
        format!("pulled-from {home} {}\n", team.marker)
    );
    assert_eq!(
        team.get(&format!("pod {ran}"))["spec"]["imagePullSecrets"],
        Value::Null
    );
    let records = team.sh(&format!(
        "cloudtaser-cli source audit --workload {home}/default"
    ));
    assert_has!(
        records,
        format!("allowed pull lab {home}/default pod={ran} node=node1 image={image} {path}")
    );

    // Named by the service account, in a namespace that is not enrolled.
    wait_for_copy(&second);
    team.sh(&format!(r#"kubectl -n {second} patch serviceaccount default -p '{{"imagePullSecrets":[{{"name":"{home}"}}]}}'"#));
    runs_in(&team, &second, &puller(&team, &image, &[]));

    // The image is on the node by now.
    wait_for_copy(&stranger);
    let refused = create_in(&team, &stranger, &puller(&team, &image, &[home]));
    let unnamed = create_in(&team, &stranger, &puller(&team, &image, &[]));
    let why = |pod: &str, cause: &str| {
        team.wait(
            &format!("cloudtaser-cli target why {pod} -n {stranger}"),
            cause,
        )
    };
    assert_has!(
        why(&refused, "has no grant"),
        format!("source grant lab {stranger}/default {path}")
    );
    why(&unnamed, "name a stand-in or a Secret in imagePullSecrets");
    team.wait(
        &format!("kubectl -n {stranger} get cloudtasersecrets"),
        "has no grant",
    );
    // The kubelet does not check an image that it has not pulled itself.
    let preloaded = private_image(&team, &format!("{home}/preloaded"));
    team.lab
        .node()
        .unwrap()
        .run(&format!(
            "ctr -n k8s.io images pull --user {CREDENTIALS} {preloaded}"
        ))
        .unwrap();
    runs_in(&team, &stranger, &puller(&team, &preloaded, &[]));

    set_password(&team, 1);
    add_namespace(&later);
    wait_for_copy(&later);
    runs_in(
        &team,
        &later,
        &puller(&team, &private_image(&team, &later), &[home]),
    );
    for (password, _) in PASSWORDS {
        let encoded = data_encoding::BASE64_NOPAD.encode(format!("puller:{password}").as_bytes());
        assert_eq!(
            team.files_on_the_node_with(&format!("{password}\n{encoded}")),
            ""
        );
    }
    assert_eq!(
        team.sh(&format!(
            "kubectl get secrets -A --field-selector metadata.name={home} -o name"
        )),
        ""
    );
    team.sh(&format!("kubectl -n {stranger} delete pods --all --wait=false && kubectl delete clustercloudtasersecret {home}"));
}

#[test]
fn each_stand_in_and_entry_that_fits_is_tried_and_the_clouds_provider_too() {
    let team = team!();
    if !has_the_provider(&team) {
        return;
    }
    let home = &team.namespace;
    let image = private_image(&team, home).replace(PRIVATE, WITH_TOKENS);
    let config = json!({ "auths": { format!("https://{WITH_TOKENS}/v2/{home}"): login("lab", "wrong"), "*.lab": labs_login() } });
    let elsewhere = json!({ "auths": { "elsewhere.lab": labs_login() } });
    for (name, fields) in [
        (
            "outdated",
            json!({ "auths": { "*.lab": login("lab", "outdated") } }),
        ),
        (
            "several",
            json!({ ".dockerconfigjson": config.to_string() }),
        ),
        ("elsewhere", elsewhere),
    ] {
        team.create(&stand_in(
            name,
            json!({ "type": TYPE, "path": team.put(name, fields) }),
        ));
    }
    let all = puller(
        &team,
        &image,
        &["outdated", "absent", "several", "elsewhere"],
    );
    team.wait_until("the namespace's label", || {
        team.admitted(&all)["metadata"].get("annotations").map(drop)
    });
    let failing = [
        (
            "outdated",
            "got credentials from outdated, and still cannot pull",
        ),
        ("elsewhere", "has no entry for"),
    ]
    .map(|(name, cause)| {
        (
            create_in(&team, home, &puller(&team, &image, &[name])),
            cause,
        )
    });
    for (pod, cause) in failing {
        team.why(&pod, cause);
    }
    runs_in(&team, home, &all);
    let unasked = create_in(
        &team,
        home,
        &puller(&team, "registry.lab/absent:1", &["several"]),
    );
    assert_has!(
        team.why(&unasked, "asks the credential provider only about"),
        "--registry 'private.lab,tokens.lab,registry.lab'"
    );
    assert_has!(
        team.attempt("cloudtaser-cli target validate", "")
            .unwrap()
            .stdout,
        "ready on 1 node, with the credential provider"
    );

    let response = json!({
        "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "kind": "CredentialProviderResponse", "cacheKeyType": "Image",
        "auth": { PRIVATE: merged(labs_login(), json!({ "registry": null })) },
    });
    team.lab
        .node()
        .unwrap()
        .feed(
            &format!("cat > {CLOUDS_PROVIDER}/response.json"),
            &response.to_string(),
        )
        .unwrap();
    runs_in(
        &team,
        home,
        &puller(&team, &private_image(&team, "cloud/app"), &[]),
    );

    // The lab's kubelet is an administrator. A real one gets the token by the chart's role.
    team.kubectl("create role tokens --verb create --resource serviceaccounts/token");
    team.kubectl("create rolebinding tokens --role tokens --group system:nodes");
    let uid = team.kubectl(&format!("get pod {unasked} -o jsonpath={{.metadata.uid}}"));
    let token_for = |audience: &str| {
        let bound = format!(
            "--bound-object-kind Pod --bound-object-name {unasked} --bound-object-uid {uid}"
        );
        team.try_kubectl(&format!("--as system:node:node1 --as-group system:nodes create token default {bound} --audience {audience}"), "")
    };
    succeeded(token_for("cloudtaser-node"));
    assert_has!(failed(token_for("cloudtaser")), "audience");
}

#[test]
fn the_set_up_keeps_each_platforms_own_settings_and_can_be_repeated() {
    let team = team!();
    if !has_the_provider(&team) {
        return;
    }
    let set_up = |platform: &str, before: &str, after: &str| {
        let printed = team.sh(&format!(
            "cloudtaser-cli target setup-nodes --platform {platform} --registry r.example"
        ));
        let script = format!(
            r#"set -e
            mount -t tmpfs tmpfs /var/lib && mkdir -p /var/lib/kubelet /var/lib/upper /var/lib/work
            mount -t overlay overlay -o lowerdir=/etc,upperdir=/var/lib/upper,workdir=/var/lib/work /etc
            cd /var/lib && printf %s "$PRINTED" > printed && {before}
            sed -n '/^#!.bin.sh/,$p' printed | grep -v '^--CLOUDTASER' > setup.sh && sh setup.sh && sh setup.sh
            {after}; ls cloudtaser-node/kubelet/config"#
        );
        team.lab
            .node()
            .unwrap()
            .with("PRINTED", printed)
            .feed("unshare --mount sh", &script)
            .unwrap()
    };
    let ours = "--image-credential-provider-config=/var/lib/cloudtaser-node/kubelet/config";
    let gate = "--feature-gates=KubeletEnsureSecretPulledImages=true";
    let cloud = "--image-credential-provider-config /etc/cloud.yaml --image-credential-provider-bin-dir=/etc/cloud-bin";
    assert_eq!(
        set_up(
            "kubeadm",
            &format!(
                r#"mkdir /etc/cloud-bin && touch /etc/cloud.yaml && printf 'A=1\nKUBELET_EXTRA_ARGS="{cloud}"\r\n' > /etc/default/kubelet"#
            ),
            "cat /etc/default/kubelet; ls /etc/cloud-bin"
        ),
        format!(
            "A=1\nKUBELET_EXTRA_ARGS=\"{cloud} {ours} --image-credential-provider-bin-dir=/etc/cloud-bin {gate}\"\n\
             cloudtaser\n10-cloud.yaml.yaml\n50-cloudtaser.json\n"
        )
    );
    assert_has!(
        set_up("k3s", ":", "cat /etc/rancher/k3s/config.yaml.d/*"),
        format!("kubelet-arg+:\n  - {}\n", ours.replace("--", ""))
    );
    let parts = "python3 -c 'import email; [print(part.get_content_type()) for part in email.message_from_file(open(\"printed\")).get_payload()]'";
    assert_eq!(
        set_up(
            "eks",
            "mkdir -p /etc/eks/image-credential-provider && touch /etc/eks/image-credential-provider/config.json",
            &parts.replace("python3", "/usr/bin/python3")
        ),
        "application/node.eks.aws\ntext/x-shellscript\n10-config.json.yaml\n50-cloudtaser.json\n"
    );
}

#[test]
#[ignore = "needs --full"]
fn no_failure_of_ours_holds_up_another_image() {
    let team = team!(alone);
    if !has_the_provider(&team) {
        return;
    }
    let home = &team.namespace;
    let image = private_image(&team, home);
    team.create(&stand_in(
        "pull",
        json!({ "type": TYPE, "path": team.put("registry", labs_login()) }),
    ));
    pull_secret(&team, home, "real", PRIVATE, CREDENTIALS);
    team.wait_at(
        "cloudtasersecret pull",
        "{.status.conditions[0].status}",
        "True",
    );
    let others_start = || {
        let pod = puller(&team, &private_image(&team, &unique("other")), &["real"]);
        runs_in(&team, home, &pod);
        assert!(
            !team
                .kubectl(&format!(
                    "events --for pod/{}",
                    pod["metadata"]["name"].as_str().unwrap()
                ))
                .contains("Failed")
        );
    };

    team.lab.stop(Part::Port).unwrap();
    others_start();
    let mut public = puller(&team, BUSYBOX, &["pull"]);
    public["spec"]["containers"] = json!([merged(
        script("app", "echo pulled-from the hub"),
        json!({ "imagePullPolicy": "Always" })
    )]);
    runs_in(&team, home, &public);
    let waiting = create_in(&team, home, &puller(&team, &image, &["pull"]));
    team.why(&waiting, "Port");
    team.lab.start(Part::Port).unwrap();
    team.wait_for_log(&waiting, "pulled-from ");

    // A running app gets its new values without the node service, and only a new one waits for it.
    let staying =
        json!({ "name": "app", "image": image, "env": [{ "name": "STAY", "value": "1" }] });
    let spec = json!({ "containers": [staying], "imagePullSecrets": [{ "name": "real" }], "restartPolicy": "Always" });
    let [running, new] = [(); 2].map(|()| team.pod(json!({ "spec": spec })));
    runs_in(&team, home, &running);
    let node = team.lab.node().unwrap();
    let service =
        "$(ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.container.name\"==service')";
    let signal_service = |signal: &str| {
        node.run(&format!(
            "for id in {service}; do ctr -n k8s.io tasks kill -s {signal} $id || :; done"
        ))
        .unwrap()
    };
    signal_service("STOP");
    others_start();
    team.put("db", json!({ "PW": "rotated" }));
    let new = create_in(&team, home, &new);
    team.why(&new, "has not told the image's entrypoint");
    team.wait_for_log(
        running["metadata"]["name"].as_str().unwrap(),
        &format!("{home} rotated"),
    );
    signal_service("CONT");
    team.wait_for_log(&new, &format!("{home} rotated"));

    team.sh(&format!("kubectl scale {OPERATOR} --replicas 0 && kubectl -n cloudtaser-system wait --for delete pods -l app.kubernetes.io/name=cloudtaser-operator"));
    others_start();
    assert_has!(
        team.refusal(&puller(&team, &image, &["pull"])),
        "pull secrets has a stand-in"
    );
    team.sh(&format!("kubectl scale {OPERATOR} --replicas 1"));
}

/// The Port notices within seconds that its whole store hangs, but waits 20 s for one secrets engine.
#[test]
#[ignore = "needs --full"]
fn only_an_image_that_needs_the_credentials_waits_for_an_engine_that_hangs() {
    let team = team!();
    if !has_the_provider(&team) {
        return;
    }
    let home = &team.namespace;
    let listen = || {
        team.lab.join_workstations_network().unwrap();
        TcpListener::bind((WORKSTATION_EU_ADDRESS, 0)).unwrap()
    };
    let silent = thread::scope(|scope| scope.spawn(listen).join().unwrap());
    team.sh(&format!(
        "bao secrets enable -path {home} database && \
         bao write {home}/config/db plugin_name=postgresql-database-plugin verify_connection=false allowed_roles=puller \
           connection_url=postgresql://u:p@{}/db && \
         bao write {home}/roles/puller db_name=db creation_statements='select 1' && \
         cloudtaser-cli source grant lab {home}/default {home}/creds/puller",
        silent.local_addr().unwrap()
    ));
    team.create(&stand_in(
        "pull",
        json!({ "type": TYPE, "path": format!("{home}/creds/puller") }),
    ));
    pull_secret(&team, home, "real", PRIVATE, CREDENTIALS);

    // Like a public image, this one can be pulled without the stand-in. The kubelet asks about it twice.
    let mut open = puller(
        &team,
        &private_image(&team, &unique("open")),
        &["pull", "real"],
    );
    open["spec"]["containers"][0]["imagePullPolicy"] = json!("Always");
    open["spec"]["initContainers"] = json!([merged(
        open["spec"]["containers"][0].clone(),
        json!({ "name": "first" })
    )]);
    team.wait_until("the namespace's label", || {
        team.admitted(&open)["metadata"]
            .get("annotations")
            .map(drop)
    });
    let open = create_in(&team, home, &open);
    let closed = create_in(
        &team,
        home,
        &puller(&team, &private_image(&team, &unique("closed")), &["pull"]),
    );

    let refusal_of = |pod: &str| {
        format!("kubectl get pod {pod} -n {home} -o jsonpath={{.status.conditions[*].message}}")
    };
    team.wait(&refusal_of(&closed), "within 2 s");
    team.wait_for_log(&open, "pulled-from ");
    // Only a long wait hears the Port's own reason.
    team.wait(&refusal_of(&closed), "the request timed out");
    assert_has!(team.sh(&refusal_of(&open)), "within 2 s");
    let events = team.kubectl(&format!("events --for pod/{open}"));
    assert!(!events.contains("Failed"), "{events}");
    team.kubectl("delete pods --all --wait=false");
}

#[test]
#[ignore = "needs --full"]
fn validate_names_a_kubelet_that_has_only_the_clouds_provider() {
    let team = team!(alone);
    if !has_the_provider(&team) {
        return;
    }
    let node = team.lab.node().unwrap();
    let ours = "/var/lib/cloudtaser-node/kubelet/config/50-cloudtaser.json";
    let restart_kubelet = || {
        team.lab.restart_kubelet().unwrap();
        team.wait(
            "kubectl get --raw /api/v1/nodes/node1/proxy/metrics",
            "kubelet_credential_provider_config_info",
        );
    };
    team.create(&stand_in(
        "pull",
        json!({ "type": TYPE, "path": team.put("registry", labs_login()) }),
    ));

    node.run(&format!("mv {ours} {ours}.aside")).unwrap();
    restart_kubelet();
    node.run(&format!("mv {ours}.aside {ours}")).unwrap();
    team.wait(
        "cloudtaser-cli target validate",
        "has read other provider settings",
    );
    restart_kubelet();
    team.wait(
        "cloudtaser-cli target validate",
        "ready on 1 node, with the credential provider",
    );
}

#[test]
#[ignore = "needs --full"]
fn equal_pull_secrets_move_to_one_path() {
    let team = team!(alone);
    if !has_the_provider(&team) {
        return;
    }
    let (home, second) = (&team.namespace, format!("{}-2", team.namespace));
    let image = private_image(&team, home);
    team.make_namespace(&second, false);
    team.sh(&format!(r#"kubectl -n {second} patch serviceaccount default -p '{{"imagePullSecrets":[{{"name":"{home}"}}]}}'"#));
    for (namespace, named) in [(home, &[home.as_str()][..]), (&second, &[])] {
        pull_secret(&team, namespace, home, PRIVATE, CREDENTIALS);
        let mut pod = puller(&team, &image, named);
        pod["spec"]["containers"][0]["env"] = json!([{ "name": "STAY", "value": "1" }]);
        create_in(&team, namespace, &workload("Deployment", &pod));
        team.sh(&format!(
            "kubectl -n {namespace} rollout status deployment/deployment --timeout 90s"
        ));
    }

    // Other tests' namespaces have Secrets too, and no workload that uses them.
    let plan = format!("{home}.toml");
    assert_has!(
        team.sh(&format!("cloudtaser-cli target discover -o {plan}")),
        "hold the same value, so they share one path"
    );
    assert_eq!(
        team.sh(&format!("grep -c 'secret/data/lab/_shared/{home}' {plan}"))
            .trim(),
        "2"
    );
    team.sh(&format!(
        "cloudtaser-cli source apply-plan {plan} && cloudtaser-cli target export-secrets {plan} | cloudtaser-cli source import-secrets {plan} && \
         cloudtaser-cli source verify-plan {plan}"
    ));
    for namespace in [home, &second] {
        let protect = format!("cloudtaser-cli target protect {plan} -n {namespace} --settle 1s");
        let delete = format!("kubectl -n {namespace} delete secret {home}");
        assert_has!(team.sh(&protect), "Protected:", delete);
        if namespace == home {
            assert_has!(
                team.sh(&format!(
                    "cloudtaser-cli target unprotect -n {home} --settle 1s"
                )),
                "Back on their Secrets"
            );
            continue;
        }
        team.sh(&delete);
        assert_has!(team.sh(&protect), "Protected:");
        runs_in(
            &team,
            namespace,
            &puller(&team, &private_image(&team, &second), &[]),
        );
    }
    team.sh(&format!(
        "kubectl -n {second} delete deployments,pods --all --wait=false"
    ));
}
