//! The webhook looks after itself: its certificate, and the configurations that lead the API server to it.
//!
//! Every replica runs the same round, and every write names the version that it read, so they need no leader.

mod configuration;
mod server;
mod traffic;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_kube_api::call;
use cloudtaser_protocol::Label;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use rcgen::ExtendedKeyUsagePurpose::ServerAuth;
use rustls::ServerConfig;
pub use server::serve;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::configuration::Configuration;
pub use self::traffic::Traffic;
use crate::certificate_secrets::{Entry, is_conflict, renew};
use crate::certificates::Certificates;
use crate::settings::Settings;

/// Holds the webhooks as the chart rendered them. Helm writes it before the configurations, so an upgrade is never
/// taken for an edit.
const CONFIG_MAP: &str = "cloudtaser-operator";
const SECRET: &str = "cloudtaser-webhook-certificates";
const SECRET_ENTRY: &str = "certificates.json";
/// Between rounds, and between publishing a certificate and serving it. Both shrink as an expiry comes near.
const MAX_INTERVAL: Duration = Duration::from_secs(30);
const MAX_SETTLE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);
/// Something that undoes every repair gets no faster fight than this.
const ROUND_PAUSE: Duration = Duration::from_millis(200);

pub struct Keeper {
    configurations: [Configuration; 2],
    config_maps: Api<ConfigMap>,
    secrets: Api<Secret>,
    service: String,
    lifetime: Duration,
    certificates: Certificates,
    /// When this replica first saw each certificate in both configurations.
    published: BTreeMap<String, Instant>,
    served: Option<String>,
    serving: watch::Sender<Option<Arc<ServerConfig>>>,
}

impl Keeper {
    pub fn new(api: Client, namespace: &Label, settings: &Settings) -> Result<Self> {
        Ok(Self {
            configurations: Configuration::both(&api),
            config_maps: Api::namespaced(api.clone(), namespace.as_str()),
            secrets: Api::namespaced(api, namespace.as_str()),
            service: settings.service.clone(),
            lifetime: settings.certificate_lifetime()?,
            certificates: Certificates::default(),
            published: BTreeMap::new(),
            served: None,
            serving: watch::Sender::new(None),
        })
    }

    /// Empty until the API server trusts a certificate.
    pub fn serving(&self) -> watch::Receiver<Option<Arc<ServerConfig>>> {
        self.serving.subscribe()
    }

    pub async fn run(mut self) {
        let watch = |it: &Configuration| {
            watch_object(it.api.clone(), configuration::NAME)
                .default_backoff()
                .boxed()
        };
        let mut edits =
            pin!(stream::select_all(self.configurations.iter().map(watch)).ready_chunks(64));
        loop {
            let pause = match self.round().await {
                Ok(()) => (self.certificates.time_left(Timestamp::now()) / 10).min(MAX_INTERVAL),
                Err(error) => {
                    if !is_conflict(&error) {
                        tracing::warn!("cannot look after the webhook yet: {error:#}");
                    }
                    RETRY
                }
            };
            sleep(ROUND_PAUSE).await;
            tokio::select! {
                Some(_) = edits.next() => {}
                () = sleep(pause) => {}
            }
        }
    }

    async fn round(&mut self) -> Result<()> {
        // The configurations are read first. Whatever changes the rest after that also makes the writes conflict.
        let mut live = Vec::new();
        for configuration in &self.configurations {
            live.push(configuration.read().await?);
        }
        let rendered = call(self.config_maps.get(CONFIG_MAP))
            .await?
            .data
            .unwrap_or_default();
        let own = Entry {
            key: SECRET_ENTRY,
            name: &self.service,
            usage: ServerAuth,
            known: &mut self.certificates,
        };
        renew(&self.secrets, SECRET, self.lifetime, &mut [own]).await?;
        for (configuration, live) in self.configurations.iter().zip(live) {
            configuration
                .restore(live, &rendered, &self.certificates.bundle())
                .await?;
        }
        self.serve_trusted()
    }

    /// Moves to a newer certificate only once every API server has had time to see it.
    fn serve_trusted(&mut self) -> Result<()> {
        let settle = (self.certificates.time_left(Timestamp::now()) / 4).min(MAX_SETTLE);
        let all = self.certificates.all();
        self.published = all
            .iter()
            .map(|it| {
                (
                    it.pem.clone(),
                    *self.published.get(&it.pem).unwrap_or(&Instant::now()),
                )
            })
            .collect();
        let settled = all.iter().rfind(|it| {
            self.published
                .get(&it.pem)
                .is_some_and(|since| since.elapsed() >= settle)
        });
        let chosen = settled.or(all.first()).context("there is no certificate")?;
        if self.served.as_ref() != Some(&chosen.pem) {
            self.serving.send_replace(Some(chosen.server_config()?));
            self.served = Some(chosen.pem.clone());
            tracing::info!(expires = %chosen.expires_at, "the webhook has a new certificate");
        }
        Ok(())
    }
}
