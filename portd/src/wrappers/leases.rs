//! Keeps a ticket's token and leases alive for as long as its wrapper holds the stream.

use cloudtaser_delivery::leases::{Round, round};
use cloudtaser_link::Backoff;
use cloudtaser_protocol::wire::Lease;
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_store::Token;
use tokio::time::sleep;

use crate::port::Port;

impl Port {
    /// Returns once a lease nears its maximum age or, with `to_the_end`, once one is gone. Then it gives the others.
    pub(super) async fn keep_leases(
        &self,
        token: &Token,
        leases: &[Lease],
        to_the_end: bool,
    ) -> Result<Vec<Lease>, Refusal> {
        // One store's token is never shown to another, so after a reload the wrapper asks again.
        let (store, mut backoff, mut is_failing) =
            (self.registry.store(), Backoff::default(), false);
        loop {
            // With a stale copy of the registry, this Port would miss a suspension. The wrapper tries another.
            self.registry.current().check_fresh()?;
            match round(&store.client, token, leases, to_the_end).await {
                Ok(Round::Again(pause)) => {
                    (backoff, is_failing) = (Backoff::default(), false);
                    sleep(pause).await;
                }
                Ok(Round::News(others)) => return Ok(others),
                Ok(Round::Dead(refusal)) => return Err(refusal),
                Err(error) if store.settings != self.registry.store().settings => {
                    return Err(Reason::StoreUnavailable.refuse(error, ""));
                }
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!(
                            path = leases.first().map(|it| &it.path),
                            "cannot renew a lease yet: {error}"
                        );
                    }
                    backoff.wait().await;
                }
            }
        }
    }
}
