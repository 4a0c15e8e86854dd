//! Gets data keys from a Port, and keeps asking whether they may still be used.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cloudtaser_client::retry::Pace;
use cloudtaser_client::{Client, WaitLimit};
use cloudtaser_object_format::{Envelope, ObjectKeys};
use cloudtaser_protocol::transit::{S3_CONTEXT_PREFIX, TransitKey, version_of};
use cloudtaser_protocol::wire::key_request::Operation;
use cloudtaser_protocol::wire::{KeyReply, KeyRequest};
use cloudtaser_protocol::{Reason, Refusal, random_bytes};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::as_refusal;
use super::key_cache::{DataKey, KeyCache, Slot};
use super::secrets::new_retry;
use crate::s3::error::{Error, NOT_AUTHENTIC, Result};

/// Clients wait for a minute as a rule.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// A client retries by itself, so an outage is only waited out for a moment.
const RETRY_FOR: Duration = Duration::from_secs(3);
const MAX_REQUESTS_TO_THE_PORT: usize = 8;
const CHECKS_IN_A_LIFETIME: u32 = 10;
const WITHDRAWALS: [Reason; 4] = [
    Reason::ClusterRevoked,
    Reason::ClusterSuspended,
    Reason::NoGrant,
    Reason::PathDenied,
];

pub struct DataKeys {
    for_new_objects: Arc<GrantedKey>,
    all: Vec<Arc<GrantedKey>>,
}

/// This workload's use of one Transit key.
pub struct GrantedKey {
    pub path: String,
    client: Arc<Client>,
    cache: Mutex<KeyCache>,
    requests: Semaphore,
}

/// An object's keys, with their Transit key, whose grant a transfer goes on checking.
pub struct Keys {
    pub object: ObjectKeys,
    pub granted_key: Arc<GrantedKey>,
}

impl DataKeys {
    /// Waits out an outage. It fails unless each key may be used.
    pub async fn start(
        client: &Arc<Client>,
        keys: &[TransitKey],
        lifetime: Duration,
    ) -> anyhow::Result<Self> {
        let mut all = Vec::new();
        for key in keys {
            let granted_key = Arc::new(GrantedKey {
                path: key.to_string(),
                client: client.clone(),
                cache: Mutex::new(KeyCache::new(lifetime)),
                requests: Semaphore::new(MAX_REQUESTS_TO_THE_PORT),
            });
            while let Err(refusal) = granted_key.ask(KeyRequest::default()).await {
                anyhow::ensure!(refusal.retry, "cannot use {key}: {}", refusal.one_line());
                tracing::warn!(%key, "retrying: {}", refusal.one_line());
            }
            tokio::spawn(
                granted_key
                    .clone()
                    .keep_confirming(lifetime / CHECKS_IN_A_LIFETIME),
            );
            tokio::spawn(granted_key.clone().wipe_when_due());
            all.push(granted_key);
        }
        let for_new_objects = all
            .first()
            .ok_or_else(|| anyhow::anyhow!("no Transit key is named"))?
            .clone();
        Ok(Self {
            for_new_objects,
            all,
        })
    }

    pub fn granted_keys(&self) -> &[Arc<GrantedKey>] {
        &self.all
    }

    /// For every request, so that a workload which was cut off cannot delete or list either.
    pub async fn check_is_granted(&self) -> Result<()> {
        let granted_key = &self.for_new_objects;
        if !granted_key.is_usable() {
            let asked = timeout(LONGEST_WAIT, granted_key.ask(KeyRequest::default())).await;
            let answer = asked
                .map_err(|_| Error::unavailable("The Port has not confirmed the grant in time."))?;
            answer.map_err(|refusal| error_for_client(&refusal))?;
        }
        Ok(())
    }

    pub async fn for_a_new_object(&self, bucket: &str) -> Result<Keys> {
        let granted_key = &self.for_new_objects;
        let context = format!("{S3_CONTEXT_PREFIX}{bucket}");
        let slot = granted_key
            .cache
            .lock()
            .slot_for_writing(&context, Instant::now());
        let request = KeyRequest {
            operation: Operation::NewDataKey.into(),
            context: context.clone(),
            ..KeyRequest::default()
        };
        let data_key = granted_key.fill(&slot, request).await?;
        granted_key.cache.lock().note_for_reading(&context, &slot);
        let envelope = Envelope {
            object_id: random_bytes(),
            transit_key: granted_key.path.clone(),
            context,
            wrapped_key: data_key.wrapped.clone(),
        };
        Ok(Keys {
            object: ObjectKeys::new(envelope, &data_key.key),
            granted_key: granted_key.clone(),
        })
    }

    /// The envelope is the provider's word so far, so it only chooses among the keys that the settings name.
    pub async fn for_stored(&self, envelope: &Envelope) -> Result<Keys> {
        let Some(granted_key) = self
            .all
            .iter()
            .find(|granted_key| granted_key.path == envelope.transit_key)
        else {
            let message = format!(
                "The object is under {}, which is none of this proxy's keys.",
                envelope.transit_key
            );
            return Err(Error::forbidden(NOT_AUTHENTIC, message));
        };
        let slot = granted_key.cache.lock().slot_for_reading(
            &envelope.context,
            &envelope.wrapped_key,
            Instant::now(),
        );
        let request = KeyRequest {
            operation: Operation::Unwrap.into(),
            context: envelope.context.clone(),
            wrapped_key: envelope.wrapped_key.clone(),
            ..KeyRequest::default()
        };
        let data_key = granted_key.fill(&slot, request).await?;
        Ok(Keys {
            object: ObjectKeys::new(envelope.clone(), &data_key.key),
            granted_key: granted_key.clone(),
        })
    }

