//! The EU's records of shielded volumes. No Port keeps a copy of them, so each decision reads the store.

use std::collections::BTreeMap;

use cloudtaser_protocol::Label;
use cloudtaser_protocol::volume::{ClaimName, VolumeId};
use cloudtaser_store::CONCURRENT_READS;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::RegistryError;
use crate::registry::Registry;
use crate::stored::Record;
use crate::withdrawal::{Stage, Withdrawn};

const VOLUMES: &str = "volumes/keys";
const CLAIMS: &str = "volumes/claims";

/// All that the volume's header can be made again from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub state: VolumeState,
    pub key_path: String,
    pub wrapped_key: String,
    /// The version of the Transit key in the header that was opened last.
    pub header_key_version: Option<u32>,
    /// How often a Port has let a node format it. Only an attempt that was cut short is repeated.
    pub formats: u32,
    pub made_at: Option<Timestamp>,
}

/// It only moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VolumeState {
    /// There is no record.
    #[default]
    Unknown,
    /// No node has been allowed to mount it.
    Formatting,
    /// It may hold data.
    Ready,
    Destroyed,
}

/// It is kept by name, so it outlives its claim. `uid` tells a later claim of that name from it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClaimRecord {
    /// These two are of the last unlock.
    pub uid: Option<VolumeId>,
    pub volume: Option<VolumeId>,
    /// From `source volumes allow-format`.
    pub may_format: bool,
    pub restore: Option<HeaderRestore>,
}

/// From `source volumes restore-header`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeaderRestore {
    pub volume: VolumeId,
    pub is_used: bool,
}

impl ClaimRecord {
    /// The volume that this very claim was unlocked with.
    pub fn volume_of(&self, uid: &VolumeId) -> Option<&VolumeId> {
        if self.uid.as_ref() == Some(uid) {
            self.volume.as_ref()
        } else {
            None
        }
    }

    pub fn volume_to_restore(&self) -> Option<&VolumeId> {
        self.restore
            .as_ref()
            .filter(|restore| !restore.is_used)
            .map(|restore| &restore.volume)
    }
}

impl Registry<'_> {
    pub async fn volume(&self, id: &VolumeId) -> Result<VolumeRecord, RegistryError> {
        self.read(&volume_record(id)).await
    }

    pub async fn update_volume<R>(
        &self,
        id: &VolumeId,
        change: impl FnMut(&mut VolumeRecord) -> R,
    ) -> Result<R, RegistryError> {
        self.update(&volume_record(id), change).await
    }

    pub async fn claim(
        &self,
        cluster: &Label,
        claim: &ClaimName,
    ) -> Result<ClaimRecord, RegistryError> {
        self.read(&claim_record(cluster, claim)).await
    }

    pub async fn update_claim<R>(
        &self,
        cluster: &Label,
        claim: &ClaimName,
        change: impl FnMut(&mut ClaimRecord) -> R,
    ) -> Result<R, RegistryError> {
        self.update(&claim_record(cluster, claim), change).await
    }

    pub async fn volumes(&self) -> Result<BTreeMap<VolumeId, VolumeRecord>, RegistryError> {
        let names = self.store.list_records(self.token, VOLUMES).await?;
        let ids = names.iter().filter_map(|name| name.parse().ok());
        self.read_each(ids.collect(), volume_record).await
    }

    pub async fn claims(&self) -> Result<BTreeMap<(Label, ClaimName), ClaimRecord>, RegistryError> {
        let mut names = Vec::new();
        for folder in self.store.list_records(self.token, CLAIMS).await? {
            let Ok(cluster) = folder.trim_end_matches('/').parse::<Label>() else {
                continue;
            };
            for namespace in self
                .store
                .list_records(self.token, &format!("{CLAIMS}/{cluster}"))
                .await?
            {
                let folder = format!("{CLAIMS}/{cluster}/{}", namespace.trim_end_matches('/'));
                for name in self.store.list_records(self.token, &folder).await? {
                    names.extend(
                        format!("{namespace}{name}")
                            .parse()
                            .map(|claim| (cluster.clone(), claim)),
                    );
                }
            }
        }
        self.read_each(names, |(cluster, claim)| claim_record(cluster, claim))
            .await
    }

    /// It is a withdrawal, so the Ports go on refusing the volume if a restore of the store brings the key back.
    pub async fn destroy_volume_key(&self, id: &VolumeId) -> Result<(), RegistryError> {
        let rows = self
            .begin_withdrawing(&[Withdrawn::VolumeKey { id: id.clone() }])
            .await?;
        let destroy = |record: &mut VolumeRecord| {
            record.state = VolumeState::Destroyed;
            record.wrapped_key.clear();
        };
        self.update_volume(id, destroy).await?;
        self.store
            .erase_record_history(self.token, &volume_record(id))
            .await?;
        self.set_stage(&rows, Stage::Done).await
    }

    async fn read_each<K: Ord, T: Record>(
        &self,
        keys: Vec<K>,
        name_of: impl Fn(&K) -> String,
    ) -> Result<BTreeMap<K, T>, RegistryError> {
        let read = async |key: K| {
            let record = self.read(&name_of(&key)).await?;
            Ok((key, record))
        };
        stream::iter(keys)
            .map(read)
            .buffered(CONCURRENT_READS)
            .try_collect()
            .await
    }
}

fn volume_record(id: &VolumeId) -> String {
    format!("{VOLUMES}/{id}")
}

fn claim_record(cluster: &Label, claim: &ClaimName) -> String {
    format!("{CLAIMS}/{cluster}/{claim}")
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::stored::{decode, encode};

    #[test]
    fn the_first_format_is_read_and_written_as_it_was() {
        let golden: Value =
            serde_json::from_str(include_str!("../../../tests/golden/1/volumes.json")).unwrap();
        let volume: VolumeRecord = decode("", Some(&golden["volume"])).unwrap();
        assert_eq!(
            (volume.state, encode(&volume)),
            (VolumeState::Ready, golden["volume"].clone())
        );
        let claim: ClaimRecord = decode("", Some(&golden["claim"])).unwrap();
        assert_eq!(encode(&claim), golden["claim"]);
    }
}
