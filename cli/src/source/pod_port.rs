//! Reaches a Port that runs in pods, by `kubectl exec`. The Port's image has this program too.
//!
//! A command that needs only the Port's key or its log runs in a pod. A command that needs an admin token runs here, on
//! a copy of the Port's public files, so that the token never reaches the cluster.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::output::say_json;
use cloudtaser_host::{files, note};
use cloudtaser_port_config::{PortConfig, status};
use cloudtaser_protocol::Label;
use cloudtaser_protocol::text::{printable, shell_word};
use k8s_openapi::api::core::v1::Pod;
use kube::core::ObjectList;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

pub const DEFAULT_NAMESPACE: &str = "cloudtaser-port";
const NAME: &str = "cloudtaser-port";
const SETTINGS_FILE: &str = "port.toml";
const CA_FILE: &str = "store-ca.pem";
const NO_KUBECTL: &str = "cannot run kubectl, which a Port on Kubernetes needs";
/// All that is copied from a pod, with the names that a Port outside systemd gives them.
const COPIED_FILES: [&str; 4] = [SETTINGS_FILE, CA_FILE, "withdrawals.json", "status.json"];

#[derive(clap::Args)]
pub struct PodOptions {
    /// For a Port on Kubernetes: the kubeconfig context of its cluster. Needs kubectl
    #[arg(
        long,
        global = true,
        env = "CLOUDTASER_PORT_CONTEXT",
        value_name = "NAME"
    )]
    port_context: Option<String>,
    /// Its namespace there
    #[arg(long, global = true, env = "CLOUDTASER_PORT_NAMESPACE", default_value = DEFAULT_NAMESPACE, value_name = "NAME")]
    port_namespace: Label,
    /// Only this replica, counted from 0 [default: each for status, audit, report and bootstrap. Otherwise one that runs]
    #[arg(long, global = true, value_name = "NUMBER")]
    pub port_replica: Option<u16>,
    /// This run is inside a pod. The value is the options for the commands that it prints
    #[arg(long, hide = true, value_name = "OPTIONS")]
    in_pod: Option<String>,
}

pub struct PodPort {
    context: String,
    namespace: String,
    /// The options for a printed command.
    options: String,
    pub replicas: Vec<Replica>,
}

pub struct Replica {
    pub name: String,
    is_running: bool,
    is_ready: bool,
}

impl PodOptions {
    /// Returns nothing for a Port on this host.
    pub fn find(&self) -> Result<Option<PodPort>> {
        let Some(context) = self
            .port_context
            .as_ref()
            .filter(|context| !context.is_empty() && self.in_pod.is_none())
        else {
            ensure!(
                self.port_replica.is_none() || self.in_pod.is_some(),
                "--port-replica needs --port-context"
            );
            return Ok(None);
        };
        let mut port = PodPort {
            context: context.clone(),
            namespace: self.port_namespace.to_string(),
            options: self.printed().unwrap_or_default(),
            replicas: Vec::new(),
        };
        port.replicas = port.list_replicas()?;
        if let Some(number) = self.port_replica {
            port.replicas
                .retain(|replica| replica.name == format!("{NAME}-{number}"));
        }
        ensure!(
            !port.replicas.is_empty(),
            "{context} has no such pod of the Port in {}. Check --port-namespace",
            self.port_namespace
        );
        Ok(Some(port))
    }

    /// Returns nothing for a Port on this host.
    pub fn printed(&self) -> Option<String> {
        if self.in_pod.is_some() {
            return self.in_pod.clone();
        }
        let context = self
            .port_context
            .as_ref()
            .filter(|context| !context.is_empty())?;
        let mut options = format!(" --port-context {}", shell_word(context));
        if self.port_namespace.as_str() != DEFAULT_NAMESPACE {
            options += &format!(" --port-namespace {}", self.port_namespace);
        }
        Some(options)
    }
}

impl PodPort {
    /// Runs this program's own command line in one replica.
    pub fn forward_to_one(&self) -> Result<()> {
        let replica = self.choose_replica()?;
        wait_for(&replica.name, self.start_forwarded(replica)?)
    }

    /// The same in each replica, one after another unless the command goes on for ever.
    pub fn forward_to_each(&self, at_once: bool) -> Result<()> {
        if let [replica] = self.replicas.as_slice() {
            return wait_for(&replica.name, self.start_forwarded(replica)?);
        }
        let mut failed = Vec::new();
        let mut running = Vec::new();
        for replica in &self.replicas {
            note!("{}:", replica.name);
            running.push((replica.name.as_str(), self.start_forwarded(replica)?));
            if !at_once {
                failed.extend(wait_for_all(&mut running)?);
            }
        }
        failed.extend(wait_for_all(&mut running)?);
        ensure!(
            failed.is_empty(),
            "the command failed in {}",
            failed.join(" and ")
        );
        Ok(())
    }

    /// Runs a `source` command that prints JSON.
    pub fn ask<T: DeserializeOwned>(&self, replica: &Replica, words: &[String]) -> Result<T> {
        let mut command = self.source_command_in(replica);
        let printed = output_of(command.args(words)).with_context(|| replica.name.clone())?;
        serde_json::from_str(&printed).with_context(|| {
            format!(
                "{} has another release than this program. Use the same",
                replica.name
            )
        })
    }

