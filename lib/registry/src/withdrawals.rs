//! What was taken away from a role or from the roster. A Port cannot read roles, so commands write it down here. A Port
//! that later misses a row knows that the store has gone back, and what to go on refusing.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cloudtaser_protocol::{Label, PublicKey, RelayAddress, RoleName};
use cloudtaser_store::Demands;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::page::{Page, PageNumber};
use crate::{RecordName, Registry, RegistryError};

/// Half of what the store takes in one entry, since each quote is escaped once more.
const MAX_PAGE_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Withdrawn {
    Workload {
        cluster: Label,
        role: RoleName,
        workload: String,
    },
    /// `kept` has the role's other paths that overlap it.
    Path {
        cluster: Label,
        role: RoleName,
        path: String,
        kept: Vec<String>,
    },
    /// The role's access, from containers that do not meet these.
    Demands {
        cluster: Label,
        role: RoleName,
        demands: Demands,
    },
    Port {
        key: PublicKey,
        stolen: bool,
    },
    Relay {
        address: RelayAddress,
        key: PublicKey,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// Its command has not finished, so the Ports see to it.
    Begun,
    /// The store had lost it, and a Port put the row back. The Ports see to it until `source restore` settles it.
    Reopened,
    /// The store sees to it.
    Done,
    /// It was given again on purpose.
    Lifted,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Withdrawal {
    pub what: Withdrawn,
    /// Higher each time that the same is withdrawn, so that the lifting of an earlier time does not count for a later
    /// one. It follows the store's clock, in milliseconds, since a count would repeat after a restore.
    pub round: i64,
    pub stage: Stage,
    /// By the store's clock.
    pub at: Timestamp,
}

impl Withdrawal {
    /// Of two rows with one key, the higher holds. No later removal makes less of a theft.
    pub(crate) fn rank(&self) -> (bool, i64) {
        (self.is_theft(), self.round)
    }

    pub fn is_theft(&self) -> bool {
        matches!(self.what, Withdrawn::Port { stolen: true, .. })
    }

    pub fn is_left_to_the_ports(&self) -> bool {
        matches!(self.stage, Stage::Begun | Stage::Reopened)
    }
}

impl Withdrawn {
    pub fn record(&self) -> RecordName {
        RecordName::Withdrawals(self.page())
    }

    pub fn role(&self) -> Option<(&Label, &RoleName)> {
        match self {
            Self::Workload { cluster, role, .. }
            | Self::Path { cluster, role, .. }
            | Self::Demands { cluster, role, .. } => Some((cluster, role)),
            Self::Port { .. } | Self::Relay { .. } => None,
        }
    }

    /// The same for each time that this is withdrawn.
    pub fn key(&self) -> String {
        match self {
            Self::Workload {
                cluster,
                role,
                workload,
            } => format!("{cluster}.{role} workload {workload}"),
            Self::Path {
                cluster,
                role,
                path,
                ..
            } => format!("{cluster}.{role} path {path}"),
            Self::Demands { cluster, role, .. } => format!("{cluster}.{role} demands"),
            Self::Port { key, .. } => format!("port {key}"),
            Self::Relay { address, key } => format!("relay {address} {key}"),
        }
    }

    /// All of one role are on one page.
    pub(crate) fn page(&self) -> PageNumber {
        match self.role() {
            Some((cluster, role)) => page_of(cluster, role),
            None => PageNumber::of("roster"),
        }
    }
}

fn page_of(cluster: &Label, role: &RoleName) -> PageNumber {
    PageNumber::of(&format!("{cluster}.{role}"))
}

/// A full page must not stand in the way of a removal. Lifted rows go first, then the oldest that are done.
fn make_room(page: &mut Page) {
    let mut bytes = page.bytes();
    if bytes <= MAX_PAGE_BYTES {
        return;
    }
    let mut rows = Vec::from_iter(page.all::<Withdrawal>());
    rows.retain(|(_, row)| !row.is_theft());
    rows.sort_by_key(|(_, row)| {
        (
            row.is_left_to_the_ports(),
            row.stage != Stage::Lifted,
            row.round,
        )
    });
    for (key, row) in rows {
        if bytes <= MAX_PAGE_BYTES {
            break;
        }
        bytes = bytes.saturating_sub(page.remove(&key));
        page.forgotten_until = page.forgotten_until.max(Some(row.round));
    }
}

impl fmt::Display for Withdrawn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload {
                cluster,
                role,
                workload,
            } => write!(
                f,
                "the removal of {workload} from the role {cluster}.{role}"
            ),
            Self::Path {
                cluster,
                role,
                path,
                ..
            } => write!(f, "the removal of {path} from the role {cluster}.{role}"),
            Self::Demands {
                cluster,
                role,
                demands,
            } => write!(f, "the demands of the role {cluster}.{role} ({demands})"),
            Self::Port { key, stolen: true } => {
                write!(f, "the removal of the stolen Port {}", key.fingerprint())
            }
            Self::Port { key, .. } => write!(f, "the removal of the Port {}", key.fingerprint()),
            Self::Relay { address, .. } => write!(f, "the removal of the relay {address}"),
        }
    }
}

