//! Puts the Port together from its parts, runs them, and reloads their settings.
//!
//! | Part | Job |
//! |---|---|
//! | [`Listener`] | Accepts streams from relays, and writes every reply. |
//! | [`Callers`] | Checks who asks. |
//! | [`Fetcher`] | Reads the store as a caller. |
//! | [`Subscriptions`] | Watches paths and renews leases. Its [`Poller`] polls the store for the watchers. |
//! | [`Revoker`] | Ends leases. |
//! | [`Tickets`] | Seals and opens tickets. |
//! | [`Clusters`] | Joins clusters, and decides what their brokers are told. |
//! | [`SigningKeys`] | Follows each cluster's token-signing keys. |
//! | [`RegistryCopy`] | Holds the records in force. The [`RegistryFollower`] keeps them fresh. |
//! | [`AuditLog`] | Makes records durable. The [`Archiver`] archives its full files. |
//! | [`Status`] | Reports health, faults and metrics. |

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use cloudtaser_host::report::{self, Reporter};
use cloudtaser_host::{daemon, keys, logging};
use cloudtaser_net::limits::Allowance;
use cloudtaser_port_config::PortConfig;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::{PublicKey, SecretKey};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::audit::{Archiver, AuditLog};
use crate::callers::Callers;
use crate::clusters::Clusters;
use crate::drain::Drain;
use crate::fetcher::Fetcher;
use crate::host_cluster::HostCluster;
use crate::limits::{ClusterLimits, StreamLimits};
use crate::listener::{
    BrokerHandler, FetchHandler, Handshaker, Listener, TicketHandler, WrapperHandler,
};
use crate::registry::{RegistryCopy, RegistryFollower, StoreInUse};
use crate::revocation::Revoker;
use crate::signing_keys::SigningKeys;
use crate::status::{self, Status};
use crate::status_recorder::StatusRecorder;
use crate::subscriptions::{Poller, StoreReader, Subscriptions, WatchList};
use crate::tickets::Tickets;
use crate::{restores, settings};

/// The time for the close frames to leave, so that relays stop announcing this Port at once.
const TIME_TO_CLOSE_LINKS: Duration = Duration::from_millis(100);

/// The `run` command.
pub async fn run(config_file: &Path, makes_key: bool) -> Result<()> {
    logging::start();
    let mut stop = pin!(daemon::stop_requested()?);
    let hangup = signal(SignalKind::hangup())?;
    let mut reporter = Reporter::new(cloudtaser_port_config::status::file(config_file));
    tokio::select! {
        bootstrapped = settings::wait_for_bootstrap(config_file, &mut reporter) => bootstrapped?,
        () = &mut stop => return Ok(()),
    }

    let (config, store) = settings::load(config_file)?;
    if makes_key {
        keys::ensure(&config.resolve(&config.key_file))?;
    }
    let port = Port::new(&config, config.read_key()?, store)?;
    let metrics_socket = match config.metrics_address() {
        Some(address) => Some(status::listen_for_scrapes(address)?),
        None => None,
    };
    tracing::info!(key = %port.key, store = config.store.address, "the Port is starting");
    tokio::select! {
        () = port.follower.keep_fresh() => {}
        () = port.poller.keep_polling() => {}
        () = port.archiver.keep_archiving() => {}
        () = port.host_cluster.keep_reading() => {}
        () = restores::keep_recording(&port.registry, &port.audit) => {}
        () = restores::keep_reopening(&port.registry) => {}
        () = cloudtaser_monitoring::serve(metrics_socket, port.status.clone()) => {}
        () = cloudtaser_link::keep_linked(port.listener.clone(), port.registry.relays()) => {}
        () = port.reload_on_hangup(hangup, config_file) => {}
        () = port.status.keep_reporting(&mut reporter) => {}
        () = port.drain.run_after(stop) => {}
    }
    sleep(TIME_TO_CLOSE_LINKS).await;
    Ok(())
}

/// The parts that run in the background, or that a reload changes. The listener holds the others.
struct Port {
    key: PublicKey,
    listener: Arc<Listener>,
    registry: Arc<RegistryCopy>,
    follower: RegistryFollower,
    poller: Poller<StoreReader>,
    audit: Arc<AuditLog>,
    archiver: Arc<Archiver>,
    host_cluster: Arc<HostCluster>,
    cluster_limits: Arc<ClusterLimits>,
    drain: Arc<Drain>,
    recorder: Arc<StatusRecorder>,
    status: Arc<Status>,
}

