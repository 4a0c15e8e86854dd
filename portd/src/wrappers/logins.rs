//! The logins of one delivery. The workload's own role comes first, so a shared grant changes nothing that worked.

use cloudtaser_delivery::{Login, grant_command};
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::{Reason, Refusal, SecretPath};
use cloudtaser_store::{LoginError, Store};

use super::caller::Identity;
use crate::port::Port;
use crate::store_fault;

impl Port {
    /// `logins` outlives a delivery's deadline, so that each token is revoked even if the request ran out of time.
    pub(super) async fn log_in(
        &self,
        store: &Store,
        identity: &Identity,
        mut paths: Vec<SecretPath>,
        logins: &mut Vec<Login>,
    ) -> Result<(), Refusal> {
        let record = self
            .registry
            .current()
            .snapshot
            .clusters
            .get(&identity.cluster)
            .map(|it| it.shared_roles(&identity.workload, &paths));
        let shared = record
            .into_iter()
            .flatten()
            .filter(|(_, covered)| !covered.is_empty())
            .map(|(role, covered)| (Some(role), covered));
        for (shared_role, paths) in
            Vec::from_iter([(None, paths.clone())].into_iter().chain(shared))
        {
            match identity
                .under(shared_role.as_ref().unwrap_or(&identity.role).clone())
                .login(store, &self.key)
                .await
            {
                Ok(token) => logins.push(Login {
                    token,
                    shared_role,
                    paths,
                }),
                // Another role may do. One message for both, so that a pod cannot discover other workloads' roles.
                Err(LoginError::NoRole | LoginError::NotBound) => {}
                Err(error) => return Err(store_fault::of_login(error)),
            }
        }
        paths.retain(|path| !logins.iter().any(|login| login.paths.contains(path)));
        if paths.is_empty() {
            Ok(())
        } else {
            Err(no_grant(identity, &paths))
        }
    }
}

fn no_grant(
    Identity {
        cluster,
        workload,
        role,
        image,
        enforced,
    }: &Identity,
    paths: &[SecretPath],
) -> Refusal {
    Reason::NoGrant.refuse(
        format!(
            "{workload} in {cluster} has no grant under the role {role} that allows {} container of {}",
            if *enforced { "an enforced" } else { "an unenforced" },
            clipped(image, 512)
        ),
        grant_command(cluster.as_str(), workload, role, paths),
    )
}
