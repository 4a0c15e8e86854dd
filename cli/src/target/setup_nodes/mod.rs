//! `target setup-nodes`: prints the script, or the user data, that gives a node's kubelet our credential provider.

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use cloudtaser_docker_config::normalised;
use cloudtaser_host::{note, say};
use cloudtaser_kube_api::versions::major_and_minor;
use cloudtaser_kube_api::{call, list_in_pages};
use cloudtaser_protocol::node::{
    CREDENTIAL_PROVIDER, FOLDER, KUBELET_CONFIG_FILE, KUBELET_CONFIG_FOLDER, PROVIDER_SOCKET,
    SETTINGS_HASH_FILE, TOKEN_AUDIENCE, WRAPPER_FILE,
};
use cloudtaser_protocol::text::{shell_word, trim};
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use serde_json::json;

use super::cluster::Cluster;

/// The first release in which a kubelet gives a provider its pod's token by default, and reads a folder of settings.
pub const OLDEST_KUBERNETES: [u32; 2] = [1, 34];
/// With it, the kubelet lets a pod use an image that is on the node only if that pod could pull it. Later releases have
/// it on by default.
pub const IMAGE_CHECK_GATE: &str = "KubeletEnsureSecretPulledImages";
const MAX_REGISTRIES: usize = 64;
const EKS_PROGRAMS: &str = "/etc/eks/image-credential-provider";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Platform {
    Kubeadm,
    K3s,
    Rke2,
    /// User data for Amazon Linux 2023
    Eks,
    /// The script prints the kubelet's flags, for you to add
    Other,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, ignore_case = true)]
    platform: Platform,
    /// An image registry that stand-ins have credentials for, as HOST[:PORT][/PATH]. '*' stands for one label of the host
    #[arg(long, required = true, value_delimiter = ',', value_parser = parse_registry, value_name = "PATTERN")]
    registry: Vec<String>,
    /// The settings of a provider that the nodes have already [default: those that the platform has]
    #[arg(long, requires = "keep_bin_dir", value_parser = parse_node_path, value_name = "PATH")]
    keep_config: Option<String>,
    /// The folder of that provider's program
    #[arg(long, requires = "keep_config", value_parser = parse_node_path, value_name = "DIR")]
    keep_bin_dir: Option<String>,
}

pub async fn run(cluster: &Cluster, mut arguments: Arguments) -> Result<()> {
    ensure!(
        arguments.registry.len() <= MAX_REGISTRIES,
        "there are more than {MAX_REGISTRIES} registries. Use '*'"
    );
    let server = call(cluster.client.apiserver_version())
        .await
        .context("cannot reach the API server")?
        .git_version;
    ensure!(
        major_and_minor(&server) >= OLDEST_KUBERNETES,
        "this cluster has Kubernetes {server}, and the provider needs 1.34. Keep your pull secrets until then"
    );
    let kubelet_version = |node: Node| Some(node.status?.node_info?.kubelet_version);
    let mut versions = list_in_pages(&cluster.api(), ListParams::default(), kubelet_version)
        .await
        .context("cannot list the nodes")?;
    versions.push(server);
    let mut gate = String::new();
    if versions
        .iter()
        .any(|version| major_and_minor(version) <= OLDEST_KUBERNETES)
    {
        gate = format!("--feature-gates={IMAGE_CHECK_GATE}=true");
    }

    if arguments.platform != Platform::Eks {
        say!("{}", script(&arguments, &gate).trim_end());
        note!(
            "Run this as root on each node, and at the first boot of new ones. It restarts nothing."
        );
        return Ok(());
    }
    arguments
        .keep_config
        .get_or_insert(format!("{EKS_PROGRAMS}/config.json"));
    let programs = arguments
        .keep_bin_dir
        .get_or_insert(EKS_PROGRAMS.into())
        .clone();
    let mut flags = vec![
        format!("--image-credential-provider-config={FOLDER}/{KUBELET_CONFIG_FOLDER}"),
        format!("--image-credential-provider-bin-dir={programs}"),
    ];
    flags.extend(gate.split_terminator(' ').map(String::from));
    say!("{}", eks_user_data(&flags, &script(&arguments, &gate)));
    note!(
        "Make this the user data of the node group's launch template. New nodes then have the provider."
    );
    Ok(())
}

