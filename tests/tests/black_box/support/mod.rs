//! What the tests share: rigs, an app under the wrapper, and peers that break the rules.

pub mod app;
pub mod client;
pub mod database;
pub mod fake_store;
pub mod pki;
pub mod taps;
pub mod versions;
pub mod world;

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::{Arc, LazyLock};

use cloudtaser_host::keys;
use cloudtaser_protocol::SecretKey;
use cloudtaser_rig::eu::EuHost;
use cloudtaser_rig::kubernetes::{Kubernetes, text_at};
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::process::Daemon;
use cloudtaser_rig::shell::{Ran, Shell};
use cloudtaser_rig::store::{Storage, Store};
use cloudtaser_rig::system::{Plan, System};
use serde_json::Value;
use tempfile::TempDir;

pub use crate::checks::*;

pub fn kubernetes() -> &'static Arc<Kubernetes> {
    static SHARED: LazyLock<Arc<Kubernetes>> =
        LazyLock::new(|| Arc::new(Kubernetes::start(&TempDir::new().unwrap().keep()).unwrap()));
    &SHARED
}

/// For tests that break nothing. Each works in a namespace of its own.
pub fn shared() -> &'static Rig {
    static SHARED: LazyLock<Rig> = LazyLock::new(|| Rig::new().polling_each_second());
    &SHARED
}

/// A whole system on the shared API server. Its cluster is named `prod`.
pub struct Rig {
    system: System,
    pub folder: TempDir,
}

impl Deref for Rig {
    type Target = System;

    fn deref(&self) -> &System {
        &self.system
    }
}

impl Rig {
    pub fn new() -> Self {
        Self::with_store(Storage::Memory, |_| Vec::new())
    }

