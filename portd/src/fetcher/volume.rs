//! Gives a node a volume's key, after the records say what it is given for.

use cloudtaser_delivery::Login;
use cloudtaser_protocol::volume::VolumeId;
use cloudtaser_protocol::wire::key_request::Operation;
use cloudtaser_protocol::wire::volume_reply::Action;
use cloudtaser_protocol::wire::{Claim, DiskReport, KeyReply, KeyRequest, VolumeReply};
use cloudtaser_protocol::{Reason, Refusal, Secret};
use cloudtaser_registry::{Registry, Snapshot, VolumeRecord, VolumeState};
use cloudtaser_store::Store;
use jiff::Timestamp;

use super::transit;
use super::volume_rules::{Case, Disk, key_destroyed};
use crate::callers::Identity;
use crate::store_fault::of_registry;

pub struct Unlock<'a> {
    pub store: &'a Store,
    /// The workload's, which the store has already let use the claim's Transit key.
    pub logins: &'a [Login],
    pub registry: Registry<'a>,
    pub snapshot: &'a Snapshot,
    pub identity: &'a Identity,
    pub claim: &'a Claim,
}

struct VolumeKey {
    plain: Option<Secret>,
    wrapped: String,
}

impl Unlock<'_> {
    pub async fn run(&self, report: &DiskReport) -> Result<VolumeReply, Refusal> {
        let registry = self.registry;
        let case = Case::new(
            &self.identity.cluster,
            self.identity.workload.namespace(),
            self.claim,
            report,
        )
        .map_err(|error| Reason::Malformed.refuse(error, ""))?;
        let claim = registry
            .claim(&case.cluster, &case.name)
            .await
            .map_err(of_registry)?;
        let id = case.volume_id(&claim);
        if self.snapshot.destroyed_volumes.contains(id) {
            return Err(key_destroyed(id));
        }
        let before = registry.volume(id).await.map_err(of_registry)?;
        let action = case.decide(&claim, &before)?;
        tracing::debug!(claim = %case.name, %id, ?action, state = ?before.state, "decided on a volume");

        let wrapped_key = match (before.state, &case.disk) {
            // The store was restored from before this volume, or torn down. The unwrap shows that a Port made this key.
            (VolumeState::Unknown, Disk::Header { wrapped_key, .. }) => wrapped_key.clone(),
            (VolumeState::Unknown, _) => self.ask(Operation::NewDataKey, id, "").await?.wrapped_key,
            _ => before.wrapped_key.clone(),
        };
        // A new key is unwrapped too, so that no data goes under a key that would not come back.
        let recorded = self.unwrap(id, wrapped_key).await?;
        let in_header = match (action, &case.disk) {
            (Action::Open, Disk::Header { wrapped_key, .. }) => {
                self.other_key(id, wrapped_key, &recorded).await?
            }
            _ => None,
        };

        let note_if_unchanged = |record: &mut VolumeRecord| {
            let is_unchanged = *record == before;
            if is_unchanged {
                // No data has gone under the key of a volume that was never opened.
                if let (VolumeState::Formatting, Some(key)) = (record.state, &in_header) {
                    record.wrapped_key.clone_from(&key.wrapped);
                }
                case.note_in_volume(action, &recorded.wrapped, Timestamp::now(), record);
            }
            is_unchanged
        };
        if !registry
            .update_volume(id, note_if_unchanged)
            .await
            .map_err(of_registry)?
        {
            return Err(Reason::Busy.refuse(
                format!("the record of the volume {id} has just changed"),
                "",
            ));
        }
        let noting = registry.update_claim(&case.cluster, &case.name, |record| {
            case.note_in_claim(action, id, record)
        });
        noting.await.map_err(of_registry)?;
        let key = in_header.unwrap_or(recorded);
        Ok(VolumeReply {
            action: action.into(),
            volume_id: id.to_string(),
            volume_key: key.plain,
            wrapped_key: key.wrapped,
        })
    }

    /// A header has another key than the record if the store lost the first record, and a second was made under that id.
    async fn other_key(
        &self,
        id: &VolumeId,
        in_header: &str,
        recorded: &VolumeKey,
    ) -> Result<Option<VolumeKey>, Refusal> {
        if in_header == recorded.wrapped {
            return Ok(None);
        }
        match self.unwrap(id, in_header.into()).await {
            Ok(key) => Ok((key.plain != recorded.plain).then_some(key)),
            // It is under a version of the Transit key that is gone.
            Err(refusal) if refusal.reason() == Reason::KeyUnusable => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    async fn unwrap(&self, id: &VolumeId, wrapped: String) -> Result<VolumeKey, Refusal> {
        let plain = self.ask(Operation::Unwrap, id, &wrapped).await?.data_key;
        Ok(VolumeKey { plain, wrapped })
    }

    async fn ask(
        &self,
        operation: Operation,
        id: &VolumeId,
        wrapped_key: &str,
    ) -> Result<KeyReply, Refusal> {
        let path = &self.claim.key_path;
        let key = path
            .parse()
            .map_err(|error| Reason::PathInvalid.refuse(error, ""))?;
        let request = KeyRequest {
            operation: operation.into(),
            path: path.clone(),
            context: id.context(),
            wrapped_key: wrapped_key.into(),
        };
        match transit::ask(self.store, self.logins, &key, &request).await? {
            Some((reply, _login)) => Ok(reply),
            None => Err(Reason::PathDenied.refuse(
                format!(
                    "the store denied the data keys of {key} to {}",
                    self.identity.workload
                ),
                "Give that key with `source grant`, which adds those rights.",
            )),
        }
    }
}
