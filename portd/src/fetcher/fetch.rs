//! One fetch: log in, and then read the paths and seal the tickets, or make the call, all within a deadline.

use std::sync::Arc;
use std::time::Duration;

use cloudtaser_delivery::{CertificateRequest, Login, Reader, call_of, selection_of};
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::{
    CallReply, Claim, Delivery, FetchRequest, KeyReply, KeyRequest, Pull, PullReply, VolumeReply,
};
use cloudtaser_protocol::{Reason, Refusal, Secret, SecretKey, SecretPath};
use cloudtaser_store::{Requester, Store};
use tokio::time::timeout;

use super::logins::{TokenSource, log_in_for_paths};
use super::remedy::remedy;
use super::shared_logins::{SharedLogins, StoreId};
use super::volume::Unlock;
use super::{pull, transit};
use crate::callers::Caller;
use crate::drain::InFlight;
use crate::registry::RegistryCopy;
use crate::store_fault;
use crate::tickets::Tickets;

/// For the logins and all reads together. The wrapper waits longer than this, so it hears the cause.
const STORE_DEADLINE: Duration = Duration::from_secs(20);
/// How long the revocation of a used token waits for other fetches.
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(2);

pub struct Fetcher {
    key: Arc<SecretKey>,
    registry: Arc<RegistryCopy>,
    tickets: Arc<Tickets>,
    /// The fetches that still wait for the store.
    pending_reads: InFlight,
    shared_logins: SharedLogins,
}

pub struct Fetched {
    pub outcome: Result<Values, Refusal>,
    /// This is absent if the request's paths were not valid.
    pub paths: Option<PathsRead>,
    /// Every login that succeeded, even if the fetch then failed or ran out of time. Their tokens have to be revoked.
    pub logins: Vec<Login>,
    /// The store that issued those tokens.
    pub store: Store,
}

/// Its reply has no request id yet, and must not leave before it has one.
pub enum Values {
    Read {
        delivery: Delivery,
        /// The token that the delivery's leases hang on.
        leaseholder: Option<Secret>,
    },
    Called(CallReply),
    Key(KeyReply),
    Volume(VolumeReply),
    Pulled {
        reply: PullReply,
        /// Nobody renews its lease, which lapses by itself.
        leaseholder: Option<Secret>,
    },
}

/// What the audit record says about the paths.
pub struct PathsRead {
    /// Those that were read or, if the reading did not finish, all that were asked for.
    pub paths: Vec<SecretPath>,
    /// The shared roles that some of them were read under.
    pub shared_roles: Vec<String>,
    /// Of a certificate that the store has issued, even if it is then withheld.
    pub serial_number: Option<String>,
}

/// What a fetch has done so far. It outlives a fetch that the deadline cancels.
#[derive(Default)]
struct Progress {
    paths: Option<PathsRead>,
    logins: Vec<Login>,
}

impl Fetcher {
    pub fn new(key: Arc<SecretKey>, registry: Arc<RegistryCopy>, tickets: Arc<Tickets>) -> Self {
        Self {
            key,
            registry,
            tickets,
            pending_reads: InFlight::default(),
            shared_logins: SharedLogins::default(),
        }
    }

    pub async fn fetch(&self, caller: &Caller, request: &FetchRequest) -> Fetched {
        // It is held to the end, so no other store gets its address meanwhile.
        let in_use = self.registry.store();
        let store_id = Arc::as_ptr(&in_use).addr();
        let store = caller.identity.store_client(&in_use.client);
        let mut progress = Progress::default();
        let read = async {
            if request.purpose() == Purpose::Call {
                return Box::pin(self.make_call(&store, caller, request, &mut progress)).await;
            }
            if let Some(pull) = &caller.pull {
                return Box::pin(self.read_credentials(
                    &store,
                    store_id,
                    caller,
                    pull,
                    &mut progress,
                ))
                .await;
            }
            if let Some(claim) = &caller.claim {
                return Box::pin(self.unlock_volume(&store, caller, claim, request, &mut progress))
                    .await;
            }
            if request.purpose() == Purpose::Key {
                let request = request.key.clone().unwrap_or_default();
                return Box::pin(self.use_key(&store, caller, &request, &mut progress))
                    .await
                    .map(Values::Key);
            }
            let (delivery, leaseholder) = self
                .read_values(&store, store_id, caller, request, &mut progress)
                .await?;
            Ok(Values::Read {
                delivery,
                leaseholder,
            })
        };
        let outcome = match timeout(STORE_DEADLINE, read).await {
            Ok(outcome) => outcome,
            Err(_elapsed) => Err(Reason::StoreUnavailable
                .refuse("the store did not answer in time", store_fault::CHECK_STORE)),
        };
        Fetched {
            outcome,
            paths: progress.paths,
            logins: progress.logins,
            store,
        }
    }

