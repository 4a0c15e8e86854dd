//! What only a node service may ask: to be listed, and to act for a pod on its own node.

use cloudtaser_docker_config::{DockerConfig, ImageName, SECRET_TYPE, is_digest};
use cloudtaser_kube_api::pod::node_of;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use cloudtaser_kube_api::{call, is_url_safe_name, node_service, pulls};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::{Announcement, Pull, PullRequest, Voucher};
use cloudtaser_protocol::{PublicKey, Reason, Refusal, Secret, image, node};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};

use crate::pod_check::{CheckedPod, PodChecker};
use crate::reports::set_conditions;
use crate::token_review::api_server_unavailable;

const MAX_REGISTRIES: usize = 64;

/// A pod that the asking node runs, and its containers that have the image.
pub struct PullingPod {
    pub pod: Pod,
    pub containers: Vec<String>,
    pub claims: Voucher,
}

pub fn check_is_node_service(asker: &CheckedPod, namespace: &str) -> Result<(), Refusal> {
    if asker.claims.namespace == namespace && asker.claims.service_account == node::SERVICE {
        return Ok(());
    }
    Err(Reason::OtherNode.refuse("only the node service speaks for a node", ""))
}

pub async fn note_announcement(
    api: &Client,
    service: &Pod,
    key: PublicKey,
    announcement: &Announcement,
) -> Result<(), Refusal> {
    let registries = &announcement.registries;
    if registries.len() > MAX_REGISTRIES
        || !registries
            .iter()
            .all(|registry| image::is_grantable(registry))
    {
        return Err(Reason::Malformed.refuse(
            "the kubelet's settings have too many registries, or a misspelt one",
            "Write them with `cloudtaser-cli target setup-nodes`.",
        ));
    }
    let hash = &announcement.settings_hash;
    if !hash.is_empty() && !is_digest(&format!("sha256:{hash}")) {
        return Err(Reason::Malformed.refuse(
            "the hash of the kubelet's settings is no SHA-256",
            "Run the script of `cloudtaser-cli target setup-nodes` again.",
        ));
    }
    set_conditions(api, service, node_service::conditions(key, announcement)).await
}

/// The claims name the node, and no container.
pub async fn check_is_on_node(
    checker: &PodChecker,
    service: &Pod,
    pod_token: Option<&Secret>,
) -> Result<CheckedPod, Refusal> {
    let mut checked = checker.check_for_node(pod_token).await?;
    let Some(node) = node_of(service).filter(|node| node_of(&checked.pod) == Some(node)) else {
        return Err(Reason::OtherNode.refuse(
            format!(
                "the pod {}/{} is not on the node that asks for it",
                checked.claims.namespace, checked.claims.pod
            ),
            "Treat that node as intruded upon.",
        ));
    };
    checked.claims.node = node.into();
    Ok(checked)
}

pub async fn check_pull(
    checker: &PodChecker,
    service: &Pod,
    request: &PullRequest,
) -> Result<PullingPod, Refusal> {
    let CheckedPod { pod, claims } =
        check_is_on_node(checker, service, request.pod_token.as_ref()).await?;
    let wanted =
        ImageName::parse(&request.image).map_err(|error| Reason::Malformed.refuse(error, ""))?;
    let mut images = pod.spec.as_ref().map(pulls::images_in).unwrap_or_default();
    images.retain(|(_, image)| {
        ImageName::parse(image).is_ok_and(|image| image.has_repository_of(&wanted))
    });
    let Some((container, image)) = images.first() else {
        let message = format!(
            "no container of the pod {}/{} has the image {}",
            claims.namespace, claims.pod, request.image
        );
        return Err(Reason::UnknownContainer.refuse(message, ""));
    };
    let claims = Voucher {
        container: container.to_string(),
        image: image.to_string(),
        ..claims
    };
    let containers = images.iter().map(|(name, _)| name.to_string()).collect();
    Ok(PullingPod {
        pod,
        containers,
        claims,
    })
}

/// No Port is asked then, so none can hold up a public image.
pub fn is_for_another_registry(pull: &Pull) -> bool {
    let named = DockerConfig::of_one_registry(&pull.registry, Secret::default(), Secret::default());
    !pull.registry.is_empty()
        && ImageName::parse(&pull.image).is_ok_and(|image| !named.is_for(&image))
}

/// It comes from the stand-in and goes into the voucher, so a node cannot choose what the Port reads.
pub async fn source_of(
    api: &Client,
    pulling: &PullingPod,
    request: &PullRequest,
) -> Result<Pull, Refusal> {
    let name = &request.stand_in;
    let unusable = |why: &str, next_step: &str| {
        Reason::StandInUnusable.refuse(
            format!("the stand-in {} {why}", clipped(name, 253)),
            next_step,
        )
    };
    if name.is_empty()
        || !is_url_safe_name(name)
        || !pulls::served_to(&pulling.pod.metadata).contains(name.as_str())
    {
        return Err(unusable("is none of the pod's pull secrets", ""));
    }
    let stand_ins = Api::<CloudTaserSecret>::namespaced(api.clone(), &pulling.claims.namespace);
    let found = call(stand_ins.get_opt(name))
        .await
        .map_err(|error| api_server_unavailable(&error.message))?;
    let Some(stand_in) = found else {
        return Err(unusable(
            "has been deleted",
            "Make it again, or restart the workload.",
        ));
    };
    let stand_in = stand_in
        .check()
        .map_err(|mistake| unusable(&format!("has a mistake: {mistake}"), ""))?;
    match stand_in.pull() {
        Some(pull) => Ok(Pull {
            image: request.image.clone(),
            ..pull.clone()
        }),
        None => Err(unusable(
            "is not for pulls any more",
            &format!("Set its spec.type to {SECRET_TYPE}."),
        )),
    }
}
