//! Logging in with the pod's token, and one delivery.

use cloudtaser_delivery::{Login, Reader, direct, grant_command, selection_of};
use cloudtaser_protocol::wire::{Delivery, DirectStore, Ticket};
use cloudtaser_protocol::{AuthPath, Reason, Refusal, RoleName, Secret, SecretPath, Workload};
use cloudtaser_store::{LoginError, Store, StoreError, Token};
use cloudtaser_wrapper::Errand;
use prost::Message;

use crate::malformed;

pub struct Visit<'a> {
    pub errand: &'a Errand<'a>,
    /// Empty at a start.
    pub ticket: Ticket,
    mount: AuthPath,
    workload: Workload,
    role: RoleName,
}

impl<'a> Visit<'a> {
    pub fn new(errand: &'a Errand<'a>) -> Result<Self, Refusal> {
        let workload: Workload = errand.workload.parse().map_err(malformed)?;
        // One store's token is never shown to another. A Port's ticket, from before the mode was changed, does not open.
        let opened = |given: &Secret| {
            Ticket::decode(given.expose())
                .ok()
                .filter(|it| it.store == errand.address)
        };
        let ticket = errand
            .request
            .ticket
            .as_ref()
            .map_or(Some(Ticket::default()), opened);
        Ok(Self {
            errand,
            ticket: ticket
                .ok_or_else(|| Reason::TicketDead.refuse("the ticket is for another store", ""))?,
            mount: errand.store.auth_path.parse().map_err(malformed)?,
            role: errand
                .request
                .role
                .parse()
                .unwrap_or_else(|_| workload.default_role()),
            workload,
        })
    }

    pub fn at_the_store<T>(
        &self,
        work: impl AsyncFnOnce(&Store) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        at_the_store(self.errand.store, self.errand.address, work)
    }

    pub fn kept(&self, ticket: Ticket) -> Secret {
        Ticket {
            store: self.errand.address.into(),
            ..ticket
        }
        .encode_to_vec()
        .into()
    }

    pub async fn log_in(&self, store: &Store, paths: &[SecretPath]) -> Result<Token, Refusal> {
        let Self {
            mount,
            workload,
            role,
            ..
        } = self;
        store.login_as_pod(mount, role, &(self.errand.pod_token)()?).await.map_err(|error| match error {
            // A network fault between the two is a 403 as well.
            LoginError::Store(StoreError::Denied) => Reason::StoreUnavailable.refuse(
                format!("the store could not have the API server review the pod's token, at auth/{mount}"),
                "Check that it still reaches the API server with: cloudtaser-cli target connect",
            ),
            LoginError::Store(error) => direct::fault(error),
            _ => Reason::NoGrant.refuse(format!("{workload} has no grant under the role {role}"), self.remedy(paths)),
        })
    }

    pub fn deliver(&self) -> Result<Delivery, Refusal> {
        let request = &self.errand.request;
        let selection = &selection_of(request)?;
        self.at_the_store(async |store| {
            let token = self.log_in(store, &selection.all_paths()).await?;
            let (mount, workload, role) = (&self.mount, &self.workload, &self.role);
            let remedy = &|paths: &[_]| remedy(mount, workload, role, paths);
            let reader = Reader {
                store,
                request,
                selection,
                workload,
                known: &self.ticket.marks,
                remedy,
                word_fault: direct::fault,
            };
            let read = reader
                .read(&[Login::new(token.clone(), None, selection.all_paths())])
                .await;
            if !read.as_ref().is_ok_and(|read| !read.leases.is_empty()) {
                // Otherwise it lapses after its period.
                _ = store.revoke(&token).await;
            }
            let (delivery, to_watch, to_renew) = read?.into_delivery(request, store);
            let [watch_ticket, lease_ticket] =
                [to_watch, to_renew].map(|ticket| Some(self.kept(ticket?)));
            Ok(Delivery {
                watch_ticket,
                lease_ticket,
                ..delivery
            })
        })
    }

    fn remedy(&self, paths: &[SecretPath]) -> String {
        remedy(&self.mount, &self.workload, &self.role, paths)
    }
}

fn remedy(mount: &AuthPath, workload: &Workload, role: &RoleName, paths: &[SecretPath]) -> String {
    let mut target = format!(
        "--direct --auth-path {mount} {} {workload}",
        mount.cluster()
    );
    // A pod reads under one role here, so no other would help. `grant` asks before that opens anything else.
    if *role != workload.default_role() {
        target += &format!(" --role {role}");
    }
    grant_command(&target, paths)
}

/// The runtime goes with the client, and with it every connection.
pub fn at_the_store<T>(
    settings: &DirectStore,
    address: &str,
    work: impl AsyncFnOnce(&Store) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(malformed)?;
    let store = direct::connect(settings, address)?;
    let outcome = runtime.block_on(Box::pin(work(&store)));
    // A look-up that is never answered must not hold the result back.
    runtime.shutdown_background();
    outcome
}