fn script(arguments: &Arguments, gate: &str) -> String {
    let settings = json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{
            "name": "cloudtaser",
            "apiVersion": "credentialprovider.kubelet.k8s.io/v1",
            "matchImages": arguments.registry,
            "defaultCacheDuration": "0s",
            "tokenAttributes": { "serviceAccountTokenAudience": TOKEN_AUDIENCE, "cacheType": "Token", "requireServiceAccount": true },
        }],
    });
    let platform = arguments.platform.to_possible_value().unwrap_or_default();
    let provider =
        format!("{FOLDER}/{WRAPPER_FILE} {CREDENTIAL_PROVIDER} {FOLDER}/{PROVIDER_SOCKET}");
    let mut script = String::from(
        "#!/bin/sh\n# Gives this node's kubelet CloudTaser's credential provider. It restarts nothing.\nset -eu\n",
    );
    for (name, value) in [
        ("platform", platform.get_name()),
        ("folder", FOLDER),
        ("provider", &provider),
        ("gate", gate),
        (
            "other_config",
            arguments.keep_config.as_deref().unwrap_or_default(),
        ),
        (
            "other_programs",
            arguments.keep_bin_dir.as_deref().unwrap_or_default(),
        ),
        ("hash_file", SETTINGS_HASH_FILE),
        ("settings_file", KUBELET_CONFIG_FILE),
        ("settings", &settings.to_string()),
    ] {
        script += &format!("{name}={}\n", shell_word(value));
    }
    let (_note_for_shellcheck, steps) = include_str!("setup.sh")
        .split_once('\n')
        .unwrap_or_default();
    script + steps
}

/// nodeadm puts these flags after its own, and starts the kubelet once the script has run.
fn eks_user_data(flags: &[String], script: &str) -> String {
    let config = json!({ "apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": { "kubelet": { "flags": flags } } });
    format!(
        "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"CLOUDTASER\"\n\n\
         --CLOUDTASER\nContent-Type: application/node.eks.aws\n\n{config:#}\n\n\
         --CLOUDTASER\nContent-Type: text/x-shellscript; charset=\"us-ascii\"\n\n{script}\n--CLOUDTASER--"
    )
}

/// The kubelet does not start with a pattern that it cannot parse.
fn parse_registry(text: &str) -> Result<String> {
    let pattern =
        normalised(&trim(text).to_ascii_lowercase()).replace("index.docker.io", "docker.io");
    let (address, path) = pattern.split_once('/').unwrap_or((&pattern, ""));
    let (host, port) = address.split_once(':').unwrap_or((address, "443"));
    let has_only = |text: &str, others: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || others.contains(c))
    };
    ensure!(
        !host.is_empty()
            && has_only(host, ".-*")
            && port.parse::<u16>().is_ok()
            && has_only(path, "._-/")
            && pattern.len() <= 256,
        "write it like registry.example.eu, *.example.eu or registry.example.eu:5000/team, with no tag"
    );
    Ok(pattern)
}

/// It becomes part of the kubelet's flags, which no platform lets us quote.
fn parse_node_path(text: &str) -> Result<String> {
    let is_plain = text
        .chars()
        .all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c));
    ensure!(
        text.starts_with('/') && is_plain,
        "give the whole path on the node, with only letters, digits and ._-/"
    );
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_registry_is_taken_as_people_write_it_and_only_if_the_kubelet_can_read_it() {
        for (typed, pattern) in [
            (" https://Registry.Example.eu/ ", "registry.example.eu"),
            ("https://index.docker.io/v1/", "docker.io"),
            ("*.example.eu:5000/team", "*.example.eu:5000/team"),
        ] {
            assert_eq!(parse_registry(typed).unwrap(), pattern);
        }
        for typed in ["", "a b", "a:*", "a/app:1", "a/*", "a'$(x)"] {
            assert!(parse_registry(typed).is_err(), "{typed}");
        }
    }
}
