//! What all cases share: the network, the API server and its pods.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_kube_api::annotations::INJECTED_LABEL;
use cloudtaser_protocol::POD_TOKEN_AUDIENCE;
use cloudtaser_rig::kubernetes::{CONTAINER, Kubernetes, Pod as Named, text_at};
use cloudtaser_rig::shell::Shell;
use parking_lot::Mutex;
use serde_json::json;

use crate::ocean::Ocean;
use crate::starts::App;

/// Between the cluster and the EU.
const ROUND_TRIP: Duration = Duration::from_millis(80);
pub const NAMESPACE: &str = "bench";
pub const ACCOUNT: &str = "web";
/// A connection to one of these comes from the same address, so each pod has its own, as in a cluster.
const POD_NETWORK: Ipv4Addr = Ipv4Addr::new(10, 78, 0, 0);
const PODS: usize = 3000;
const WORKERS: usize = 4;

pub struct Cluster {
    pub kubernetes: Arc<Kubernetes>,
    pub folder: PathBuf,
    /// The relay is half way. Port and broker each cross this to reach it.
    pub to_relay: Ocean,
    pub to_store: Ocean,
    pods: Mutex<Vec<Pod>>,
}

#[derive(Clone)]
pub struct Pod {
    pub address: Ipv4Addr,
    pub token_file: PathBuf,
}

impl Cluster {
    pub fn start(folder: &Path) -> Result<Self> {
        let shell = Shell::new("bench", folder)?;
        ensure!(
            shell.run("ip route show")?.is_empty(),
            "this needs a network of its own. Use scripts/bench"
        );
        shell.run(&format!(
            "ip link set lo up && ip route add local {POD_NETWORK}/16 dev lo"
        ))?;
        let (to_relay, to_store) = (
            Ocean::open(&shell, 1, ROUND_TRIP / 2)?,
            Ocean::open(&shell, 2, ROUND_TRIP)?,
        );
        shell.feed("cc -static -O2 -o app -x c -", include_str!("app.c"))?;
        let kubernetes = Arc::new(Kubernetes::start(&folder.join("api"))?);
        kubernetes.shell.run(&format!(
            "kubectl create namespace {NAMESPACE} && kubectl -n {NAMESPACE} create serviceaccount {ACCOUNT}"
        ))?;
        let mut cluster = Self {
            kubernetes,
            folder: folder.to_owned(),
            to_relay,
            to_store,
            pods: Mutex::default(),
        };
        cluster.pods = several_at_once(&Vec::from_iter(0..PODS), |number| {
            cluster.make_pod(ACCOUNT, *number)
        })?
        .into();
        Ok(cluster)
    }

    /// Its command line.
    pub fn app(&self, app: App) -> Vec<PathBuf> {
        [self.folder.join("app")]
            .into_iter()
            .chain((app == App::Lasting).then(|| "stay".into()))
            .collect()
    }

    /// Running replicas of one workload. They take turns, since the API server remembers a token's review for 10 s and a
    /// new pod's is never known.
    pub fn pods(&self, count: usize) -> Result<Vec<Pod>> {
        let mut pods = self.pods.lock();
        ensure!(count <= PODS, "there are only {PODS} pods");
        let next = pods.iter().take(count).cloned().collect();
        pods.rotate_left(count);
        Ok(next)
    }

    pub fn pod(&self) -> Result<Pod> {
        self.pods(1)?.pop().context("there is no pod")
    }

    /// The only pod of a new service account. Each call needs another `number`.
    pub fn new_workload(&self, number: usize) -> Result<Pod> {
        let account = format!("workload-{number}");
        self.kubernetes.api(
            "POST",
            &format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts"),
            json!({ "metadata": { "name": account } }),
        )?;
        self.make_pod(&account, PODS + number)
    }

    fn make_pod(&self, account: &str, number: usize) -> Result<Pod> {
        let (name, address) = (
            format!("web-{number}"),
            Ipv4Addr::from_bits(POD_NETWORK.to_bits() + 1 + number as u32),
        );
        let spec = json!({ "serviceAccountName": account, "containers": [{ "name": CONTAINER, "image": "example/app:1" }] });
        let pod = json!({ "metadata": { "name": name, "labels": { INJECTED_LABEL: "true" } }, "spec": spec });
        let uid = text_at(
            &self
                .kubernetes
                .api("POST", &format!("/api/v1/namespaces/{NAMESPACE}/pods"), pod)?,
            "/metadata/uid",
        )?;
        let bound = json!({ "apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid });
        let request = json!({ "audiences": [POD_TOKEN_AUDIENCE], "boundObjectRef": bound, "expirationSeconds": 86400 });
        let token_file = self.folder.join(format!("{name}.token"));
        fs::write(
            &token_file,
            self.kubernetes.token(NAMESPACE, account, request)?,
        )?;
        let named = Named {
            namespace: NAMESPACE.into(),
            service_account: account.into(),
            name,
            uid,
        };
        self.kubernetes
            .set_status(&named, "Running", &address.to_string())?;
        Ok(Pod {
            address,
            token_file,
        })
    }
}

/// For setting up. The results are in the order of the items.
pub fn several_at_once<I: Sync, T: Send>(
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(WORKERS).max(1));
        let workers = Vec::from_iter(
            shares.map(|share| scope.spawn(|| share.iter().map(&work).collect::<Vec<_>>())),
        );
        let done = workers
            .into_iter()
            .map(|worker| worker.join().map_err(|_| anyhow!("a worker panicked")));
        done.collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect()
    })
}
