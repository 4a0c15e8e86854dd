//! Notes of the roles that Ports use without being asked. They only tell a Port where to log in: the store's role
//! decides. The first ones are in the cluster's own record, which is one read fewer, and the rest are in pages.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::{Label, RoleName, SecretPath, Workload, covers, wildmatch};
use serde::{Deserialize, Serialize};

use crate::page::{Page, PageNumber};
use crate::{ClusterRecord, RecordName, Registry, RegistryError};

/// Of the 1,000 that the store takes in a request.
const MAX_STRINGS_IN_THE_RECORD: usize = 900;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SharedGrant {
    pub workloads: Vec<String>,
    pub paths: Vec<String>,
}

impl SharedGrant {
    /// With its role and the names of its two fields.
    fn strings(&self) -> usize {
        3 + self.workloads.len() + self.paths.len()
    }
}

impl ClusterRecord {
    /// Each shared role that is for this workload and covers some of the paths, with those.
    pub fn shared_roles(
        &self,
        workload: &Workload,
        paths: &[SecretPath],
    ) -> Vec<(RoleName, Vec<SecretPath>)> {
        let workload = workload.to_string();
        let mut found = Vec::new();
        for (role, grant) in &self.shared_grants {
            if !grant
                .workloads
                .iter()
                .any(|pattern| wildmatch(pattern, &workload))
            {
                continue;
            }
            let is_covered = |path: &&SecretPath| {
                grant
                    .paths
                    .iter()
                    .any(|pattern| covers(pattern, path.as_str()))
            };
            let covered = Vec::from_iter(paths.iter().filter(is_covered).cloned());
            if !covered.is_empty()
                && let Ok(role) = role.parse()
            {
                found.push((role, covered));
            }
        }
        found
    }
}

impl Registry<'_> {
    /// `None` removes the note. Callers hold the lock.
    pub async fn note_shared_grant(
        &self,
        cluster: &Label,
        role: &RoleName,
        grant: Option<&SharedGrant>,
    ) -> Result<(), RegistryError> {
        let key = role.as_str();
        let page_name = RecordName::SharedGrants(cluster.clone(), PageNumber::of(key));
        let page: Page = self.read(&page_name.to_string()).await?;
        let was_in_page = page.get::<SharedGrant>(key).is_some();
        let stays_in_record = |record: &mut ClusterRecord| {
            record.shared_grants.remove(key);
            let Some(grant) = grant else { return false };
            let strings: usize = record
                .shared_grants
                .values()
                .chain([grant])
                .map(SharedGrant::strings)
                .sum();
            let fits = !was_in_page && strings <= MAX_STRINGS_IN_THE_RECORD;
            if fits {
                record.shared_grants.insert(key.to_owned(), grant.clone());
            }
            fits
        };
        // The page comes first, so that a note which moves there is never missing.
        let goes_to_page = grant.is_some() && !stays_in_record(&mut self.cluster(cluster).await?);
        if was_in_page || goes_to_page {
            let change = |page: &mut Page| match grant {
                Some(grant) => page.set(key, grant),
                None => _ = page.remove(key),
            };
            self.update(&page_name.to_string(), change).await?;
            self.announce(&page_name).await?;
        }
        self.update_cluster(cluster, stays_in_record)
            .await
            .map(drop)
    }

    /// Makes room in a record that the store refuses as too large.
    pub(crate) async fn move_shared_grants_to_pages(
        &self,
        cluster: &Label,
    ) -> Result<(), RegistryError> {
        let mut by_page = BTreeMap::<_, Vec<_>>::new();
        let mut moved = BTreeSet::new();
        for (role, grant) in self.cluster(cluster).await?.shared_grants {
            moved.insert(role.clone());
            by_page
                .entry(PageNumber::of(&role))
                .or_default()
                .push((role, grant));
        }
        for (number, grants) in by_page {
            let name = RecordName::SharedGrants(cluster.clone(), number);
            let add = |page: &mut Page| {
                grants
                    .iter()
                    .for_each(|(role, grant)| page.set(role, grant))
            };
            self.update(&name.to_string(), add).await?;
            self.announce(&name).await?;
        }
        let remove = |record: &mut ClusterRecord| {
            record.shared_grants.retain(|role, _| !moved.contains(role))
        };
        self.update(&RecordName::Cluster(cluster.clone()).to_string(), remove)
            .await
    }
}
