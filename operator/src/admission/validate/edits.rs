//! Checks an edit of a pod: an injected pod stays as it was admitted, and no other pod may seem to become injected.

use anyhow::{Result, ensure};
use cloudtaser_kube_api::annotations::{
    self, Annotations, CHECK, CLUSTER_KEY, INJECT, INJECTED_LABEL, REISSUE,
};
use cloudtaser_kube_api::pod::containers;
use cloudtaser_protocol::{PublicKey, s3};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::admission::pod::backups;
use crate::admission::pod::layout::{is_injected, is_our_step, is_wrapped};

const NEXT_STEP: &str = "Change the workload's template, or delete the pod and make it again";

pub fn check(old: &Pod, new: &Pod, cluster_key: PublicKey) -> Result<()> {
    if !is_injected(old) {
        return check_does_not_opt_in(old, new);
    }
    check_annotations(old, new, cluster_key)?;
    backups::check_edit(old.annotations(), new.annotations())?;
    ensure!(
        old.labels().get(INJECTED_LABEL) == new.labels().get(INJECTED_LABEL),
        "the label {INJECTED_LABEL} of an injected pod cannot be changed"
    );
    check_images(old, new)
}

fn check_does_not_opt_in(old: &Pod, new: &Pod) -> Result<()> {
    if !annotation_differs(old, new, INJECT) {
        return Ok(());
    }
    let opts_in = Annotations::parse(new.annotations())?.inject == Some(true);
    ensure!(
        !opts_in,
        "a pod is only injected when it is made. {NEXT_STEP}"
    );
    Ok(())
}

fn check_annotations(old: &Pod, new: &Pod, cluster_key: PublicKey) -> Result<()> {
    for key in old.annotations().keys().chain(new.annotations().keys()) {
        let is_for_the_wrapper = key == CHECK || key == REISSUE;
        if !annotations::is_ours(key) || is_for_the_wrapper || !annotation_differs(old, new, key) {
            continue;
        }
        // After the cluster has a new key, this edit is how a running pod learns it.
        let sets_current_key =
            key == CLUSTER_KEY && new.annotations().get(key) == Some(&cluster_key.to_string());
        ensure!(
            sets_current_key,
            "the annotation {key} of an injected pod cannot be changed. {NEXT_STEP}"
        );
    }
    Ok(())
}

fn check_images(old: &Pod, new: &Pod) -> Result<()> {
    let old_containers = old.spec.iter().flat_map(containers);
    let new_containers = new.spec.iter().flat_map(containers);
    for (before, after) in old_containers.zip(new_containers) {
        if is_our_step(&before.name) || is_wrapped(before) || before.name == s3::CONTAINER {
            ensure!(
                before.image == after.image,
                "the image of the injected container {} cannot be changed. {NEXT_STEP}",
                before.name
            );
        }
    }
    Ok(())
}

fn annotation_differs(old: &Pod, new: &Pod, key: &str) -> bool {
    old.annotations().get(key) != new.annotations().get(key)
}
