//! A real OpenBao or Vault with TLS, initialised and unsealed.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::certificates::{Authority, Identity};
use crate::process::Daemon;
use crate::shell::Shell;
use crate::wire::Wire;
use crate::{PATIENCE, eventually, free_address};

/// The second name in the store's certificate.
pub const SERVER_NAME: &str = "store.rig.invalid";

pub struct Store {
    pub address: SocketAddr,
    pub authority: Arc<Authority>,
    pub root_token: String,
    pub daemon: Daemon,
    /// What other Raft nodes reach this one through.
    pub from_peers: Wire,
    unseal_key: String,
    folder: PathBuf,
    http: Client,
}

/// `bao`, unless `CLOUDTASER_TEST_STORE` says `vault`.
pub fn program() -> String {
    std::env::var("CLOUDTASER_TEST_STORE").unwrap_or_else(|_| "bao".into())
}

#[derive(Clone, Copy)]
pub enum Storage {
    Memory,
    /// Survives a restart, and takes some seconds to elect itself.
    Raft,
}

impl Store {
    /// It has `secret/`, a KV v2 mount, and `kv/`, a KV v1 mount.
    pub fn start(folder: &Path, storage: Storage) -> Result<Self> {
        Self::start_at(folder, storage, free_address())
    }

    pub fn start_at(folder: &Path, storage: Storage, address: SocketAddr) -> Result<Self> {
        let mut store = Self::launch(folder, storage, address, Authority::new()?.into())?;
        let keys = store.admin(
            "PUT",
            "sys/init",
            json!({ "secret_shares": 1, "secret_threshold": 1 }),
        )?;
        let text = |pointer| {
            keys.pointer(pointer)
                .and_then(Value::as_str)
                .map(String::from)
                .context("no keys")
        };
        (store.root_token, store.unseal_key) = (text("/root_token")?, text("/keys/0")?);
        store.unseal()?;
        store.admin("POST", "sys/mounts/kv", json!({ "type": "kv" }))?;
        store.admin(
            "POST",
            "sys/mounts/secret",
            json!({ "type": "kv", "options": { "version": "2" } }),
        )?;
        eventually("the KV v2 mount", || {
            store.admin("GET", "secret/config", Value::Null)
        })?;
        Ok(store)
    }

    /// Another node of this one's Raft cluster.
    pub fn add_node(&self, folder: &Path) -> Result<Self> {
        let mut node = Self::launch(
            folder,
            Storage::Raft,
            free_address(),
            self.authority.clone(),
        )?;
        (node.root_token, node.unseal_key) = (self.root_token.clone(), self.unseal_key.clone());
        let leader =
            json!({ "leader_api_addr": self.url(), "leader_ca_cert": self.authority.pem() });
        node.admin("POST", "sys/storage/raft/join", leader)?;
        node.unseal_as_any_node().map(|()| node)
    }

    /// Cuts this node off from the others, or joins it again. Its clients still reach it.
    pub fn partition(&self, all: &[&Self], is_cut: bool) -> Result<()> {
        let process = is_cut.then(|| self.daemon.pid()).transpose()?;
        all.iter()
            .for_each(|node| node.from_peers.state().blocks_process = process);
        self.from_peers.state().blocks_tcp = is_cut;
        Ok(())
    }

    pub fn wait_for_three_voters(&self) -> Result<()> {
        eventually("three voters", || {
            let state = self.admin("GET", "sys/storage/raft/autopilot/state", Value::Null)?;
            ensure!(
                state.pointer("/data/failure_tolerance") == Some(&1.into()),
                "{state}"
            );
            Ok(())
        })
    }

    /// The key is given once. A joining OpenBao 2.7.2 node that gets it again unseals twice, and may then miss its own
    /// loss of the lead.
    pub fn unseal_as_any_node(&self) -> Result<()> {
        self.daemon.wait_until("the node to take its key", || {
            self.admin("PUT", "sys/unseal", json!({ "key": self.unseal_key }))
        })?;
        self.daemon.wait_until("the node to serve", || {
            self.admin("GET", "sys/health?standbyok=true", Value::Null)
                .map(drop)
        })
    }

