//! The Port does not trust the relay, so every stream starts unidentified: a TLS handshake and one message, within
//! limits.

use std::sync::Arc;

use anyhow::Result;
use cloudtaser_link::Stream;
use cloudtaser_net::framed;
use cloudtaser_protocol::frame::FrameError;
use cloudtaser_protocol::limits::{
    MAX_CONTROL_FRAME, MAX_FILES, MAX_PARAMETERS, MAX_PATHS, MAX_REQUEST_FRAME, MAX_VARIABLES,
};
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::{FetchRequest, Join};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Relay, SecretKey};
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio_rustls::TlsAcceptor;

use crate::limits::{LARGE_REQUEST_BYTES, PEER_TIMEOUT, StreamLimits};

/// The end-to-end stream from a wrapper or a broker. Each function that it passes through keeps room for it for as long
/// as a pod watches, so it is in a box.
pub type PeerStream = Box<tokio_rustls::server::TlsStream<Stream>>;

pub struct Handshaker {
    tls: TlsAcceptor,
    limits: Arc<StreamLimits>,
}

pub struct OpenedStream {
    pub stream: PeerStream,
    /// The key that the peer has proved. Nothing says yet whose it is.
    pub peer: PublicKey,
    pub first_message: FirstMessage,
}

pub enum FirstMessage {
    FromBroker(Join),
    /// A wrapper hears why its request could not be read. A broker's stream is just closed.
    FromWrapper(Box<Result<FetchRequest, Refusal>>),
}

#[derive(Debug)]
enum NoMessage {
    /// The peer has left, or was too slow.
    Gone,
    Refused(Refusal),
}

impl Handshaker {
    pub fn new(key: &SecretKey, limits: Arc<StreamLimits>) -> Result<Self> {
        let config = tls::server_config(key, &[Alpn::Delivery, Alpn::Control])?;
        Ok(Self {
            tls: config.into(),
            limits,
        })
    }

    /// Returns nothing if there is nobody to answer.
    pub async fn open(&self, relay: &Relay, stream: Stream) -> Option<OpenedStream> {
        let mut stream = match self.tls.accept(stream).await {
            Ok(stream) => Box::new(stream),
            Err(error) => {
                tracing::debug!(relay = %relay.address, kind = %error.kind(), "a TLS handshake failed");
                return None;
            }
        };
        let (_transport, session) = stream.get_ref();
        let Some(peer) = tls::peer_key(session.peer_certificates()) else {
            tracing::debug!(relay = %relay.address, "a peer showed no key");
            return None;
        };
        let Some(protocol) = session.alpn_protocol() else {
            tracing::debug!(%peer, "a peer named no protocol");
            return None;
        };
        let first_message = if protocol == Alpn::Control.id() {
            self.read_join(&mut stream, relay).await?
        } else {
            self.read_request(&mut stream, relay).await?
        };
        Some(OpenedStream {
            stream,
            peer,
            first_message,
        })
    }

    async fn read_join(&self, stream: &mut PeerStream, relay: &Relay) -> Option<FirstMessage> {
        match read_message(stream, MAX_CONTROL_FRAME, &self.limits, relay).await {
            Ok(join) => Some(FirstMessage::FromBroker(join)),
            Err(NoMessage::Refused(refusal)) => {
                tracing::debug!(
                    reason = refusal.reason,
                    "cannot read a broker's first message"
                );
                None
            }
            Err(NoMessage::Gone) => None,
        }
    }

    async fn read_request(&self, stream: &mut PeerStream, relay: &Relay) -> Option<FirstMessage> {
        let request = match read_message(stream, MAX_REQUEST_FRAME, &self.limits, relay).await {
            Ok(request) => check_list_lengths(&request).map(|()| request),
            Err(NoMessage::Refused(refusal)) => Err(refusal),
            Err(NoMessage::Gone) => return None,
        };
        Some(FirstMessage::FromWrapper(Box::new(request)))
    }
}

async fn read_message<M: Message + Default>(
    stream: &mut (impl AsyncRead + Unpin),
    max_bytes: usize,
    limits: &StreamLimits,
    relay: &Relay,
) -> Result<M, NoMessage> {
    let header = framed::read_header(stream).await?;
    let announced_bytes = u32::from_be_bytes(header) as usize;
    // `read_body` refuses a message that is over the maximum before it allocates anything.
    if announced_bytes < LARGE_REQUEST_BYTES || announced_bytes > max_bytes {
        return Ok(framed::read_body(stream, header, max_bytes).await?);
    }

    // Announcing a large message costs the peer nothing, so it gets a slot only once it has sent this much.
    let mut start = vec![0; LARGE_REQUEST_BYTES];
    stream
        .read_exact(&mut start)
        .await
        .map_err(FrameError::from)?;
    let slot = limits
        .admit_large_request(relay)
        .map_err(NoMessage::Refused)?;
    let mut body = start.as_slice().chain(stream);
    let read = async { Some(framed::read_body(&mut body, header, max_bytes).await) };
    match slot.hold_during(PEER_TIMEOUT, read).await {
        Some(message) => Ok(message?),
        None => Err(NoMessage::Gone),
    }
}

