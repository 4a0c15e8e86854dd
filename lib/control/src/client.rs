//! The operator's side. Each call has a connection of its own, so a renewed certificate holds at once.

use std::error::Error;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use cloudtaser_protocol::text::{clipped, printable, root_cause};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use rustls::{AlertDescription, CertificateError, ClientConfig};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::{
    ATTEMPTS, Attempt, Credentials, Order, PROTECT, Protected, RETIRE, Refused, STATUS, Status,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Half of the wrapper's wait, so that it hears of a silent agent.
const DEADLINE: Duration = Duration::from_secs(12);
const MAX_REPLY_BYTES: usize = 256 << 10;

pub struct Client {
    pub credentials: Credentials<ClientConfig>,
    /// What agents' certificates must name. Without it, each must name its address.
    pub server_name: Option<ServerName<'static>>,
}

#[derive(Debug)]
pub enum Fault {
    Unreachable(String),
    /// With its likely cause.
    Tls(String),
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (Self::Unreachable(text) | Self::Tls(text)) = self;
        f.write_str(text)
    }
}

impl Client {
    pub async fn status(&self, agent: SocketAddr) -> Result<Status, Fault> {
        self.call(agent, "GET", STATUS, String::new()).await
    }

    pub async fn protect(
        &self,
        agent: SocketAddr,
        order: &Order,
    ) -> Result<Result<Protected, Refused>, Fault> {
        self.call(agent, "POST", PROTECT, serde_json::json!(order).to_string())
            .await
    }

    pub async fn attempts(&self, agent: SocketAddr) -> Result<Vec<Attempt>, Fault> {
        self.call(agent, "POST", ATTEMPTS, String::new()).await
    }

    pub async fn retire(&self, agent: SocketAddr) -> Result<(), Fault> {
        self.call(agent, "POST", RETIRE, String::new()).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        agent: SocketAddr,
        method: &str,
        path: &str,
        body: String,
    ) -> Result<T, Fault> {
        let unreachable = |why: String| {
            Fault::Unreachable(format!("the agent at {agent} does not answer: {why}"))
        };
        let exchange = async {
            let tls = TlsConnector::from(self.credentials.current()?);
            let socket = timeout(CONNECT_TIMEOUT, TcpStream::connect(agent)).await??;
            socket.set_nodelay(true)?;
            let stream = tls
                .connect(
                    self.server_name.clone().unwrap_or(agent.ip().into()),
                    socket,
                )
                .await?;
            let (mut sender, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            let request = Request::builder()
                .method(method)
                .uri(path)
                .header("host", agent.to_string());
            let request = request.body(Full::<Bytes>::from(body))?;
            let ask = async move {
                let (head, body) = sender.send_request(request).await?.into_parts();
                Ok::<_, Box<dyn Error + Send + Sync>>((
                    head.status,
                    Limited::new(body, MAX_REPLY_BYTES).collect().await?,
                ))
            };
            // An agent's refusal of our certificate only arrives now, and on either half.
            match tokio::join!(ask, connection) {
                (Err(_), Err(broken)) => Err(broken.into()),
                (answer, _) => answer,
            }
        };
        let answer = timeout(DEADLINE, exchange)
            .await
            .map_err(|_| unreachable("it took too long".into()))?;
        let (status, body) = answer.map_err(|error| match tls_error(&*error) {
            Some(error) => Fault::Tls(format!(
                "TLS with the agent at {agent} failed: {error}. {}",
                likely_cause(error)
            )),
            None => unreachable(root_cause(&*error)),
        })?;
        let body = body.to_bytes();
        let words = || printable(&clipped(&String::from_utf8_lossy(&body), 300));
        match status {
            StatusCode::OK => serde_json::from_slice(&body)
                .map_err(|_| unreachable("its reply is unreadable".into())),
            StatusCode::FORBIDDEN => Err(Fault::Tls(format!(
                "the agent at {agent} refuses the operator's certificate: {}. Issue the operator one for client use alone",
                words()
            ))),
            _ => Err(unreachable(format!("{status}: {}", words()))),
        }
    }
}

fn tls_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    let mut causes = std::iter::successors(Some(error), |error| (*error).source());
    causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
}

fn likely_cause(error: &rustls::Error) -> &'static str {
    use CertificateError::*;
    use rustls::Error::{AlertReceived, InvalidCertificate};
    match error {
        InvalidCertificate(UnknownIssuer | BadSignature) => {
            "The operator's ca.crt did not sign the agent's certificate"
        }
        InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "The agent's certificate must name mtls.serverName or, without that, the node's address"
        }
        InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        ) => "The agent's certificate is not valid now. Renew it, and check both clocks",
        InvalidCertificate(_) => "The agent's certificate must be one for server use",
        AlertReceived(AlertDescription::CertificateExpired) => {
            "The operator's certificate is not valid now. Renew it, and check both clocks"
        }
        AlertReceived(_) => {
            "The agent's ca.crt did not sign the operator's certificate, or that is not one for client use"
        }
        _ => "Something else may be listening on that port",
    }
}
