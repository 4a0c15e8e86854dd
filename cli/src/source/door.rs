//! Making a grant, for `source grant` and for a plan.

use anyhow::{Result, bail, ensure};
use cloudtaser_protocol::{AuthPath, Label, PathPattern, SHARED_ROLE_PREFIX};
use cloudtaser_registry::{ClusterRecord, SharedGrant};
use cloudtaser_store::{Grant, GrantOutcome, StoreError};

use super::access::Session;

/// Where a cluster's workloads log in.
pub enum Door {
    Port(Box<ClusterRecord>),
    Direct(AuthPath),
}

impl Door {
    pub async fn direct(
        session: &Session,
        cluster: &Label,
        given: Option<AuthPath>,
    ) -> Result<Self> {
        let mounts = session.store.kubernetes_mounts(&session.token).await?;
        let (own, plain) = (
            format!("kubernetes/{cluster}").parse()?,
            "kubernetes".parse()?,
        );
        // Where the store knows several clusters, a misspelt name must not reach another's mount.
        let wanted = given.unwrap_or_else(|| {
            if mounts.iter().eq([&plain]) {
                plain
            } else {
                own
            }
        });
        ensure!(
            mounts.contains(&wanted),
            "the store has no auth/{wanted}.\n  Pass --auth-path, or run: cloudtaser-cli target connect"
        );
        Ok(Self::Direct(wanted))
    }

    pub async fn grant(&self, session: &Session, grant: &Grant<'_>) -> Result<GrantOutcome> {
        let Session { store, token, .. } = session;
        if let Self::Direct(mount) = self {
            return Ok(store.grant_directly(token, mount, grant).await?);
        }
        let grant_and_note = async {
            // Read under the lock, since a removal may have come first.
            check_no_return(&session.registry().cluster(grant.cluster).await?, grant)?;
            let (granted, role) = (store.grant(token, grant).await?, grant.role.to_string());
            if role.starts_with(SHARED_ROLE_PREFIX) {
                let note = SharedGrant {
                    workloads: granted.workloads.clone(),
                    paths: granted.paths.clone(),
                };
                let noted = |record: &mut ClusterRecord| {
                    _ = record.shared_grants.insert(role.clone(), note.clone())
                };
                session
                    .registry()
                    .update_cluster(grant.cluster, noted)
                    .await?;
            }
            anyhow::Ok(granted)
        };
        session.registry().locked(grant_and_note).await?
    }
}

/// One who was taken out of a list would get all of its role's paths back.
fn check_no_return(record: &ClusterRecord, grant: &Grant<'_>) -> Result<()> {
    let Some(shared) = record.shared_grants.get(&grant.role.to_string()) else {
        return Ok(());
    };
    let returning = grant
        .grantees
        .patterns()
        .into_iter()
        .find(|it| !shared.workloads.contains(it));
    match returning.zip(
        shared
            .paths
            .iter()
            .find(|path| !grant.paths.iter().any(|it| it.as_str() == *path)),
    ) {
        Some((workload, path)) => {
            bail!(
                "that would give {workload} {path} again. Name that path too, or grant to another list"
            )
        }
        None => Ok(()),
    }
}

/// A grant that no read could ever use is a mistake to report now.
pub async fn check_mount(session: &Session, path: &PathPattern) -> Result<()> {
    match session.store.mount_of(&session.token, path.as_str()).await {
        Ok(mount) => match mount.check(path.as_str()) {
            Err(error) => bail!("{path} was not granted: {error}"),
            Ok(()) => Ok(()),
        },
        // The mount may come later, and a token that only manages policies cannot see it.
        Err(StoreError::Denied) => {
            cloudtaser_host::note!(
                "This token sees no mount that holds {path}. Check it with: bao secrets list"
            );
            Ok(())
        }
        Err(error) => Err(error.into()),
    }
}
