//! The broker's report, as a `CloudTaserLink`'s status.

use cloudtaser_broker::{Report, Uplink};
use cloudtaser_kube_api::link::{
    Accepted, CloudTaserLink, INTRODUCED, KNOWN_BY_KEY, LinkStatus, READY, RELAY_CONNECTED,
    SIGNING_KEYS_TRUSTED,
};
use cloudtaser_link::Carrier;
use cloudtaser_protocol::{PublicKey, Reason, Refusal, RelayAddress};

/// The count of Ports with which a link in direct mode is ready.
pub const NO_PORT_NEEDED: usize = 0;

pub fn without_uplink(why: &Refusal) -> Report {
    Report {
        introduced: Err(why.clone()),
        binding_unused: false,
        signing_keys_pending: false,
        relays: Err(why.clone()),
        ready: Err(why.clone()),
    }
}

/// How the link stands, for a log line.
pub fn in_words(ready: &Result<usize, Refusal>) -> String {
    match ready {
        Ok(NO_PORT_NEEDED) => "the store answers, in direct mode".into(),
        Ok(ports) => format!("the link is ready (Ports: {ports})"),
        Err(fault) => format!("the link is not ready: {}", fault.one_line()),
    }
}

fn with_carriers(relays: &[(RelayAddress, Carrier)]) -> String {
    Vec::from_iter(
        relays
            .iter()
            .map(|(address, carrier)| format!("{address} by {}", carrier.name())),
    )
    .join(", ")
}

pub fn describe(
    link: &CloudTaserLink,
    key: PublicKey,
    uplink: Option<&Uplink>,
    report: &Report,
    signing_keys: &str,
) -> LinkStatus {
    let before = link.status.clone().unwrap_or_default();
    let condition = |name: &str, state: Result<(&str, String), &Refusal>| {
        let holds = state.is_ok();
        let why = state.unwrap_or_else(|fault| (&fault.reason, fault.one_line()));
        cloudtaser_kube_api::condition(name, holds, why, &link.metadata, &before.conditions)
    };
    let (reason, message) = match report.binding_unused {
        false => ("Accepted", "A Port has accepted this cluster."),
        true => (
            KNOWN_BY_KEY,
            "The Port knows this cluster from another introduction than the binding's.",
        ),
    };
    let name = uplink
        .map(|uplink| uplink.cluster().as_str())
        .unwrap_or_default();
    let pending = Reason::SigningKeyUnknown.refuse(
        "the API server's token-signing keys or its issuer have changed, and no Port could check that",
        format!("On the EU host: cloudtaser-cli source clusters approve {name} --fingerprint {signing_keys}"),
    );
    let keys_trusted = report
        .introduced
        .as_ref()
        .and(if report.signing_keys_pending {
            Err(&pending)
        } else {
            Ok(())
        });
    let conditions = vec![
        condition(
            INTRODUCED,
            report.introduced.as_ref().map(|_| (reason, message.into())),
        ),
        condition(
            RELAY_CONNECTED,
            report.relays.as_ref().map(|all| {
                (
                    "Connected",
                    format!("Relays connected: {}.", with_carriers(all)),
                )
            }),
        ),
        condition(
            READY,
            report.ready.as_ref().map(|count| match *count {
                NO_PORT_NEEDED => (
                    "Direct",
                    "The store answers, and pods read it directly.".into(),
                ),
                count => ("Ready", format!("Ports that can deliver: {count}.")),
            }),
        ),
        condition(
            SIGNING_KEYS_TRUSTED,
            keys_trusted.map(|()| {
                (
                    "Trusted",
                    format!("None wait for approval. Their fingerprint is {signing_keys}."),
                )
            }),
        ),
    ];
    // The last accepted roster outlives a refused binding, so that putting the old binding back loses nothing.
    let accepted = match (uplink, &report.introduced) {
        (Some(uplink), Ok(roster)) => Some(Accepted::new(
            uplink.cluster().to_string(),
            uplink.binding().introduction_key,
            roster,
        )),
        _ => before.accepted,
    };
    LinkStatus {
        cluster_key: key.to_string(),
        fingerprint: key.fingerprint(),
        accepted,
        conditions,
    }
}
