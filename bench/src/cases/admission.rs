//! Time in the webhook, for a pod whose `command` is set. curl asks and keeps the time, on one connection as the API
//! server does.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use cloudtaser_kube_api::OPERATOR_ACCOUNT;
use cloudtaser_kube_api::annotations::{INJECT, SECRET_PATHS};
use cloudtaser_kube_api::config::CloudTaserConfig;
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::{CHART, free_address};
use kube::Resource;
use serde_json::{Value, json};

use crate::cluster::{Cluster, NAMESPACE};
use crate::report::{Figure, Statistic};
use crate::site::{Distance, Site};

const REQUESTS: usize = 1000;
const WARM_UP: usize = 20;

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let site = Site::start(cluster, Distance::Loopback)?;
    let ((_operator, webhook), shell) = (run_as_the_chart_does(&site)?, &cluster.kubernetes.shell);
    let container = json!({ "name": "app", "image": "example/app:1", "command": ["/app"] });
    let annotations = json!({ INJECT: "true", SECRET_PATHS: "secret/data/bench/0" });
    let metadata = json!({ "name": "web", "namespace": NAMESPACE, "annotations": annotations });
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": { "containers": [container] } });
    let write_review = |name: &str, pod: &Value| {
        let request = json!({ "uid": "1", "resource": { "resource": "pods" }, "operation": "CREATE", "namespace": NAMESPACE, "object": pod });
        fs::write(
            shell.folder.join(name),
            json!({ "request": request }).to_string(),
        )
    };
    // It is the operator's speed that is measured, not its certificate.
    let ask = |phase: &str| {
        let reply: Value = shell
            .run(&format!(
                "curl -fsSk https://{webhook}/{phase} --data-binary @{phase}"
            ))?
            .parse()?;
        ensure!(
            reply.pointer("/response/allowed") == Some(&true.into()),
            "{reply}"
        );
        Ok(reply)
    };
    write_review("mutate", &pod)?;
    let patch = ask("mutate")?
        .pointer("/response/patch")
        .and_then(Value::as_str)
        .context("no patch")?
        .to_owned();
    fs::write(shell.folder.join("pod.json"), pod.to_string())?;
    let patching =
        "base64 -d | kubectl patch --local -f pod.json --type json --patch-file /dev/stdin -o json";
    write_review("validate", &shell.feed(patching, &patch)?.parse()?)?;
    ask("validate")?;

    // The call that each phase makes, made directly, shows how much of the time is the API server's.
    let token = cluster
        .kubernetes
        .token(&site.operator.namespace, OPERATOR_ACCOUNT, json!({}))?;
    let configs = CloudTaserConfig::url_path(&(), Some(NAMESPACE));
    let round = [
        (
            "mutate",
            format!("https://{webhook}/mutate\ndata-binary @mutate"),
        ),
        (
            "validate",
            format!("https://{webhook}/validate\ndata-binary @validate"),
        ),
        ("readyz", format!("https://{webhook}/readyz")),
        (
            "list",
            format!(
                "https://{}{configs}\noauth2-bearer {token}",
                cluster.kubernetes.address
            ),
        ),
    ]
    .map(|(name, url)| {
        format!(
            "url {url}\ninsecure\nfail\noutput /dev/null\nwrite-out \"{name} %{{time_total}}\\n\"\n"
        )
    });
    let transfers = vec![round.join("next\n"); WARM_UP + REQUESTS];
    fs::write(shell.folder.join("transfers"), transfers.join("next\n"))?;
    site.settle()?;
    let printed = shell.run("curl -sS --fail-early -K transfers")?;
    let times = |path: &str| {
        let seconds = printed
            .lines()
            .filter_map(|line| line.strip_prefix(path)?.trim().parse::<f64>().ok());
        Vec::from_iter(seconds.skip(WARM_UP).map(|seconds| seconds * 1000.0))
    };
    let figure = |what, path| {
        Figure::new(what, "ms", &times(path))
            .beside("an empty request", &times("readyz"))
            .with_target(Statistic::P99, 5.0)
    };
    let list = Figure::new(
        "The API server alone, listing the namespace's configs",
        "ms",
        &times("list"),
    );
    Ok(vec![
        figure("Injecting a pod", "mutate"),
        figure("Validating it", "validate"),
        list,
    ])
}

/// Replaces the site's operator with one that also has the webhook and the controllers, and returns that webhook's
/// address. No namespace is enrolled, so the API server never calls it.
pub fn run_as_the_chart_does(site: &Site<'_>) -> Result<(Daemon, SocketAddr)> {
    let (operator, webhook) = (&site.operator, free_address());
    let (namespace, settings) = (
        &operator.namespace,
        operator.shell.folder.join("admission.json"),
    );
    operator.kubernetes.shell.with("CHART", CHART).with("SETTINGS", &settings).run(&format!(
        r#"set -e
        helm template "$CHART" -n {namespace} --set ebpf.enabled=false,operator.webhook.port={} \
          -s templates/operator.yaml -s templates/webhooks.yaml | kubectl apply -f -
        kubectl -n {namespace} get configmap cloudtaser-operator -o 'jsonpath={{.data.admission\.json}}' > "$SETTINGS""#,
        webhook.port()
    ))?;
    operator.daemon.stop()?;
    let line = format!(
        "cloudtaser-operator run --namespace {namespace} --broker-listen {} --admission admission.json",
        operator.broker
    );
    let daemon = operator.shell.daemon_line("whole-operator", &line)?;
    daemon.wait_for_log("the webhook is serving", 1)?;
    Ok((daemon, webhook))
}
