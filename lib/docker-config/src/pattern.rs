//! Which images an entry of a Docker configuration is for, by the kubelet's rules.

use cloudtaser_protocol::wildmatch;

use crate::name::{DOCKER_HUB, ImageName};

/// What `docker login` calls Docker Hub.
const DOCKER_HUB_LOGIN: &str = "index.docker.io";

/// An entry's key in the one spelling by which the kubelet compares and sorts them.
pub fn normalised(key: &str) -> String {
    let key = key
        .strip_prefix("https://")
        .or(key.strip_prefix("http://"))
        .unwrap_or(key);
    let (address, path) = key.split_once('/').unwrap_or((key, ""));
    let path = path
        .strip_prefix("v1/")
        .or(path.strip_prefix("v2/"))
        .unwrap_or(path);
    if path.is_empty() {
        address.into()
    } else {
        format!("{address}/{path}")
    }
}

/// The port is the same, each label of the host fits the pattern's label, and the pattern's path starts the repository.
pub fn fits(pattern: &str, image: &ImageName) -> bool {
    let (address, path) = pattern.split_once('/').unwrap_or((pattern, ""));
    let (host_pattern, port) = split_port(address);
    // An image's name has this host in its short form by now.
    let host_pattern = if host_pattern == "registry-1.docker.io" {
        DOCKER_HUB
    } else {
        host_pattern
    };
    let (host, image_port) = split_port(&image.registry);
    let mut label_pairs = host_pattern.split('.').zip(host.split('.'));
    port == image_port
        && host_pattern.split('.').count() == host.split('.').count()
        && label_pairs.all(|(pattern, label)| wildmatch(pattern, label))
        && image.repository.starts_with(path)
}

/// Such an entry serves Docker Hub's images where no other fits.
pub(crate) fn is_docker_hubs_default(pattern: &str, image: &ImageName) -> bool {
    pattern == DOCKER_HUB_LOGIN && image.registry == DOCKER_HUB
}

fn split_port(address: &str) -> (&str, &str) {
    address.rsplit_once(':').unwrap_or((address, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_goes_only_to_the_registries_that_it_names() {
        for (key, image, expected) in [
            ("docker.io", "nginx", true),
            ("https://reg.example.eu/v2/", "reg.example.eu/app", true),
            ("*.example.eu", "reg.example.eu/app", true),
            ("r*g*.example.*", "reg-1.example.eu/app", true),
            ("reg.example.eu/team", "reg.example.eu/team/app", true),
            ("reg.example.eu/team", "reg.example.eu/team-b/app", true),
            ("reg.example.eu/team/", "reg.example.eu/team-b/app", false),
            ("reg.example.eu/team", "reg.example.eu/other/app", false),
            ("*.example.eu", "a.b.example.eu/app", false),
            ("reg.example.eu", "reg.example.eu.evil.example/app", false),
            ("reg.example.eu", "reg.example.eu:5000/app", false),
            ("reg.example.eu:*", "reg.example.eu:5000/app", false),
            ("docker.io", "quay.example/app", false),
        ] {
            let image = ImageName::parse(image).unwrap();
            assert_eq!(fits(&normalised(key), &image), expected, "{key} {image:?}");
        }
    }
}
