//! Reads and writes the rows of withdrawals in the registry's pages.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use tracing::debug;

use crate::error::RegistryError;
use crate::name::RecordName;
use crate::page::{Page, PageNumber};
use crate::registry::Registry;
use crate::role_id::RoleId;
use crate::withdrawal::{Stage, Withdrawal, Withdrawn};

/// Half of what the store takes in one entry, since each quote is escaped once more.
const MAX_PAGE_BYTES: usize = 512 << 10;

impl Registry<'_> {
    /// A command calls this before it changes the store. It returns the rows, for [`Self::set_stage`].
    pub async fn begin_withdrawing(
        &self,
        withdrawn: &[Withdrawn],
    ) -> Result<Vec<Withdrawal>, RegistryError> {
        let now = self.store.now();
        self.update_rows(withdrawn, |what, stored| Some(begin(what, stored, now)))
            .await
    }

    /// A row that another command has meanwhile lifted or begun again is left alone.
    pub async fn set_stage(&self, rows: &[Withdrawal], stage: Stage) -> Result<(), RegistryError> {
        self.write_rows_unless(rows, stage, is_superseded).await
    }

    /// Puts back the rows that the store has lost, so that every command and every other Port knows of them.
    pub async fn reopen(&self, rows: &[Withdrawal]) -> Result<(), RegistryError> {
        let is_not_lost = |row: &Withdrawal, stored: &Withdrawal| stored.rank() >= row.rank();
        self.write_rows_unless(rows, Stage::Reopened, is_not_lost)
            .await
    }

    /// A command calls this after it has given these again. Most were never withdrawn, and then nothing is written.
    pub async fn lift(&self, given_again: &[Withdrawn]) -> Result<(), RegistryError> {
        let lift_if_stored = |_: &Withdrawn, stored: Option<Withdrawal>| {
            stored.map(|row| row.at_stage(Stage::Lifted))
        };
        self.update_rows(given_again, lift_if_stored).await?;
        Ok(())
    }

    pub async fn withdrawal(&self, what: &Withdrawn) -> Result<Option<Withdrawal>, RegistryError> {
        let page = self.read_withdrawal_page(&what.record()).await?;
        Ok(page.get(&what.key()))
    }

    /// The result may have other roles too.
    pub async fn withdrawals_from(
        &self,
        roles: &[RoleId],
    ) -> Result<BTreeMap<RoleId, Vec<Withdrawal>>, RegistryError> {
        let mut by_role = BTreeMap::<RoleId, Vec<Withdrawal>>::new();
        for number in BTreeSet::from_iter(roles.iter().map(RoleId::page)) {
            let page = self
                .read_withdrawal_page(&RecordName::Withdrawals(number))
                .await?;
            for row in page.readable_rows::<Withdrawal>().into_values() {
                if let Some((cluster, role)) = row.what.role() {
                    by_role
                        .entry(RoleId::new(cluster, role))
                        .or_default()
                        .push(row);
                }
            }
        }
        Ok(by_role)
    }

    /// The withdrawals that the store may not enforce yet.
    pub async fn withdrawals_left_to_the_ports(&self) -> Result<Vec<Withdrawal>, RegistryError> {
        let mut found = Vec::new();
        for name in self.withdrawal_names().await? {
            let page = self.read_withdrawal_page(&name).await?;
            let rows = page.readable_rows::<Withdrawal>().into_values();
            found.extend(rows.filter(Withdrawal::is_left_to_the_ports));
        }
        Ok(found)
    }

    /// A damaged page must not stand in the way of a removal, so it counts as empty. The Ports report it, and remember
    /// its rows.
    async fn read_withdrawal_page(&self, name: &RecordName) -> Result<Page, RegistryError> {
        match self.read(&name.to_string()).await {
            Err(RegistryError::Damaged(_)) => Ok(Page::default()),
            outcome => outcome,
        }
    }

    /// Writes each row at this stage, unless `keeps_stored` returns true for the row and the one in its place.
    async fn write_rows_unless(
        &self,
        rows: &[Withdrawal],
        stage: Stage,
        keeps_stored: impl Fn(&Withdrawal, &Withdrawal) -> bool,
    ) -> Result<(), RegistryError> {
        let by_key: BTreeMap<String, &Withdrawal> =
            rows.iter().map(|row| (row.what.key(), row)).collect();
        let withdrawn: Vec<Withdrawn> = rows.iter().map(|row| row.what.clone()).collect();
        let new_row = |what: &Withdrawn, stored: Option<Withdrawal>| {
            let row = *by_key.get(&what.key())?;
            if let Some(stored) = stored
                && keeps_stored(row, &stored)
            {
                debug!(key = ?what.key(), ?stage, "the stored row takes precedence");
                return None;
            }
            Some(row.at_stage(stage))
        };
        self.update_rows(&withdrawn, new_row).await?;
        Ok(())
    }

    /// For each of `withdrawn`, `new_row` gets the stored row and returns the one to write, or `None` to leave it. This
    /// returns the rows that `new_row` gave.
    async fn update_rows(
        &self,
        withdrawn: &[Withdrawn],
        new_row: impl Fn(&Withdrawn, Option<Withdrawal>) -> Option<Withdrawal>,
    ) -> Result<Vec<Withdrawal>, RegistryError> {
        let page_numbers: BTreeSet<PageNumber> = withdrawn.iter().map(Withdrawn::page).collect();
        let mut written = Vec::new();
        for number in page_numbers {
            let update_page = |page: &mut Page| {
                let mut rows = Vec::new();
                for what in withdrawn.iter().filter(|what| what.page() == number) {
                    let key = what.key();
                    if let Some(row) = new_row(what, page.get(&key)) {
                        page.set(&key, &row);
                        rows.push(row);
                    }
                }
                shrink_to(page, MAX_PAGE_BYTES);
                rows
            };
            let name = RecordName::Withdrawals(number);
            let rows = self
                .update_or_replace(&name.to_string(), update_page)
                .await?;
            if !rows.is_empty() {
                self.announce(&name).await?;
            }
            written.extend(rows);
        }
        Ok(written)
    }
}

