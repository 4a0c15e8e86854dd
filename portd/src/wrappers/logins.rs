//! The logins of one delivery. The workload's own role comes first, so a shared grant changes nothing that worked.

use std::collections::BTreeSet;

use cloudtaser_delivery::Login;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{Reason, Refusal, RoleName, SecretPath};
use cloudtaser_registry::Snapshot;
use cloudtaser_store::{LoginError, Store};
use tokio::time::Instant;

use super::caller::Identity;
use super::remedy::remedy;
use crate::port::Port;
use crate::store_fault;

/// A role, and the paths to try under it.
struct Candidate {
    identity: Identity,
    /// Absent for the workload's own.
    shared_role: Option<RoleName>,
    paths: Vec<SecretPath>,
}

impl Port {
    /// Returns why the pod's own role did not admit it, if shared ones cover all its paths. `logins` outlives a
    /// delivery's deadline, so that each token is revoked even if the request ran out of time.
    pub(super) async fn log_in(
        &self,
        store: &Store,
        identity: &Identity,
        mut paths: Vec<SecretPath>,
        logins: &mut Vec<Login>,
    ) -> Result<Option<LoginError>, Refusal> {
        let candidates = candidates(&self.registry.current().snapshot, identity, &paths);
        self.confirm_withdrawals(&candidates).await?;
        let registry = self.registry.current().snapshot;
        let mut refused_login = None;
        let mut withheld = Vec::new();
        for Candidate {
            identity,
            shared_role,
            paths,
        } in candidates
        {
            let mut allowed = Vec::new();
            for path in paths {
                match identity.withheld_by(&registry, path.as_str()) {
                    Some(withdrawal) => withheld.push((path, withdrawal)),
                    None => allowed.push(path),
                }
            }
            match identity.login(store, &self.key).await {
                Ok(token) => logins.push(Login::new(token, shared_role, allowed)),
                // Another role may do.
                Err(error) if error.is_no_grant() && shared_role.is_some() => {}
                Err(error) if error.is_no_grant() => refused_login = Some(error),
                Err(LoginError::Store(error)) => return Err(store_fault::of_request(error)),
                Err(error) => {
                    self.registry.doubt_login();
                    return Err(store_fault::of_login(error));
                }
            }
        }
        paths.retain(|path| !logins.iter().any(|login| login.paths.contains(path)));
        if let Some((path, withdrawal)) = withheld.iter().find(|(path, _)| paths.contains(path)) {
            return Err(Reason::NoGrant.refuse(
                format!(
                    "{} has no grant for {path}, by {withdrawal}",
                    identity.workload
                ),
                "If that is not meant, on the EU host see: cloudtaser-cli source status",
            ));
        }
        if paths.is_empty() {
            Ok(refused_login)
        } else {
            Err(no_grant(identity, refused_login.as_ref(), &paths))
        }
    }

    /// It may have been granted again a moment ago, and a refusal is final.
    async fn confirm_withdrawals(&self, candidates: &[Candidate]) -> Result<(), Refusal> {
        let now = Instant::now();
        let registry = self.registry.current().snapshot;
        for Candidate {
            identity, paths, ..
        } in candidates
        {
            let withdrawals = paths
                .iter()
                .filter_map(|path| identity.withheld_by(&registry, path.as_str()));
            for record in BTreeSet::from_iter(withdrawals.map(|withdrawal| withdrawal.record())) {
                self.registry
                    .confirm(&record, now, &identity.cluster)
                    .await?;
            }
        }
        Ok(())
    }
}

fn candidates(registry: &Snapshot, identity: &Identity, paths: &[SecretPath]) -> Vec<Candidate> {
    let mut all = vec![Candidate {
        identity: identity.clone(),
        shared_role: None,
        paths: paths.to_vec(),
    }];
    if let Some(record) = registry.clusters.get(&identity.cluster) {
        for (role, paths) in record.shared_roles(&identity.workload, paths) {
            all.push(Candidate {
                identity: identity.under(role.clone()),
                shared_role: Some(role),
                paths,
            });
        }
    }
    all
}

/// The message is the same whether the role is absent or another's.
fn no_grant(
    identity: &Identity,
    refused_login: Option<&LoginError>,
    paths: &[SecretPath],
) -> Refusal {
    let Identity {
        cluster,
        workload,
        role,
        image,
        enforced,
    } = identity;
    Reason::NoGrant.refuse(
        format!(
            "{workload} in {cluster} has no grant under the role {role} that allows {} container of {}",
            if *enforced { "an enforced" } else { "an unenforced" },
            clipped(image, 512)
        ),
        remedy(identity, refused_login, paths),
    )
}