    /// `prepare` gets the store before the bootstrap, and returns variables for that.
    pub fn with_store(
        storage: Storage,
        prepare: impl FnOnce(&Store) -> Vec<(&'static str, String)>,
    ) -> Self {
        let folder = TempDir::new().unwrap();
        let store = Store::start(&folder.path().join("store"), storage).unwrap();
        let variables = prepare(&store);
        let store_variables: Vec<_> = variables
            .iter()
            .map(|(name, value)| (*name, value.as_str()))
            .collect();
        let operator_namespace = &unique("operator");
        let plan = Plan {
            folder: folder.path(),
            cluster: "prod",
            operator_namespace,
            store_variables: &store_variables,
        };
        Self {
            system: System::set_up(store, kubernetes(), &plan).unwrap(),
            folder,
        }
    }

    pub fn of(system: System, folder: TempDir) -> Self {
        Self { system, folder }
    }

    /// The Port and the commands reach the store through the front.
    pub fn behind_a_front() -> (Self, fake_store::FakeStore) {
        let mut front = None;
        let rig = Self::with_store(Storage::Memory, |store| {
            vec![(
                "BAO_ADDR",
                front.insert(fake_store::FakeStore::start(store)).url(),
            )]
        });
        (rig, front.unwrap())
    }

    /// Once the cluster can use both.
    pub fn second_port(&self) -> (EuHost, Daemon) {
        let host = self
            .eu
            .add_port(&self.folder.path().join("second"), &[&self.relay])
            .unwrap();
        let port = host.start_port().unwrap();
        self.wait_for_ports(2);
        (host, port)
    }

    #[track_caller]
    pub fn wait_for_ports(&self, count: usize) {
        let has_them = || {
            self.operator
                .wait_for("Ready", "Ready")
                .unwrap()
                .contains(&format!("deliver: {count}"))
        };
        cloudtaser_rig::until(&format!("{count} Ports"), has_them).unwrap();
    }

    /// Runs `cloudtaser-cli source …` as the administrator.
    #[track_caller]
    pub fn source(&self, words: &str) -> String {
        self.eu
            .admin
            .run(&format!("cloudtaser-cli source {words}"))
            .unwrap()
    }

    #[track_caller]
    pub fn source_error(&self, words: &str) -> String {
        error_of(&self.eu.admin, &format!("cloudtaser-cli source {words}"))
    }

    /// Waits until `source status` finds no fault.
    #[track_caller]
    pub fn port_is_fine(&self) {
        cloudtaser_rig::eventually("no fault", || {
            self.eu.shell.run("cloudtaser-cli source status")
        })
        .unwrap();
    }

    pub fn polling_each_second(self) -> Self {
        self.eu
            .shell
            .run("sed -i '1i poll_seconds = 1' port.toml")
            .unwrap();
        self.port.wait_for_log("read the registry", 1).unwrap();
        self.port.signal(rustix::process::Signal::HUP).unwrap();
        self
    }

    /// Has the Port and the broker reach the relay's key at this address alone.
    pub fn reach_relay_at(&self, address: SocketAddr) {
        let (key, tenant, old) = (
            self.relay_key().public(),
            self.tenant(),
            self.relay.address.to_string(),
        );
        self.eu
            .shell
            .run(&format!(
                "cloudtaser-cli source relay add '{address}' --key {key} --tenant {tenant}"
            ))
            .unwrap();
        self.eu
            .shell
            .run(&format!("cloudtaser-cli source relay remove {old}"))
            .unwrap();
        let has_heard = || {
            !self.operator.link().unwrap()["status"]["accepted"]["relays"]
                .to_string()
                .contains(&old)
        };
        cloudtaser_rig::until("the cluster to hear of it", has_heard).unwrap();
        // Restarts cut the old links at once, where they would drain.
        self.port
            .restart()
            .and(self.operator.daemon.restart())
            .unwrap();
    }

    /// Waits until `source status` shows this, whatever its exit status.
    #[track_caller]
    pub fn port_shows(&self, text: &str) -> String {
        shown_by(&self.eu.shell, "cloudtaser-cli source status", text)
    }

    /// The pod's audit records of one kind.
    pub fn records(&self, app: &app::App, event: &str) -> Vec<Value> {
        self.eu
            .audit()
            .unwrap()
            .into_iter()
            .filter(|record| record["pod_uid"] == app.pod.uid && record["event"] == event)
            .collect()
    }

    /// Another cluster, not yet introduced.
    pub fn new_cluster(&self, options: &[&str]) -> Operator {
        let namespace = unique("operator");
        Operator::start(
            kubernetes(),
            &self.folder.path().join(&namespace),
            &namespace,
            options,
        )
        .unwrap()
    }

    pub fn port_key(&self) -> SecretKey {
        keys::read(&self.eu.shell.folder.join("port.key")).unwrap()
    }

    pub fn relay_key(&self) -> SecretKey {
        keys::read(&self.relay.shell.folder.join("relay.key")).unwrap()
    }

    /// The tenant that `source bootstrap` proposed.
    pub fn tenant(&self) -> &str {
        self.eu.tenant_add.split(' ').nth(3).unwrap()
    }

    /// The audit record of the request that a message names.
    pub fn record_of(&self, message: &str) -> Value {
        let records = self.eu.audit().unwrap();
        let named = records
            .into_iter()
            .rfind(|record| message.contains(record["request"].as_str().unwrap()));
        named.unwrap_or_else(|| panic!("no audit record for: {message}"))
    }
}

pub fn cluster_key(operator: &Operator) -> SecretKey {
    let path = format!(
        "/api/v1/namespaces/{}/secrets/cloudtaser-cluster-key",
        operator.namespace
    );
    let stored = text_at(
        &kubernetes().api("GET", &path, Value::Null).unwrap(),
        "/data/cluster.key",
    )
    .unwrap();
    SecretKey::from_pem(
        str::from_utf8(&data_encoding::BASE64.decode(stored.as_bytes()).unwrap()).unwrap(),
    )
    .unwrap()
}

pub fn activate(operator: &Operator, token: &str) -> Ran {
    kubernetes()
        .shell
        .attempt(&operator.activate_command(), token)
        .unwrap()
}

/// Repeats a line until it prints `text`.
#[track_caller]
pub fn shown_by(shell: &Shell, line: &str, text: &str) -> String {
    let shown = cloudtaser_rig::eventually(text, || {
        let Ran { stdout, stderr, .. } = shell.attempt(line, "")?;
        anyhow::ensure!(
            stdout.contains(text) || stderr.contains(text),
            "{stdout}{stderr}"
        );
        Ok(stdout + &stderr)
    });
    shown.unwrap()
}

/// Returns the program's path.
pub fn compile(source: &str, options: &str) -> String {
    let (shell, name) = (&shared().eu.shell, unique("program"));
    shell
        .feed(&format!("cc -o {name} -x c - -x none {options}"), source)
        .unwrap();
    shell.folder.join(name).display().to_string()
}

/// The words that run a command under the rules of `without.c`.
pub fn without(rules: &str) -> Vec<String> {
    static PROGRAM: LazyLock<String> = LazyLock::new(|| compile(include_str!("without.c"), ""));
    [PROGRAM.as_str()]
        .into_iter()
        .chain(rules.split_whitespace())
        .chain(["--"])
        .map(String::from)
        .collect()
}

/// The rule that stands in for a kernel before 6.5.
pub fn no_secret_pages() -> String {
    format!("{}={}", libc::SYS_memfd_secret, libc::ENOSYS)
}

pub fn contains(haystack: &[u8], needle: &str) -> bool {
    haystack
        .windows(needle.len())
        .any(|window| window == needle.as_bytes())
}