    /// Call this before revoking a used token. In a rollout, that would take the store's time from pods that still
    /// wait.
    pub async fn give_way_to_pending_reads(&self) {
        let pending = &self.pending_reads;
        pending.wait_until_idle(LONGEST_POSTPONEMENT).await;
    }

    fn own_tokens<'a>(&'a self, store: &'a Store) -> TokenSource<'a> {
        TokenSource {
            key: &self.key,
            store,
            shared: None,
        }
    }

    async fn read_credentials(
        &self,
        store: &Store,
        store_id: StoreId,
        caller: &Caller,
        wanted: &Pull,
        progress: &mut Progress,
    ) -> Result<Values, Refusal> {
        let image = pull::image_of(wanted)?;
        if pull::is_for_another_registry(wanted, &image) {
            return Ok(Values::Pulled {
                reply: PullReply::default(),
                leaseholder: None,
            });
        }
        let (delivery, leaseholder) = self
            .read_values(
                store,
                store_id,
                caller,
                &pull::request_for(wanted),
                progress,
            )
            .await?;
        let reply = pull::reply_from(delivery, wanted, &image)?;
        Ok(Values::Pulled { reply, leaseholder })
    }

    /// Also returns the token that the delivery's leases hang on.
    async fn read_values(
        &self,
        store: &Store,
        store_id: StoreId,
        caller: &Caller,
        request: &FetchRequest,
        progress: &mut Progress,
    ) -> Result<(Delivery, Option<Secret>), Refusal> {
        let identity = &caller.identity;
        let selection = selection_of(request)?;
        let recorded = progress.paths.insert(PathsRead {
            paths: selection.all_paths(),
            shared_roles: Vec::new(),
            serial_number: None,
        });
        // This comes before the first wait, so that a queued request also postpones revocations.
        let _pending_read = self.pending_reads.begin();
        caller.confirm_admitted(&self.registry).await?;

        let known_versions = match &request.ticket {
            Some(sealed) => self.tickets.open(caller.holder(), sealed).await?.marks,
            None => Vec::new(),
        };
        let may_share = recorded
            .paths
            .iter()
            .all(|path| store.is_likely_key_value(path.as_str()));
        let source = TokenSource {
            shared: may_share.then_some((&self.shared_logins, store_id)),
            ..self.own_tokens(store)
        };
        let own_role_error = log_in_for_paths(
            &self.registry,
            source,
            identity,
            &selection.all_spellings(),
            &mut progress.logins,
        )
        .await?;
        let reader = Reader {
            store,
            request,
            selection: &selection,
            workload: &identity.workload,
            known: &known_versions,
            remedy: &|paths| remedy(identity, own_role_error.as_ref(), paths),
            refusal_for_error: store_fault::of_request,
        };
        let read = reader.read(&progress.logins).await?;
        if may_share && read.leaseholder.is_some() {
            // Another fetch could revoke the token. The next attempt knows the mount, and logs in by itself.
            return Err(
                Reason::StoreUnavailable.refuse("a path's mount has just changed its engine", "")
            );
        }
        recorded.shared_roles = read.shared_roles.iter().cloned().collect();
        recorded.paths.retain(|path| !read.skipped.contains(path));
        for path in &mut recorded.paths {
            if let Some(corrected) = read.corrected.get(path) {
                path.clone_from(corrected);
            }
        }

        let leaseholder = read.leaseholder.clone();
        let (mut delivery, watch_ticket, lease_ticket) = read.into_delivery(request, store);
        if let Some(ticket) = watch_ticket {
            delivery.watch_ticket = Some(self.tickets.seal(caller.holder(), &ticket).await?);
        }
        if let Some(ticket) = lease_ticket {
            delivery.lease_ticket = Some(self.tickets.seal(caller.holder(), &ticket).await?);
        }
        // The store may have taken longer than a suspension is allowed to.
        caller.confirm_admitted(&self.registry).await?;
        Ok((delivery, leaseholder))
    }

