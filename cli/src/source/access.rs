//! Getting into the store: as the Port where that is enough, and otherwise with an admin token.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_host::{files, note};
use cloudtaser_port_config::PortConfig;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{Label, SecretKey};
use cloudtaser_registry::{ClusterRecord, Memory, Registry, RegistryError, Withdrawn};
use cloudtaser_store::{LoginError, PORT_TOKEN_LIFETIME, Store, StoreError, Token};

use super::Host;
use crate::store_options::connect;

pub struct Session {
    pub store: Store,
    pub token: Token,
    /// The Port's key, and when it was last used. Its token lapses by itself within minutes.
    port_login: Option<(SecretKey, Instant)>,
}

impl Session {
    pub fn of_admin(store: Store, token: Token) -> Self {
        Self {
            store,
            token,
            port_login: None,
        }
    }

    pub fn registry(&self) -> Registry<'_> {
        Registry {
            store: &self.store,
            token: &self.token,
        }
    }

    /// `work` may be stopped and run again.
    pub async fn locked<T>(&self, work: impl AsyncFn() -> Result<T>) -> Result<T> {
        self.registry().locked(say_waiting_for_lock, work).await
    }

    /// A list shows the store, and the Ports allow less while a withdrawal is left to them.
    pub async fn name_unsettled(&self, is_listed: fn(&Withdrawn) -> bool) {
        // A token that may only read roles still gets its list.
        let rows = self
            .registry()
            .withdrawals_left_to_the_ports()
            .await
            .unwrap_or_default();
        for row in rows.iter().filter(|row| is_listed(&row.what)) {
            note!(
                "The Ports uphold {}, which the store may not show. See: cloudtaser-cli source status",
                printable(&row.what.to_string())
            );
        }
    }

    /// For a command that runs longer than the Port's token lives.
    pub async fn keep_alive(&mut self) -> Result<()> {
        if let Some((key, at)) = self
            .port_login
            .as_mut()
            .filter(|(_, at)| at.elapsed() > PORT_TOKEN_LIFETIME / 2)
        {
            (self.token, *at) = (self.store.login_as_port(key).await?, Instant::now());
        }
        Ok(())
    }
}

pub fn say_waiting_for_lock() {
    note!(
        "Waiting for another command that is changing the store. If that was stopped, its lock lapses within 30 s."
    );
}

impl Host {
    /// Absent on a host that has no Port.
    pub(super) fn port_config(&self) -> Result<Option<PortConfig>> {
        files::exists(&self.config)?
            .then(|| PortConfig::load(&self.config))
            .transpose()
    }

    /// What this host's Port remembers as withdrawn. It is empty if there is no Port.
    pub(super) fn port_memory(&self) -> Result<Memory> {
        let Some(file) = self.port_config()?.map(|config| config.memory_file()) else {
            return Ok(Memory::default());
        };
        if !files::exists(&file)? {
            return Ok(Memory::default());
        }
        let text = files::read_text_up_to(&file, Memory::MAX_BYTES)?;
        Memory::from_json(&text)
            .with_context(|| format!("{} is damaged, or from a later release", file.display()))
    }

    /// As [`Self::port_memory`], for a command that works without it, or on another store than the Port's.
    pub(super) fn port_memory_if_any(&self) -> Memory {
        match self.port_config() {
            Ok(Some(port)) if self.store.agree_with(&port) => {
                self.port_memory().unwrap_or_default()
            }
            _ => Memory::default(),
        }
    }

    /// A misspelt name must not look like a cluster with no grants.
    pub(super) async fn known_cluster(
        &self,
        session: &Session,
        name: &Label,
    ) -> Result<ClusterRecord> {
        let (record, introduce) = (
            session.registry().cluster(name).await?,
            self.command(&format!("introduce {name}")),
        );
        ensure!(
            record != ClusterRecord::default(),
            "no cluster is named {name}.\n  Check the name, or run: {introduce}"
        );
        Ok(record)
    }

    /// For what takes access away or only shows it, which a record that cannot be read must not prevent. Returns whether
    /// it can be read.
    pub(super) async fn check_cluster_exists(
        &self,
        session: &Session,
        name: &Label,
    ) -> Result<bool> {
        match self.known_cluster(session, name).await {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(RegistryError::is_unreadable) =>
            {
                note!("Note: {error}.");
                Ok(false)
            }
            known => known.map(|_| true),
        }
    }

    pub(super) fn as_admin(&self) -> Result<Session> {
        let store = connect(&self.store.settings(self.port_config()?.as_ref())?)?;
        Ok(Session::of_admin(store, self.store.admin_token()?))
    }

    /// For work on the registry alone, where whoever can read the Port's key needs no token.
    pub(super) async fn as_port_or_admin(&self) -> Result<Session> {
        let port = self
            .port_config()?
            .filter(|port| self.store.agree_with(port) && !self.store.names_a_token());
        let Some(key) = port.as_ref().and_then(|port| port.read_key().ok()) else {
            return self.as_admin();
        };
        let store = connect(&self.store.settings(port.as_ref())?)?;
        Ok(Session {
            token: store.login_as_port(&key).await?,
            store,
            port_login: Some((key, Instant::now())),
        })
    }
}

/// Adds what to do about a fault of the store.
pub fn with_next_step(error: anyhow::Error) -> anyhow::Error {
    let fault = match (
        error.downcast_ref(),
        error.downcast_ref(),
        error.downcast_ref(),
    ) {
        (Some(fault), ..)
        | (_, Some(RegistryError::Store(fault)), _)
        | (.., Some(LoginError::Store(fault))) => fault,
        (.., Some(LoginError::ClockSkew)) => {
            return anyhow!("{error:#}.\n  Set both clocks by NTP.");
        }
        (.., Some(LoginError::NoMount(_))) => {
            return anyhow!(
                "{error:#}.\n  Check BAO_ADDR and BAO_NAMESPACE. If they are right, run: cloudtaser-cli source bootstrap"
            );
        }
        (.., Some(_)) => {
            return anyhow!(
                "the Port cannot log in: {error:#}.\n  Run: cloudtaser-cli source bootstrap"
            );
        }
        _ => return error,
    };
    let next_step = match fault {
        StoreError::Unreachable(_) | StoreError::Unavailable(_) => "Check BAO_ADDR, and run: bao status".into(),
        StoreError::Untrusted(_) => {
            "Give its CA's file as --secretstore-ca-cert or BAO_CACERT. Set BAO_TLS_SERVER_NAME if its certificate has another name.".into()
        }
        StoreError::Sealed => "Run: bao operator unseal".into(),
        StoreError::Denied => "Check that the token is valid and an administrator's: bao token lookup".into(),
        StoreError::NotFound => "Check BAO_NAMESPACE, and that `cloudtaser-cli source bootstrap` has been run.".into(),
        StoreError::RateLimited | StoreError::Conflict => "Run the command again.".into(),
        StoreError::WrongAddress(_) => "Write BAO_ADDR like https://bao.example.eu:8200".into(),
        StoreError::NoNamespace(_) => "Check BAO_NAMESPACE against: bao namespace list".into(),
        StoreError::OverLimit(_) => "Split it, or raise that limit.".into(),
        StoreError::Malformed | StoreError::TooLarge => "Check that BAO_ADDR is the store's address.".into(),
        StoreError::Rejected { .. } | StoreError::Failed(_) => format!("It says: {}", fault.explanation().unwrap_or_default()),
        _ => return error,
    };
    anyhow!("{error:#}.\n  {next_step}")
}
