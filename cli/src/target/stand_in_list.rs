//! Lists stand-ins.

use anyhow::{Context, Result};
use cloudtaser_kube_api::list_in_pages;
use cloudtaser_kube_api::stand_in::CloudTaserSecret;
use kube::Api;
use kube::api::ListParams;

/// A cluster with the chart of an earlier release does not know the kind, and has none.
pub async fn list_stand_ins<T>(
    api: &Api<CloudTaserSecret>,
    keep: impl Fn(CloudTaserSecret) -> T,
) -> Result<Vec<T>> {
    match list_in_pages(api, ListParams::default(), |stand_in| Some(keep(stand_in))).await {
        Err(error) if error.status == Some(404) => Ok(Vec::new()),
        listed => listed.context("cannot list the CloudTaserSecrets"),
    }
}
