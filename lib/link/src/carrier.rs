//! What a link's QUIC packets travel in.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_protocol::text::root_cause;
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::{Relay, SecretKey};
use hyper_util::client::legacy::connect::{HttpConnector, proxy};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use quinn::{Connection, Endpoint, EndpointConfig};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tower_service::Service;

use crate::{LinkError, quic, tunnel};

pub const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// The head start of each address over the next, as in RFC 8305. A dead IPv6 route then costs no more than this.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);
const MAX_ADDRESSES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    Udp,
    Tcp,
    /// TCP, through an HTTP CONNECT proxy. A relay cannot tell it from that.
    Proxy,
}

impl Carrier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Udp => "udp",
            Self::Tcp => "tcp",
            Self::Proxy => "proxy",
        }
    }
}

pub async fn over_udp(relay: &Relay, key: &SecretKey) -> Result<Connection, LinkError> {
    let config = quic::client_config(key, relay.key)?;
    at_any_address(relay, |address| {
        let config = config.clone();
        async move {
            let socket = match address {
                SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
                SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
            }?;
            // Connected, the socket is not a listener: the kernel drops datagrams from anyone but the relay.
            socket.connect(address)?;
            let endpoint = Endpoint::new(
                EndpointConfig::default(),
                None,
                socket,
                Arc::new(quinn::TokioRuntime),
            )?;
            Ok(quic::connect(&endpoint, config, address)?.await?)
        }
    })
    .await
}

/// By `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, as curl reads them.
pub fn proxy_for(relay: &Relay) -> Option<Intercept> {
    Matcher::from_env().intercept(&format!("https://{}", relay.address).parse().ok()?)
}

pub async fn over_tcp(
    relay: &Relay,
    key: &SecretKey,
    proxy: Option<Intercept>,
) -> Result<Connection, LinkError> {
    let socket = match proxy {
        Some(proxy) => in_time(through(&proxy, relay)).await?,
        None => {
            at_any_address(relay, |address| async move {
                Ok(TcpStream::connect(address).await?)
            })
            .await?
        }
    };
    socket.set_nodelay(true)?;
    // This layer only gets the packets past a firewall that wants to see TLS and a name. QUIC inside it has the keys.
    let outer = tls::client_config(&SecretKey::generate(), relay.key, Alpn::Tunnel)
        .map_err(std::io::Error::other)?;
    let host = relay
        .address
        .as_str()
        .rsplit_once(':')
        .unwrap_or_default()
        .0
        .to_owned();
    let (name, peer) = (
        host.try_into().unwrap_or_else(|_| tls::any_server_name()),
        socket.peer_addr()?,
    );
    in_time(async {
        let stream = TlsConnector::from(outer).connect(name, socket).await?;
        tunnel::connect(stream, peer, quic::client_config(key, relay.key)?).await
    })
    .await
}

/// The proxy resolves the name. No message shows its credentials.
async fn through(proxy: &Intercept, relay: &Relay) -> Result<TcpStream, LinkError> {
    if proxy.uri().scheme_str() != Some("http") {
        return Err(LinkError::Broken(
            "only an http:// proxy is supported".into(),
        ));
    }
    let mut tunnel = proxy::Tunnel::new(proxy.uri().clone(), HttpConnector::new());
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    let target = format!("https://{}", relay.address)
        .parse()
        .map_err(std::io::Error::other)?;
    Ok(tunnel
        .call(target)
        .await
        .map_err(|error| LinkError::Broken(root_cause(&error)))?
        .into_inner())
}

async fn at_any_address<T, F>(
    relay: &Relay,
    connect: impl Fn(SocketAddr) -> F,
) -> Result<T, LinkError>
where
    T: Send + 'static,
    F: Future<Output = Result<T, LinkError>> + Send + 'static,
{
    let addresses = timeout(
        DIAL_TIMEOUT,
        tokio::net::lookup_host(relay.address.as_str()),
    )
    .await;
    let addresses = addresses
        .unwrap_or_else(|late| Err(late.into()))
        .map_err(LinkError::Resolve)?;
    let mut attempts = JoinSet::new();
    for (address, place) in addresses.take(MAX_ADDRESSES).zip(0..) {
        let attempt = connect(address);
        attempts.spawn(async move {
            sleep(NEXT_ADDRESS_DELAY * place).await;
            in_time(attempt).await
        });
    }
    let mut fault = LinkError::Silent;
    while let Some(Ok(attempt)) = attempts.join_next().await {
        match attempt {
            Ok(connected) => return Ok(connected),
            Err(LinkError::Silent) => {}
            Err(error) => fault = error,
        }
    }
    Err(fault)
}

async fn in_time<T>(attempt: impl Future<Output = Result<T, LinkError>>) -> Result<T, LinkError> {
    timeout(DIAL_TIMEOUT, attempt)
        .await
        .unwrap_or(Err(LinkError::Silent))
}