    fn launch(
        folder: &Path,
        storage: Storage,
        address: SocketAddr,
        authority: Arc<Authority>,
    ) -> Result<Self> {
        let shell = Shell::new("store", folder)?;
        fs::write(folder.join("ca.pem"), authority.pem())?;
        write_identity(folder, &authority.issue(&names(address))?)?;
        let storage = match storage {
            Storage::Memory => json!({ "inmem": {} }),
            Storage::Raft => {
                json!({ "raft": { "path": ".", "node_id": address.ip(), "performance_multiplier": "1" } })
            }
        };
        let from_peers = Wire::to(&[SocketAddr::new(address.ip(), address.port() + 1)])?;
        let mut config = json!({
            "storage": storage,
            "listener": [
                { "tcp": { "address": address, "tls_cert_file": "tls.pem", "tls_key_file": "tls.key" } },
                { "tcp": {
                    "address": mutual_address(address), "tls_cert_file": "tls.pem", "tls_key_file": "tls.key",
                    "tls_require_and_verify_client_cert": true, "tls_client_ca_file": "ca.pem",
                } },
            ],
            "telemetry": { "prometheus_retention_time": "1h", "disable_hostname": true },
        "api_addr": format!("https://{address}"),
            "cluster_addr": format!("https://{}", from_peers.address),
        });
        if let Some(config) = config.as_object_mut().filter(|_| program() == "vault") {
            config.insert("disable_mlock".into(), true.into());
        }
        fs::write(folder.join("config.json"), config.to_string())?;
        let daemon = shell.daemon("store", &[&program(), "server", "-config=config.json"])?;

        // Tests swap the store's certificate. It is the product's checks that are tested, not the rig's.
        _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let http = Client::builder()
            .tls_danger_accept_invalid_certs(true)
            .no_proxy()
            .timeout(PATIENCE)
            .build()?;
        let (root_token, unseal_key, folder) = (String::new(), String::new(), folder.to_owned());
        let store = Self {
            address,
            authority,
            root_token,
            daemon,
            from_peers,
            unseal_key,
            folder,
            http,
        };
        store.wait_until_listening().map(|()| store)
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// A second listener, which asks for a client certificate from the store's CA.
    pub fn mutual_tls_url(&self) -> String {
        format!("https://{}", mutual_address(self.address))
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder.join("ca.pem")
    }

    pub fn names(&self) -> Vec<String> {
        names(self.address)
    }

    /// Returns the status and the body.
    pub fn request(
        &self,
        token: &str,
        method: &str,
        path: &str,
        body: String,
    ) -> Result<(u16, Value)> {
        let request = self
            .http
            .request(method.parse()?, format!("{}/v1/{path}", self.url()));
        let response = request.header("X-Vault-Token", token).body(body).send()?;
        Ok((
            response.status().as_u16(),
            response.json().unwrap_or_default(),
        ))
    }

    /// How many requests and logins the store has served, by its own count.
    pub fn requests_served(&self) -> Result<f64> {
        let request = self
            .http
            .get(format!("{}/v1/sys/metrics?format=prometheus", self.url()));
        let metrics = request
            .header("X-Vault-Token", &self.root_token)
            .send()?
            .error_for_status()?
            .text()?;
        let count = |name: &str| {
            let line = metrics.lines().find(|line| line.contains(name));
            let number = line.and_then(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
            number.with_context(|| format!("the store has no metric {name}"))
        };
        Ok(count("core_handle_request_count")? + count("core_handle_login_request_count")?)
    }

    /// A request with the root token, which must succeed.
    pub fn admin(&self, method: &str, path: &str, body: impl ToString) -> Result<Value> {
        let (status, reply) = self.request(&self.root_token, method, path, body.to_string())?;
        ensure!(
            status < 300,
            "the store answered {status} to {method} {path}: {reply}"
        );
        Ok(reply)
    }

    /// Writes a JSON object, as it is written, to a path under `secret/data/` or in a KV v1 mount.
    pub fn put(&self, path: &str, fields: impl ToString) -> Result<()> {
        let fields = fields.to_string();
        let body = if path.contains("secret/data/") {
            format!(r#"{{"data":{fields}}}"#)
        } else {
            fields
        };
        self.admin("POST", path, body).map(drop)
    }

    pub fn unseal(&self) -> Result<()> {
        self.admin("PUT", "sys/unseal", json!({ "key": self.unseal_key }))?;
        // A node that is still a standby answers reads and fails writes. Only the active one is healthy.
        self.daemon.wait_until("the store to be active", || {
            self.admin("GET", "sys/health", Value::Null)
        })?;
        self.daemon
            .wait_until("the store to serve", || {
                self.admin("GET", "sys/mounts", Value::Null)
            })
            .map(drop)
    }

    pub fn restart(&self) -> Result<()> {
        self.daemon.restart()?;
        self.wait_until_listening()?;
        self.unseal()
    }

    pub fn restart_with(&self, identity: &Identity) -> Result<()> {
        write_identity(&self.folder, identity)?;
        self.restart()
    }

    fn wait_until_listening(&self) -> Result<()> {
        self.daemon
            .wait_until("the store", || {
                self.admin("GET", "sys/seal-status", Value::Null)
            })
            .map(drop)
    }
}

fn names(address: SocketAddr) -> Vec<String> {
    vec![address.ip().to_string(), SERVER_NAME.into()]
}

/// Each listener also takes the port after its own.
fn mutual_address(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip(), address.port() + 2)
}

fn write_identity(folder: &Path, identity: &Identity) -> Result<()> {
    fs::write(folder.join("tls.pem"), &identity.certificate)?;
    Ok(fs::write(folder.join("tls.key"), &identity.key)?)
}
