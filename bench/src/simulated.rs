//! Simulated wrappers, for more watchers than a machine has room for as processes. Each speaks the real protocol on a
//! connection of its own, and retries as a wrapper does. They run in a few copies of this program, since one process may
//! open only so many files.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cloudtaser_client::retry::{Pace, Retry};
use cloudtaser_host::say;
use cloudtaser_net::framed;
use cloudtaser_protocol::limits::{MAX_CONTROL_FRAME, MAX_REPLY_FRAME};
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{
    FetchReply, FetchRequest, VouchReply, VouchRequest, fetch_reply, vouch_reply,
};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Secret, SecretKey, Selection};
use cloudtaser_rig::kubernetes::CONTAINER;
use cloudtaser_rig::process::tethered;
use rustix::process::{Pid, setpriority_process};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

/// Only the first requests take turns. After a fault, all ask at once, as wrappers would.
const FIRST_CONNECTIONS_AT_ONCE: usize = 8;
/// Real wrappers have their nodes' cores for this. Here all handshakes at once would each take longer than a broker waits.
static HANDSHAKES_WITH_A_BROKER: Semaphore = Semaphore::const_new(8);
/// As a wrapper's for a silent connection.
const SET_UP_TIMEOUT: Duration = Duration::from_secs(25);
const LOWEST_PRIORITY: i32 = 19;

/// Its watchers share one pod's token, and the ticket of one start.
#[derive(Serialize, Deserialize)]
pub struct Workload {
    pub number: usize,
    pub watchers: usize,
    pub broker: SocketAddr,
    pub cluster_key: String,
    pub token_file: PathBuf,
    pub role: String,
    pub path: String,
}

#[derive(Serialize, Deserialize)]
pub enum Event {
    /// One has sent its request for a watch.
    Watching,
    /// One's watch has ended with a change in its workload's path.
    Heard { workload: usize },
    /// One's watch has ended in another way.
    Lost { reason: String },
    /// One has not got as far as its watch.
    Failed { reason: String },
}

/// Its watchers end with it.
pub struct Process(Child);

type PortStream = TlsStream<TlsStream<TcpStream>>;

impl Process {
    pub fn start(
        workloads: &[Workload],
        file: &Path,
        events: SyncSender<(Instant, Event)>,
    ) -> Result<Self> {
        fs::write(file, serde_json::to_vec(workloads)?)?;
        let mut command = tethered(std::env::current_exe()?)?;
        let mut child = command
            .arg("--simulate")
            .arg(file)
            .stdout(Stdio::piped())
            .spawn()?;
        let output = BufReader::new(child.stdout.take().context("no pipe")?);
        thread::spawn(move || {
            for line in output.lines() {
                events.send((Instant::now(), serde_json::from_str(&line?)?))?;
            }
            anyhow::Ok(())
        });
        Ok(Self(child))
    }