fn begin(what: &Withdrawn, stored: Option<Withdrawal>, now: Timestamp) -> Withdrawal {
    let lowest_round = match stored {
        // The same command was stopped earlier, and this run finishes it.
        Some(stored) if stored.stage == Stage::Begun && stored.what == *what => return stored,
        Some(stored) => stored.round.saturating_add(1),
        None => 0,
    };
    Withdrawal {
        what: what.clone(),
        round: lowest_round.max(now.as_millisecond()),
        stage: Stage::Begun,
        at: now,
    }
}

/// Whether another command has begun `row` again or lifted it.
fn is_superseded(row: &Withdrawal, stored: &Withdrawal) -> bool {
    let is_lifted = stored.rank() == row.rank() && stored.stage == Stage::Lifted;
    stored.rank() > row.rank() || is_lifted
}

/// Drops rows, since a full page must not stand in the way of a removal. Lifted rows go first, then those that are
/// done, then the rest, each kind from its oldest. A theft is never dropped.
fn shrink_to(page: &mut Page, max_bytes: usize) {
    let mut bytes = page.size_in_bytes();
    if bytes <= max_bytes {
        return;
    }
    let mut rows = Vec::from_iter(page.readable_rows::<Withdrawal>());
    rows.retain(|(_, row)| !row.is_theft());
    rows.sort_by_key(|(_, row)| (importance(row.stage), row.round));
    for (key, row) in rows {
        if bytes <= max_bytes {
            break;
        }
        debug!(?key, "dropping a row from a full page of withdrawals");
        bytes = bytes.saturating_sub(page.remove(&key));
        page.forgotten_until = page.forgotten_until.max(Some(row.round));
    }
}

fn importance(stage: Stage) -> u8 {
    match stage {
        Stage::Lifted => 0,
        Stage::Done => 1,
        Stage::Begun | Stage::Reopened => 2,
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::PublicKey;

    use super::*;

    fn row(stolen: bool, round: u8, stage: Stage) -> Withdrawal {
        let key = PublicKey::from_bytes(&[round; 32]).unwrap();
        Withdrawal {
            what: Withdrawn::Port { key, stolen },
            round: round.into(),
            stage,
            at: Timestamp::UNIX_EPOCH,
        }
    }

    #[test]
    fn a_stopped_withdrawal_goes_on_and_a_new_one_has_a_later_round_whatever_the_clock_says() {
        let stopped = row(false, 7, Stage::Begun);
        let begin_over = |stored| begin(&stopped.what, Some(stored), Timestamp::UNIX_EPOCH);
        assert_eq!(begin_over(stopped.clone()), stopped);

        let lifted = stopped.at_stage(Stage::Lifted);
        let next = begin_over(lifted.clone());
        assert_eq!(next.round, 8);
        assert!(is_superseded(&stopped, &lifted));
        assert!(is_superseded(&stopped, &next));
        assert!(!is_superseded(&next, &lifted));
    }

    #[test]
    fn a_full_page_drops_what_matters_least_and_never_a_theft() {
        let mut page = Page::default();
        for row in [
            row(true, 1, Stage::Done),
            row(false, 2, Stage::Begun),
            row(false, 3, Stage::Done),
            row(false, 4, Stage::Done),
            row(false, 5, Stage::Lifted),
        ] {
            page.set(&row.what.key(), &row);
        }
        for expected in [&[1, 2, 3, 4][..], &[1, 2, 4], &[1, 2], &[1], &[1]] {
            let one_byte_less = page.size_in_bytes() - 1;
            shrink_to(&mut page, one_byte_less);
            let rows = page.readable_rows::<Withdrawal>().into_values();
            let rounds: BTreeSet<i64> = rows.map(|row| row.round).collect();
            assert_eq!(Vec::from_iter(rounds), expected);
        }
        assert_eq!(page.forgotten_until, Some(5));
    }
}
