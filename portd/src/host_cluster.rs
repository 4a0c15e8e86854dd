//! Keeps a Port in a pod from serving the cluster that it runs in. That cluster's administrators and its provider can
//! read the Port's key, so the secrets would be no further from them than a Secret is.
//!
//! The Port knows that cluster by the key that signs the Port's own token. It needs no access to the API server.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use cloudtaser_host::files;
use cloudtaser_port_config::PortConfig;
use cloudtaser_protocol::introduction::ClusterIdentity;
use cloudtaser_protocol::text::trim;
use cloudtaser_protocol::{Label, Reason, Refusal};
use parking_lot::Mutex;
use tokio::task::block_in_place;
use tokio::time::sleep;

use crate::signing_keys::key_set;

/// The kubelet replaces the token every few minutes, and after a change of keys it has another signer.
const READ_INTERVAL: Duration = Duration::from_secs(60);

pub struct HostCluster {
    token_file: Option<PathBuf>,
    /// The id of each key that has signed the token since the Port started.
    key_ids: Mutex<BTreeSet<String>>,
}

impl HostCluster {
    pub fn new(config: &PortConfig) -> Result<Self> {
        let token_file = config
            .host_cluster_token_file
            .as_ref()
            .map(|file| config.resolve(file));
        let key_ids = token_file
            .iter()
            .map(|file| signer_of(file))
            .collect::<Result<_>>()?;
        Ok(Self {
            token_file,
            key_ids: Mutex::new(key_ids),
        })
    }

    pub fn check_is_another(&self, name: &Label, cluster: &ClusterIdentity) -> Result<(), Refusal> {
        let key_ids = self.key_ids.lock();
        if key_ids
            .iter()
            .any(|id| key_set::has_key(&cluster.signing_keys, id))
        {
            return Err(Reason::PortInCluster.refuse(
                format!("this Port runs in {name}, or in a cluster with the same token-signing key, and so does not serve it"),
                "Run the Port in a cluster of the EU side. For a trial only, set its chart's serveOwnCluster=true.",
            ));
        }
        Ok(())
    }

    pub async fn keep_reading(&self) {
        let Some(token_file) = &self.token_file else {
            return std::future::pending().await;
        };
        loop {
            sleep(READ_INTERVAL).await;
            match block_in_place(|| signer_of(token_file)) {
                Ok(id) => _ = self.key_ids.lock().insert(id),
                Err(error) => tracing::debug!("the host cluster's known keys stay: {error:#}"),
            }
        }
    }
}

fn signer_of(token_file: &Path) -> Result<String> {
    let token = files::read_text(token_file).context("host_cluster_token_file")?;
    // The library's errors can quote the token.
    let header = jsonwebtoken::decode_header(trim(&token)).ok();
    header.and_then(|header| header.kid).with_context(|| {
        format!(
            "{} holds no token of a service account",
            token_file.display()
        )
    })
}
