//! The options that all `source` commands share, and what they lead to: the Port's files, and a session with the store.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::output::{path_option, sudo};
use cloudtaser_host::{files, note};
use cloudtaser_port_config::{DEFAULT_PATH, PATH_VARIABLE, PortConfig};
use cloudtaser_protocol::Label;
use cloudtaser_registry::{ClusterRecord, RegistryError, RememberedWithdrawals};
use tracing::debug;

use super::access::Session;
use super::pod_port::PodOptions;
use crate::store_options::{StoreOptions, connect};

/// What every `source` command knows about this host.
#[derive(clap::Args)]
#[command(next_help_heading = "Port and store")]
pub struct Host {
    /// The Port's settings file
    #[arg(long, global = true, env = PATH_VARIABLE, default_value = DEFAULT_PATH, value_name = "FILE")]
    pub config: PathBuf,
    #[command(flatten)]
    pub store: StoreOptions,
    #[command(flatten)]
    pub pod: PodOptions,
}

#[derive(PartialEq)]
pub enum RecordState {
    Readable,
    Unreadable,
}

impl Host {
    pub fn admin_session(&self) -> Result<Session> {
        let settings = self.store.settings(self.port_config()?.as_ref())?;
        let store = connect(&settings)?;
        Ok(Session::of_admin(store, self.store.admin_token()?))
    }

    /// For work on the registry alone, where whoever can read the Port's key needs no admin token.
    pub async fn port_or_admin_session(&self) -> Result<Session> {
        let Some(port) = self.port_config()? else {
            debug!("this host has no Port, so the command needs an admin token");
            return self.admin_session();
        };
        if !self.store.are_for_store_of(&port) || self.store.names_a_token() {
            debug!("another store or a token is given, so the Port's key is not used");
            return self.admin_session();
        }
        let Ok(key) = port.read_key() else {
            debug!("the Port's key cannot be read, so the command needs an admin token");
            return self.admin_session();
        };
        let store = connect(&self.store.settings(Some(&port))?)?;
        Session::of_port(store, key).await
    }

    /// Returns `None` on a host that has no Port.
    pub fn port_config(&self) -> Result<Option<PortConfig>> {
        if !files::exists(&self.config)? {
            return Ok(None);
        }
        Ok(Some(PortConfig::load(&self.config)?))
    }

    /// What this host's Port remembers as withdrawn. It is empty if there is no Port.
    pub fn port_memory(&self) -> Result<RememberedWithdrawals> {
        let Some(config) = self.port_config()? else {
            return Ok(RememberedWithdrawals::default());
        };
        let file = config.memory_file();
        if !files::exists(&file)? {
            return Ok(RememberedWithdrawals::default());
        }
        let text = files::read_text_up_to(&file, RememberedWithdrawals::MAX_BYTES)?;
        RememberedWithdrawals::from_json(&text)
            .with_context(|| format!("{} is damaged, or from a later release", file.display()))
    }

    /// As [`Self::port_memory`], but empty if it cannot be read, or if the command works on another store than the Port's.
    pub fn port_memory_if_any(&self) -> RememberedWithdrawals {
        let memory = match self.port_config() {
            Ok(Some(port)) if self.store.are_for_store_of(&port) => self.port_memory(),
            Ok(_) => Ok(RememberedWithdrawals::default()),
            Err(error) => Err(error),
        };
        memory.unwrap_or_else(|error| {
            debug!(%error, "going on without the withdrawals that the Port remembers");
            RememberedWithdrawals::default()
        })
    }

    /// Fails for a name with no record, so that a misspelt name does not look like a cluster with no grants.
    pub async fn known_cluster(&self, session: &Session, name: &Label) -> Result<ClusterRecord> {
        let record = session.registry().cluster(name).await?;
        ensure!(
            record != ClusterRecord::default(),
            "no cluster is named {name}.\n  Check the name, or run: {}",
            self.command(&format!("introduce {name}"))
        );
        Ok(record)
    }

    /// As [`Self::known_cluster`], for a command that takes access away or only shows it. A record that cannot be read
    /// must not stop such a command.
    pub async fn check_cluster_exists(
        &self,
        session: &Session,
        name: &Label,
    ) -> Result<RecordState> {
        let Err(error) = self.known_cluster(session, name).await else {
            return Ok(RecordState::Readable);
        };
        if !error
            .downcast_ref()
            .is_some_and(RegistryError::is_unreadable)
        {
            return Err(error);
        }
        note!("Note: {error}.");
        Ok(RecordState::Unreadable)
    }

    /// A `source` command that works on the same Port when the user pastes it.
    pub fn command(&self, words: &str) -> String {
        format!(
            "{}cloudtaser-cli source {words}{}",
            sudo(),
            self.config_option()
        )
    }

    /// The options that name the Port, for a printed command. There are none where the command would find it anyway.
    pub fn config_option(&self) -> String {
        if let Some(options) = self.pod.printed() {
            return options;
        }
        let implied = std::env::var(PATH_VARIABLE).unwrap_or_else(|_| DEFAULT_PATH.into());
        path_option("--config", &self.config, &implied)
    }
}
