//! One delivery: log in, read the paths, and end the login unless a lease hangs on it.

use cloudtaser_client::DirectError;
use cloudtaser_delivery::{Login, Reader, direct, selection_of};
use cloudtaser_protocol::Selection;
use cloudtaser_protocol::wire::Delivery;
use cloudtaser_store::Store;
use tracing::debug;

use crate::session::DirectSession;

pub fn read(session: &DirectSession<'_>) -> Result<Delivery, DirectError> {
    let selection = selection_of(&session.request.fetch)?;
    session.with_store(async |store| log_in_and_read(session, store, &selection).await)
}

async fn log_in_and_read(
    session: &DirectSession<'_>,
    store: &Store,
    selection: &Selection,
) -> Result<Delivery, DirectError> {
    let request = &session.request.fetch;
    let identity = &session.identity;
    let token = session.log_in(store, &selection.all_paths()).await?;
    let remedy = &|paths: &[_]| identity.grant_advice(paths);
    let reader = Reader {
        store,
        request,
        selection,
        workload: &identity.workload,
        known: &session.ticket.marks,
        remedy,
        refusal_for_error: direct::fault,
    };
    let read = reader
        .read(&[Login::new(
            token.clone(),
            None,
            selection.all_spellings().concat(),
        )])
        .await;

    let has_leases = read.as_ref().is_ok_and(|read| !read.leases.is_empty());
    if !has_leases && store.revoke(&token).await.is_err() {
        debug!("a delivery's login was not revoked, and lapses after its period");
    }
    let (delivery, to_watch, to_renew) = read?.into_delivery(request, store);
    Ok(Delivery {
        watch_ticket: to_watch.map(|ticket| session.encode_ticket(ticket)),
        lease_ticket: to_renew.map(|ticket| session.encode_ticket(ticket)),
        ..delivery
    })
}
