//! A stand-in for a wrapper that runs without admission.

use anyhow::Result;
use cloudtaser_kube_api::stand_in::StandInSpec;
use cloudtaser_protocol::stand_ins::{Layer, Mount, Part, StandIns};
use serde_json::{Value, json};

use crate::store::Store;

/// The wrapper's setting, as admission makes it for a volume. The files appear in `mount.0` of the run folder.
pub fn as_a_volume(spec: &Value) -> Result<String> {
    let spec: StandInSpec = serde_json::from_value(spec.clone())?;
    let mount = Mount {
        path: "/keys".into(),
        part: Part::Whole,
        is_optional: false,
        layers: vec![Layer::StandIn(spec.check("stand-in")?.every_key())],
    };
    let stand_ins = StandIns {
        mounts: vec![mount],
        ..StandIns::default()
    };
    Ok(stand_ins.to_setting()?)
}

/// Makes a PKI engine with this role, and returns the path at which it signs.
pub fn add_certificate_role(store: &Store, role: Value) -> Result<&'static str> {
    let root = json!({ "common_name": "root", "key_type": "ec", "ttl": "100h" });
    for (path, body) in [
        ("sys/mounts/pki", json!({ "type": "pki" })),
        ("pki/root/generate/internal", root),
        ("pki/roles/web", role),
    ] {
        store.admin("POST", path, body)?;
    }
    Ok("pki/sign/web")
}