impl From<FrameError> for NoMessage {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::TooLarge { .. } => {
                Self::Refused(Reason::TooLarge.refuse(error, "Shorten the env-map."))
            }
            FrameError::Malformed => {
                Self::Refused(Reason::Malformed.refuse(error, "Use cloudtaser-wrapper."))
            }
            FrameError::Closed | FrameError::Io(_) => {
                tracing::debug!("a stream ended before its first message");
                Self::Gone
            }
        }
    }
}

/// An empty entry takes two bytes to send and dozens to hold, so the frame's limit does not bound a request's memory.
fn check_list_lengths(request: &FetchRequest) -> Result<(), Refusal> {
    check_length("paths", request.paths.len(), MAX_PATHS)?;
    check_length("env-map entries", request.env_map.len(), MAX_VARIABLES)?;
    check_length("files", request.files.len(), MAX_FILES)?;
    check_length("keys", request.wanted_fields.len(), MAX_VARIABLES)?;
    check_length(
        "paths in templates",
        request.wanted_documents.len(),
        MAX_PATHS,
    )?;
    let pointers = request
        .wanted_documents
        .iter()
        .map(|wanted| wanted.pointers.len());
    check_length("fields in templates", pointers.sum(), MAX_VARIABLES)?;
    let parameters = request.call.iter().map(|call| call.parameters.len());
    check_length("parameters", parameters.sum(), MAX_PARAMETERS)?;
    check_length("kept names", request.kept.len(), 2 * MAX_VARIABLES)
}

fn check_length(what: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count > limit {
        let message = format!("{count} {what} are over the limit of {limit}");
        return Err(Reason::TooLarge.refuse(message, "Ask for fewer."));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::frame;

    use super::*;

    fn relay() -> Relay {
        Relay {
            address: "relay.example:443".parse().unwrap(),
            key: SecretKey::generate().public(),
            tenant: "acme".parse().unwrap(),
        }
    }

    fn frame_of(bytes: usize) -> Vec<u8> {
        let request = FetchRequest {
            role: "r".repeat(bytes),
            ..FetchRequest::default()
        };
        frame::encode(&request).unwrap().to_vec()
    }

    /// The error is the refusal's reason, or nothing if the peer is taken to be gone.
    async fn read(
        mut sent: &[u8],
        limits: &StreamLimits,
        relay: &Relay,
    ) -> Result<usize, Option<Reason>> {
        match read_message::<FetchRequest>(&mut sent, MAX_REQUEST_FRAME, limits, relay).await {
            Ok(request) => Ok(request.role.len()),
            Err(NoMessage::Refused(refusal)) => Err(Some(refusal.reason())),
            Err(NoMessage::Gone) => Err(None),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_large_request_that_is_really_sent_needs_a_slot() {
        let limits = StreamLimits::new();
        let relay = relay();
        let large = frame_of(100_000);
        assert_eq!(read(&large, &limits, &relay).await, Ok(100_000));

        let _all_slots: Vec<_> =
            std::iter::from_fn(|| limits.admit_large_request(&relay).ok()).collect();
        assert_eq!(read(&large, &limits, &relay).await, Err(Some(Reason::Busy)));
        assert_eq!(read(&large[..1000], &limits, &relay).await, Err(None));
        assert_eq!(read(&frame_of(1000), &limits, &relay).await, Ok(1000));
    }

    #[tokio::test(start_paused = true)]
    async fn an_oversized_or_malformed_request_is_refused() {
        let limits = StreamLimits::new();
        let oversized = read(&u32::MAX.to_be_bytes(), &limits, &relay()).await;
        assert_eq!(oversized, Err(Some(Reason::TooLarge)));
        let malformed = read(&[0, 0, 0, 1, 0xff], &limits, &relay()).await;
        assert_eq!(malformed, Err(Some(Reason::Malformed)));
    }

    #[test]
    fn a_small_request_with_too_many_entries_is_refused() {
        let with_paths = |count| FetchRequest {
            paths: vec![String::new(); count],
            ..FetchRequest::default()
        };
        assert_eq!(check_list_lengths(&with_paths(MAX_PATHS)), Ok(()));
        let refusal = check_list_lengths(&with_paths(MAX_PATHS + 1)).unwrap_err();
        assert_eq!(refusal.reason(), Reason::TooLarge);
    }
}
