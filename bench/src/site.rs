//! A fresh store, Port, relay and operator, and the commands with which a pod gets a secret from them.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
use cloudtaser_protocol::launch::WITH_STAND_INS;
use cloudtaser_rig::eu::{EuHost, RelayHost};
use cloudtaser_rig::kubernetes::CONTAINER;
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::{Daemon, search_path, static_wrapper};
use cloudtaser_rig::stand_in::{add_certificate_role, as_a_volume};
use cloudtaser_rig::store::{SERVER_NAME, Storage, Store};
use cloudtaser_rig::{eventually, free_address};
use serde_json::{Value, json};

use crate::cluster::{ACCOUNT, Cluster, NAMESPACE, Pod};
use crate::ocean::{Ocean, Weather};
use crate::starts::{App, VALUE};

/// What each app must print as `PW`.
const FOLDER: &str = "secret/data/bench";

/// The two calls that a shell script would make.
const CURL: &str = r#"set -e
    ask() { path=$1; shift; curl -fsS --cacert "$STORE_CA" --resolve "$RESOLVE" "$@" "$STORE_URL/v1/$path"; }
    read -r jwt < "$TOKEN_FILE" || :
    reply=$(ask auth/kubernetes/login -d "{\"role\":\"bench\",\"jwt\":\"$jwt\"}") && token=${reply#*\"client_token\":\"}
    reply=$(ask "$SECRET_PATH" -H "X-Vault-Token: ${token%%\"*}") && value=${reply#*\"PW\":\"}
    PW=${value%%\"*} exec "$@""#;

#[derive(Clone, Copy, PartialEq)]
pub enum Distance {
    Loopback,
    Ocean,
}

pub struct Site<'a> {
    pub cluster: &'a Cluster,
    pub operator: Operator,
    pub port: Daemon,
    pub relay: RelayHost,
    pub store: Store,
    pub eu: EuHost,
    /// As a pod reaches it.
    store_address: SocketAddr,
    folder: PathBuf,
}

impl<'a> Site<'a> {
    pub fn start(cluster: &'a Cluster, distance: Distance) -> Result<Self> {
        [&cluster.to_relay, &cluster.to_store]
            .iter()
            .for_each(|ocean| ocean.set(Weather::default()));
        let folder = tempfile::tempdir_in(&cluster.folder)?.keep();
        let ends = |ocean: &Ocean| match (distance, free_address()) {
            (Distance::Loopback, address) => (address, address),
            (Distance::Ocean, address) => (
                (ocean.near, address.port()).into(),
                (ocean.far, address.port()).into(),
            ),
        };
        let ((store_at_home, store_address), (relay_at_home, relay_address)) =
            (ends(&cluster.to_store), ends(&cluster.to_relay));
        let store = Store::start_at(&folder.join("store"), Storage::Raft, store_at_home)?;
        let mut relay = RelayHost::start_at(&folder.join("relay"), relay_at_home)?;
        relay.shell = relay
            .shell
            .with("CLOUDTASER_RELAY_ADDRESS", relay_address.to_string());
        let eu = EuHost::bootstrap(&folder.join("eu"), &store, &[])?;
        eu.add_relay(&relay)?;
        let (port, operator) = (eu.start_port()?, introduce(cluster, &eu, "bench")?);
        eu.grant(&format!("bench {NAMESPACE}/{ACCOUNT} '{FOLDER}/*'"))?;
        let site = Self {
            cluster,
            operator,
            port,
            relay,
            store,
            eu,
            store_address,
            folder,
        };
        site.allow_direct_logins()?;
        site.write_secrets(1, 32)?;
        Ok(site)
    }

    pub fn add_cluster(&self, name: &str) -> Result<Operator> {
        introduce(self.cluster, &self.eu, name)
    }

    /// Returns their paths. Each has one field of that size, and the first has `PW` too.
    pub fn write_secrets(&self, count: usize, bytes: usize) -> Result<String> {
        let write = |number| {
            let (path, field, filler) = (
                format!("{FOLDER}/{number}"),
                format!("FIELD_{number}"),
                "x".repeat(bytes),
            );
            let fields = if number == 0 {
                json!({ field: filler, "PW": VALUE })
            } else {
                json!({ field: filler })
            };
            self.store.put(&path, fields).map(|()| path)
        };
        Ok((0..count).map(write).collect::<Result<Vec<_>>>()?.join(","))
    }

    /// For the first path, and without a watch, so that it does the same job as a direct client.
    pub fn wrapper(&self, pod: &Pod, app: App) -> Result<Command> {
        let mut command = self.wrapper_without_a_command(pod)?;
        command.args(self.cluster.app(app));
        Ok(command)
    }

    /// Makes a PKI engine whose role wants the default key, of RSA. Returns a stand-in with that role and one template.
    pub fn add_certificates(&self) -> Result<Value> {
        let path =
            add_certificate_role(&self.store, json!({ "allow_any_name": true, "ttl": "1h" }))?;
        self.eu
            .grant(&format!("bench {NAMESPACE}/{ACCOUNT} {path}"))?;
        let template = format!(r#"{{{{ (secret "{FOLDER}/0").Data.data | toYAML }}}}"#);
        Ok(json!({
            "keys": { "settings.yaml": { "template": template } },
            "certificate": { "path": path, "commonName": "web" },
        }))
    }

    /// As admission sets it up for a volume of the stand-in.
    pub fn wrapper_with_stand_in(
        &self,
        pod: &Pod,
        spec: &Value,
        run_folder: &Path,
    ) -> Result<Command> {
        let mut command = self.wrapper_without_a_command(pod)?;
        command
            .arg(WITH_STAND_INS)
            .args(self.cluster.app(App::Lasting))
            .env("CLOUDTASER_WRAPPER_STAND_INS", as_a_volume(spec)?)
            .env("CLOUDTASER_WRAPPER_RUN_FOLDER", run_folder)
            .env("CLOUDTASER_WRAPPER_ROTATION", "restart");
        Ok(command)
    }

    fn wrapper_without_a_command(&self, pod: &Pod) -> Result<Command> {
        let mut command = Command::new(static_wrapper()?);
        command.env_clear();
        for (name, value) in [
            (
                "BROKER",
                SocketAddr::from((pod.address, self.operator.broker.port()))
                    .to_string()
                    .into(),
            ),
            (
                "CLUSTER_KEY_FILE",
                self.operator.shell.folder.join("cluster-key"),
            ),
            ("TOKEN_FILE", pod.token_file.clone()),
            ("CONTAINER", CONTAINER.into()),
            ("SECRET_PATHS", format!("{FOLDER}/0").into()),
        ] {
            command.env::<_, PathBuf>(format!("CLOUDTASER_WRAPPER_{name}"), value);
        }
        Ok(command)
    }

    pub fn direct_client(&self, pod: &Pod, app: App) -> Result<Command> {
        let mut command = self.to_the_store(
            static_wrapper()?.with_file_name("cloudtaser-direct-client"),
            pod,
        )?;
        command.args(self.cluster.app(app));
        Ok(command)
    }

    pub fn two_curls(&self, pod: &Pod, app: App) -> Result<Command> {
        let mut command = self.to_the_store("/bin/sh".into(), pod)?;
        let resolve = format!(
            "{SERVER_NAME}:{}:{}",
            self.store_address.port(),
            self.store_address.ip()
        );
        command
            .args(["-c", CURL, "sh"])
            .args(self.cluster.app(app))
            .env("RESOLVE", resolve);
        Ok(command)
    }

    /// In exec mode, with no sink, cache or listener, and little logging.
    pub fn bao_agent(&self, pod: &Pod, app: App) -> Result<Command> {
        let (store, authority, token, app) = (
            self.store.url(),
            self.store.ca_file(),
            &pod.token_file,
            self.cluster.app(app),
        );
        let settings = format!(
            r#"log_level = "error"
            vault {{ address = "{store}", ca_cert = {authority:?} }}
            auto_auth {{ method "kubernetes" {{ config = {{ role = "bench", token_path = {token:?} }} }} }}
            env_template "PW" {{
              contents = "{{{{ with secret \"{FOLDER}/0\" }}}}{{{{ .Data.data.PW }}}}{{{{ end }}}}"
            }}
            exec {{ command = {app:?} }}"#
        );
        let file = self.folder.join("agent.hcl");
        fs::write(&file, settings)?;
        let mut command = self.to_the_store(bao()?, pod)?;
        command.arg("agent").arg("-config").arg(file);
        Ok(command)
    }

    /// Waits until the last round's revocations and writes are over.
    pub fn settle(&self) -> Result<()> {
        let busy = || anyhow::Ok(self.store.daemon.cpu_time()? + self.port.cpu_time()?);
        eventually("the store to be idle", || {
            let before = busy()?;
            thread::sleep(Duration::from_millis(300));
            (busy()? - before <= Duration::from_millis(20))
                .then_some(())
                .context("it is busy")
        })
    }

    fn to_the_store(&self, program: PathBuf, pod: &Pod) -> Result<Command> {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", search_path()?)
            .env("TOKEN_FILE", &pod.token_file);
        command.env(
            "STORE_URL",
            format!("https://{SERVER_NAME}:{}", self.store_address.port()),
        );
        command
            .env("STORE_ADDRESS", self.store_address.to_string())
            .env("STORE_CA", self.store.ca_file());
        command.env("SECRET_PATH", format!("{FOLDER}/0"));
        Ok(command)
    }

    /// The store's call back to the API server never crosses the ocean, which favours the direct clients.
    fn allow_direct_logins(&self) -> Result<()> {
        let kubernetes = &self.cluster.kubernetes;
        let reviewer =
            kubernetes.token(&self.operator.namespace, "cloudtaser-operator", json!({}))?;
        let config = json!({
            "kubernetes_host": format!("https://{}", kubernetes.address), "token_reviewer_jwt": reviewer,
            "kubernetes_ca_cert": fs::read_to_string(kubernetes.shell.folder.join("ca.pem"))?,
        });
        let role = json!({
            "bound_service_account_namespaces": NAMESPACE, "bound_service_account_names": ACCOUNT,
            "audience": POD_TOKEN_AUDIENCE, "token_policies": "bench", "token_ttl": "1h",
        });
        let policy =
            json!({ "policy": format!(r#"path "{FOLDER}/*" {{ capabilities = ["read"] }}"#) });
        for (path, body) in [
            ("sys/auth/kubernetes", json!({ "type": "kubernetes" })),
            ("auth/kubernetes/config", config),
            ("auth/kubernetes/role/bench", role),
            ("sys/policies/acl/bench", policy),
        ] {
            self.store.admin("POST", path, body)?;
        }
        Ok(())
    }
}

pub fn bao() -> Result<PathBuf> {
    std::env::split_paths(&search_path()?)
        .map(|folder| folder.join("bao"))
        .find(|file| file.exists())
        .context("no bao")
}

fn introduce(cluster: &Cluster, eu: &EuHost, name: &str) -> Result<Operator> {
    let namespace = format!("operator-{:08x}", fastrand::u32(..));
    // It listens on every address, so its port is below those of the rig's other parts.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(10_000);
    let every_pod = SocketAddr::from((
        Ipv4Addr::UNSPECIFIED,
        NEXT_PORT.fetch_add(1, Ordering::Relaxed),
    ));
    let operator = Operator::start_at(
        &cluster.kubernetes,
        &cluster.folder.join(&namespace),
        &namespace,
        every_pod,
        &[],
    )?;
    cluster
        .kubernetes
        .shell
        .feed(&operator.activate_command(), &eu.introduce(name)?)?;
    Ok(operator)
}
