//! MinIO beside the lab's node, for pods that have the S3 proxy.

use std::thread;

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::Lab;
use super::network::NODE_ADDRESS;
use crate::s3::{Backend, Minio};
use crate::shell::Shell;

/// Starts it with a bucket `demo`, and grants the namespace's default account what the proxy needs. Also returns the
/// annotations for that.
pub fn start_minio(lab: &Lab, namespace: &str) -> Result<(Backend, Value)> {
    let start = || {
        lab.join_network()?;
        let address = format!("{NODE_ADDRESS}:{}", crate::free_address().port()).parse()?;
        Minio::start_at(
            &Shell::new("s3", &lab.folder.join(format!("minio-{namespace}")))?,
            address,
            &["demo"],
        )
    };
    let backend = thread::scope(|scope| scope.spawn(start).join())
        .map_err(|_| anyhow!("MinIO's start panicked"))??;
    let (credentials, key) = (
        format!("secret/data/{namespace}/s3"),
        format!("transit-{namespace}/keys/objects"),
    );
    let grant = format!(
        "bao write {credentials} - && bao secrets enable -path transit-{namespace} transit && \
         cloudtaser-cli source grant lab {namespace}/default {credentials} {key}"
    );
    lab.workstation()?.feed(
        &grant,
        &json!({ "data": backend.credentials() }).to_string(),
    )?;
    let annotations = json!({ "s3.cloudtaser.io/backend": backend.url, "s3.cloudtaser.io/credentials": credentials, "s3.cloudtaser.io/key": key });
    Ok((backend, annotations))
}
