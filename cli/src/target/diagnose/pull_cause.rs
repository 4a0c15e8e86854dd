//! Explains why the kubelet cannot pull one of a pod's images.

use cloudtaser_docker_config::SECRET_TYPE;
use cloudtaser_kube_api::pod::node_of;
use cloudtaser_kube_api::pulls;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use super::hops::DeliveryPath;
use super::{providers, stand_ins};
use crate::checks::Check;
use crate::target::cluster::{Cluster, Installation};

/// Returns nothing unless the pod waits for an image. `installation` is absent where the user may not read it.
pub async fn find(
    cluster: &Cluster,
    installation: Option<&Installation>,
    pod: &Pod,
) -> Option<Check> {
    let container = pulls::first_without_image(pod)?;
    let namespace = pod.namespace().unwrap_or_default();
    let part = format!(
        "pod {namespace}/{}, container {}",
        pod.name_any(),
        container.name
    );
    let images = pulls::images_in(pod.spec.as_ref()?);
    let (_, image) = images.iter().find(|(name, _)| *name == container.name)?;
    let kubelets_words = container
        .state
        .clone()?
        .waiting?
        .message
        .unwrap_or_default();
    let served = Vec::from_iter(pulls::served_to(&pod.metadata)).join(", ");
    if served.is_empty() {
        let fix = advice_without_a_stand_in(cluster, &namespace, pod).await;
        return Some(Check::failed(
            part,
            format!("the kubelet cannot pull {image}: {kubelets_words}"),
            fix,
        ));
    }

    // A fault on the way says more than what the kubelet last got, which may be from before it.
    if let Some(installation) = installation {
        if let Ok(node) = providers::check_one(cluster, installation, node_of(pod)?, image).await
            && node.has_failed()
            && pulls::condition_of(pod, &container.name).is_none()
        {
            let finding = format!("{}. It says: {kubelets_words}", node.finding);
            return Some(Check { finding, ..node });
        }
        if let Ok(path) = DeliveryPath::check(cluster, installation).await
            && let Some(fault) = [path.operator]
                .into_iter()
                .chain(path.link)
                .find(Check::has_failed)
        {
            return Some(fault);
        }
    }
    let see_validate = format!("See: {}", cluster.command("validate"));
    let Some(condition) = pulls::condition_of(pod, &container.name) else {
        let finding =
            format!("its node has not asked for the credentials for {image}: {kubelets_words}");
        let fix = "Check that its kubelet has both flags that the set-up script printed.";
        return Some(Check::failed(part, finding, fix));
    };
    let refusal = condition.message.as_deref().unwrap_or_default();
    Some(match condition.reason.as_deref() {
        Some(pulls::SERVED) => Check::failed(
            part,
            format!(
                "the kubelet got credentials from {served}, and still cannot pull {image}: {kubelets_words}"
            ),
            format!("Check the image's name, and the password in the store. {refusal}").trim_end(),
        ),
        Some(pulls::UNMATCHED) => Check::failed(
            part,
            format!("the secret behind {served} has no entry for {image}"),
            "Correct its registry in the store, or the image's name.",
        ),
        _ => Check::failed_with_message(
            part,
            &format!("it gets no credentials for {image}: {refusal}"),
            &see_validate,
        ),
    })
}

async fn advice_without_a_stand_in(cluster: &Cluster, namespace: &str, pod: &Pod) -> String {
    for name in pod.spec.iter().flat_map(pulls::secrets_named_in) {
        match stand_ins::find(cluster, namespace, name).await {
            Some(stand_in) if stand_in.spec.is_for_pulls() => {
                return format!("It is older than the stand-in {name}. Make the pod again.");
            }
            Some(_) => {
                return format!(
                    "The stand-in {name} serves no pull without spec.type: {SECRET_TYPE}. Set that."
                );
            }
            None => {}
        }
    }
    "Check the image's name. If it is private, name a stand-in or a Secret in imagePullSecrets, of the pod or its service account.".into()
}
