//! Decides what a node may do with a claim's disk, and how that changes the records. It does no I/O.
//!
//! A node writes a new volume's header last. So a header proves that the volume is complete, and is never formatted
//! over. A disk without one proves nothing, since a faulty disk can read as zeros.

use cloudtaser_protocol::transit::{is_wrapped_key, version_of};
use cloudtaser_protocol::volume::{ClaimName, VolumeId};
use cloudtaser_protocol::wire::claim::Origin;
use cloudtaser_protocol::wire::disk_report::Content;
use cloudtaser_protocol::wire::volume_reply::Action;
use cloudtaser_protocol::wire::{Claim, DiskReport};
use cloudtaser_protocol::{Invalid, Label, Reason, Refusal};
use cloudtaser_registry::{ClaimRecord, VolumeRecord, VolumeState};
use jiff::Timestamp;

/// A claim, and what its node has read on its disk.
pub struct Case {
    pub cluster: Label,
    pub name: ClaimName,
    uid: VolumeId,
    origin: Origin,
    key_path: String,
    pub disk: Disk,
}

pub enum Disk {
    Blank,
    Header { id: VolumeId, wrapped_key: String },
    Other,
}

impl Case {
    pub fn new(
        cluster: &Label,
        namespace: &str,
        claim: &Claim,
        report: &DiskReport,
    ) -> Result<Self, Invalid> {
        let disk = match report.content() {
            Content::Blank => Disk::Blank,
            Content::Header if is_wrapped_key(&report.wrapped_key) => Disk::Header {
                id: report.volume_id.parse()?,
                wrapped_key: report.wrapped_key.clone(),
            },
            Content::Header | Content::Other => Disk::Other,
        };
        Ok(Self {
            cluster: cluster.clone(),
            name: format!("{namespace}/{}", claim.name).parse()?,
            uid: claim.uid.parse()?,
            origin: claim.origin(),
            key_path: claim.key_path.clone(),
            disk,
        })
    }

    /// The volume whose record decides.
    pub fn volume_id<'a>(&'a self, claim: &'a ClaimRecord) -> &'a VolumeId {
        match (claim.volume_to_restore(), &self.disk) {
            (Some(id), _) | (None, Disk::Header { id, .. }) => id,
            (None, Disk::Blank | Disk::Other) => claim.volume_of(&self.uid).unwrap_or(&self.uid),
        }
    }

    pub fn decide(&self, claim: &ClaimRecord, volume: &VolumeRecord) -> Result<Action, Refusal> {
        let id = self.volume_id(claim);
        let is_known = volume.state != VolumeState::Unknown;
        if volume.state == VolumeState::Destroyed {
            return Err(key_destroyed(id));
        }
        if is_known && volume.key_path != self.key_path {
            let message = format!("the volume {id} is not under {}", self.key_path);
            return Err(Reason::KeyUnusable.refuse(
                message,
                "Make the claim again, with the key that `source volumes list` shows.",
            ));
        }
        if is_known && claim.volume_to_restore().is_some() {
            return Ok(Action::RestoreHeader);
        }
        if claim.volume_to_restore().is_some() {
            let message = format!("the EU has no copy of the header of the volume {id}");
            return Err(
                Reason::VolumeUnreadable.refuse(message, self.run("restore-header", " --cancel"))
            );
        }
        match self.disk {
            Disk::Header { .. } => self.decide_on_a_header(id, claim),
            Disk::Blank => self.decide_on_a_blank_disk(claim, volume),
            // The node was cut off while it wrote the first header.
            Disk::Other if volume.state == VolumeState::Formatting => Ok(Action::RestoreHeader),
            Disk::Other if is_known => Err(self.has_lost_its_header(id)),
            Disk::Other => Err(Reason::VolumeUnreadable.refuse(
                format!("the disk of {} is neither blank nor a shielded volume", self.name),
                format!("Shield its data with `cloudtaser-cli target shield-copy`. If it is a shielded volume: {}", self.run("restore-header", " --volume ID")),
            )),
        }
    }

    fn decide_on_a_header(&self, id: &VolumeId, claim: &ClaimRecord) -> Result<Action, Refusal> {
        let is_expected = claim
            .restore
            .as_ref()
            .is_some_and(|restore| restore.volume == *id);
        match claim.volume_of(&self.uid) {
            Some(before) if before != id && !is_expected => Err(Reason::VolumeUnreadable.refuse(
                format!(
                    "{} has held the volume {before}, and its disk now shows {id}",
                    self.name
                ),
                format!(
                    "Check which disk is attached. If that is meant: {}",
                    self.run("restore-header", &format!(" --volume {id}"))
                ),
            )),
            _ => Ok(Action::Open),
        }
    }

    fn decide_on_a_blank_disk(
        &self,
        claim: &ClaimRecord,
        volume: &VolumeRecord,
    ) -> Result<Action, Refusal> {
        if volume.state == VolumeState::Ready || claim.volume_of(&self.uid).is_some() {
            return Err(self.has_lost_its_header(self.volume_id(claim)));
        }
        match self.origin {
            Origin::Copy => Err(Reason::VolumeNotNew.refuse(
                format!("{} has a data source, and its disk reads as blank", self.name),
                "Check that the source was a shielded volume in use, and that the copy is complete.",
            )),
            Origin::Opened => Err(Reason::VolumeUnreadable.refuse(
                format!("{} has been mounted before, and its disk reads as blank", self.name),
                "Check the disk and its attachment, or restore a snapshot.",
            )),
            Origin::Provisioned => Ok(Action::Format),
            Origin::MadeByHand if claim.may_format || volume.state == VolumeState::Formatting => Ok(Action::Format),
            Origin::MadeByHand => Err(Reason::VolumeNotNew.refuse(
                format!("the disk of {} reads as blank, and the EU has no record that it is new", self.name),
                format!("Only if it has never held data: {}", self.run("allow-format", "")),
            )),
        }
    }

