//! `source volumes`: the EU's side of Volume Shield.

mod keys;
mod list;
mod permissions;

use anyhow::Result;
use clap::Subcommand;
use cloudtaser_protocol::Label;
use cloudtaser_protocol::transit::TransitKey;
use cloudtaser_protocol::volume::{ClaimName, VolumeId};

use super::host::Host;

#[derive(Subcommand)]
pub enum Command {
    /// Show each volume with its key and its claims, and what is allowed and not used yet
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Record that a disk which was made by hand is new, so that it is formatted once
    AllowFormat {
        #[command(flatten)]
        claim: Claim,
        /// Also where an earlier claim of that name has held a volume
        #[arg(long)]
        replaces_a_volume: bool,
    },
    /// Have the claim's next mount write its header anew from the EU's copy, if that decrypts the disk
    RestoreHeader {
        #[command(flatten)]
        claim: Claim,
        /// [default: the one that the claim has held]
        #[arg(long, value_name = "ID")]
        volume: Option<VolumeId>,
    },
    /// Wrap each volume's key under its Transit key's latest version. Needs an admin token
    Rewrap {
        /// Such as transit/keys/db
        key: TransitKey,
    },
    /// Erase the EU's copy of a volume's key, and refuse that volume, its clones and its snapshots for good. Needs an admin token
    DestroyKey {
        /// As `list` shows it
        #[arg(value_name = "ID")]
        volume: VolumeId,
        /// Do not ask
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
pub struct Claim {
    cluster: Label,
    #[arg(value_name = "NS/CLAIM")]
    name: ClaimName,
    /// Take it back, if it is not used yet
    #[arg(long)]
    cancel: bool,
}

impl Command {
    pub fn needs_an_admin_token(&self) -> bool {
        matches!(self, Self::Rewrap { .. } | Self::DestroyKey { .. })
    }
}

pub async fn run(host: &Host, command: Command) -> Result<()> {
    let session = &if command.needs_an_admin_token() {
        host.admin_session()?
    } else {
        host.port_or_admin_session().await?
    };
    match command {
        Command::List { json } => list::run(session, json).await,
        Command::AllowFormat {
            claim,
            replaces_a_volume,
        } => permissions::allow_format(host, session, &claim, replaces_a_volume).await,
        Command::RestoreHeader { claim, volume } => {
            permissions::restore_header(host, session, &claim, volume).await
        }
        Command::Rewrap { key } => keys::rewrap(host, session, &key).await,
        Command::DestroyKey { volume, yes } => keys::destroy(host, session, &volume, yes).await,
    }
}
