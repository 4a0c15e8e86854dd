//! The store in use, and the Port's own token for it.

use std::sync::Arc;

use cloudtaser_protocol::{PublicKey, Refusal, SecretKey};
use cloudtaser_registry::Registry;
use cloudtaser_store::{Asker, PORT_TOKEN_LIFETIME, RenewError, Store, Token};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::port::StoreInUse;
use crate::store_fault;

pub struct Access {
    pub store: Store,
    pub token: Token,
    pub(super) of: Arc<StoreInUse>,
}

impl Access {
    pub fn registry(&self) -> Registry<'_> {
        Registry {
            store: &self.store,
            token: &self.token,
        }
    }
}

pub(super) struct PortLogin {
    key: SecretKey,
    /// Under one lock, since one store's token is never shown to another.
    state: Mutex<State>,
}

struct State {
    store: Arc<StoreInUse>,
    token: Option<Token>,
    log_in_again_at: Instant,
}

#[derive(PartialEq, Eq)]
pub(super) enum Continuity {
    Kept,
    /// The store no longer knew the token. It may have been restored from a backup.
    Broken,
}

impl PortLogin {
    pub(super) fn new(key: SecretKey, store: StoreInUse) -> Self {
        Self {
            key,
            state: State {
                store: store.into(),
                token: None,
                log_in_again_at: Instant::now(),
            }
            .into(),
        }
    }

    pub(super) fn public_key(&self) -> PublicKey {
        self.key.public()
    }

    pub(super) fn store(&self) -> Arc<StoreInUse> {
        self.state.lock().store.clone()
    }

    pub(super) fn access(&self, asker: Asker) -> Option<Access> {
        let state = self.state.lock();
        Some(Access {
            store: state.store.client.on_behalf_of(asker),
            token: state.token.clone()?,
            of: state.store.clone(),
        })
    }

    pub(super) fn doubt(&self) {
        self.state.lock().log_in_again_at = Instant::now();
    }

    pub(super) fn move_to(&self, store: StoreInUse) {
        let mut state = self.state.lock();
        if store.settings != state.store.settings {
            state.store = store.into();
            state.token = None;
        }
    }

    /// A standby that is cut off from its cluster goes on serving old reads. A renewal, like a login, is a write.
    pub(super) async fn renew(&self) -> Result<Continuity, Refusal> {
        let mut continuity = Continuity::Kept;
        if let Some(access) = self.access(Asker::Port) {
            match access.store.renew_token(&access.token).await {
                Ok(_) if Instant::now() < self.state.lock().log_in_again_at => {
                    return Ok(continuity);
                }
                Ok(_) => {}
                Err(RenewError::Gone) => {
                    self.state.lock().token = None;
                    continuity = Continuity::Broken;
                }
                Err(RenewError::Store(error)) => return Err(store_fault::of_request(error)),
            }
        } else {
            continuity = Continuity::Broken;
        }
        let store = self.store().client.on_behalf_of(Asker::Port);
        let token = store
            .login_as_port(&self.key)
            .await
            .map_err(store_fault::of_login)?;
        let mut state = self.state.lock();
        state.token = Some(token);
        state.log_in_again_at = Instant::now() + PORT_TOKEN_LIFETIME / 2;
        Ok(continuity)
    }
}
