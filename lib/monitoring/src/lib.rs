//! `/metrics`, `/healthz` and `/readyz`. A label is only ever a name from the settings or the registry, or from a fixed
//! list, so no peer can make their number grow.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_link::limits::{Lobby, source_of};
use cloudtaser_link::listen;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
pub use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Metric, Registry};
use tokio::net::TcpListener;

const MAX_CONNECTIONS: usize = 32;
const DEADLINE: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub type Labels = Vec<(&'static str, String)>;
pub type Counters = Family<Labels, Counter>;

pub trait Monitored: Send + Sync + 'static {
    /// The start of its metrics' names.
    const PREFIX: &str;

    /// Whether its work moves, so that a restart would not help.
    fn is_healthy(&self) -> bool {
        true
    }

    /// Whether secrets can flow through it.
    fn is_ready(&self) -> bool;

    fn measure(&self, scrape: &mut Scrape);
}

pub struct Scrape(Registry);

pub fn labels<const N: usize>(all: [(&'static str, &dyn Display); N]) -> Labels {
    // The encoder leaves escaping to its caller.
    let plain = |value: &dyn Display| {
        value
            .to_string()
            .replace(|c: char| !c.is_ascii_graphic() || "\\\"".contains(c), "_")
    };
    all.map(|(name, value)| (name, plain(value))).into()
}

impl Scrape {
    pub fn gauge<V: Into<i64>>(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, V)>,
    ) {
        let family = Family::<Labels, Gauge>::default();
        values
            .into_iter()
            .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.into()));
        self.add(name, help, family);
    }

    pub fn counter(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Counters::default();
        values
            .into_iter()
            .for_each(|(labels, value)| _ = family.get_or_create(&labels).inc_by(value));
        self.add(name, help, family);
    }

    pub fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }
}

/// With no listener it only waits.
pub async fn serve(listener: Option<TcpListener>, daemon: Arc<impl Monitored>) {
    let Some(listener) = listener else {
        return std::future::pending().await;
    };
    let callers = Lobby::new(MAX_CONNECTIONS);
    loop {
        let (socket, from) = listen::accept(&listener).await;
        let (Some(guest), daemon) = (callers.enter(source_of(from)), daemon.clone()) else {
            continue;
        };
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&*daemon, request.uri().path())))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(8192)
            .serve_connection(TokioIo::new(socket), service);
        tokio::spawn(guest.greet(DEADLINE, async { connection.await.ok() }));
    }
}

fn answer<M: Monitored>(daemon: &M, path: &str) -> Response<Full<Bytes>> {
    let mut text = String::new();
    let holds = match path {
        "/healthz" => Some(daemon.is_healthy()),
        "/readyz" => Some(daemon.is_ready()),
        "/metrics" => {
            let mut scrape = Scrape(Registry::with_prefix(M::PREFIX));
            scrape.gauge(
                "ready",
                "Whether secrets can flow through it",
                [(Labels::new(), daemon.is_ready())],
            );
            daemon.measure(&mut scrape);
            Some(encode(&mut text, &scrape.0).is_ok())
        }
        _ => None,
    };
    let mut response = Response::new(Full::from(text));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static(OPEN_METRICS));
    *response.status_mut() = holds.map_or(StatusCode::NOT_FOUND, |holds| {
        if holds {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        }
    });
    response
}
