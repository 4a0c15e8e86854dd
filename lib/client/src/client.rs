//! The requests that a program can make, and the choice of the transport that carries each.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{
    Announcement, CallReply, Claim, Delivery, DirectStore, DiskReport, FetchRequest, KeyReply,
    KeyRequest, Notice, PullReply, PullRequest, Report, ReportReply, VolumeReply, VolumeRequest,
    VouchRequest, Vouched, fetch_reply, vouch_reply,
};
use cloudtaser_protocol::{Feature, Hop, Reason, Secret, SecretKey, Selection};
use tracing::debug;

use crate::broker::{BrokerConnection, BrokerDialer};
use crate::config::Config;
use crate::direct::{DirectRequest, DirectTransport};
use crate::error::{Error, LocalError, Outage};
use crate::port;
use crate::socket::SILENCE_TIMEOUT;
use crate::wait_limit::WaitLimit;

/// The broker cannot see that a Port refuses a watch for being full. After so many refusals in a row, any Port will do.
const BUSY_WATCHES_AT_USUAL_PORT: u32 = 3;

/// One container's client, which threads can share. Each request names the calling thread after the client's key.
pub struct Client {
    broker: BrokerDialer,
    direct: Option<Arc<dyn DirectTransport>>,
    busy_watches: AtomicU32,
}

/// A connection that the broker has vouched for. It is good for one request.
pub struct Session<'a> {
    client: &'a Client,
    connection: BrokerConnection,
    vouched: Vouched,
    limit: WaitLimit,
}

/// A request for values.
pub struct Fetch<'a> {
    /// `Start`, `Reread` or `Replace`.
    pub purpose: Purpose,
    pub selection: &'a Selection,
    /// For `Reread`: the watch ticket, so that nothing older than the watch has seen is read.
    pub ticket: Option<Secret>,
    /// The names of the values that the program keeps, since their paths are not read this time.
    pub kept: Vec<String>,
    /// Whether the program wants a watch ticket.
    pub watches: bool,
    /// Whether the program stays to renew leases. Otherwise a secret with a lease is refused.
    pub renews: bool,
    /// Whether static roles are read and watched with the KV paths.
    pub follows_static_roles: bool,
}

impl Client {
    /// Makes the container's key. Without a `direct` transport, requests fail where the cluster is in direct mode.
    pub fn new(config: Config, direct: Option<Arc<dyn DirectTransport>>) -> Self {
        Self {
            broker: BrokerDialer::new(config),
            direct,
            busy_watches: AtomicU32::new(0),
        }
    }

