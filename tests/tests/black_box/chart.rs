//! What the chart renders, and what it refuses to. The tests on the node install it.

use cloudtaser_rig::CHART;
use cloudtaser_rig::shell::{Ran, Shell};
use serde_json::Value;

use crate::support::{failed, kubernetes, succeeded};

fn shell() -> Shell {
    kubernetes().shell.with("CHART", CHART)
}

fn render(settings: &str) -> Ran {
    shell()
        .attempt(
            &format!(r#"helm template cloudtaser "$CHART" -n cloudtaser-system {settings}"#),
            "",
        )
        .unwrap()
}

pub fn objects(settings: &str) -> Vec<Value> {
    let rendered = succeeded(render(&format!("--set ebpf.enabled=false {settings}")));
    let as_json = shell()
        .feed(
            "kubectl create --dry-run=client --validate=strict -o json -f -",
            &rendered,
        )
        .unwrap();
    serde_json::Deserializer::from_str(&as_json)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

/// The node service's are left out.
pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> Option<&'a Value> {
    objects
        .iter()
        .find(|object| object["kind"] == kind && object["metadata"]["name"] != "cloudtaser-node")
}

#[test]
fn the_charts_definitions_are_those_of_the_types() {
    let stored = std::fs::read_to_string(format!("{CHART}/crds.json")).unwrap();
    let generated = shell().run("cloudtaser-operator crds").unwrap();
    assert!(
        stored == generated,
        "run: target/debug/cloudtaser-operator crds > packaging/chart/crds.json"
    );
    assert_has!(
        shell()
            .run("kubectl explain cloudtaserconfig.spec.envMap")
            .unwrap(),
        "only mapped fields leave"
    );
}

#[test]
fn it_renders_the_same_bytes_every_time_and_holds_no_key() {
    let first = succeeded(render(""));
    assert_eq!(first, succeeded(render("")));
    assert!(
        !first.contains("caBundle")
            && !first.contains("PRIVATE KEY")
            && !first.contains("kind: Secret")
    );
    shell().run(r#"helm lint --strict "$CHART""#).unwrap();
}

#[test]
fn a_value_that_would_do_nothing_stops_the_install() {
    for (settings, cause) in [
        ("ebpf.acceptedGaps={ptrce}", "acceptedGaps"),
        ("mtls.secretRefs.agent.secretName=a", "Set both"),
        ("mtls.enabled=false", "can never be turned off"),
        (
            "operator.enableReverseConnect=false",
            "needs operator.enableReverseConnect",
        ),
        (
            "operator.secretBackend=vault",
            "also needs: operator.enableReverseConnect=false, ",
        ),
        (
            "operator.vaultAddress=https://bao.example.eu",
            "also needs: operator.secretBackend=vault, operator.enableReverseConnect=false, \
             operator.broker.beacon.enabled=false, networkPolicy.vaultCIDR=CIDR.",
        ),
        (
            "networkPolicy.vaultCIDR=192.0.2.0/24",
            "operator.secretstore.address=https://STORE",
        ),
        ("operator.vault.authPath=auth/other", "ask for direct mode"),
        (
            "operator.secretstore.address=http://bao.example.eu",
            "address",
        ),
        ("networkPolicy=null", "networkPolicy"),
        ("operator.replicacount=3", "replicacount"),
        ("operator.webhook.timeoutSeconds=31", "timeoutSeconds"),
    ] {
        assert_has!(
            failed(render(&format!(
                "--set ebpf.enabled=false --set {settings}"
            ))),
            cause
        );
    }
}

#[test]
fn several_replicas_bring_a_budget_spread_and_an_election() {
    for (settings, replicas, elects) in [
        ("--set operator.replicaCount=1", 1, false),
        (
            "--set operator.replicaCount=1,operator.leaderElect=true",
            1,
            true,
        ),
        ("", 2, true),
        ("--set operator.ha=true", 3, true),
    ] {
        let all = objects(settings);
        let deployment = &of_kind(&all, "Deployment").unwrap()["spec"];
        let pod = &deployment["template"]["spec"];
        assert_eq!(deployment["replicas"], replicas);
        assert_eq!(
            pod["containers"][0]["args"]
                .to_string()
                .contains("--leader-elect"),
            elects
        );
        assert_eq!(of_kind(&all, "PodDisruptionBudget").is_some(), replicas > 1);
        assert_eq!(pod["topologySpreadConstraints"].is_array(), replicas > 1);
    }
}

#[test]
fn each_value_reaches_its_place() {
    let all = objects(
        "--set operator.webhook.failurePolicy=Ignore,operator.webhook.port=10443,operator.webhook.timeoutSeconds=7 \
         --set operator.nodeSelector.pool=system,operator.priorityClassName=high,operator.tolerations[0].operator=Exists \
         --set operator.resources.limits.memory=256Mi,imagePullSecrets[0]=a,imagePullSecrets[1].name=b \
         --set operator.broker.checkPodAddress=false,operator.registries.readPullSecrets=false,networkPolicy.enabled=false",
    );
    let pod = of_kind(&all, "Deployment").unwrap()["spec"]["template"]["spec"].to_string();
    assert_has!(
        pod,
        r#""containerPort":10443"#,
        r#""pool":"system""#,
        r#""priorityClassName":"high""#,
        "Exists",
        "256Mi"
    );
    assert_has!(
        pod,
        r#"[{"name":"a"},{"name":"b"}]"#,
        "--skip-pod-address-check"
    );
    let webhook = &of_kind(&all, "MutatingWebhookConfiguration").unwrap()["webhooks"][0];
    assert_eq!(
        (&webhook["failurePolicy"], &webhook["timeoutSeconds"]),
        (&"Fail".into(), &7.into())
    );
    assert!(
        !of_kind(&all, "ClusterRole")
            .unwrap()
            .to_string()
            .contains(r#""secrets""#)
    );
    assert!(of_kind(&all, "NetworkPolicy").is_none());

    let install = r#"helm install x "$CHART" --dry-run=client --set ebpf.enabled=false,operator.webhook.failurePolicy=Ignore"#;
    assert_has!(
        shell().run(&format!("{install} --take-ownership")).unwrap(),
        "WARNING: operator.webhook.failurePolicy is not used"
    );
}

/// The test on the node has the connections of a lab without the agent. These are the others.
#[test]
fn the_policy_allows_agents_a_proxy_prometheus_host_network_pods_and_the_clusters_dns() {
    let all = objects(
        "--set ebpf.enabled=true,ebpf.port=7001 --set networkPolicy.agentPorts={7002},networkPolicy.relayPorts={3128} \
         --set networkPolicy.metricsNamespaces={watch},networkPolicy.nodeCIDRs={192.0.2.0/24} \
         --set networkPolicy.apiServerCIDRs={198.51.100.0/28},operator.metrics.port=7003",
    );
    let policy = &of_kind(&all, "NetworkPolicy").unwrap()["spec"];
    let peers = |direction: &str, protocol: &str, port: u16| {
        let wanted = serde_json::json!({ "protocol": protocol, "port": port });
        let rule = policy[direction]
            .as_array()
            .unwrap()
            .iter()
            .find(|rule| rule["ports"].as_array().unwrap().contains(&wanted))?;
        Some(
            rule.get("to")
                .or(rule.get("from"))
                .map_or("anywhere".into(), Value::to_string),
        )
    };
    for (direction, protocol, port, peer) in [
        ("egress", "TCP", 7001, "anywhere"),
        ("egress", "TCP", 7002, "anywhere"),
        ("egress", "TCP", 3128, "anywhere"),
        ("egress", "UDP", 53, "anywhere"),
        ("egress", "TCP", 53, "anywhere"),
        ("egress", "UDP", 5353, "anywhere"),
        ("ingress", "TCP", 7003, r#""values":["watch"]"#),
        ("ingress", "TCP", 7843, "192.0.2.0/24"),
        ("ingress", "TCP", 9443, "198.51.100.0/28"),
    ] {
        assert_has!(peers(direction, protocol, port).unwrap(), peer);
    }
    assert_eq!(
        [peers("egress", "TCP", 7844), peers("egress", "UDP", 443)],
        [None, None]
    );
}

#[test]
fn the_defaults_follow_the_platform_and_its_pods_keep_to_our_architectures() {
    let on = |platform: &str| succeeded(render(platform));
    let (usual, gke) = (on(""), on("--kube-version v1.33.5-gke.1080000"));
    assert_has!(
        usual,
        "containerPort: 9443",
        "hostPort: 7844",
        "path: \"/run/containerd\""
    );
    assert!(!usual.contains("securitycontextconstraints"));
    assert_has!(
        gke,
        "containerPort: 10250",
        "port: 10250",
        "\\\"webhookPort\\\":10250"
    );
    assert_has!(
        on("--api-versions security.openshift.io/v1"),
        "hostPort: 9844",
        "path: \"/run/crio\"",
        "resourceNames: [privileged]"
    );
    assert_has!(
        on("--kube-version v1.33.5-gke.1 --set operator.webhook.port=8443"),
        "containerPort: 8443"
    );

    let all = objects(
        "--set ebpf.enabled=true,wrapper.platforms={linux/arm64},networkPolicy.dnsCIDRs={192.0.2.53/32}",
    );
    for (kind, class) in [
        ("Deployment", "system-cluster-critical"),
        ("Job", "system-cluster-critical"),
        ("DaemonSet", "system-node-critical"),
    ] {
        let pod = &of_kind(&all, kind).unwrap()["spec"]["template"]["spec"];
        assert_has!(
            pod["affinity"].to_string(),
            r#"{"key":"kubernetes.io/arch","operator":"In","values":["arm64"]}"#
        );
        assert_eq!(pod["priorityClassName"], class);
        assert_has!(of_kind(&all, "ResourceQuota").unwrap().to_string(), class);
    }
    assert_has!(
        of_kind(&all, "NetworkPolicy").unwrap()["spec"]["egress"][0]["to"].to_string(),
        "kube-dns",
        "192.0.2.53/32"
    );
}

#[test]
fn the_agents_values_reach_the_daemon_set_and_the_operator() {
    let agent = |settings: &str| {
        let all = objects(&format!("--set ebpf.enabled=true {settings}"));
        ["DaemonSet", "Deployment", "ConfigMap"]
            .map(|kind| of_kind(&all, kind).unwrap().to_string())
    };
    let [daemons, operator, _] = agent("");
    assert_has!(
        daemons,
        "--fail-closed=true",
        "--require-lsm=true",
        "cloudtaser-ebpf-tls",
        r#""add":["BPF","PERFMON"]"#
    );
    assert!(!daemons.contains("privileged") && !operator.contains("secretName"));
    for (settings, closed) in [
        ("requireFullEnforcement=false", false),
        (
            "requireFullEnforcement=false,ebpf.failClosedOnEnforcementGap=true",
            true,
        ),
    ] {
        assert_has!(
            agent(&format!("--set ebpf.{settings}"))[0],
            format!("--fail-closed={closed}")
        );
    }
    let [daemons, operator, settings] = agent(
        "--set mtls.secretRefs.agent.secretName=a,mtls.secretRefs.controller.secretName=c,mtls.certDir=/tls \
         --set ebpf.acceptedGaps={dev_mem},ebpf.runtimeSocket=/run/crio/crio.sock,ebpf.priorityClassName=high",
    );
    assert_has!(
        daemons,
        r#""secretName":"a""#,
        "--cert-dir=/tls",
        "--accept-gap=dev_mem",
        "/host/runtime/crio.sock",
        "high"
    );
    assert_has!(operator, r#""secretName":"c""#, r#""mountPath":"/tls""#);
    assert!(
        settings.contains(r#"certDir\":\"/tls"#)
            && !settings.contains("serverName")
            && !daemons.contains("--server-name")
    );

    let managed = |settings| {
        succeeded(render(&format!(
            "--set mtls.certManager.enabled=true {settings}"
        )))
    };
    assert_has!(
        managed(""),
        "selfSigned",
        "client auth",
        "server auth",
        "\"2160h\"",
        "\"360h\"",
        "secretName: cloudtaser-agent-mtls"
    );
    let given = managed(
        "--set mtls.certManager.issuerRef.name=company,mtls.certManager.issuerRef.kind=ClusterIssuer",
    );
    assert!(given.matches(r#""name":"company""#).count() == 2 && !given.contains("selfSigned"));
}

#[test]
fn the_operator_refuses_to_start_with_only_some_of_its_certificate_files() {
    let folder = tempfile::tempdir().unwrap();
    let all = objects(&format!(
        "--set ebpf.enabled=true,mtls.secretRefs.agent.secretName=a,mtls.secretRefs.controller.secretName=c,mtls.certDir={}",
        folder.path().display()
    ));
    let settings = of_kind(&all, "ConfigMap").unwrap()["data"]["admission.json"]
        .as_str()
        .unwrap();
    std::fs::write(folder.path().join("tls.key"), "").unwrap();
    let run = format!(
        "cloudtaser-operator run --namespace default --admission /dev/stdin --broker-listen {}",
        cloudtaser_rig::free_address()
    );
    assert_has!(
        failed(shell().attempt(&run, settings).unwrap()),
        "it lacks tls.crt and ca.crt"
    );
}
