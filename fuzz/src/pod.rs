//! What a pod's author and their registry choose. The input is a review, or lines of `KEY VALUE`.

use std::collections::BTreeMap;

use cloudtaser_docker_config::{DockerConfig, ImageName, fits};
use cloudtaser_kube_api::annotations::{Annotations, enforcement_of};

use crate::admission::patch::resources;
use crate::admission::pod::mesh;
use crate::admission::request::Request;
use crate::image_registry::challenge::{asks_for_token, token_url};

pub fn run(input: &[u8]) -> usize {
    let text = String::from_utf8_lossy(input);
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let all = BTreeMap::from_iter(pairs.map(|(key, value)| (key.to_owned(), value.to_owned())));
    enforcement_of(&all);
    asks_for_token(&text);
    for ports in all.values() {
        assert!(mesh::with_port(ports, 8443).contains("8443"));
        resources::parse_quantity(ports);
    }

    let (image, pattern) = text.split_once(' ').unwrap_or((&text, ""));
    let image = ImageName::parse(image).inspect(stays_in_its_path).ok();
    crate::accepted([
        Request::parse(input)
            .inspect(|request| assert!(!request.namespace.contains(['/', '?', '%'])))
            .is_some(),
        crate::kubelet::Request::parse(input).is_some_and(|request| request.pod_uid().is_some()),
        Annotations::parse(&all).is_ok_and(|annotations| annotations.asks_for_secrets()),
        image.as_ref().is_some_and(|image| fits(pattern, image)),
        image
            .zip(DockerConfig::parse(pattern.as_bytes()).ok())
            .is_some_and(|(image, config)| config.credentials_for(&image).is_ok()),
        token_url(&text, "app", false)
            .inspect(|url| assert_eq!(url.scheme(), "https"))
            .is_some(),
    ])
}

fn stays_in_its_path(image: &ImageName) {
    let path = format!("/v2/{}/manifests/{}", image.repository, image.reference());
    if let Ok(url) = reqwest::Url::parse(&format!("https://{}{path}", image.registry)) {
        assert_eq!(
            (url.path(), url.username(), url.query()),
            (path.as_str(), "", None)
        );
    }
}
