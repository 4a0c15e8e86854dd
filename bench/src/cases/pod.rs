//! From a pod's creation until its app runs, on the lab's node: with a stand-in, beside the same pod with a plain Secret.

use std::fs;

use anyhow::{Result, ensure};
use cloudtaser_rig::eventually;
use cloudtaser_rig::lab::Lab;
use cloudtaser_rig::lab::registries::BUSYBOX;
use cloudtaser_rig::shell::Shell;
use serde_json::json;

use crate::cluster::Cluster;
use crate::report::Figure;
use crate::starts::interleaved;

pub const TOOLS: &str = "tini node runtime skopeo busybox";
const VALUE: &str = "delivered";
/// Pods and workstation share this clock, which counts hundredths of a second.
const PRINT_TIME: &str = "cut -d ' ' -f 1 /proc/uptime";

pub fn measure(cluster: &Cluster) -> Result<Vec<Figure>> {
    let lab = Lab::at(cluster.folder.join("pod-lab"));
    let _supervisor = lab.start_tethered()?;
    lab.wait_until_ready()?;
    let workstation = lab.workstation()?;
    let stand_in = json!({
        "apiVersion": "api.cloudtaser.io/v1alpha1", "kind": "CloudTaserSecret", "metadata": { "name": "stand-in" },
        "spec": { "path": "secret/data/demo/bench" },
    });
    workstation.feed("kubectl -n demo create -f -", &stand_in.to_string())?;
    // The plain pod's namespace is not enrolled, so it pays for nothing of ours. Through the proxy, no start of kubectl is timed.
    workstation.run(&format!(
        "set -e
        bao kv put -mount=secret demo/bench PW={VALUE}
        kubectl create namespace plain
        kubectl -n plain create secret generic plain --from-literal PW={VALUE}
        kubectl proxy --unix-socket api.sock > proxy.log 2>&1 < /dev/null &"
    ))?;
    eventually("the proxy and the service account", || {
        workstation.run("curl -fsS --unix-socket api.sock http://localhost/api/v1/namespaces/plain/serviceaccounts/default")
    })?;

    let ours = |count| seconds_until_all_run(&workstation, "demo", "stand-in", count);
    let plain = |count| seconds_until_all_run(&workstation, "plain", "plain", count);
    // The node pulls the wrapper's image once.
    ours(1)?;
    let mut figures = Vec::new();
    for (what, count, rounds) in [("Until one pod runs", 1, 11), ("Until 30 pods run", 30, 3)] {
        let (ours, plain) = interleaved(rounds, || ours(count), || plain(count))?;
        figures.push(
            Figure::new(what, "s", &ours)
                .beside("a plain Secret", &plain)
                .at_most_times(1.1),
        );
    }
    Ok(figures)
}

fn seconds_until_all_run(
    workstation: &Shell,
    namespace: &str,
    secret: &str,
    count: usize,
) -> Result<f64> {
    let container = json!({
        "name": "app", "image": BUSYBOX, "command": ["sh", "-c", format!("echo $PW $({PRINT_TIME}); exec sleep inf")],
        "env": [{ "name": "PW", "valueFrom": { "secretKeyRef": { "name": secret, "key": "PW" } } }],
    });
    let pod = json!({
        "metadata": { "generateName": "timed-", "labels": { "timed": "true" } },
        "spec": { "terminationGracePeriodSeconds": 1, "containers": [container] },
    });
    fs::write(workstation.folder.join("pod.json"), pod.to_string())?;
    let urls =
        format!("-o /dev/null http://localhost/api/v1/namespaces/{namespace}/pods ").repeat(count);
    let created: f64 = workstation
        .run(&format!("{PRINT_TIME} && curl --no-progress-meter --fail --fail-early --parallel --unix-socket api.sock --json @pod.json {urls}"))?
        .trim()
        .parse()?;

    let (kubectl, timed) = (format!("kubectl -n {namespace}"), "--selector timed");
    workstation.run(&format!(
        "{kubectl} wait --for condition=Ready pods {timed} --timeout 180s"
    ))?;
    let last_start = eventually("each app's line", || {
        let logs = workstation.run(&format!("{kubectl} logs {timed} -c app --tail -1"))?;
        let times = logs
            .lines()
            .filter_map(|line| line.strip_prefix(VALUE)?.trim().parse().ok());
        let times: Vec<f64> = times.collect();
        ensure!(times.len() == count, "{logs}");
        Ok(times.into_iter().fold(0.0, f64::max))
    })?;
    workstation.run(&format!("{kubectl} delete pods {timed} --timeout 180s"))?;
    Ok(last_start - created)
}
