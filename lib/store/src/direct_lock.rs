//! One `source grant --direct` at a time. Direct mode has no registry to keep a lock in, and Vault has no check-and-set
//! for policies. So each command writes an empty policy with a name of its own, and goes ahead if it then sees no other.

use std::time::Duration;

use cloudtaser_protocol::random_bytes;

use crate::policy::{POLICIES, Policy};
use crate::{Store, StoreError, Token};

/// Then come the second at which it lapses, by the store's clock, and a random number.
const PREFIX: &str = "cloudtaser-direct.lock@";

pub struct DirectLock(String);

impl Store {
    /// Nothing, if another command has it or wants it too.
    pub async fn try_direct_lock(
        &self,
        admin: &Token,
        held_for: Duration,
    ) -> Result<Option<DirectLock>, StoreError> {
        if !self.direct_locks(admin, held_for).await?.is_empty() {
            return Ok(None);
        }
        let until = (self.now() + held_for).as_second();
        let lock = DirectLock(format!(
            "{PREFIX}{until}-{:08x}",
            u32::from_be_bytes(random_bytes())
        ));
        let mut policy = Policy::new(&lock.0);
        policy.allow("cloudtaser-lock", &["deny"]);
        self.write_policy(admin, &policy).await?;
        if self.direct_locks(admin, held_for).await? == [lock.0.as_str()] {
            return Ok(Some(lock));
        }
        self.release_direct_lock(admin, lock).await?;
        Ok(None)
    }

    pub async fn release_direct_lock(
        &self,
        admin: &Token,
        lock: DirectLock,
    ) -> Result<(), StoreError> {
        self.delete(admin, &format!("{POLICIES}/{}", lock.0)).await
    }

    /// Those of commands that were killed are deleted once they have lapsed.
    async fn direct_locks(
        &self,
        admin: &Token,
        held_for: Duration,
    ) -> Result<Vec<String>, StoreError> {
        let mut held = Vec::new();
        for name in self.list(admin, POLICIES).await? {
            let Some((until, _random)) = name
                .strip_prefix(PREFIX)
                .and_then(|rest| rest.split_once('-'))
            else {
                continue;
            };
            let plausible = self.now().as_second()..(self.now() + 2 * held_for).as_second();
            if until.parse().is_ok_and(|until| plausible.contains(&until)) {
                held.push(name);
            } else {
                self.release_direct_lock(admin, DirectLock(name)).await?;
            }
        }
        Ok(held)
    }
}