    async fn unlock_volume(
        &self,
        store: &Store,
        caller: &Caller,
        claim: &Claim,
        request: &FetchRequest,
        progress: &mut Progress,
    ) -> Result<Values, Refusal> {
        // The grant comes first, so that a pod without one learns nothing of the records, and changes none.
        let check = KeyRequest {
            path: claim.key_path.clone(),
            ..KeyRequest::default()
        };
        self.use_key(store, caller, &check, progress).await?;
        let access = self
            .registry
            .access(Requester::Cluster(caller.identity.cluster.clone()))?;
        let unlock = Unlock {
            store,
            logins: &progress.logins,
            registry: access.registry(),
            snapshot: &self.registry.snapshot(),
            identity: &caller.identity,
            claim,
        };
        let reply = unlock
            .run(&request.disk.clone().unwrap_or_default())
            .await?;
        caller.confirm_admitted(&self.registry).await?;
        Ok(Values::Volume(reply))
    }

    async fn use_key(
        &self,
        store: &Store,
        caller: &Caller,
        request: &KeyRequest,
        progress: &mut Progress,
    ) -> Result<KeyReply, Refusal> {
        let identity = &caller.identity;
        let key = transit::key_of(request)?;
        let _pending_read = self.pending_reads.begin();
        caller.confirm_admitted(&self.registry).await?;
        let paths = vec![key.path().clone()];
        let spellings = std::slice::from_ref(&paths);
        let own_role_error = log_in_for_paths(
            &self.registry,
            self.own_tokens(store),
            identity,
            spellings,
            &mut progress.logins,
        )
        .await?;
        let Some((reply, login)) = transit::ask(store, &progress.logins, &key, request).await?
        else {
            let message = format!("the store denied {key} to {}", identity.workload);
            return Err(Reason::PathDenied
                .refuse(message, remedy(identity, own_role_error.as_ref(), &paths)));
        };
        progress.paths = Some(PathsRead {
            paths,
            shared_roles: login.shared_role.iter().map(ToString::to_string).collect(),
            serial_number: None,
        });
        caller.confirm_admitted(&self.registry).await?;
        Ok(reply)
    }

    async fn make_call(
        &self,
        store: &Store,
        caller: &Caller,
        request: &FetchRequest,
        progress: &mut Progress,
    ) -> Result<Values, Refusal> {
        let identity = &caller.identity;
        let call = call_of(request)?;
        let _pending_read = self.pending_reads.begin();
        caller.confirm_admitted(&self.registry).await?;
        let paths = vec![call.path.clone()];
        let spellings = std::slice::from_ref(&paths);
        let own_role_error = log_in_for_paths(
            &self.registry,
            self.own_tokens(store),
            identity,
            spellings,
            &mut progress.logins,
        )
        .await?;
        let certificate_request = CertificateRequest {
            store,
            call: &call,
            wants_private_key: request.wants_private_key,
            workload: &identity.workload,
            remedy: &|paths| remedy(identity, own_role_error.as_ref(), paths),
            refusal_for_error: store_fault::of_request,
        };
        let called = certificate_request.send(&progress.logins).await?;
        progress.paths = Some(PathsRead {
            paths,
            shared_roles: called.shared_role.iter().map(ToString::to_string).collect(),
            serial_number: called.serial_number,
        });
        caller.confirm_admitted(&self.registry).await?;
        Ok(Values::Called(called.reply?))
    }
}
