//! The logins of one fetch. The workload's own role comes first, so a shared grant changes nothing that worked.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloudtaser_delivery::Login;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{Reason, Refusal, RoleName, SecretKey, SecretPath};
use cloudtaser_registry::{Snapshot, Withdrawn};
use cloudtaser_store::{LoginError, Store, Token};
use tokio::time::Instant;

use super::remedy::remedy;
use super::shared_logins::{SharedLogins, StoreId};
use crate::callers::Identity;
use crate::registry::RegistryCopy;
use crate::store_fault;

/// How a fetch gets its tokens.
pub struct TokenSource<'a> {
    pub key: &'a SecretKey,
    pub store: &'a Store,
    /// This is absent for a fetch that may get a lease, which needs a token of its own.
    pub shared: Option<(&'a SharedLogins, StoreId)>,
}

/// A role, and the paths to try under it.
struct Candidate {
    identity: Identity,
    /// This is absent for the workload's own role.
    shared_role: Option<RoleName>,
    paths: Vec<SecretPath>,
}

/// Logs in under each role that may cover some of the paths, and fails unless every path has a login. If shared roles
/// cover them all and the pod's own role did not admit it, this returns why not.
///
/// `spellings` has a list for each path, which starts with the path itself. A login for any of those will do.
///
/// Each login goes into `logins` at once, so that its token is revoked even if the fetch runs out of time.
pub async fn log_in_for_paths(
    registry: &RegistryCopy,
    source: TokenSource<'_>,
    identity: &Identity,
    spellings: &[Vec<SecretPath>],
    logins: &mut Vec<Login>,
) -> Result<Option<LoginError>, Refusal> {
    let candidates = candidates(&registry.snapshot(), identity, &spellings.concat());
    refresh_withdrawals(registry, &candidates).await?;
    let snapshot = registry.snapshot();

    let mut own_role_error = None;
    let mut withheld = Vec::new();
    for candidate in candidates {
        let mut allowed = Vec::new();
        for path in candidate.paths {
            match candidate.identity.withdrawal_of(&snapshot, path.as_str()) {
                Some(withdrawn) => withheld.push((path, withdrawn)),
                None => allowed.push(path),
            }
        }
        match source.log_in(&candidate.identity).await {
            Ok(token) => logins.push(Login::new(token, candidate.shared_role, allowed)),
            // Another role may do.
            Err(error) if error.is_no_grant() => {
                let role = &candidate.identity.role;
                tracing::debug!(workload = %identity.workload, %role, %error, "a role does not admit a workload");
                if candidate.shared_role.is_none() {
                    own_role_error = Some(error);
                }
            }
            Err(LoginError::Store(error)) => return Err(store_fault::of_request(error)),
            Err(error) => {
                registry.log_in_again_soon();
                return Err(store_fault::of_login(error));
            }
        }
    }

    let is_covered = |path: &SecretPath| logins.iter().any(|login| login.paths.contains(path));
    let mut uncovered = Vec::new();
    for of_one_path in spellings {
        if of_one_path.iter().any(is_covered) {
            continue;
        }
        if let Some((path, withdrawn)) =
            withheld.iter().find(|(path, _)| of_one_path.contains(path))
        {
            return Err(grant_withdrawn(identity, path, withdrawn));
        }
        uncovered.extend(of_one_path.first().cloned());
    }
    if !uncovered.is_empty() {
        return Err(no_grant(identity, own_role_error.as_ref(), &uncovered));
    }
    Ok(own_role_error)
}

impl TokenSource<'_> {
    async fn log_in(&self, identity: &Identity) -> Result<Arc<Token>, LoginError> {
        // In a box, since the fetch would otherwise have room for it twice.
        let login = Box::pin(identity.log_in(self.store, self.key));
        match self.shared {
            Some((logins, store)) => logins.log_in(store, identity, login).await,
            None => login.await.map(Arc::new),
        }
    }
}

fn candidates(snapshot: &Snapshot, identity: &Identity, paths: &[SecretPath]) -> Vec<Candidate> {
    let mut candidates = vec![Candidate {
        identity: identity.clone(),
        shared_role: None,
        paths: paths.to_vec(),
    }];
    if let Some(record) = snapshot.clusters.get(&identity.cluster) {
        for (role, paths) in record.shared_roles(&identity.workload, paths) {
            candidates.push(Candidate {
                identity: identity.with_role(role.clone()),
                shared_role: Some(role),
                paths,
            });
        }
    }
    candidates
}

/// Reads the withdrawals that would apply again. A path may have been granted anew a moment ago, and a refusal is
/// final.
async fn refresh_withdrawals(
    registry: &RegistryCopy,
    candidates: &[Candidate],
) -> Result<(), Refusal> {
    let now = Instant::now();
    let snapshot = registry.snapshot();
    for candidate in candidates {
        let identity = &candidate.identity;
        let records: BTreeSet<_> = candidate
            .paths
            .iter()
            .filter_map(|path| identity.withdrawal_of(&snapshot, path.as_str()))
            .map(Withdrawn::record)
            .collect();
        for record in records {
            let cluster = &identity.cluster;
            registry.refresh_record(&record, now, cluster).await?;
        }
    }
    Ok(())
}

fn grant_withdrawn(identity: &Identity, path: &SecretPath, withdrawn: &Withdrawn) -> Refusal {
    let workload = &identity.workload;
    Reason::NoGrant.refuse(
        format!("{workload} has no grant for {path}, by {withdrawn}"),
        "If that is not meant, on the EU host see: cloudtaser-cli source status",
    )
}

/// The message is the same whether the role is absent or another workload's.
fn no_grant(
    identity: &Identity,
    own_role_error: Option<&LoginError>,
    paths: &[SecretPath],
) -> Refusal {
    let Identity {
        cluster,
        workload,
        role,
        image,
        enforced,
    } = identity;
    let kind = if *enforced {
        "an enforced"
    } else {
        "an unenforced"
    };
    let image = clipped(image, 512);
    Reason::NoGrant.refuse(
        format!(
            "{workload} in {cluster} has no grant under the role {role} that allows {kind} container of {image}"
        ),
        remedy(identity, own_role_error, paths),
    )
}
