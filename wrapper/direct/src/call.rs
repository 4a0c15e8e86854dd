//! One call: log in, ask for the certificate, and end the login.

use cloudtaser_client::DirectError;
use cloudtaser_delivery::{CertificateRequest, Login, call_of, direct};
use cloudtaser_protocol::wire::CallReply;
use tracing::debug;

use crate::session::DirectSession;

pub fn make(session: &DirectSession<'_>) -> Result<CallReply, DirectError> {
    let call = call_of(&session.request.fetch)?;
    let identity = &session.identity;
    session.with_store(async |store| {
        let paths = vec![call.path.clone()];
        let token = session.log_in(store, &paths).await?;
        let request = CertificateRequest {
            store,
            call: &call,
            wants_private_key: session.request.fetch.wants_private_key,
            workload: &identity.workload,
            remedy: &|paths| identity.grant_advice(paths),
            refusal_for_error: direct::fault,
        };
        let called = request
            .send(&[Login::new(token.clone(), None, paths)])
            .await;
        if store.revoke(&token).await.is_err() {
            debug!("a call's login was not revoked, and lapses after its period");
        }
        Ok(called?.reply?)
    })
}