    /// Has the broker vouch for this container, for a fetch, a check or a call at a Port that has these features.
    pub fn open(&self, features: &[Feature]) -> Result<Session<'_>, Error> {
        self.open_for(VouchRequest::default(), features, WaitLimit::NONE)
    }

    /// As [`Self::open`], before the app has started. The broker then also tells what the node knows of its image.
    pub fn open_to_start(&self, features: &[Feature]) -> Result<Session<'_>, Error> {
        let request = VouchRequest {
            starts: true,
            ..VouchRequest::default()
        };
        self.open_for(request, features, WaitLimit::NONE)
    }

    /// For the node service: the credentials that one of a pod's stand-ins has for an image.
    pub fn pull(&self, pull: PullRequest, limit: WaitLimit) -> Result<PullReply, Error> {
        let fetch = FetchRequest {
            for_pod_token: pull.pod_token.clone(),
            ..FetchRequest::default()
        };
        let request = VouchRequest {
            pull: Some(pull),
            features: Feature::names(&[Feature::Pulls]),
            ..VouchRequest::default()
        };
        let (connection, vouched) = match self.broker.ask(request, &limit)? {
            (connection, vouch_reply::Outcome::Vouched(vouched)) => (connection, vouched),
            // The stand-in is for another registry.
            _ => return Ok(PullReply::default()),
        };
        if !vouched.has_features {
            return Err(Outage::BrokerOutdated.into());
        }
        let session = Session {
            client: self,
            connection,
            vouched,
            limit,
        };
        match session.ask(Purpose::Pull, fetch, Some(SILENCE_TIMEOUT))? {
            fetch_reply::Outcome::PullReply(reply) => Ok(reply),
            _ => Err(port::malformed_reply()),
        }
    }

    /// For the volume plugin: the claim behind one of a pod's volumes. No Port is involved.
    pub fn describe_claim(&self, volume: VolumeRequest, limit: &WaitLimit) -> Result<Claim, Error> {
        let request = VouchRequest {
            volume: Some(VolumeRequest {
                only_describes: true,
                ..volume
            }),
            ..VouchRequest::default()
        };
        match self.broker.ask(request, limit)? {
            (_, vouch_reply::Outcome::Claim(claim)) => Ok(claim),
            _ => Err(Outage::BrokerOutdated.into()),
        }
    }

    /// For the volume plugin: what to do with that claim's disk, and the key for it.
    pub fn unlock(
        &self,
        volume: VolumeRequest,
        disk: DiskReport,
        limit: WaitLimit,
    ) -> Result<VolumeReply, Error> {
        let fetch = FetchRequest {
            for_pod_token: volume.pod_token.clone(),
            disk: Some(disk),
            ..FetchRequest::default()
        };
        let request = VouchRequest {
            volume: Some(volume),
            ..VouchRequest::default()
        };
        let session = self.open_for(request, &[Feature::Volumes], limit)?;
        match session.ask(Purpose::Volume, fetch, Some(SILENCE_TIMEOUT))? {
            fetch_reply::Outcome::VolumeReply(reply) => Ok(reply),
            _ => Err(port::malformed_reply()),
        }
    }

    pub fn use_key(&self, key: KeyRequest, limit: WaitLimit) -> Result<KeyReply, Error> {
        let request = FetchRequest {
            key: Some(key),
            ..FetchRequest::default()
        };
        let session = self.open_for(VouchRequest::default(), &[Feature::TransitKeys], limit)?;
        match session.ask(Purpose::Key, request, Some(SILENCE_TIMEOUT))? {
            fetch_reply::Outcome::KeyReply(reply) => Ok(reply),
            _ => Err(port::malformed_reply()),
        }
    }

    pub fn report_pull(&self, pull: PullRequest, report: Report) -> Result<(), Error> {
        self.tell(VouchRequest {
            pull: Some(pull),
            report: Some(report),
            ..VouchRequest::default()
        })
        .map(drop)
    }

    /// Tells the broker that this node service serves under [`Self::key`].
    pub fn announce(&self, announcement: Announcement) -> Result<(), Error> {
        self.tell(VouchRequest {
            announcement: Some(announcement),
            ..VouchRequest::default()
        })
        .map(drop)
    }

    pub fn key(&self) -> &SecretKey {
        &self.broker.key
    }

    pub fn config(&self) -> &Config {
        &self.broker.config
    }

    /// Watches, renews or revokes. The answer can take months, and the kernel's keepalive notices a broker that is gone.
    pub fn wait(
        &self,
        purpose: Purpose,
        ticket: Secret,
        features: &[Feature],
        limit: &WaitLimit,
    ) -> Result<Notice, Error> {
        limit.check(Instant::now())?;
        let outcome = self.wait_for_notice(purpose, ticket, features, limit);
        if purpose == Purpose::Watch {
            match &outcome {
                Err(Error::Refused {
                    by: Hop::Port,
                    refusal,
                }) if refusal.is(Reason::Busy) => {
                    _ = self.busy_watches.fetch_add(1, Ordering::Relaxed)
                }
                _ => self.busy_watches.store(0, Ordering::Relaxed),
            }
        }
        if let Err(Error::Unavailable(_)) = outcome {
            // The limit ends a wait by breaking its connection, which is no outage.
            limit.check(Instant::now())?;
        }
        outcome
    }

    /// Tells the broker something about this container. No Port is involved.
    pub fn report(&self, report: Report) -> Result<ReportReply, Error> {
        debug!(kind = ?report.kind(), "sending a report to the broker");
        self.tell(VouchRequest {
            report: Some(report),
            ..VouchRequest::default()
        })
    }

    fn tell(&self, request: VouchRequest) -> Result<ReportReply, Error> {
        let (_connection, outcome) = self.broker.ask(request, &WaitLimit::NONE)?;
        match outcome {
            vouch_reply::Outcome::Heard(reply) => Ok(reply),
            _ => Err(self.broker.malformed_reply()),
        }
    }

    /// Returns an error while another thread waits for DNS. A resolver that is never answered takes most of a minute
    /// to give up, so a program that has heard nothing for a while asks here why.
    pub fn unanswered_lookup(&self) -> Option<Error> {
        if !self.broker.is_resolving() {
            return None;
        }
        let broker = self.broker.config.broker.clone();
        Some(Outage::DnsSilent { broker }.into())
    }

    fn wait_for_notice(
        &self,
        purpose: Purpose,
        ticket: Secret,
        features: &[Feature],
        limit: &WaitLimit,
    ) -> Result<Notice, Error> {
        let lasting = purpose != Purpose::Revoke;
        let request = VouchRequest {
            lasting,
            wants_usual_port: purpose == Purpose::Watch
                && self.busy_watches.load(Ordering::Relaxed) < BUSY_WATCHES_AT_USUAL_PORT,
            ..VouchRequest::default()
        };
        let session = self.open_for(request, features, limit.clone())?;
        let request = FetchRequest {
            ticket: Some(ticket),
            ..FetchRequest::default()
        };
        match session.ask(purpose, request, None)? {
            fetch_reply::Outcome::Notice(notice) => Ok(notice),
            _ => Err(port::malformed_reply()),
        }
    }

    fn open_for(
        &self,
        mut request: VouchRequest,
        features: &[Feature],
        limit: WaitLimit,
    ) -> Result<Session<'_>, Error> {
        request.features = Feature::names(features);
        let (connection, outcome) = self.broker.ask(request, &limit)?;
        let vouch_reply::Outcome::Vouched(vouched) = outcome else {
            return Err(self.broker.malformed_reply());
        };
        if !features.is_empty() && !vouched.has_features {
            return Err(Outage::BrokerOutdated.into());
        }
        Ok(Session {
            client: self,
            connection,
            vouched,
            limit,
        })
    }

    fn ask_store(
        &self,
        store: &DirectStore,
        workload: &str,
        fetch: FetchRequest,
        limit: &WaitLimit,
    ) -> Result<fetch_reply::Outcome, Error> {
        let Some(transport) = &self.direct else {
            return Err(LocalError::NoDirectTransport.into());
        };
        let config = &self.broker.config;
        let address = store
            .choose(&config.store_address)
            .map_err(LocalError::StoreNotAllowed)?;
        let request = DirectRequest {
            fetch,
            store,
            address,
            workload,
            limit,
            config,
        };
        Ok(transport.answer(&request)?)
    }
}

