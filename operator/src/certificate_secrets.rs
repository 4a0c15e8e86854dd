//! Keeps certificates in a Secret that every replica renews. Each write names the version that it read.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use cloudtaser_kube_api::{CallError, call};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;
use rcgen::ExtendedKeyUsagePurpose;

use crate::certificates::Certificates;

pub struct Entry<'a> {
    /// In the Secret.
    pub key: &'a str,
    /// In each certificate.
    pub name: &'a str,
    pub usage: ExtendedKeyUsagePurpose,
    /// As last stored. If the Secret is deleted, it is made again from these, so that trust has no gap.
    pub known: &'a mut Certificates,
}

pub async fn renew(
    secrets: &Api<Secret>,
    name: &str,
    lifetime: Duration,
    entries: &mut [Entry<'_>],
) -> Result<()> {
    let stored = call(secrets.get_opt(name)).await?.unwrap_or_default();
    let (mut renewed, mut data) = (Vec::new(), BTreeMap::new());
    for Entry {
        key,
        name,
        usage,
        known,
    } in &*entries
    {
        let found = stored
            .data
            .as_ref()
            .and_then(|data| Certificates::parse(&data.get(*key)?.0));
        let mut certificates = found.unwrap_or_else(|| (**known).clone());
        certificates.renew(name, usage.clone(), lifetime, Timestamp::now())?;
        data.insert(
            (*key).into(),
            ByteString(serde_json::to_vec(&certificates)?),
        );
        renewed.push(certificates);
    }
    save(secrets, name, stored, data).await?;
    entries
        .iter_mut()
        .zip(renewed)
        .for_each(|(entry, certificates)| *entry.known = certificates);
    Ok(())
}

/// Writes `data` into the Secret that was read as `stored`, unless it is there. If another has written since, it fails.
pub async fn save(
    secrets: &Api<Secret>,
    name: &str,
    mut stored: Secret,
    data: BTreeMap<String, ByteString>,
) -> Result<()> {
    if stored.data.replace(data.clone()) != Some(data) {
        stored.metadata.name = Some(name.into());
        match stored.metadata.resource_version {
            Some(_) => call(secrets.replace(name, &PostParams::default(), &stored)).await?,
            None => call(secrets.create(&PostParams::default(), &stored)).await?,
        };
    }
    Ok(())
}

/// Another replica was doing the same work.
pub fn is_conflict(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<CallError>()
        .is_some_and(|error| error.status == Some(409))
}
