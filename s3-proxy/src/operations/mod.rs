//! Carries out one client's request. `route` chooses among the other modules.

mod attributes;
mod buffers;
pub mod complete;
mod copy;
pub mod get;
mod layouts;
mod list;
pub mod multipart;
mod opening;
mod plain;
pub mod post;
pub mod put;
pub mod route;
mod sealing;
pub mod stored;
mod sweep_schedule;
pub mod uploads;

use std::sync::Arc;

use cloudtaser_client::Client;
use cloudtaser_monitoring::{Monitored, Scrape};
use hyper::{HeaderMap, StatusCode};

use self::layouts::Layouts;
use self::sweep_schedule::SweepSchedule;
use crate::backend::{self, Backend, Body, Credentials};
use crate::eu::data_keys::DataKeys;
use crate::eu::secrets::Followed;
use crate::metrics::Metrics;
use crate::s3::error::{Error, Result};
use crate::s3::headers::{self, Headers};
use crate::s3::query;
use crate::s3::request::Target;
use crate::s3::xml::Element;
use crate::settings::Settings;

pub struct Proxy {
    pub backend: Backend,
    pub keys: DataKeys,
    pub metrics: Arc<Metrics>,
    pub upload_prefix: String,
    former_buckets: Vec<String>,
    layouts: Layouts,
    sweeps: SweepSchedule,
}

pub struct Reply {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

impl Proxy {
    /// Returns once it has the backend's credentials and the Port has confirmed each key.
    pub async fn start(client: &Arc<Client>, settings: &Settings) -> anyhow::Result<Arc<Self>> {
        let credentials =
            Followed::start(client, &settings.credentials, Credentials::parse).await?;
        Ok(Arc::new(Self {
            backend: Backend::new(settings, credentials)?,
            keys: DataKeys::start(client, &settings.keys, settings.key_lifetime).await?,
            metrics: Arc::default(),
            upload_prefix: settings.upload_prefix.clone(),
            former_buckets: settings.former_buckets.clone(),
            layouts: Layouts::default(),
            sweeps: SweepSchedule::default(),
        }))
    }

    pub fn is_hidden(&self, key: &str) -> bool {
        key.starts_with(&self.upload_prefix)
    }

    /// For an entry of a listing.
    fn is_hidden_entry(&self, entry: &Element, is_encoded: bool) -> bool {
        let Some(name) = entry.get("Key").or_else(|| entry.get("Prefix")) else {
            return false;
        };
        if is_encoded {
            query::decode_form(&name).is_ok_and(|name| self.is_hidden(&name))
        } else {
            self.is_hidden(&name)
        }
    }

    fn check_not_hidden(&self, target: &Target) -> Result<()> {
        if self.is_hidden(target.plain_key()) {
            return Err(Error::access_denied(format!(
                "The proxy keeps unfinished uploads under {}.",
                self.upload_prefix
            )));
        }
        Ok(())
    }
}

impl Monitored for Proxy {
    const PREFIX: &str = "cloudtaser_s3";

    /// An outage of the Port hits every replica alike, and a client is better served by an error that names it.
    fn is_ready(&self) -> bool {
        true
    }

    fn measure(&self, scrape: &mut Scrape) {
        self.metrics.measure(&self.keys, scrape);
    }
}

impl Reply {
    fn empty(status: StatusCode, headers: HeaderMap) -> Self {
        Self {
            status,
            headers,
            body: backend::full(""),
        }
    }

    fn xml(of_backend: &HeaderMap, document: &Element) -> Result<Self> {
        let mut headers = headers::for_client(of_backend)?;
        headers.set("content-type", "application/xml")?;
        Ok(Self {
            status: StatusCode::OK,
            headers,
            body: backend::full(document.to_document()),
        })
    }
}