impl Registry<'_> {
    /// Before the store is changed. Returns the rows, for [`Self::set_stage`].
    pub async fn begin_withdrawing(
        &self,
        all: &[Withdrawn],
    ) -> Result<Vec<Withdrawal>, RegistryError> {
        let at = self.store.now();
        self.update_rows(all, |what, stored| {
            let round = match stored {
                Some(stored) if stored.stage == Stage::Begun && stored.what == *what => {
                    return Some(stored);
                }
                stored => stored
                    .map_or(0, |stored| stored.round.saturating_add(1))
                    .max(at.as_millisecond()),
            };
            Some(Withdrawal {
                what: what.clone(),
                round,
                stage: Stage::Begun,
                at,
            })
        })
        .await
    }

    /// A row that another command has meanwhile lifted or begun again is left alone.
    pub async fn set_stage(&self, rows: &[Withdrawal], stage: Stage) -> Result<(), RegistryError> {
        let is_overtaken = |row: &Withdrawal, stored: &Withdrawal| {
            stored.rank() > row.rank()
                || stored.rank() == row.rank() && stored.stage == Stage::Lifted
        };
        self.write_unless(rows, stage, is_overtaken).await
    }

    /// Puts back the rows that the store has lost, so that every command and every other Port knows of them.
    pub async fn reopen(&self, rows: &[Withdrawal]) -> Result<(), RegistryError> {
        self.write_unless(rows, Stage::Reopened, |row, stored| {
            stored.rank() >= row.rank()
        })
        .await
    }

    /// Writes each row at that stage. `stored_stays` gets the row and the one in its place, if there is one.
    async fn write_unless(
        &self,
        rows: &[Withdrawal],
        stage: Stage,
        stored_stays: impl Fn(&Withdrawal, &Withdrawal) -> bool,
    ) -> Result<(), RegistryError> {
        let by_key = BTreeMap::from_iter(rows.iter().map(|row| (row.what.key(), row)));
        let all = Vec::from_iter(rows.iter().map(|row| row.what.clone()));
        let change = |what: &Withdrawn, stored: Option<Withdrawal>| {
            let row = *by_key.get(&what.key())?;
            if stored.is_some_and(|stored| stored_stays(row, &stored)) {
                return None;
            }
            Some(Withdrawal {
                stage,
                ..row.clone()
            })
        };
        self.update_rows(&all, change).await.map(drop)
    }

    /// After these were given again. Most were never withdrawn, and then nothing is written.
    pub async fn lift(&self, all: &[Withdrawn]) -> Result<(), RegistryError> {
        let change = |_: &Withdrawn, stored: Option<Withdrawal>| {
            Some(Withdrawal {
                stage: Stage::Lifted,
                ..stored?
            })
        };
        self.update_rows(all, change).await.map(drop)
    }

    pub async fn withdrawal(&self, what: &Withdrawn) -> Result<Option<Withdrawal>, RegistryError> {
        Ok(self.withdrawals_on(&what.record()).await?.get(&what.key()))
    }

    pub async fn withdrawals_from(
        &self,
        cluster: &Label,
        role: &RoleName,
    ) -> Result<Vec<Withdrawal>, RegistryError> {
        let page = self
            .withdrawals_on(&RecordName::Withdrawals(page_of(cluster, role)))
            .await?;
        let rows = page.all::<Withdrawal>().into_values();
        Ok(rows
            .filter(|row| row.what.role() == Some((cluster, role)))
            .collect())
    }

    /// Those that the store may not show yet.
    pub async fn withdrawals_left_to_the_ports(&self) -> Result<Vec<Withdrawal>, RegistryError> {
        let mut found = Vec::new();
        for name in self.withdrawal_names().await? {
            let rows = self.withdrawals_on(&name).await?.all::<Withdrawal>();
            found.extend(rows.into_values().filter(Withdrawal::is_left_to_the_ports));
        }
        Ok(found)
    }

    /// A damaged page must not stand in the way of a removal. The Ports report it, and remember its rows.
    async fn withdrawals_on(&self, name: &RecordName) -> Result<Page, RegistryError> {
        match self.read(&name.to_string()).await {
            Err(RegistryError::Damaged(_)) => Ok(Page::default()),
            page => page,
        }
    }

    /// `change` gets each one's row, and returns the row that it is to have, if any. Returns those.
    async fn update_rows(
        &self,
        all: &[Withdrawn],
        change: impl Fn(&Withdrawn, Option<Withdrawal>) -> Option<Withdrawal>,
    ) -> Result<Vec<Withdrawal>, RegistryError> {
        let mut written = Vec::new();
        for number in BTreeSet::from_iter(all.iter().map(Withdrawn::page)) {
            let update = |page: &mut Page| {
                let mut rows = Vec::new();
                for what in all.iter().filter(|what| what.page() == number) {
                    if let Some(row) = change(what, page.get(&what.key())) {
                        page.set(&what.key(), &row);
                        rows.push(row);
                    }
                }
                make_room(page);
                rows
            };
            let name = RecordName::Withdrawals(number);
            let rows = self.update_or_replace(&name.to_string(), update).await?;
            if !rows.is_empty() {
                self.announce(&name).await?;
            }
            written.extend(rows);
        }
        Ok(written)
    }
}
