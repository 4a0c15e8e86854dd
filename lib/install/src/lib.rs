//! Installing a service from a release. The script fetches and verifies, and [`Installation`] changes the host.

mod installation;
mod rollout;
mod script;

use std::net::SocketAddr;
use std::str::FromStr;

use anyhow::{Result, ensure};
use cloudtaser_host::service::{PORT, RELAY, Service};
use cloudtaser_protocol::{Label, PublicKey, RelayAddress};
pub use installation::Installation;
pub use script::Script;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    /// The Port and this CLI, on the EU host
    Port,
    /// The relay
    Relay,
}

impl Part {
    pub fn word(self) -> &'static str {
        match self {
            Self::Port => "port",
            Self::Relay => "relay",
        }
    }

    pub fn service(self) -> Service {
        match self {
            Self::Port => PORT,
            Self::Relay => RELAY,
        }
    }

    /// For a program in /usr/bin.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Port => include_str!("../../../systemd/cloudtaser-port.service"),
            Self::Relay => include_str!("../../../systemd/cloudtaser-relay.service"),
        }
    }

    pub fn sysusers(self) -> &'static str {
        match self {
            Self::Port => include_str!("../../../systemd/cloudtaser-port.sysusers"),
            Self::Relay => include_str!("../../../systemd/cloudtaser-relay.sysusers"),
        }
    }
}

/// What the script hands on to the verified CLI. Old scripts run new releases, so these flags stay.
#[derive(Default, clap::Args)]
pub struct Change {
    /// Remove the service. Its key and settings stay
    #[arg(long, conflicts_with_all = ["tenant", "address", "listen"])]
    pub remove: bool,
    /// Remove it with its key and settings. The audit log stays
    #[arg(long, conflicts_with_all = ["tenant", "address", "listen"])]
    pub purge: bool,
    /// For a relay: a tenant to add
    #[arg(long, requires = "port_key", value_name = "NAME")]
    pub tenant: Option<Label>,
    /// For a relay: that tenant's Port
    #[arg(long, requires = "tenant", value_name = "KEY")]
    pub port_key: Option<PublicKey>,
    /// For a relay: where Ports and clusters reach it
    #[arg(long, value_name = "HOST[:PORT]")]
    pub address: Option<RelayAddress>,
    /// For a relay: its address, if not port 443 of every address
    #[arg(long, value_name = "IP:PORT")]
    pub listen: Option<SocketAddr>,
}

impl Change {
    pub fn check_for(&self, part: Part) -> Result<()> {
        let for_a_relay = self.tenant.is_some() || self.address.is_some() || self.listen.is_some();
        ensure!(
            part == Part::Relay || !for_a_relay,
            "--tenant, --port-key, --address and --listen are for a relay"
        );
        Ok(())
    }
}

/// Three numbers, which a shell, dpkg and Helm all put in the same order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version([u32; 3]);

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers: Option<Vec<u32>> = text.split('.').map(|number| number.parse().ok()).collect();
        let version = numbers
            .and_then(|numbers| numbers.try_into().ok())
            .map(Self);
        version
            .filter(|version| version.to_string() == text)
            .ok_or("write a version as three numbers, such as 1.2.3")
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [major, minor, patch] = self.0;
        write!(f, "{major}.{minor}.{patch}")
    }
}
