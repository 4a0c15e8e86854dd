//! Checks each node's service and, where a stand-in is for pulls, that its kubelet has our credential provider.

use anyhow::{Context, Result};
use cloudtaser_docker_config::{ImageName, fits};
use cloudtaser_host::output::counted;
use cloudtaser_kube_api::node_service::{ProviderSettings, provider_settings_of};
use cloudtaser_kube_api::pod::{is_ready, node_of};
use cloudtaser_kube_api::versions::major_and_minor;
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::node::SERVICE;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::api::{GetParams, ListParams};
use tracing::debug;

use crate::checks::{Check, State};
use crate::target::cluster::{Cluster, Installation};
use crate::target::node_services;
use crate::target::setup_nodes::{IMAGE_CHECK_GATE, OLDEST_KUBERNETES};
use crate::target::stand_in_list::list_stand_ins;

const KUBELETS_AT_ONCE: usize = 16;
const VIRTUAL_NODES: [(&str, &str); 2] = [
    ("eks.amazonaws.com/compute-type", "fargate"),
    ("type", "virtual-kubelet"),
];

/// One check for each node that needs a look, and one for all the others.
pub async fn check_all(cluster: &Cluster, installation: &Installation) -> Result<Vec<Check>> {
    let for_pulls = list_stand_ins(&cluster.api(), |stand_in| stand_in.spec.is_for_pulls()).await?;
    check_nodes(cluster, installation, for_pulls.contains(&true)).await
}

/// Whether a pod on any node at all could pull with a stand-in.
pub async fn serve_every_node(cluster: &Cluster, installation: &Installation) -> bool {
    let checks = check_nodes(cluster, installation, true).await;
    checks.is_ok_and(|checks| checks.iter().all(|check| check.state == State::Ok))
}

async fn check_nodes(
    cluster: &Cluster,
    installation: &Installation,
    has_pulls: bool,
) -> Result<Vec<Check>> {
    if !installation.settings.node_service {
        return Ok(Vec::from_iter(has_pulls.then(|| turned_off(cluster))));
    }
    let pods = node_services::pods(cluster, installation).await?;
    let platforms = &installation.settings.wrapper.platforms;
    let keep = |node: Node| {
        let info = node.status.as_ref()?.node_info.as_ref()?;
        let platform = format!("{}/{}", info.operating_system, info.architecture);
        let is_virtual = VIRTUAL_NODES
            .iter()
            .any(|(label, value)| node.labels().get(*label).is_some_and(|set| set == value));
        let can_run = platforms.contains(&platform) && !is_virtual;
        (can_run || has_pulls).then(|| (node.name_any(), info.kubelet_version.clone(), can_run))
    };
    let nodes = list_in_pages(&cluster.api(), ListParams::default(), keep)
        .await
        .context("cannot list the nodes")?;
    let check = async |(name, version, can_run): &(String, String, bool)| {
        if !can_run {
            let finding = "the node service cannot run there, so no stand-in serves its pulls";
            return Check::warning(
                format!("node {name}"),
                finding,
                "Give its pods a pull secret of another name.",
            );
        }
        let node = NodeFacts {
            cluster,
            installation,
            name,
            services: &pods,
        };
        match node.service() {
            Err(fault) => fault,
            Ok(service) if has_pulls || provider_settings_of(service).is_some() => {
                node.check_provider(service, Some(version), None).await
            }
            Ok(_) => Check::ok(name, ""),
        }
    };
    let mut checks: Vec<Check> = stream::iter(&nodes)
        .map(check)
        .buffered(KUBELETS_AT_ONCE)
        .collect()
        .await;
    checks.retain(|check| check.state != State::Ok);
    if !has_pulls {
        checks
            .iter_mut()
            .for_each(|check| check.state = State::Warning);
    }
    if checks.len() < nodes.len() {
        let provider = if has_pulls {
            ", with the credential provider"
        } else {
            ""
        };
        let finding = format!(
            "ready on {}{provider}",
            counted(nodes.len() - checks.len(), "node")
        );
        checks.push(Check::ok("node service", finding));
    }
    Ok(checks)
}

/// Whether that node's kubelet can get credentials for the image.
pub async fn check_one(
    cluster: &Cluster,
    installation: &Installation,
    name: &str,
    image: &str,
) -> Result<Check> {
    if !installation.settings.node_service {
        return Ok(turned_off(cluster));
    }
    let pods = node_services::pods(cluster, installation).await?;
    let node = NodeFacts {
        cluster,
        installation,
        name,
        services: &pods,
    };
    Ok(match node.service() {
        Ok(service) => {
            node.check_provider(service, None, ImageName::parse(image).ok())
                .await
        }
        Err(fault) => fault,
    })
}

fn turned_off(cluster: &Cluster) -> Check {
    let fix = format!(
        "Run: {}",
        cluster.command("install --set node.enabled=true")
    );
    Check::failed("node service", "is off, so no stand-in serves a pull", fix)
}

struct NodeFacts<'a> {
    cluster: &'a Cluster,
    installation: &'a Installation,
    name: &'a str,
    /// Those of every node.
    services: &'a [Pod],
}

