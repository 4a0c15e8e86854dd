//! The process inside the lab's namespaces: it sets everything up, and then stops and starts parts on request.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

use super::network::{self, EU, RELAY, RELAY_ADDRESS, STORE_ADDRESS};
use super::registries::{self, Registries};
use super::{
    ADD_SPARE, DONE, Kind, LOSE_SPARE, RESTART_KUBELET, SOCKET, VARIABLES, guest_node, node,
};
use crate::CHART;
use crate::eu::{EuHost, RelayHost};
use crate::guest::Guest;
use crate::kubernetes::Kubernetes;
use crate::process::{Daemon, search_path};
use crate::shell::Shell;
use crate::store::{Storage, Store};

/// The parts outside the cluster.
struct Outside {
    store: Store,
    relay: RelayHost,
    port: Daemon,
    eu: EuHost,
}

pub fn run(folder: &Path, kind: &Kind) -> Result<()> {
    // Requests queue from here on, so whoever asks for "ready" waits for the set-up.
    let requests = UnixListener::bind(folder.join(SOCKET))?;
    let shell = Shell::new("node", folder)?;
    node::isolate(&shell)?;
    network::set_up(&shell)?;
    let bare = *kind == Kind::Bare;
    let guest = match kind {
        Kind::Guest(options) => Some(Guest::start(
            &folder.join(guest_node::NAME),
            guest_node::number_of(guest_node::NAME),
            options.as_deref().unwrap_or_default(),
        )?),
        _ => None,
    };

    let (outside, cluster) = thread::scope(|scope| {
        let outside = scope.spawn(|| (!bare).then(|| Outside::start(folder)).transpose());
        let cluster = (|| {
            let kubernetes = node::start_control_plane(&folder.join("kubernetes"))?;
            let registries = Registries::start(&folder.join("registries"))?;
            let kubelet_flags = if bare {
                String::new()
            } else {
                node::set_up_credential_provider(&kubernetes)?
            };
            let node = node::start(&kubernetes, &registries, &kubelet_flags)?;
            if !bare {
                install_chart(&kubernetes.shell, &registries, folder, guest.is_some())?;
            }
            guest
                .as_ref()
                .map(|guest| {
                    guest_node::join(guest, guest_node::NAME, &kubernetes.shell, &registries)
                })
                .transpose()?;
            anyhow::Ok((kubernetes, registries, node))
        })();
        (outside.join(), cluster)
    });
    let (outside, (kubernetes, registries, node)) = (
        outside.map_err(|_| anyhow!("the set-up panicked"))??,
        cluster?,
    );

    let mut variables = BTreeMap::from([
        ("PATH", json!(search_path()?.to_string_lossy())),
        (
            "KUBECONFIG",
            json!(kubernetes.shell.folder.join("kubeconfig")),
        ),
        ("SSL_CERT_FILE", json!(registries.ca_file())),
    ]);
    if let Some(outside) = &outside {
        introduce(outside, &kubernetes)?;
        variables.extend([
            ("BAO_ADDR", json!(outside.store.url())),
            ("BAO_CACERT", json!(outside.store.ca_file())),
            ("BAO_TOKEN", json!(outside.store.root_token)),
            (
                "CLOUDTASER_PORT_CONFIG",
                json!(outside.eu.shell.folder.join("port.toml")),
            ),
            ("CLOUDTASER_RELAY_DIR", json!(outside.relay.shell.folder)),
            ("CLOUDTASER_LAB_VALUES", json!(folder.join("values.json"))),
            ("CLOUDTASER_LAB_AUDIT", json!(outside.eu.audit_file())),
        ]);
    }
    if *kind == Kind::Guest(None) {
        guest_node::wait_for_agent(&kubernetes.shell)?;
    }
    fs::write(folder.join(VARIABLES), serde_json::to_vec(&variables)?)?;

    let mut spare = None;
    for mut socket in requests.incoming().flatten() {
        let request = BufReader::new(&socket)
            .lines()
            .next()
            .and_then(Result::ok)
            .unwrap_or_default();
        let outcome = match &outside {
            _ if request == RESTART_KUBELET => node.kubelet.restart(),
            _ if request == ADD_SPARE => {
                add_spare(folder, &kubernetes.shell, &registries).map(|guest| spare = Some(guest))
            }
            _ if request == LOSE_SPARE => spare.take().map(drop).context("there is no spare node"),
            Some(outside) => outside.handle(&request),
            None => Ok(()),
        };
        let answer = outcome.map_or_else(|error| format!("{error:#}"), |()| DONE.into());
        _ = socket.write_all(answer.as_bytes());
    }
    Ok(())
}

fn add_spare(folder: &Path, cluster: &Shell, registries: &Registries) -> Result<Guest> {
    let name = guest_node::SPARE;
    let guest = Guest::start(&folder.join(name), guest_node::number_of(name), "")?;
    guest_node::join(&guest, name, cluster, registries)?;
    Ok(guest)
}

