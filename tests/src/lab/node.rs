//! The rest of Kubernetes around the API server: controllers, scheduler, runtime, kubelet, proxy and DNS.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::network::{DNS_ADDRESS, NODE_ADDRESS};
use super::registries::{self, Registries};
use crate::kubernetes::Kubernetes;
use crate::process::{Daemon, search_path};
use crate::shell::Shell;

/// Gives the node its own state, and keeps the kubelet from changing the machine's settings.
pub fn isolate(shell: &Shell) -> Result<()> {
    shell.run(
        r#"set -e
        echo node1 > /proc/sys/kernel/hostname
        mount --make-rshared /
        for folder in /run /var/lib/kubelet /var/lib/containerd /var/lib/cni /var/lib/cloudtaser-node /var/log; do
          mkdir -p $folder && mount -t tmpfs tmpfs $folder
        done
        for group in fs kernel vm; do mount --bind -o ro /proc/sys/$group /proc/sys/$group; done
        # The kubelet refuses to start unless it reads these values.
        for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1; do
          file=$(mktemp -p /run) && echo "${setting#*=}" > "$file" && mount --bind "$file" "/proc/sys/${setting%=*}"
        done"#,
    )?;
    Ok(())
}

/// The API server shares the node's address. Its group is how a test's firewall tells it from the kubelet.
pub const API_SERVER_GROUP: u32 = 6443;

/// The other one in `scripts/pins.py` has neither image volumes nor tokens for a credential provider.
pub fn has_newest_kubernetes(shell: &Shell) -> Result<bool> {
    Ok(!shell.run("kubelet --version")?.contains("v1.30."))
}

pub fn start_control_plane(folder: &Path) -> Result<Kubernetes> {
    let gates = if has_newest_kubernetes(&Shell::new("node", folder)?)? {
        "--feature-gates ImageVolume=true"
    } else {
        ""
    };
    let command = format!(
        "setpriv --regid {API_SERVER_GROUP} --keep-groups --pdeathsig keep kube-apiserver --allow-privileged \
         --enable-aggregator-routing --enable-admission-plugins NodeRestriction --kubelet-preferred-address-types InternalIP {gates}"
    );
    Kubernetes::start_at(
        folder,
        format!("{NODE_ADDRESS}:6443").parse()?,
        command.trim(),
    )
}

pub const CLOUDS_PROVIDER: &str = "/var/lib/kubelet/cloud-provider";

/// Runs the script that a user would, and returns the flags that it prints. An older kubelet gets none.
pub fn set_up_credential_provider(kubernetes: &Kubernetes) -> Result<String> {
    if !has_newest_kubernetes(&kubernetes.shell)? {
        return Ok(String::new());
    }
    let (private, with_tokens) = (registries::PRIVATE, registries::WITH_TOKENS);
    // As a cloud's node would, this one has a provider already. It answers with a file, if a test has written that.
    let clouds = json!({
        "apiVersion": "kubelet.config.k8s.io/v1",
        "kind": "CredentialProviderConfig",
        "providers": [{ "name": "cloud", "apiVersion": "credentialprovider.kubelet.k8s.io/v1", "matchImages": [format!("{private}/cloud/")], "defaultCacheDuration": "0s" }],
    });
    kubernetes.shell.with("CLOUDS", clouds.to_string()).run(&format!(
        r#"set -e
        cloud={CLOUDS_PROVIDER} && mkdir $cloud && echo "$CLOUDS" > $cloud/config.json
        printf '#!/bin/sh\nexec cat %s/response.json\n' $cloud > $cloud/cloud && chmod +x $cloud/cloud
        cloudtaser-cli target setup-nodes --platform other --registry {private},{with_tokens} \
          --keep-config $cloud/config.json --keep-bin-dir $cloud > setup.sh
        sh setup.sh"#
    ))
}

pub struct Node {
    pub kubelet: Daemon,
    _others: Vec<Daemon>,
}