    /// Returns a folder that stands in for the Port's own, and the path of the settings in it.
    pub fn copy_public_files(&self, replica: &Replica) -> Result<(TempDir, PathBuf)> {
        let files: BTreeMap<String, String> = self.ask(replica, &["port-files".into()])?;
        let folder = tempfile::tempdir()?;
        for (name, content) in files
            .iter()
            .filter(|(name, _)| COPIED_FILES.contains(&name.as_str()))
        {
            fs::write(folder.path().join(name), content)?;
        }
        // The pod's paths must not name files of this machine.
        let settings_file = folder.path().join(SETTINGS_FILE);
        let mut store = PortConfig::load(&settings_file)?.store;
        store.client_certificate = None;
        store.ca_file = store.ca_file.map(|_| CA_FILE.into());
        PortConfig::new(&settings_file, store).save()?;
        Ok((folder, settings_file))
    }

    pub fn report_of(&self, replica: &Replica) -> Result<status::Report> {
        let files: BTreeMap<String, String> = self.ask(replica, &["port-files".into()])?;
        let text = files
            .get("status.json")
            .with_context(|| format!("{} has not reported yet", replica.name))?;
        Ok(serde_json::from_str(text)?)
    }

    pub fn kubectl_line(&self, words: &str) -> String {
        format!(
            "kubectl --context {} -n {} {words}",
            shell_word(&self.context),
            self.namespace
        )
    }

    pub fn choose_replica(&self) -> Result<&Replica> {
        let ready = self.replicas.iter().find(|replica| replica.is_ready);
        ready.or(self.replicas.iter().find(|replica| replica.is_running)).with_context(|| {
            format!(
                "no pod of the Port runs. See: {}\n  With an admin token and the store's address, most commands work without --port-context",
                self.kubectl_line("describe pods")
            )
        })
    }

    /// It lists each replica that there should be, so that one without a pod is not passed over in silence.
    fn list_replicas(&self) -> Result<Vec<Replica>> {
        let count = output_of(self.kubectl().args([
            "get",
            "statefulset",
            NAME,
            "--output=jsonpath={.spec.replicas}",
        ]))
        .with_context(|| {
            format!(
                "cannot find the Port in {} of {}",
                self.namespace, self.context
            )
        })?;
        let selector = format!("--selector=app.kubernetes.io/name={NAME}");
        let pods = output_of(
            self.kubectl()
                .args(["get", "pods", &selector, "--output=json"]),
        )?;
        let pods: ObjectList<Pod> = serde_json::from_str(&pods)?;
        let describe = |number: u16| {
            let name = format!("{NAME}-{number}");
            let pod = pods.iter().find(|pod| {
                pod.metadata.name.as_ref() == Some(&name)
                    && pod.metadata.deletion_timestamp.is_none()
            });
            let statuses = pod.and_then(|pod| pod.status.as_ref()?.container_statuses.as_ref());
            let port = statuses
                .into_iter()
                .flatten()
                .find(|container| container.name == "port");
            Replica {
                is_running: port
                    .and_then(|port| port.state.as_ref())
                    .is_some_and(|state| state.running.is_some()),
                is_ready: port.is_some_and(|port| port.ready),
                name,
            }
        };
        Ok((0..count.trim().parse()?).map(describe).collect())
    }

    fn start_forwarded(&self, replica: &Replica) -> Result<Child> {
        // The first two words are this program's name and `source`.
        let words: Vec<OsString> = std::env::args_os().skip(2).collect();
        self.source_command_in(replica)
            .args(words)
            .spawn()
            .context(NO_KUBECTL)
    }

    fn source_command_in(&self, replica: &Replica) -> Command {
        let mut kubectl = self.kubectl();
        kubectl.args([
            "exec",
            &replica.name,
            "--container=port",
            "--",
            "/cloudtaser-cli",
            "source",
        ]);
        kubectl.arg(format!("--in-pod={}", self.options));
        kubectl
    }

    fn kubectl(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl
            .arg(format!("--context={}", self.context))
            .arg(format!("--namespace={}", self.namespace))
            .stdin(Stdio::null());
        kubectl
    }
}

/// The hidden command `source port-files`, which runs in a pod. None of the files has a secret.
pub fn print_public_files(config_file: &Path) -> Result<()> {
    ensure!(files::exists(config_file)?, "this is not a pod of the Port");
    let config = PortConfig::load(config_file)?;
    let ca_file = config
        .store
        .ca_file
        .as_ref()
        .map(|file| config.resolve(file));
    let paths = [
        Some(config_file.to_owned()),
        ca_file,
        Some(config.memory_file()),
        Some(status::file(config_file)),
    ];
    let mut contents = BTreeMap::new();
    for (name, path) in COPIED_FILES.into_iter().zip(paths) {
        if let Some(path) = path
            && files::exists(&path)?
        {
            contents.insert(name, fs::read_to_string(path)?);
        }
    }
    say_json(&contents)
}

fn output_of(kubectl: &mut Command) -> Result<String> {
    let output = kubectl.output().context(NO_KUBECTL)?;
    ensure!(
        output.status.success(),
        "{}",
        printable(String::from_utf8_lossy(&output.stderr).trim())
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Returns the names of those that failed.
fn wait_for_all<'a>(running: &mut Vec<(&'a str, Child)>) -> Result<Vec<&'a str>> {
    let mut failed = Vec::new();
    for (name, mut child) in running.drain(..) {
        if !child.wait()?.success() {
            failed.push(name);
        }
    }
    Ok(failed)
}

/// The command has printed its own error by then.
fn wait_for(replica: &str, mut child: Child) -> Result<()> {
    if !child.wait()?.success() {
        bail!("the command failed in {replica}");
    }
    Ok(())
}
