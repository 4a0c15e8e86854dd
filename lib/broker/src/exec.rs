//! Decides whether a command that someone has started in a container gets that container's secrets.

use cloudtaser_kube_api::exec_windows::open_window;
use cloudtaser_kube_api::pod::workload_name;
use cloudtaser_protocol::{Reason, Refusal};
use k8s_openapi::api::core::v1::Pod;
use kube::Client;

use crate::token_review::api_server_unavailable;

/// The label that opens a whole namespace is not enough, since it has no end.
pub async fn check_allowed(api: &Client, namespace: &str, pod: &Pod) -> Result<(), Refusal> {
    let window = open_window(api, namespace, &pod.metadata)
        .await
        .map_err(|error| api_server_unavailable(&error.message))?;
    if window.is_some_and(|window| window.secrets) {
        return Ok(());
    }
    let workload = workload_name(&pod.metadata);
    Err(Reason::ExecNotAllowed.refuse(
        format!("an exec in {workload} gets no secrets at present"),
        format!("To allow that for a time: cloudtaser-cli target allow-exec {workload} -n {namespace} --with-secrets"),
    ))
}

pub fn refusal_in_direct_mode() -> Refusal {
    Reason::ExecNotAllowed.refuse(
        "in direct mode an exec gets no secrets, since no Port could record that",
        "Read them from the store.",
    )
}