    /// `wrapped_key` only counts for a volume that has no record.
    pub fn note_in_volume(
        &self,
        action: Action,
        wrapped_key: &str,
        now: Timestamp,
        volume: &mut VolumeRecord,
    ) {
        if volume.state == VolumeState::Unknown {
            volume.key_path.clone_from(&self.key_path);
            volume.wrapped_key = wrapped_key.into();
            volume.made_at = Some(now);
        }
        match (action, &self.disk) {
            (Action::Open, Disk::Header { wrapped_key, .. }) => {
                volume.state = VolumeState::Ready;
                volume.header_key_version = version_of(wrapped_key);
            }
            (Action::Format, _) => {
                volume.state = VolumeState::Formatting;
                // So each leave to format is a write, whose check-and-set fails if a standby's read was stale.
                volume.formats = volume.formats.wrapping_add(1);
            }
            (Action::Open | Action::RestoreHeader, _) => {}
        }
    }

    pub fn note_in_claim(&self, action: Action, id: &VolumeId, claim: &mut ClaimRecord) {
        claim.may_format = false;
        match (action, &mut claim.restore) {
            (Action::Open, restore) => {
                restore.take_if(|restore| restore.is_used);
                claim.uid = Some(self.uid.clone());
                claim.volume = Some(id.clone());
            }
            (Action::RestoreHeader, Some(restore)) => restore.is_used = true,
            (Action::RestoreHeader | Action::Format, _) => {}
        }
    }

    fn has_lost_its_header(&self, id: &VolumeId) -> Refusal {
        Reason::VolumeUnreadable.refuse(
            format!(
                "{} holds the volume {id}, and its disk does not show that one's header",
                self.name
            ),
            format!(
                "Check the disk and its attachment. If only the header is damaged: {}",
                self.run("restore-header", "")
            ),
        )
    }

    fn run(&self, command: &str, options: &str) -> String {
        format!(
            "cloudtaser-cli source volumes {command} {} {}{options}",
            self.cluster, self.name
        )
    }
}

pub fn key_destroyed(id: &VolumeId) -> Refusal {
    Reason::VolumeKeyDestroyed.refuse(
        format!("the key of the volume {id} was destroyed"),
        "Delete the claim.",
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use cloudtaser_registry::HeaderRestore;

    use super::*;

    const ORIGINS: [Origin; 4] = [
        Origin::MadeByHand,
        Origin::Provisioned,
        Origin::Copy,
        Origin::Opened,
    ];

    fn id(number: u8) -> VolumeId {
        format!("00000000-0000-4000-8000-{number:012}")
            .parse()
            .unwrap()
    }

    fn case(uid: u8, origin: Origin, disk: Disk) -> Case {
        Case {
            cluster: "prod".parse().unwrap(),
            name: "shop/db".parse().unwrap(),
            uid: id(uid),
            origin,
            key_path: "transit/keys/db".into(),
            disk,
        }
    }

    fn header(number: u8) -> Disk {
        Disk::Header {
            id: id(number),
            wrapped_key: "vault:v1:A".into(),
        }
    }

    #[test]
    fn a_blank_disk_is_only_formatted_if_it_is_known_to_be_new() {
        for (may_format, expected) in [
            (false, [false, true, false, false]),
            (true, [true, true, false, false]),
        ] {
            let claim = ClaimRecord {
                may_format,
                ..ClaimRecord::default()
            };
            let formats = |origin| {
                case(1, origin, Disk::Blank).decide(&claim, &VolumeRecord::default())
                    == Ok(Action::Format)
            };
            assert_eq!(ORIGINS.map(formats), expected);
        }
    }

    /// The disk reads as anything, an administrator allows anything, and the Port can stop between its two writes.
    #[test]
    fn a_claim_that_was_unlocked_is_never_formatted_and_a_volume_keeps_its_key() {
        let mut formats = 0;
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let origin = random.choice(ORIGINS).unwrap();
            let mut claim = ClaimRecord::default();
            let mut volumes = BTreeMap::<VolumeId, VolumeRecord>::new();
            let mut was_unlocked = false;
            for step in 0..12 {
                claim.may_format |= random.u8(..3) == 0;
                if random.u8(..8) == 0 {
                    claim.restore = Some(HeaderRestore {
                        volume: id(random.u8(1..3)),
                        is_used: false,
                    });
                }
                let disk = random
                    .choice([Disk::Blank, Disk::Blank, Disk::Other, header(1), header(2)])
                    .unwrap();
                let case = case(1, origin, disk);
                let id = case.volume_id(&claim).clone();
                let volume = volumes.entry(id.clone()).or_default();
                let Ok(action) = case.decide(&claim, volume) else {
                    continue;
                };
                let before = volume.wrapped_key.clone();
                case.note_in_volume(
                    action,
                    &format!("vault:v1:{step}"),
                    Timestamp::UNIX_EPOCH,
                    volume,
                );
                assert!(
                    before.is_empty() || before == volume.wrapped_key,
                    "seed {seed}"
                );
                if action == Action::Format {
                    assert!(
                        !was_unlocked && matches!(case.disk, Disk::Blank),
                        "seed {seed}"
                    );
                    formats += 1;
                }
                if random.u8(..4) > 0 {
                    case.note_in_claim(action, &id, &mut claim);
                    was_unlocked |= action == Action::Open;
                }
            }
        }
        assert!(formats > 100);
    }
}
