//! Starts the operator's parts, and stops them in order.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_broker::{Broker, NodeServices, PodChecker, PodProtector};
use cloudtaser_host::daemon;
use cloudtaser_kube_api::DEFAULT_NAMESPACE;
use cloudtaser_kube_api::cluster_config::ClusterCloudTaserConfig;
use cloudtaser_kube_api::cluster_stand_in::ClusterCloudTaserSecret;
use cloudtaser_net::listen;
use cloudtaser_protocol::wire::DirectStore;
use cloudtaser_protocol::{Label, PublicKey, Refusal};
use kube::{Api, Client};
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

use crate::admission::Admission;
use crate::agents::{AgentChannel, NodeController};
use crate::leader::Leadership;
use crate::link::{self, LinkController};
use crate::settings::Settings;
use crate::webhook::{self, Traffic, WebhookReconciler};
use crate::{
    cluster_key, config_status, copies, image_volumes, injected_pods, public_key, shielded_claims,
    stand_ins,
};

/// The port is an uncommon one, because admission takes it out of a pod's service mesh for every destination.
const DEFAULT_BROKER_PORT: u16 = 7843;
/// How long the start-up line waits for the uplink, so that it does not report a dial that is still under way.
const UPLINK_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// Where the cluster key is kept. It is also the name of the CloudTaserLink
    #[arg(long, default_value = DEFAULT_NAMESPACE)]
    namespace: Label,
    /// The TCP address that wrappers connect to [default: port 7843 of every address]
    #[arg(long, value_name = "IP:PORT")]
    broker_listen: Option<SocketAddr>,
    /// Serve /metrics, /healthz and /readyz over plain HTTP, at this port of the broker's address
    #[arg(long, value_name = "PORT")]
    metrics_port: Option<u16>,
    /// Take a pod's token from any address, for a cluster that masquerades pod traffic. A stolen token then works
    /// from anywhere that reaches the broker
    #[arg(long)]
    skip_pod_address_check: bool,
    /// Serve the admission webhook too, with the settings that the chart renders
    #[arg(long, value_name = "FILE")]
    admission: Option<PathBuf>,
    /// Write statuses and Events only while this replica holds the lease
    #[arg(long)]
    leader_elect: bool,
}

pub async fn run(options: Options) -> Result<()> {
    cloudtaser_host::logging::start();
    let mut stop_requested = std::pin::pin!(daemon::stop_requested()?);
    let running = tokio::select! {
        started = start(options) => started?,
        () = &mut stop_requested => return Ok(()),
    };
    stop_requested.await;
    running.stop().await;
    Ok(())
}

struct Running {
    /// Dropping the set ends every task.
    _tasks: JoinSet<()>,
    broker_listener: AbortHandle,
    broker: Arc<Broker>,
    webhook_traffic: Option<Arc<Traffic>>,
    leadership: Leadership,
}

impl Running {
    async fn stop(self) {
        let drain_webhook = async {
            if let Some(traffic) = &self.webhook_traffic {
                traffic.drain().await;
            }
        };
        tokio::join!(self.leadership.resign(), drain_webhook);
        self.broker_listener.abort();
        self.broker.drain().await;
    }
}

async fn start(options: Options) -> Result<Running> {
    let settings = match &options.admission {
        Some(file) => Some(Settings::load(file)?),
        None => None,
    };
    let api = cloudtaser_kube_api::kubeconfig::connect(None, None).await?;
    let namespace = &options.namespace;
    let cluster_key = cluster_key::load_or_create(&api, namespace).await?;

    let address = broker_address(&options, settings.as_ref());
    let listener = listen::tcp(address).with_context(|| {
        format!("cannot listen on {address}. Choose another address with --broker-listen")
    })?;
    if options.skip_pod_address_check {
        tracing::warn!(
            "pod addresses are not checked: a stolen pod token works from anywhere that reaches the broker"
        );
    }
    tracing::info!(%address, fingerprint = %cluster_key.public().fingerprint(), "the broker is listening");

    let leadership = if options.leader_elect {
        Leadership::elected(api.clone(), namespace).await?
    } else {
        Leadership::without_election()
    };
    let direct_store = settings.as_ref().and_then(Settings::direct_store);
    let link_controller = LinkController::new(
        api.clone(),
        namespace.clone(),
        cluster_key.clone(),
        direct_store.clone(),
    );

    let mut tasks = JoinSet::new();
    let has_node_services = settings
        .as_ref()
        .is_some_and(|settings| settings.node_service);
    let node_services = NodeServices::new(namespace.as_str(), has_node_services);
    if has_node_services {
        tasks.spawn(node_services.clone().follow(api.clone()));
        tasks.spawn(public_key::publish(
            Api::namespaced(api.clone(), namespace.as_str()),
            cluster_key.public(),
        ));
    }
    let mut agent_client = None;
    let mut webhook_traffic = None;
    if let Some(settings) = settings {
        let mut starter = Starter {
            tasks: &mut tasks,
            api: &api,
            namespace,
            cluster_key: cluster_key.public(),
            leadership: &leadership,
            node_services: &node_services,
        };
        agent_client = starter.start_agent_tasks(&settings)?;
        if settings.shield.is_some() {
            let api = api.clone();
            starter
                .tasks
                .spawn(leadership.while_leading(move || shielded_claims::run(api.clone())));
        }
        webhook_traffic =
            Some(starter.start_webhook(address.ip(), settings, link_controller.readiness())?);
        starter.start_leader_tasks(direct_store.clone());
    }

    let pod_protector = PodProtector {
        nodes: Api::all(api.clone()),
        agent_client,
    };
    let pod_checker = PodChecker {
        api,
        check_address: !options.skip_pod_address_check,
        node_services: node_services.clone(),
        cluster_key: cluster_key.clone(),
    };
    let uplink = link_controller.uplink();
    let broker = Broker::new(
        cluster_key,
        pod_checker,
        pod_protector,
        node_services,
        uplink,
        direct_store,
    )?;
    let metrics_listener = listen_for_metrics(address.ip(), options.metrics_port)?;
    tasks.spawn(cloudtaser_monitoring::serve(
        metrics_listener,
        broker.clone(),
    ));
    let broker_listener = tasks.spawn(broker.clone().serve(listener));
    tasks.spawn(link_controller.run(leadership.subscribe()));
    Ok(Running {
        _tasks: tasks,
        broker_listener,
        broker,
        webhook_traffic,
        leadership,
    })
}

