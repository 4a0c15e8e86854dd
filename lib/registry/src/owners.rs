//! Records which parts of a role came from which owner's grants file. A role has no field for that.

use std::collections::{BTreeMap, BTreeSet};

use cloudtaser_protocol::Label;
use cloudtaser_store::Demands;
use serde::{Deserialize, Serialize};

use crate::error::RegistryError;
use crate::page::{Page, PageNumber};
use crate::registry::Registry;
use crate::role_id::RoleId;

/// What one owner has put into one role. What several owners' files name belongs to each of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owned {
    pub workloads: BTreeSet<String>,
    pub paths: BTreeSet<String>,
    pub demands: Demands,
    pub token_period: Option<u64>,
}

/// Those of one role.
pub type Owners = BTreeMap<Label, Owned>;

impl Registry<'_> {
    pub async fn all_owners(&self) -> Result<BTreeMap<RoleId, Owners>, RegistryError> {
        let names = self.store.list_records(self.token, "owners").await?;
        self.owners_on(
            names
                .iter()
                .filter_map(|name| PageNumber::parse(name))
                .collect(),
        )
        .await
    }

    /// The result may have other roles too.
    pub async fn owners_of(
        &self,
        roles: &[RoleId],
    ) -> Result<BTreeMap<RoleId, Owners>, RegistryError> {
        self.owners_on(roles.iter().map(RoleId::page).collect())
            .await
    }

    /// An empty [`Owned`] removes its owner from that role. Owners that are not named stay as they are.
    pub async fn set_owned(
        &self,
        by_role: &BTreeMap<&RoleId, &Owners>,
    ) -> Result<(), RegistryError> {
        for number in BTreeSet::from_iter(by_role.keys().map(|role| role.page())) {
            let update_page = |page: &mut Page| {
                for (role, owners) in by_role.iter().filter(|(role, _)| role.page() == number) {
                    for (owner, owned) in *owners {
                        let key = format!("{role} {owner}");
                        if *owned == Owned::default() {
                            page.remove(&key);
                        } else {
                            page.set(&key, owned);
                        }
                    }
                }
            };
            self.update(&record_name(number), update_page).await?;
        }
        Ok(())
    }

    async fn owners_on(
        &self,
        pages: BTreeSet<PageNumber>,
    ) -> Result<BTreeMap<RoleId, Owners>, RegistryError> {
        let mut found = BTreeMap::<RoleId, Owners>::new();
        for number in pages {
            let page: Page = self.read(&record_name(number)).await?;
            for (key, owned) in page.readable_rows::<Owned>() {
                if let Some((role, owner)) = key.split_once(' ')
                    && let (Ok(role), Ok(owner)) = (role.parse(), owner.parse())
                {
                    found.entry(role).or_default().insert(owner, owned);
                }
            }
        }
        Ok(found)
    }
}

fn record_name(page: PageNumber) -> String {
    format!("owners/{page}")
}