impl Port {
    /// This is the only place that hands one part to another, so it shows all that each part can reach.
    fn new(config: &PortConfig, key: SecretKey, store: StoreInUse) -> Result<Self> {
        let key = Arc::new(key);
        let registry = Arc::new(RegistryCopy::new(
            key.clone(),
            store,
            config.cache_file(),
            config.memory_file(),
        ));
        let audit = Arc::new(AuditLog::open(config.audit(), key.clone())?);
        let archiver = Arc::new(Archiver::new(audit.clone(), key.clone()));
        let recorder = Arc::new(StatusRecorder::default());
        let drain = Arc::new(Drain::default());
        let host_cluster = Arc::new(HostCluster::new(config)?);
        let stream_limits = Arc::new(StreamLimits::new());
        let cluster_limits = Arc::new(ClusterLimits::new(cluster_allowance(config)));
        let watch_list = Arc::new(WatchList::default());
        let tickets = Arc::new(Tickets::new(registry.clone()));
        let signing_keys = Arc::new(SigningKeys::new(registry.clone(), audit.clone()));
        let revoker = Arc::new(Revoker {
            registry: registry.clone(),
            audit: audit.clone(),
            drain: drain.clone(),
        });

        let brokers = BrokerHandler {
            clusters: Clusters {
                registry: registry.clone(),
                signing_keys: signing_keys.clone(),
                audit: audit.clone(),
                drain: drain.clone(),
                host_cluster: host_cluster.clone(),
            },
            audit: audit.clone(),
            recorder: recorder.clone(),
        };
        let fetches = FetchHandler {
            fetcher: Fetcher::new(key.clone(), registry.clone(), tickets.clone()),
            revoker: revoker.clone(),
            audit: audit.clone(),
            recorder: recorder.clone(),
            drain: drain.clone(),
        };
        let ticket_requests = TicketHandler {
            subscriptions: Subscriptions::new(registry.clone(), tickets, watch_list.clone()),
            revoker,
            audit: audit.clone(),
        };
        let wrappers = WrapperHandler {
            callers: Callers {
                registry: registry.clone(),
                limits: cluster_limits.clone(),
                host_cluster: host_cluster.clone(),
            },
            signing_keys,
            audit: audit.clone(),
            stream_limits: stream_limits.clone(),
            fetches,
            ticket_requests,
        };
        let listener = Listener {
            key: key.clone(),
            handshaker: Handshaker::new(&key, stream_limits.clone())?,
            stream_limits,
            registry: registry.clone(),
            recorder: recorder.clone(),
            brokers,
            wrappers,
        };
        let status = Status {
            key: key.public(),
            registry: registry.clone(),
            audit: audit.clone(),
            archiver: archiver.clone(),
            recorder: recorder.clone(),
            cluster_limits: cluster_limits.clone(),
            drain: drain.clone(),
        };
        let store_reader = StoreReader {
            key: key.clone(),
            registry: registry.clone(),
        };

        Ok(Self {
            key: key.public(),
            listener: Arc::new(listener),
            follower: RegistryFollower::new(registry.clone()),
            poller: Poller::new(store_reader, watch_list, config.poll_interval()),
            registry,
            audit,
            archiver,
            host_cluster,
            cluster_limits,
            drain,
            recorder,
            status: Arc::new(status),
        })
    }

    async fn reload_on_hangup(&self, mut hangup: Signal, config_file: &Path) {
        while hangup.recv().await.is_some() {
            report::while_reloading(self.reload_and_report(config_file)).await;
        }
    }

    async fn reload_and_report(&self, config_file: &Path) {
        match self.reload(config_file).await {
            Ok(()) => {
                tracing::info!("reloaded the settings");
                self.recorder.set_reload_fault(None);
            }
            Err(error) => {
                let fault = printable(&format!(
                    "not reloaded, so the running settings stay. Mend this and reload: {error:#}"
                ));
                tracing::error!("{fault}");
                self.recorder.set_reload_fault(Some(fault));
            }
        }
    }

    /// Links and deliveries in flight go on.
    async fn reload(&self, config_file: &Path) -> Result<()> {
        let (config, store) = block_in_place(|| settings::load(config_file))?;
        ensure!(
            config.read_key()?.public() == self.key,
            "the Port has another key now, which takes a restart"
        );
        block_in_place(|| self.audit.move_to(config.audit()))?;
        self.follower.move_to(store, config.cache_file()).await;
        self.cluster_limits.set(cluster_allowance(&config));
        self.poller.set_interval(config.poll_interval());
        Ok(())
    }
}

fn cluster_allowance(config: &PortConfig) -> Allowance {
    Allowance {
        open: config.cluster_max_streams(),
        per_second: config.cluster_requests_per_second(),
    }
}