impl NodeFacts<'_> {
    fn service(&self) -> Result<&Pod, Check> {
        let own = Vec::from_iter(
            self.services
                .iter()
                .filter(|pod| node_of(pod) == Some(self.name)),
        );
        if let Some(ready) = own.iter().find(|pod| is_ready(pod)) {
            return Ok(ready);
        }
        let (finding, object) = match own.first() {
            None => (
                "it has no node service".into(),
                format!("daemonset {SERVICE}"),
            ),
            Some(pod) => {
                let words = node_services::last_words(pod).map(|words| format!(": {words}"));
                (
                    format!("its node service is not ready{}", words.unwrap_or_default()),
                    format!("pod {}", pod.name_any()),
                )
            }
        };
        let describe = self.cluster.kubectl(&format!(
            "-n {} describe {object}",
            self.installation.namespace
        ));
        Err(self.failed(finding, format!("See: {describe}")))
    }

    async fn check_provider(
        &self,
        service: &Pod,
        version: Option<&str>,
        image: Option<ImageName>,
    ) -> Check {
        if let Some(version) =
            version.filter(|version| major_and_minor(version) < OLDEST_KUBERNETES)
        {
            return self.failed(
                format!("its kubelet, {version}, is too old for the credential provider"),
                "Upgrade it to 1.34.",
            );
        }
        let set_up = |registries: &[&str]| {
            let words = format!(
                "setup-nodes --platform PLATFORM --registry '{}'",
                registries.join(",")
            );
            format!(
                "Run on it what this prints: {}",
                self.cluster.command(&words)
            )
        };
        let wanted = image.as_ref().map_or("REGISTRY", |image| &image.registry);
        let Some(settings) = provider_settings_of(service) else {
            return self.failed(
                "its kubelet lacks the credential provider",
                set_up(&[wanted]),
            );
        };
        let mut registries = Vec::from_iter(settings.registries.iter().map(String::as_str));
        if image
            .as_ref()
            .is_some_and(|image| !registries.iter().any(|pattern| fits(pattern, image)))
        {
            let finding = format!(
                "its kubelet asks the credential provider only about {}",
                registries.join(", ")
            );
            registries.push(wanted);
            let fix = format!(
                "Check the image's name. If that is right, the node lacks its registry. {}",
                set_up(&registries)
            );
            return self.failed(finding, fix);
        }
        let Some(metrics) = self.read_kubelets_metrics().await else {
            let finding = "it is set up for pulls, and its kubelet could not be asked whether it has read that";
            return Check::warning(
                format!("node {}", self.name),
                finding,
                "That takes the right to get nodes/proxy.",
            );
        };
        match fault_in(&metrics, &settings) {
            Some((finding, fix)) => self.failed(finding, fix),
            None => Check::ok(
                format!("node {}", self.name),
                "its kubelet has the credential provider",
            ),
        }
    }

    async fn read_kubelets_metrics(&self) -> Option<String> {
        let request = kube::core::Request::new(format!("/api/v1/nodes/{}/proxy", self.name));
        let request = request.get("metrics", &GetParams::default()).ok()?;
        let metrics = call(self.cluster.client.request_text(request)).await;
        metrics
            .inspect_err(
                |error| debug!(node = self.name, %error, "cannot read a kubelet's metrics"),
            )
            .ok()
    }

    fn failed(&self, finding: impl ToString, fix: impl ToString) -> Check {
        Check::failed(format!("node {}", self.name), finding, fix)
    }
}

/// Only its metrics show what a kubelet was started with.
fn fault_in(metrics: &str, settings: &ProviderSettings) -> Option<(String, String)> {
    let value_of = |start: &str| {
        let line = metrics.lines().find(|line| line.starts_with(start))?;
        line.rsplit(' ').next()?.parse::<f64>().ok()
    };
    // The kernel's time of a start can be a second off.
    let written_at = settings.written_at.as_second() as f64 - 2.0;
    if value_of("process_start_time_seconds ").is_some_and(|started| started < written_at) {
        return Some((
            "its kubelet has not been restarted since the node was set up for pulls".into(),
            "Restart it when that suits you.".into(),
        ));
    }
    let has_read = |labels: &str| {
        value_of(&format!(
            "kubelet_credential_provider_config_info{{{labels}"
        ))
        .is_some()
    };
    if !has_read("") {
        return Some((
            "its kubelet lacks the credential provider's flags".into(),
            "Add those that the set-up script printed.".into(),
        ));
    }
    if let Some(hash) = &settings.settings_hash
        && !has_read(&format!("hash=\"sha256:{hash}\""))
    {
        return Some((
            "its kubelet has read other provider settings than the set-up wrote".into(),
            "Give it the flags that the set-up script printed. If it has them, run the script again.".into(),
        ));
    }
    if value_of(&format!(
        "kubernetes_feature_enabled{{name=\"{IMAGE_CHECK_GATE}\""
    )) == Some(0.0)
    {
        return Some((
            "any pod on it can run a private image that another has pulled".into(),
            format!("Start its kubelet with --feature-gates={IMAGE_CHECK_GATE}=true."),
        ));
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kubelet_must_have_started_later_with_the_flags_and_the_gate() {
        let good = "process_start_time_seconds 1.7e+09\nkubelet_credential_provider_config_info{hash=\"sha256:both\"} 1\n\
                    kubernetes_feature_enabled{name=\"KubeletEnsureSecretPulledImages\",stage=\"ALPHA\"} 1\n";
        let settings = ProviderSettings {
            registries: Vec::new(),
            written_at: "2023-01-01T00:00:00Z".parse().unwrap(),
            settings_hash: Some("both".into()),
        };
        assert_eq!(fault_in(good, &settings), None);
        for (right, wrong, words) in [
            ("1.7e", "1.6e", "restarted"),
            ("config_info", "other", "flags"),
            ("both", "other", "other provider settings"),
            ("ALPHA\"} 1", "\"} 0", "any pod"),
        ] {
            assert!(
                fault_in(&good.replace(right, wrong), &settings)
                    .unwrap()
                    .0
                    .contains(words)
            );
        }
    }
}
