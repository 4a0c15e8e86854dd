//! What comes back from the store or a file: secrets, a role's patterns, the registry's records and the audit log's.

use cloudtaser_audit::Entry;
use cloudtaser_registry::{RecordName, RememberedWithdrawals, Snapshot};
use cloudtaser_store::{Demands, Mount, MountKind, RoleAccess, SecretReply, clean_address};
use serde_json::Value;

pub fn run(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let stays = |snapshot: &Snapshot| {
        assert_eq!(
            Snapshot::from_json(&snapshot.to_json()).as_ref(),
            Some(snapshot)
        )
    };
    crate::accepted([
        secret(input, MountKind::Kv1, "/data").is_some(),
        secret(input, MountKind::Kv2, "/data/data").is_some(),
        secret(input, MountKind::Other("database".into()), "/data").is_some(),
        Mount {
            path: "kv/".into(),
            kind: MountKind::Kv2,
        }
        .kind_of(&text)
        .is_ok(),
        admits(&text),
        Snapshot::from_json(&text).inspect(stays).is_some(),
        serde_json::from_slice::<Entry>(input).is_ok(),
        RememberedWithdrawals::from_json(&text)
            .inspect(|memory| {
                assert_eq!(
                    RememberedWithdrawals::from_json(&memory.to_json()).as_ref(),
                    Some(memory)
                )
            })
            .is_some(),
        RecordName::parse(&text)
            .inspect(|name| assert_eq!(RecordName::parse(&name.to_string()).as_ref(), Some(name)))
            .is_some(),
        clean_address(&text)
            .inspect(|address| assert!(address.starts_with("https://")))
            .is_ok(),
    ])
}

/// Each string arrives as a general parser reads it.
fn secret(body: &[u8], kind: MountKind, fields: &str) -> Option<()> {
    let reading = SecretReply::parse(body)
        .ok()?
        .into_reading("kv/a".into(), &kind, 0)
        .ok()?;
    let general: Value = serde_json::from_slice(body).ok()?;
    for (name, value) in general.pointer(fields)?.as_object()? {
        let read = reading.fields.get(name).unwrap();
        assert!(
            value
                .as_str()
                .is_none_or(|text| read.expose() == text.as_bytes())
        );
    }
    Some(())
}

fn admits(text: &str) -> bool {
    let Some((pattern, workload)) = text.split_once(' ') else {
        return false;
    };
    let (cluster, role, paths, denied_paths, other_policies) = Default::default();
    let (workloads, demands) = (
        vec![pattern.into()],
        Demands {
            require_enforced: false,
            images: Vec::new(),
        },
    );
    RoleAccess {
        extras: Vec::new(),
        cluster,
        role,
        workloads,
        paths,
        denied_paths,
        other_policies,
        demands,
        token_period: 0,
    }
    .admits(workload)
}
