//! Getting into the store: as the Port where that is enough, and otherwise with an admin token.

use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use cloudtaser_host::files;
use cloudtaser_port_config::PortConfig;
use cloudtaser_protocol::{Label, SecretKey};
use cloudtaser_registry::{ClusterRecord, Registry, RegistryError};
use cloudtaser_store::{LoginError, PORT_TOKEN_LIFETIME, Store, StoreError, Token};

use super::Host;

pub struct Session {
    pub store: Store,
    pub token: Token,
    /// The Port's key, and when it was last used. Its token lapses by itself within minutes.
    port_login: Option<(SecretKey, Instant)>,
}

impl Session {
    pub fn registry(&self) -> Registry<'_> {
        Registry {
            store: &self.store,
            token: &self.token,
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

impl Host {
    /// Absent on a host that has no Port.
    pub(super) fn port_config(&self) -> Result<Option<PortConfig>> {
        files::exists(&self.config)?
            .then(|| PortConfig::load(&self.config))
            .transpose()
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

    pub(super) fn as_admin(&self) -> Result<Session> {
        let store = Store::new(&self.store.settings(self.port_config()?.as_ref())?)?;
        Ok(Session {
            store,
            token: self.store.admin_token()?,
            port_login: None,
        })
    }

    /// For work on the registry alone, where whoever can read the Port's key needs no token.
    pub(super) async fn as_port_or_admin(&self) -> Result<Session> {
        let port = self
            .port_config()?
            .filter(|port| self.store.agree_with(port) && !self.store.names_a_token());
        let Some(key) = port.as_ref().and_then(|port| port.read_key().ok()) else {
            return self.as_admin();
        };
        let store = Store::new(&self.store.settings(port.as_ref())?)?;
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
        StoreError::RateLimited => "Try again.".into(),
        StoreError::Malformed | StoreError::TooLarge => "Check that BAO_ADDR is the store's address.".into(),
        StoreError::Rejected { .. } => format!("It says: {}", fault.explanation().unwrap_or_default()),
        _ => return error,
    };
    anyhow!("{error:#}.\n  {next_step}")
}
