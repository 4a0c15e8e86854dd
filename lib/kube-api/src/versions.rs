//! The versions that a cluster's parts report, and what follows from them.

use k8s_openapi::api::core::v1::NodeSystemInfo;

/// Before this, nothing could be run from an image volume.
pub const OLDEST_WITH_IMAGE_VOLUMES: [u32; 2] = [1, 33];
/// Before this, they need a feature gate.
const IMAGE_VOLUMES_BY_DEFAULT: [u32; 2] = [1, 35];
const RUNTIMES_WITH_IMAGE_VOLUMES: [(&str, [u32; 2]); 2] =
    [("containerd://", [2, 1]), ("cri-o://", [1, 33])];

/// Takes the first two numbers of a text such as `v1.34.3-eks`. One that is missing counts as zero.
pub fn major_and_minor(version: &str) -> [u32; 2] {
    let mut numbers = version
        .split(|character: char| !character.is_ascii_digit())
        .filter_map(|number| number.parse().ok());
    let major = numbers.next().unwrap_or(0);
    let minor = numbers.next().unwrap_or(0);
    [major, minor]
}

/// For a cluster whose API server takes image volumes. A kubelet of that server's version is taken to have the same
/// feature gates.
pub fn runs_image_volumes(node: &NodeSystemInfo, api_server: [u32; 2]) -> bool {
    let kubelet = major_and_minor(&node.kubelet_version);
    let has_the_gate = kubelet >= IMAGE_VOLUMES_BY_DEFAULT || kubelet == api_server;
    let has_the_runtime = RUNTIMES_WITH_IMAGE_VOLUMES.iter().any(|(name, oldest)| {
        let version = node.container_runtime_version.strip_prefix(name);
        version.is_some_and(|version| major_and_minor(version) >= *oldest)
    });
    kubelet >= OLDEST_WITH_IMAGE_VOLUMES && has_the_gate && has_the_runtime
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_needs_the_kubelet_and_the_runtime_for_image_volumes() {
        for (kubelet, runtime, api_server, expected) in [
            (
                "v1.35.0-eks-1",
                "containerd://2.1.6+bottlerocket",
                [1, 36],
                true,
            ),
            ("v1.34.3", "cri-o://1.34.0", [1, 34], true),
            ("v1.34.3", "containerd://2.10.0", [1, 35], false),
            ("v1.32.9", "containerd://2.1.0", [1, 32], false),
            ("v1.35.0", "containerd://2.0.7", [1, 35], false),
            ("v1.35.0", "docker://28.2.2", [1, 35], false),
            ("", "", [1, 35], false),
        ] {
            let node = NodeSystemInfo {
                kubelet_version: kubelet.into(),
                container_runtime_version: runtime.into(),
                ..NodeSystemInfo::default()
            };
            assert_eq!(
                runs_image_volumes(&node, api_server),
                expected,
                "{kubelet} {runtime}"
            );
        }
    }
}