fn introduce(outside: &Outside, kubernetes: &Kubernetes) -> Result<()> {
    let token = network::on(EU, || outside.eu.introduce("lab"))?;
    kubernetes
        .shell
        .feed("cloudtaser-cli target activate", &token)?;
    network::on(EU, || {
        outside.eu.grant("lab demo/default 'secret/data/demo/*'")
    })?;
    kubernetes.shell.run(
        "kubectl create namespace demo && kubectl label namespace demo cloudtaser.io/inject=true",
    )?;
    // The API server may need a moment more to reach a webhook that is ready.
    let probe = "kubectl -n demo run probe --image x --dry-run=server --annotations secretstore.cloudtaser.io/inject=false";
    kubernetes
        .server
        .wait_until("admission", || kubernetes.shell.run(probe))
        .map(drop)
}

fn install_chart(
    shell: &Shell,
    registries: &Registries,
    folder: &Path,
    with_agent: bool,
) -> Result<()> {
    let mut values = registries::publish_product(&registries.shell, with_agent, "")?;
    let mirrors = json!({ "docker.io": format!("https://{}", registries::OPEN) });
    let operator = values
        .get_mut("operator")
        .and_then(|values| values.as_object_mut())
        .context("no operator values")?;
    operator.insert(
        "registries".into(),
        json!({ "caCert": fs::read_to_string(registries.ca_file())?, "mirrors": mirrors }),
    );
    // A second replica would double the time of each upgrade.
    operator.insert("replicaCount".into(), 1.into());
    operator.insert(
        "nodeSelector".into(),
        json!({ "kubernetes.io/hostname": "node1" }),
    );
    let ebpf = values
        .get_mut("ebpf")
        .and_then(|values| values.as_object_mut())
        .context("no ebpf values")?;
    ebpf.extend([
        ("enabled".into(), with_agent.into()),
        ("nodeSelector".into(), json!({ "rig": "guest" })),
        // The guest is emulated, and its kubelet makes no QoS cgroups. With the chart's 10m, the agent would have
        // no more weight than each of the pods that spin.
        ("resources".into(), json!({ "requests": { "cpu": "500m" } })),
    ]);
    // As `target install` would.
    if node::has_newest_kubernetes(shell)? {
        let wrapper = values
            .get_mut("wrapper")
            .and_then(|values| values.as_object_mut());
        wrapper
            .context("no wrapper values")?
            .insert("imageVolume".into(), true.into());
    }
    if let Some(shield) = values
        .get_mut("shield")
        .and_then(|values| values.as_object_mut())
        && shield.contains_key("image")
    {
        shield.insert("enabled".into(), true.into());
    }
    fs::write(folder.join("values.json"), format!("{values:#}"))?;

    let shell = shell
        .with("CHART", CHART)
        .with("VALUES", folder.join("values.json"));
    let install = r#"kubectl create namespace cloudtaser-system &&
        kubectl label namespace cloudtaser-system pod-security.kubernetes.io/enforce=privileged &&
        helm install cloudtaser "$CHART" -n cloudtaser-system -f "$VALUES" --wait --timeout 90s"#;
    let state = "kubectl -n cloudtaser-system describe pods; kubectl -n cloudtaser-system logs --prefix --tail 40 -l app.kubernetes.io/part-of=cloudtaser";
    shell.run(install).map(drop).with_context(|| {
        shell
            .attempt(state, "")
            .map(|ran| ran.stdout + &ran.stderr)
            .unwrap_or_default()
    })
}

impl Outside {
    fn start(folder: &Path) -> Result<Self> {
        let relay = network::on(RELAY, || {
            RelayHost::start_at(
                &folder.join("relay"),
                format!("{RELAY_ADDRESS}:443").parse()?,
            )
        })?;
        network::on(EU, || {
            let store = Store::start_at(
                &folder.join("store"),
                Storage::Raft,
                format!("{STORE_ADDRESS}:8200").parse()?,
            )?;
            let eu = EuHost::bootstrap(&folder.join("eu"), &store, &[])?;
            eu.add_relay(&relay)?;
            Ok(Self {
                port: eu.start_port()?,
                store,
                relay,
                eu,
            })
        })
    }

    fn handle(&self, request: &str) -> Result<()> {
        let Some((action, part)) = request.split_once(' ') else {
            return Ok(());
        };
        let (daemon, host) = match part {
            "Store" => (&self.store.daemon, EU),
            "Port" => (&self.port, EU),
            "Relay" => (&self.relay.daemon, RELAY),
            _ => bail!("there is no part {part}"),
        };
        match action {
            "stop" => daemon.stop(),
            _ if daemon.is_running() => Ok(()),
            _ => network::on(host, || {
                if part == "Store" {
                    self.store.restart()
                } else {
                    daemon.restart()
                }
            }),
        }
    }
}