impl Session<'_> {
    /// What the broker says about this container.
    pub fn vouched(&self) -> &Vouched {
        &self.vouched
    }

    pub fn fetch(self, fetch: Fetch<'_>) -> Result<Delivery, Error> {
        let request = FetchRequest {
            ticket: fetch.ticket,
            kept: fetch.kept,
            watches: fetch.watches,
            renews: fetch.renews,
            follows_static_roles: fetch.follows_static_roles,
            ..fetch.selection.to_wire()
        };
        match self.ask(fetch.purpose, request, Some(SILENCE_TIMEOUT))? {
            fetch_reply::Outcome::Delivery(delivery) => Ok(delivery),
            _ => Err(port::malformed_reply()),
        }
    }

    /// A call that is repeated after a fault may be carried out twice.
    pub fn call(self, call: &Call, wants_private_key: bool) -> Result<CallReply, Error> {
        let request = FetchRequest {
            call: Some(call.to_wire()),
            wants_private_key,
            ..FetchRequest::default()
        };
        match self.ask(Purpose::Call, request, Some(SILENCE_TIMEOUT))? {
            fetch_reply::Outcome::CallReply(reply) => Ok(reply),
            _ => Err(port::malformed_reply()),
        }
    }

    /// Fails if these paths could not be read. No value comes back.
    pub fn check(self, paths: Vec<String>) -> Result<(), Error> {
        let request = FetchRequest {
            paths,
            ..FetchRequest::default()
        };
        self.ask(Purpose::Check, request, Some(SILENCE_TIMEOUT))?;
        Ok(())
    }

    fn ask(
        self,
        purpose: Purpose,
        mut request: FetchRequest,
        reply_timeout: Option<Duration>,
    ) -> Result<fetch_reply::Outcome, Error> {
        let client = self.client;
        request.purpose = purpose.into();
        if let Some(role) = &client.broker.config.role {
            request.role = role.to_string();
        }
        if let Some(store) = &self.vouched.store {
            debug!(
                ?purpose,
                "the broker names a store, so the client asks that"
            );
            drop(self.connection);
            return client.ask_store(store, &self.vouched.workload, request, &self.limit);
        }
        debug!(
            ?purpose,
            "the broker has vouched, so the client asks a Port"
        );
        let key = &client.broker.key;
        port::ask(self.connection, key, self.vouched, request, reply_timeout)
    }
}
