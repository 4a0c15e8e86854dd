//! What went wrong on the way, in words for the pod's log.

use std::io;

use cloudtaser_protocol::frame::FrameError;
use cloudtaser_protocol::launch::{BROKER_FAULT, DNS_FAULT};
use cloudtaser_protocol::{Reason, Refusal, tls};

use crate::settings::PREFIX;

pub fn dns_fault(broker: &str, cause: impl std::fmt::Display) -> Refusal {
    Reason::DnsUnavailable.refuse(
        format!("{DNS_FAULT} {broker}: {cause}"),
        "Check that the pod uses the cluster's DNS, and that its network policies allow that.",
    )
}

pub fn broker_fault(address: &str, error: FrameError) -> Refusal {
    match error {
        FrameError::Io(error) if tls::is_wrong_key(&error) => Reason::BrokerKeyMismatch.refuse(
            format!("the broker at {address} does not hold the cluster key"),
            format!(
                "Compare {PREFIX}CLUSTER_KEY_FILE with status.clusterKey in `kubectl get cloudtaserlinks -o yaml`."
            ),
        ),
        error => Reason::BrokerUnreachable.refuse(
            format!("{BROKER_FAULT} {address}: {}", describe(error)),
            "Check that the operator runs, and that this pod's network policy allows DNS and the broker.",
        ),
    }
}

pub fn port_fault(error: FrameError) -> Refusal {
    match error {
        FrameError::Io(error) if tls::is_wrong_key(&error) => Reason::PortKeyMismatch.refuse(
            "the relay led to a Port that does not hold the trusted key",
            "Find out who controls the relay.",
        ),
        FrameError::TooLarge { .. } => {
            Reason::TooLarge.refuse(error, "Choose fewer fields with the env-map.")
        }
        error => Reason::PortUnreachable.refuse(
            format!("the way to the Port broke: {}", describe(error)),
            "See how the link stands: kubectl get cloudtaserlinks -o wide",
        ),
    }
}

fn describe(error: FrameError) -> String {
    match error {
        // This is how a socket reports its read timeout.
        FrameError::Io(error) if error.kind() == io::ErrorKind::WouldBlock => {
            "it went silent".into()
        }
        other => other.to_string(),
    }
}