fn broker_address(options: &Options, settings: Option<&Settings>) -> SocketAddr {
    if let Some(address) = options.broker_listen {
        return address;
    }
    match settings {
        Some(settings) => listen::every_address(settings.broker_port),
        None => listen::every_address(DEFAULT_BROKER_PORT),
    }
}

fn listen_for_metrics(ip: IpAddr, port: Option<u16>) -> Result<Option<TcpListener>> {
    let Some(port) = port else {
        return Ok(None);
    };
    let listener =
        listen::tcp(SocketAddr::new(ip, port)).context("cannot listen at --metrics-port")?;
    Ok(Some(listener))
}

/// Starts the parts that run only with `--admission`.
struct Starter<'a> {
    tasks: &'a mut JoinSet<()>,
    api: &'a Client,
    namespace: &'a Label,
    cluster_key: PublicKey,
    leadership: &'a Leadership,
    node_services: &'a Arc<NodeServices>,
}

impl Starter<'_> {
    /// Returns the client that calls the agents, unless the chart has them off.
    fn start_agent_tasks(
        &mut self,
        settings: &Settings,
    ) -> Result<Option<Arc<cloudtaser_control::Client>>> {
        let Some(agent_settings) = &settings.agent else {
            return Ok(None);
        };
        let channel = AgentChannel::new(self.api, self.namespace, settings, agent_settings)?;
        if let Some(issuer) = channel.issuer {
            self.tasks.spawn(issuer.run());
        }
        let nodes = NodeController {
            api: self.api.clone(),
            agent_client: channel.client.clone(),
            settings: agent_settings.clone(),
        };
        self.tasks
            .spawn(self.leadership.while_leading(move || nodes.clone().run()));
        Ok(Some(channel.client))
    }

    fn start_webhook(
        &mut self,
        ip: IpAddr,
        settings: Settings,
        readiness: watch::Receiver<Result<usize, Refusal>>,
    ) -> Result<Arc<Traffic>> {
        let address = SocketAddr::new(ip, settings.webhook_port);
        let listener =
            listen::tcp(address).with_context(|| format!("cannot listen on {address}"))?;
        let reconciler = WebhookReconciler::new(self.api.clone(), self.namespace, &settings)?;
        let certificate = reconciler.serving();
        let (all_nodes_are_able, has_image_volumes) = watch::channel(false);
        if settings.wrapper.image_volume {
            self.tasks.spawn(image_volumes::follow_nodes(
                self.api.clone(),
                all_nodes_are_able,
            ));
        }
        let admission = Admission::new(
            self.api.clone(),
            self.namespace,
            settings,
            self.cluster_key,
            readiness.clone(),
            self.node_services.clone(),
            has_image_volumes,
        )?;
        let traffic = Arc::<Traffic>::default();
        self.tasks.spawn(webhook::serve(
            listener,
            certificate.clone(),
            Arc::new(admission),
            traffic.clone(),
        ));
        self.tasks.spawn(reconciler.run());
        self.tasks
            .spawn(log_when_serving(address, certificate, readiness));
        Ok(traffic)
    }

    fn start_leader_tasks(&mut self, direct_store: Option<DirectStore>) {
        let api = self.api.clone();
        let copy_configs =
            move || copies::run::<ClusterCloudTaserConfig>(api.clone(), direct_store.clone());
        self.tasks
            .spawn(self.leadership.while_leading(copy_configs));

        let api = self.api.clone();
        let copy_stand_ins = move || copies::run::<ClusterCloudTaserSecret>(api.clone(), None);
        self.tasks
            .spawn(self.leadership.while_leading(copy_stand_ins));

        let api = self.api.clone();
        let namespace = self.namespace.to_string();
        let queue = Arc::<stand_ins::Queue>::default();
        let queue_for_pods = queue.clone();
        let look_after_stand_ins =
            move || stand_ins::run(api.clone(), namespace.clone(), queue.clone());
        self.tasks
            .spawn(self.leadership.while_leading(look_after_stand_ins));

        let api = self.api.clone();
        let check_configs = move || config_status::run(api.clone());
        self.tasks
            .spawn(self.leadership.while_leading(check_configs));

        let api = self.api.clone();
        let cluster_key = self.cluster_key;
        let watch_pods =
            move || injected_pods::run(api.clone(), cluster_key, queue_for_pods.clone());
        self.tasks.spawn(self.leadership.while_leading(watch_pods));
    }
}

async fn log_when_serving(
    address: SocketAddr,
    mut certificate: watch::Receiver<Option<Arc<ServerConfig>>>,
    mut readiness: watch::Receiver<Result<usize, Refusal>>,
) {
    // However these waits end, the line reports the state at that moment.
    _ = certificate.wait_for(Option::is_some).await;
    _ = timeout(UPLINK_WAIT, readiness.wait_for(Result::is_ok)).await;
    tracing::info!(
        "the webhook is serving on {address}, and {}",
        link::describe_readiness(&readiness.borrow())
    );
}
