//! Why a request failed, as data. `Display` gives the cause alone, and the program says what to do about it.

use std::io;
use std::path::PathBuf;

use cloudtaser_protocol::frame::FrameError;
use cloudtaser_protocol::launch::{BROKER_FAULT, DNS_FAULT};
use cloudtaser_protocol::{Hop, Invalid, Reason, Refusal, tls};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A peer answered no. `by` is the peer that sent the answer, which may speak for a part behind it.
    #[error("{refusal}")]
    Refused { by: Hop, refusal: Refusal },
    #[error(transparent)]
    Unavailable(#[from] Outage),
    #[error(transparent)]
    Local(#[from] LocalError),
}

/// The client did not get through to a part, or met an impostor in its place.
#[derive(Debug, thiserror::Error)]
pub enum Outage {
    #[error("{DNS_FAULT} {broker}: {error}")]
    DnsFailed { broker: String, error: io::Error },
    #[error("{DNS_FAULT} {broker}: there is no answer")]
    DnsSilent { broker: String },
    #[error("{BROKER_FAULT} {broker}: {}", describe(.error))]
    BrokerUnreachable { broker: String, error: FrameError },
    #[error("the broker at {broker} does not hold the cluster key")]
    BrokerKeyMismatch { broker: String },
    #[error("the broker is of an earlier release, and cannot choose a Port for this request")]
    BrokerOutdated,
    #[error("the way to the Port broke: {}", describe(.0))]
    PortUnreachable(FrameError),
    #[error("the relay led to a Port that does not hold the trusted key")]
    PortKeyMismatch,
}

/// The cause lies with this program, its configuration or its request.
#[derive(Debug, thiserror::Error)]
pub enum LocalError {
    #[error("cannot use {}: {error}", .path.display())]
    UnusableFile {
        file: ConfigFile,
        path: PathBuf,
        error: io::Error,
    },
    #[error(transparent)]
    MessageTooLarge(FrameError),
    #[error("the cluster is in direct mode, and this client needs a Port")]
    NoDirectTransport,
    #[error("this pod cannot log in: {0}")]
    StoreNotAllowed(Invalid),
    #[error("the wait was cancelled")]
    Cancelled,
    #[error("the wait's deadline has passed")]
    DeadlinePassed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigFile {
    ClusterKey,
    PodToken,
}

impl Error {
    pub fn reason(&self) -> Reason {
        match self {
            Self::Refused { refusal, .. } => refusal.reason(),
            Self::Unavailable(outage) => outage.reason(),
            Self::Local(error) => error.reason(),
        }
    }

    /// The part that the fault lies with.
    pub fn hop(&self) -> Hop {
        match self {
            Self::Refused { by, refusal } => refusal.reason().hop().unwrap_or(*by),
            Self::Unavailable(outage) => outage.hop(),
            Self::Local(_) => Hop::Client,
        }
    }

    pub(crate) fn at_broker(broker: &str, error: FrameError) -> Self {
        let broker = broker.to_owned();
        if is_wrong_key(&error) {
            return Outage::BrokerKeyMismatch { broker }.into();
        }
        Outage::BrokerUnreachable { broker, error }.into()
    }

    pub(crate) fn at_port(error: FrameError) -> Self {
        if is_wrong_key(&error) {
            return Outage::PortKeyMismatch.into();
        }
        match error {
            FrameError::TooLarge { .. } => LocalError::MessageTooLarge(error).into(),
            _ => Outage::PortUnreachable(error).into(),
        }
    }
}

impl Outage {
    fn reason(&self) -> Reason {
        match self {
            Self::DnsFailed { .. } | Self::DnsSilent { .. } => Reason::DnsUnavailable,
            Self::BrokerUnreachable { .. } => Reason::BrokerUnreachable,
            Self::BrokerKeyMismatch { .. } => Reason::BrokerKeyMismatch,
            Self::BrokerOutdated => Reason::BrokerOutdated,
            Self::PortUnreachable(_) => Reason::PortUnreachable,
            Self::PortKeyMismatch => Reason::PortKeyMismatch,
        }
    }

    fn hop(&self) -> Hop {
        match self {
            Self::DnsFailed { .. } | Self::DnsSilent { .. } => Hop::Dns,
            Self::BrokerUnreachable { .. }
            | Self::BrokerKeyMismatch { .. }
            | Self::BrokerOutdated => Hop::Broker,
            Self::PortUnreachable(_) | Self::PortKeyMismatch => Hop::Port,
        }
    }
}

impl LocalError {
    fn reason(&self) -> Reason {
        match self {
            Self::MessageTooLarge(_) => Reason::TooLarge,
            Self::StoreNotAllowed(_) => Reason::StoreNotAllowed,
            Self::UnusableFile { .. } | Self::NoDirectTransport => Reason::Malformed,
            Self::Cancelled | Self::DeadlinePassed => Reason::Other,
        }
    }
}

fn is_wrong_key(error: &FrameError) -> bool {
    matches!(error, FrameError::Io(error) if tls::is_wrong_key(error))
}

fn describe(error: &FrameError) -> String {
    match error {
        // A socket reports its read timeout as `WouldBlock`.
        FrameError::Io(error) if error.kind() == io::ErrorKind::WouldBlock => {
            "it went silent".into()
        }
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fault;

    #[test]
    fn a_refusal_lies_with_its_sender_unless_its_reason_names_a_part() {
        let from_port = |reason| Error::Refused {
            by: Hop::Port,
            refusal: fault(reason),
        };
        assert_eq!(from_port(Reason::Busy).hop(), Hop::Port);
        assert_eq!(from_port(Reason::StoreSealed).hop(), Hop::Store);
    }

    #[test]
    fn only_a_ports_oversized_message_is_the_requests_fault() {
        let too_large = || FrameError::TooLarge {
            length: 2,
            limit: 1,
        };
        let at_port = Error::at_port(too_large());
        assert_eq!(at_port.reason(), Reason::TooLarge);
        assert_eq!(at_port.hop(), Hop::Client);

        let at_broker = Error::at_broker("broker:1", too_large());
        assert_eq!(at_broker.reason(), Reason::BrokerUnreachable);
        assert_eq!(at_broker.hop(), Hop::Broker);
    }
}
