//! Reads what the kubelet asks for.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::node::TOKEN_AUDIENCE;
use cloudtaser_protocol::volume::POD_VOLUME_ATTRIBUTE;
use cloudtaser_protocol::wire::VolumeRequest;
use serde::Deserialize;

const TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";

/// Where a pod's volume is mounted.
pub struct Target {
    pub path: PathBuf,
    pub pod_uid: String,
}

pub struct Mount {
    pub target: Target,

    pub volume: VolumeRequest,
}

impl Target {
    pub fn parse(kubelet_folder: &Path, path: &str) -> Result<Self> {
        let inside = Path::new(path)
            .strip_prefix(kubelet_folder)
            .ok()
            .and_then(Path::to_str)
            .unwrap_or_default();
        match Vec::from_iter(inside.split('/')).as_slice() {
            ["pods", pod_uid, "volumes", "kubernetes.io~csi", _, "mount"]
                if !inside.contains("..") =>
            {
                Ok(Self {
                    path: path.into(),
                    pod_uid: pod_uid.to_string(),
                })
            }
            _ => bail!(
                "{path:?} is no pod's volume under {}. Check the chart's shield.kubeletDir",
                kubelet_folder.display()
            ),
        }
    }
}

impl Mount {
    pub fn parse(target: Target, attributes: &BTreeMap<String, String>) -> Result<Self> {
        #[derive(Deserialize)]
        struct Issued {
            token: Secret,
        }

        let pod_volume = attributes
            .get(POD_VOLUME_ATTRIBUTE)
            .context("the volume is not from admission. Annotate a claim, and mount that")?;
        // serde's error goes no further, since it can quote the token.
        let tokens: Option<BTreeMap<String, Issued>> = attributes
            .get(TOKENS)
            .and_then(|json| serde_json::from_str(json).ok());
        let issued = tokens
            .and_then(|mut tokens| tokens.remove(TOKEN_AUDIENCE))
            .context(
                "the kubelet sent no token of the pod. Install the chart again, for its CSIDriver",
            )?;
        let volume = VolumeRequest {
            pod_token: Some(issued.token),
            pod_volume: pod_volume.clone(),
            ..VolumeRequest::default()
        };
        Ok(Self { target, volume })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pods_own_volume_is_a_target() {
        let pod_of = |path: &str| {
            Target::parse(Path::new("/k"), path)
                .ok()
                .map(|target| target.pod_uid)
        };
        assert_eq!(
            pod_of("/k/pods/12/volumes/kubernetes.io~csi/data/mount").unwrap(),
            "12"
        );
        for path in [
            "/etc",
            "/other/pods/12/volumes/kubernetes.io~csi/data/mount",
            "/k/pods/../volumes/kubernetes.io~csi/data/mount",
        ] {
            assert_eq!(pod_of(path), None);
        }
    }
}