    /// Real wrappers retry on their nodes' cores. Here their handshakes would take the API server's, which then answers
    /// too late, so that they retry more.
    pub fn yield_the_cores(&self) -> Result<()> {
        let pid = Pid::from_child(&self.0);
        Ok(setpriority_process(Some(pid), LOWEST_PRIORITY)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The child's side. It prints an [`Event`] on each line.
pub fn run(file: &Path) -> Result<()> {
    let workloads: Vec<Workload> = serde_json::from_slice(&fs::read(file)?)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(async {
        let turns = Arc::new(Semaphore::new(FIRST_CONNECTIONS_AT_ONCE));
        for workload in workloads {
            let turn = turns.clone().acquire_owned().await?;
            let workload = Arc::new(workload);
            tokio::spawn(async move {
                let key = Arc::new(SecretKey::generate());
                let ticket = until_it_works(&mut new_retry(), || workload.start(&key)).await;
                for _ in 0..workload.watchers {
                    let stream =
                        until_it_works(&mut new_retry(), || workload.watch(&key, &ticket)).await;
                    tokio::spawn(workload.clone().keep_watching(
                        key.clone(),
                        ticket.clone(),
                        stream,
                    ));
                }
                drop(turn);
            });
        }
        std::future::pending().await
    })
}

impl Workload {
    async fn start(&self, key: &SecretKey) -> Result<Secret> {
        let request = FetchRequest {
            purpose: Purpose::Start.into(),
            watches: true,
            ..Selection::parse(&self.path, "", "")?.to_wire()
        };
        match answer_on(&mut self.send(key, request).await?).await? {
            fetch_reply::Outcome::Delivery(delivery) => {
                delivery.watch_ticket.context("there is no ticket")
            }
            _ => bail!("there is no delivery"),
        }
    }

    async fn watch(&self, key: &SecretKey, ticket: &Secret) -> Result<PortStream> {
        let request = FetchRequest {
            purpose: Purpose::Watch.into(),
            ticket: Some(ticket.clone()),
            ..FetchRequest::default()
        };
        let stream = self.send(key, request).await?;
        tell(&Event::Watching);
        Ok(stream)
    }

    async fn keep_watching(
        self: Arc<Self>,
        key: Arc<SecretKey>,
        mut ticket: Secret,
        mut stream: PortStream,
    ) {
        let mut retry = new_retry();
        loop {
            match answer_on(&mut stream).await {
                Ok(fetch_reply::Outcome::Notice(notice)) => {
                    ticket = notice.watch_ticket.unwrap_or(ticket);
                    tell(&Event::Heard {
                        workload: self.number,
                    });
                }
                other => {
                    let fault =
                        as_fault(other.err().unwrap_or(anyhow::anyhow!("there is no notice")));
                    tell(&Event::Lost {
                        reason: fault.reason.clone(),
                    });
                    sleep(retry.pause_after(&fault, Instant::now()).length).await;
                }
            }
            drop(stream);
            stream = Box::pin(until_it_works(&mut retry, || self.watch(&key, &ticket))).await;
        }
    }

    async fn send(&self, key: &SecretKey, request: FetchRequest) -> Result<PortStream> {
        let turn = HANDSHAKES_WITH_A_BROKER.acquire().await?;
        let socket = TcpStream::connect(self.broker).await?;
        socket.set_nodelay(true)?;
        let handshake = start_tls(socket, key, self.cluster_key.parse()?, Alpn::Broker);
        let broker = timeout(SET_UP_TIMEOUT, handshake).await??;
        drop(turn);
        timeout(SET_UP_TIMEOUT, self.send_through(broker, key, request)).await?
    }

    async fn send_through(
        &self,
        mut broker: TlsStream<TcpStream>,
        key: &SecretKey,
        request: FetchRequest,
    ) -> Result<PortStream> {
        let pod_token = Some(Secret::from(fs::read_to_string(&self.token_file)?));
        let is_watch = request.purpose() == Purpose::Watch;
        let vouch = VouchRequest {
            pod_token: pod_token.clone(),
            container: CONTAINER.into(),
            lasting: is_watch,
            wants_usual_port: is_watch,
            ..VouchRequest::default()
        };
        framed::write(&mut broker, &vouch).await?;
        let reply: VouchReply = framed::read(&mut broker, MAX_CONTROL_FRAME).await?;
        let vouched = match reply.outcome {
            Some(vouch_reply::Outcome::Vouched(vouched)) => vouched,
            Some(vouch_reply::Outcome::Refusal(refusal)) => bail!(refusal),
            _ => bail!("there is no voucher"),
        };
        let mut port = start_tls(
            broker,
            key,
            PublicKey::from_bytes(&vouched.port_key)?,
            Alpn::Delivery,
        )
        .await?;
        let request = FetchRequest {
            voucher: vouched.voucher,
            pod_token,
            role: self.role.clone(),
            ..request
        };
        framed::write(&mut port, &request).await?;
        Ok(port)
    }
}

async fn start_tls<S: AsyncRead + AsyncWrite + Unpin>(
    stream: S,
    key: &SecretKey,
    peer: PublicKey,
    alpn: Alpn,
) -> Result<TlsStream<S>> {
    let connector = TlsConnector::from(tls::client_config(key, peer, alpn)?);
    Ok(connector.connect(tls::any_server_name(), stream).await?)
}

async fn answer_on(stream: &mut PortStream) -> Result<fetch_reply::Outcome> {
    let reply: FetchReply = framed::read(stream, MAX_REPLY_FRAME).await?;
    match reply.outcome.context("the reply is empty")? {
        fetch_reply::Outcome::Refusal(refusal) => bail!(refusal),
        outcome => Ok(outcome),
    }
}

async fn until_it_works<T, F: Future<Output = Result<T>>>(
    retry: &mut Retry,
    attempt: impl Fn() -> F,
) -> T {
    loop {
        let fault = match attempt().await {
            Ok(done) => return done,
            Err(error) => as_fault(error),
        };
        tell(&Event::Failed {
            reason: fault.reason.clone(),
        });
        sleep(retry.pause_after(&fault, Instant::now()).length).await;
    }
}

fn new_retry() -> Retry {
    Retry::new(Pace::BACKGROUND, fastrand::Rng::new(), Instant::now())
}

fn as_fault(error: anyhow::Error) -> Refusal {
    error
        .downcast()
        .unwrap_or_else(|other| Reason::PortUnreachable.refuse(other, ""))
}

fn tell(event: &Event) {
    say!("{}", serde_json::json!(event));
}
