//! Follows one path of the store: a change is fetched, a lease is renewed, and through an outage the old value stays.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use cloudtaser_client::retry::{Pace, Retry};
use cloudtaser_client::{Client, Fetch, WaitLimit};
use cloudtaser_protocol::wire::Delivery;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::{Feature, Reason, Refusal, Secret, SecretPath, Selection, WantedField};
use parking_lot::RwLock;
use tokio::task::spawn_blocking;

use super::as_refusal;

const FEATURES: [Feature; 2] = [Feature::StandIns, Feature::StaticRoles];
/// For a path that can neither be watched nor renewed.
const FETCH_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// However short a lease is.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const WITHDRAWALS: [Reason; 4] = [
    Reason::NoGrant,
    Reason::PathDeleted,
    Reason::PathDenied,
    Reason::PathMissing,
];

pub type Fields = BTreeMap<String, Secret>;

pub struct Followed<T>(Arc<RwLock<Arc<T>>>);

struct Follower {
    client: Arc<Client>,
    path: SecretPath,
    selection: Selection,
}

impl<T: Send + Sync + 'static> Followed<T> {
    /// Waits out an outage. It fails for a fault that takes a person to mend.
    pub async fn start(
        client: &Arc<Client>,
        path: &SecretPath,
        parse: fn(&Fields) -> Result<T>,
    ) -> Result<Self> {
        let every_field = WantedField {
            path: path.clone(),
            field: None,
            is_optional: false,
        };
        let selection = Selection::default().with_wanted_fields(BTreeSet::from([every_field]))?;
        let follower = Follower {
            client: client.clone(),
            path: path.clone(),
            selection,
        };
        let (follower, first) = spawn_blocking(move || {
            let first = follower.fetch_first();
            (follower, first)
        })
        .await?;
        let mut delivery = first?;
        let value = parse(&take_fields(&mut delivery)).with_context(|| path.to_string())?;
        let current = Arc::new(RwLock::new(Arc::new(value)));
        let shared = current.clone();
        thread::Builder::new().spawn(move || follower.follow(delivery, parse, &shared))?;
        Ok(Self(current))
    }

    pub fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    pub fn get(&self) -> Arc<T> {
        self.0.read().clone()
    }
}

impl Follower {
    fn fetch_first(&self) -> Result<Delivery> {
        let mut retry = new_retry(Pace::START);
        loop {
            match self.fetch(Purpose::Start) {
                Ok(delivery) => return Ok(delivery),
                Err(refusal) if refusal.retry => self.pause(&mut retry, &refusal),
                Err(refusal) => bail!("cannot get {}: {}", self.path, refusal.one_line()),
            }
        }
    }

    fn follow<T>(
        &self,
        mut delivery: Delivery,
        parse: fn(&Fields) -> Result<T>,
        current: &RwLock<Arc<T>>,
    ) {
        loop {
            thread::sleep(SHORTEST_PAUSE);
            self.wait_until_outdated(&delivery);
            let mut retry = new_retry(Pace::BACKGROUND);
            // Unlike a watch's purposes, this one reads a path of any kind.
            delivery = loop {
                match self.fetch(Purpose::Start) {
                    Ok(delivery) => break delivery,
                    Err(refusal) => {
                        // Where no field is a valid value, as with access keys, that takes the old one's place.
                        if WITHDRAWALS.contains(&refusal.reason())
                            && let Ok(empty) = parse(&Fields::new())
                        {
                            *current.write() = Arc::new(empty);
                            tracing::debug!(path = %self.path, "dropped the old value, since the path is withdrawn");
                        }
                        self.pause(&mut retry, &refusal);
                    }
                }
            };
            match parse(&take_fields(&mut delivery)) {
                Ok(value) => {
                    *current.write() = Arc::new(value);
                    tracing::info!(path = %self.path, "took a new value");
                }
                Err(error) => tracing::warn!(path = %self.path, "the old value stays: {error:#}"),
            }
        }
    }

    fn wait_until_outdated(&self, delivery: &Delivery) {
        let (purpose, ticket) = match (&delivery.lease_ticket, &delivery.watch_ticket) {
            (Some(ticket), _) => (Purpose::Renew, ticket),
            (None, Some(ticket)) => (Purpose::Watch, ticket),
            (None, None) => return thread::sleep(FETCH_AGAIN_AFTER),
        };
        let mut retry = new_retry(Pace::BACKGROUND);
        while let Err(error) =
            self.client
                .wait(purpose, ticket.clone(), &FEATURES, &WaitLimit::NONE)
        {
            let refusal = as_refusal(error);
            if !refusal.retry || refusal.is(Reason::TicketDead) {
                tracing::debug!(path = %self.path, "fetching again, since the wait has ended: {}", refusal.one_line());
                return;
            }
            self.pause(&mut retry, &refusal);
        }
    }

    fn fetch(&self, purpose: Purpose) -> Result<Delivery, Refusal> {
        let fetch = Fetch {
            purpose,
            selection: &self.selection,
            ticket: None,
            kept: Vec::new(),
            watches: true,
            renews: true,
            follows_static_roles: true,
        };
        self.client
            .open(&FEATURES)
            .and_then(|session| session.fetch(fetch))
            .map_err(as_refusal)
    }

    fn pause(&self, retry: &mut Retry, refusal: &Refusal) {
        let pause = retry.pause_after(refusal, Instant::now());
        if pause.is_new_reason {
            tracing::warn!(path = %self.path, "retrying: {}", refusal.one_line());
        } else {
            tracing::debug!(path = %self.path, reason = ?refusal.reason(), "retrying");
        }
        thread::sleep(pause.length);
    }
}

pub fn new_retry(pace: Pace) -> Retry {
    Retry::new(pace, fastrand::Rng::new(), Instant::now())
}

/// The first of these fields, in any letter case, and without the line break that a file ends in.
pub fn field(fields: &Fields, names: &[&str]) -> Result<Secret> {
    let mut named = fields
        .iter()
        .filter(|(field, _)| names.iter().any(|name| name.eq_ignore_ascii_case(field)));
    let text = named.find_map(|(_, value)| trimmed(value));
    text.ok_or_else(|| anyhow!("it lacks the field {}", names.join(" or ")))
}

pub fn trimmed(value: &Secret) -> Option<Secret> {
    let text = cloudtaser_protocol::text::trim(value.expose_text()?);
    (!text.is_empty()).then(|| text.to_owned().into())
}

fn take_fields(delivery: &mut Delivery) -> Fields {
    delivery
        .variables
        .drain(..)
        .map(|field| (field.name, field.value.unwrap_or_default()))
        .collect()
}
