//! The flags that say what an installer should change.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use cloudtaser_protocol::{Label, PublicKey, RelayAddress};

use crate::part::Part;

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
    pub fn is_any(&self) -> bool {
        self.remove
            || self.purge
            || self.tenant.is_some()
            || self.address.is_some()
            || self.listen.is_some()
    }

    pub fn check_for(&self, part: Part) -> Result<()> {
        let has_relay_flags =
            self.tenant.is_some() || self.address.is_some() || self.listen.is_some();
        ensure!(
            part == Part::Relay || !has_relay_flags,
            "--tenant, --port-key, --address and --listen are for a relay"
        );
        Ok(())
    }
}
