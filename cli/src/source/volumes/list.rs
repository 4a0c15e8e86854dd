//! `source volumes list`

use std::collections::BTreeMap;

use anyhow::Result;
use cloudtaser_host::output::{say_json, say_table};
use cloudtaser_host::say;
use cloudtaser_protocol::text::printable;
use cloudtaser_protocol::transit::version_of;
use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_registry::VolumeState;
use jiff::Timestamp;
use serde::Serialize;

use crate::source::access::Session;

#[derive(Serialize)]
struct Listing {
    volumes: Vec<Volume>,
    allowed: Vec<Allowed>,
}

#[derive(Serialize)]
struct Volume {
    id: VolumeId,
    state: VolumeState,
    key: String,
    key_version: Option<u32>,
    header_key_version: Option<u32>,
    made_at: Option<Timestamp>,
    /// Each is `CLUSTER NAMESPACE/CLAIM`.
    claims: Vec<String>,
}

#[derive(Serialize)]
struct Allowed {
    claim: String,
    action: &'static str,
}

pub async fn run(session: &Session, json: bool) -> Result<()> {
    let listing = read(session).await?;
    if json {
        return say_json(&listing);
    }
    if listing.volumes.is_empty() {
        say!("No volume has been shielded yet.");
    } else {
        say_table(
            ["VOLUME", "STATE", "KEY", "VERSION", "ON DISK", "CLAIMS"],
            listing.volumes.iter().map(Volume::row),
        );
    }
    for Allowed { claim, action } in &listing.allowed {
        say!("Allowed once, and not used yet: {action} for {claim}");
    }
    Ok(())
}

async fn read(session: &Session) -> Result<Listing> {
    let mut claims_of = BTreeMap::<VolumeId, Vec<String>>::new();
    let mut allowed = Vec::new();
    for ((cluster, name), record) in session.registry().claims().await? {
        let claim = format!("{cluster} {name}");
        for (action, is_allowed) in [
            ("format", record.may_format),
            ("restore-header", record.volume_to_restore().is_some()),
        ] {
            if is_allowed {
                allowed.push(Allowed {
                    claim: claim.clone(),
                    action,
                });
            }
        }
        if let Some(id) = record.volume {
            claims_of.entry(id).or_default().push(claim);
        }
    }
    let mut volumes = Vec::new();
    for (id, record) in session.registry().volumes().await? {
        volumes.push(Volume {
            claims: claims_of.remove(&id).unwrap_or_default(),
            id,
            state: record.state,
            key: record.key_path,
            key_version: version_of(&record.wrapped_key),
            header_key_version: record.header_key_version,
            made_at: record.made_at,
        });
    }
    volumes.sort_by_key(|volume| volume.made_at);
    Ok(Listing { volumes, allowed })
}

impl Volume {
    fn row(&self) -> [String; 6] {
        let state = match self.state {
            VolumeState::Unknown => "unknown",
            VolumeState::Formatting => "formatting",
            VolumeState::Ready => "ready",
            VolumeState::Destroyed => "destroyed",
        };
        let version =
            |version: Option<u32>| version.map_or("-".into(), |number| number.to_string());
        [
            self.id.to_string(),
            state.into(),
            printable(&self.key),
            version(self.key_version),
            version(self.header_key_version),
            self.claims.join(", "),
        ]
    }
}