pub fn start(
    kubernetes: &Kubernetes,
    registries: &Registries,
    kubelet_flags: &str,
) -> Result<Node> {
    let shell = kubernetes.shell.with("SSL_CERT_FILE", registries.ca_file());
    write_settings(&shell.folder, has_newest_kubernetes(&shell)?)?;
    let client = "--kubeconfig kubeconfig";
    let containerd = shell.daemon_line("containerd", "containerd --config containerd.toml")?;
    containerd.wait_until("the runtime", || shell.run("ctr version"))?;
    let daemons = [
        (
            "controller-manager",
            format!(
                "kube-controller-manager {client} --leader-elect=false --secure-port 0 --root-ca-file ca.pem \
                 --service-account-private-key-file signing.key --kube-api-qps 200 --kube-api-burst 400"
            ),
        ),
        (
            "scheduler",
            format!("kube-scheduler {client} --leader-elect=false --secure-port 0"),
        ),
        (
            "proxy",
            format!(
                "kube-proxy {client} --cluster-cidr 10.88.0.0/15 --proxy-mode nftables --feature-gates NFTablesProxyMode=true \
                 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0",
            ),
        ),
        ("dns", "coredns -conf Corefile".into()),
        (
            "kubelet",
            format!(
                "kubelet {client} --config kubelet.json --cert-dir kubelet-pki --node-ip {NODE_ADDRESS} {}",
                kubelet_flags.trim()
            ),
        ),
    ];
    let mut daemons = daemons
        .iter()
        .map(|(name, line)| shell.daemon_line(name, line))
        .collect::<Result<Vec<_>>>()?;
    let open = registries::OPEN;
    shell.run(&format!(
        "ctr -n k8s.io images pull {open}/{0} && ctr -n k8s.io images tag {open}/{0} docker.io/{0}",
        registries::BUSYBOX
    ))?;
    for daemon in &daemons {
        daemon.wait_until("the node", || {
            shell.run("kubectl wait --for condition=Ready node/node1 --timeout 1s")
        })?;
    }
    let kubelet = daemons.pop().context("the kubelet was not started")?;
    daemons.push(containerd);
    Ok(Node {
        kubelet,
        _others: daemons,
    })
}

fn write_settings(folder: &Path, has_image_volumes: bool) -> Result<()> {
    let plugins = std::env::split_paths(&search_path()?)
        .map(|bin| bin.with_file_name("lib/cni"))
        .find(|folder| folder.join("bridge").exists());
    let (plugins, here, open) = (
        plugins.context("the tool node is not set up")?,
        folder.display(),
        registries::OPEN,
    );
    let containerd = format!(
        r#"version = 2
        [plugins."io.containerd.internal.v1.opt"]
        path = "/run/containerd/opt"
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{open}/{pause}"
        restrict_oom_score_adj = true
        enable_unprivileged_ports = false
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{ bin_dir = {plugins:?}, conf_dir = "{here}/cni" }}
        registry = {{ config_path = "{here}/registries" }}"#,
        pause = registries::PAUSE,
    );
    let addresses = json!({ "type": "host-local", "ranges": [[{ "subnet": "10.88.0.0/16" }]], "routes": [{ "dst": "0.0.0.0/0" }] });
    let bridge = json!({ "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipam": addresses });
    let mut gates = BTreeMap::from([("KubeletInUserNamespace", true)]);
    if has_image_volumes {
        gates.insert("ImageVolume", true);
    }
    let kubelet = kubelet_settings(json!({
        // It shares the machine, so it does not react to its swap or its disks.
        "failSwapOn": false,
        "imageGCHighThresholdPercent": 100,
        "evictionHard": { "nodefs.available": "0%", "imagefs.available": "0%" },
        "featureGates": gates,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
    }));
    let dns = format!(
        "cluster.local {{\n bind {DNS_ADDRESS}\n kubernetes {{\n  kubeconfig kubeconfig rig\n }}\n}}\n\
         . {{\n bind {DNS_ADDRESS}\n hosts /etc/hosts\n}}\n"
    );
    for (name, content) in [
        ("containerd.toml", containerd),
        (
            "registries/docker.io/hosts.toml",
            format!("server = \"https://{open}\"\n[host.\"https://{open}\"]\n"),
        ),
        (
            "cni/10.conflist",
            json!({ "cniVersion": "1.0.0", "name": "lab", "plugins": [bridge] }).to_string(),
        ),
        ("kubelet.json", kubelet),
        ("Corefile", dns),
    ] {
        let file = folder.join(name);
        fs::create_dir_all(file.parent().unwrap_or(folder))?;
        fs::write(file, content)?;
    }
    Ok(())
}

/// What both nodes' kubelets have, with `own` added.
pub(super) fn kubelet_settings(own: Value) -> String {
    let shared = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        // Only the lab's own hosts can reach it.
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "authorization": { "mode": "AlwaysAllow" },
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "clusterDNS": [DNS_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "registryPullQPS": 0,
        // The machine's cgroups are not the kubelet's to manage.
        "cgroupsPerQOS": false,
        "enforceNodeAllocatable": [],
    });
    Value::from_iter(
        [shared, own]
            .iter()
            .filter_map(Value::as_object)
            .flat_map(Clone::clone),
    )
    .to_string()
}
