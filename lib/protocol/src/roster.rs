use std::collections::BTreeSet;
use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::{MAX_PORTS, MAX_RELAYS};
use crate::text::{clipped, trim};
use crate::{Invalid, Label, PublicKey, wire};

/// The relays to dial and the Ports to trust.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub relays: BTreeSet<Relay>,
    pub ports: BTreeSet<PublicKey>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Relay {
    pub address: RelayAddress,
    pub key: PublicKey,
    /// The name under which this relay knows the Ports.
    pub tenant: Label,
}

impl Roster {
    pub fn to_wire(&self) -> wire::Roster {
        let relay = |relay: &Relay| wire::Relay {
            address: relay.address.to_string(),
            key: relay.key.to_vec(),
            tenant: relay.tenant.to_string(),
        };
        wire::Roster {
            relays: self.relays.iter().map(relay).collect(),
            port_keys: self.ports.iter().map(|key| key.to_vec()).collect(),
        }
    }

    /// An empty roster is refused: a broker that took one could never be reached again.
    pub fn from_wire(roster: Option<&wire::Roster>) -> Result<Self, Invalid> {
        let roster = roster
            .filter(|it| {
                (1..=MAX_RELAYS).contains(&it.relays.len())
                    && (1..=MAX_PORTS).contains(&it.port_keys.len())
            })
            .ok_or_else(|| {
                Invalid(format!(
                    "a roster needs 1 to {MAX_RELAYS} relays and 1 to {MAX_PORTS} Ports"
                ))
            })?;
        let relay = |relay: &wire::Relay| {
            let key = PublicKey::from_bytes(&relay.key)?;
            Ok(Relay {
                address: relay.address.parse()?,
                key,
                tenant: relay.tenant.parse()?,
            })
        };
        Ok(Self {
            relays: roster
                .relays
                .iter()
                .map(relay)
                .collect::<Result<_, Invalid>>()?,
            ports: roster
                .port_keys
                .iter()
                .map(|key| PublicKey::from_bytes(key))
                .collect::<Result<_, _>>()?,
        })
    }
}

/// `HOST:PORT`, where the port is 443 unless given.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RelayAddress(String);

impl RelayAddress {
    pub const DEFAULT_PORT: u16 = 443;

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for RelayAddress {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = trim(text);
        if let Ok(ip) = text
            .trim_start_matches('[')
            .trim_end_matches(']')
            .parse::<Ipv6Addr>()
        {
            return Ok(Self(SocketAddr::from((ip, Self::DEFAULT_PORT)).to_string()));
        }
        if let Ok(address) = text.parse::<SocketAddr>()
            && address.port() != 0
        {
            return Ok(Self(address.to_string()));
        }
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)),
            None => (text, Some(Self::DEFAULT_PORT)),
        };
        let is_host = host.len() <= 253
            && host.starts_with(|c: char| c.is_ascii_alphanumeric())
            && host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match port {
            Some(port) if is_host => Ok(Self(format!("{}:{port}", host.to_ascii_lowercase()))),
            _ => Err(Invalid(format!(
                "{:?} is not a relay's address. Write HOST or HOST:PORT, such as relay.example.eu:443",
                clipped(text, 120)
            ))),
        }
    }
}

impl fmt::Display for RelayAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn addresses_get_one_spelling() {
        for (typed, stored) in [
            (" Relay.Example.EU\r\n", "relay.example.eu:443"),
            ("192.0.2.1:4433", "192.0.2.1:4433"),
            ("2001:db8::1", "[2001:db8::1]:443"),
            ("[2001:db8::1]:8", "[2001:db8::1]:8"),
        ] {
            assert_eq!(typed.parse::<RelayAddress>().unwrap().as_str(), stored);
        }
        for typed in [
            "",
            "https://relay.example.eu",
            "relay:0",
            "relay:65536",
            "a b",
            "$(id):443",
            "-x",
        ] {
            assert!(typed.parse::<RelayAddress>().is_err(), "{typed}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_address_reads_back_the_same(text in r"[aA1:.\[\]]{1,9}") {
            if let Ok(address) = text.parse::<RelayAddress>() {
                prop_assert_eq!(address.as_str().parse(), Ok(address.clone()));
            }
        }
    }
}