    /// Whether a new object would be under the same version of the same Transit key.
    pub fn is_current(&self, envelope: &Envelope) -> bool {
        let granted_key = &self.for_new_objects;
        envelope.transit_key == granted_key.path
            && version_of(&envelope.wrapped_key) == Some(granted_key.latest_version())
    }
}

impl GrantedKey {
    pub fn is_usable(&self) -> bool {
        let now = Instant::now();
        let mut cache = self.cache.lock();
        // Keys that were once found expired must not come back with the next confirmation.
        cache.wipe_if_expired(now);
        cache.is_usable(now)
    }

    pub fn latest_version(&self) -> u32 {
        self.cache.lock().latest_version
    }

    /// A transfer calls this for each frame, so it does not outlast the grant either.
    pub fn check(&self) -> Result<()> {
        if self.is_usable() {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "The Port no longer confirms the grant for {}.",
            self.path
        )))
    }

    async fn fill<'a>(&self, slot: &'a Slot, request: KeyRequest) -> Result<&'a DataKey> {
        let fetch = async || {
            let given = request.wrapped_key.clone();
            let reply = self
                .ask(request)
                .await
                .map_err(|refusal| error_for_client(&refusal))?;
            let key = reply.data_key.filter(|key| key.expose().len() == 32);
            let key = key.ok_or_else(|| {
                Error::forbidden(NOT_AUTHENTIC, "The Port gave no data key of 256 bits.")
            })?;
            Ok(DataKey {
                key,
                wrapped: if given.is_empty() {
                    reply.wrapped_key
                } else {
                    given
                },
            })
        };
        let filled = timeout(LONGEST_WAIT, slot.get_or_try_init(fetch)).await;
        filled.map_err(|_| Error::unavailable("The Port has not given the data key in time."))?
    }

    async fn keep_confirming(self: Arc<Self>, interval: Duration) {
        let mut logged_reason = None;
        loop {
            sleep(interval).await;
            let refusal = self.ask(KeyRequest::default()).await.err();
            if refusal
                .as_ref()
                .is_some_and(|refusal| refusal.is(Reason::KeyUnusable))
            {
                tracing::debug!(
                    key = self.path,
                    "wiping data keys, since their Transit key is unusable"
                );
                self.cache.lock().wipe();
            }
            let reason = refusal.as_ref().map(Refusal::reason);
            match refusal {
                _ if reason == logged_reason => {}
                Some(refusal) => tracing::warn!(
                    key = self.path,
                    "the grant is not confirmed: {}",
                    refusal.one_line()
                ),
                None => tracing::info!(key = self.path, "the grant is confirmed again"),
            }
            logged_reason = reason;
        }
    }

    async fn wipe_when_due(self: Arc<Self>) {
        loop {
            sleep(Duration::from_secs(5)).await;
            self.cache.lock().wipe_if_expired(Instant::now());
        }
    }

    async fn ask(&self, request: KeyRequest) -> std::result::Result<KeyReply, Refusal> {
        let request = KeyRequest {
            path: self.path.clone(),
            ..request
        };
        let _permit = self.requests.acquire().await;
        let give_up_at = Instant::now() + RETRY_FOR;
        let mut retry = new_retry(Pace::START);
        loop {
            let asked_at = Instant::now();
            let client = self.client.clone();
            let request = request.clone();
            let limit = WaitLimit {
                deadline: Some(asked_at + LONGEST_WAIT),
                canceller: None,
            };
            let refusal = match spawn_blocking(move || client.use_key(request, limit)).await {
                Ok(Ok(reply)) => {
                    self.cache
                        .lock()
                        .confirm(asked_at, reply.oldest_version, reply.latest_version);
                    return Ok(reply);
                }
                Ok(Err(error)) => as_refusal(error),
                Err(_) => return Err(Reason::Busy.refuse("the proxy is stopping", "")),
            };
            if WITHDRAWALS.contains(&refusal.reason()) {
                tracing::debug!(key = self.path, reason = ?refusal.reason(), "wiping data keys, since their grant is withdrawn");
                self.cache.lock().wipe();
            }
            if !refusal.retry || Instant::now() >= give_up_at {
                return Err(refusal);
            }
            tracing::debug!(key = self.path, reason = ?refusal.reason(), "asking the Port again");
            sleep(retry.pause_after(&refusal, Instant::now()).length).await;
        }
    }
}

fn error_for_client(refusal: &Refusal) -> Error {
    let message = format!("The proxy gets no data key: {}", refusal.one_line());
    match refusal.reason() {
        reason if WITHDRAWALS.contains(&reason) => Error::access_denied(message),
        Reason::KeyUnusable | Reason::Malformed => Error::forbidden(NOT_AUTHENTIC, message),
        _ => Error::unavailable(message),
    }
}
