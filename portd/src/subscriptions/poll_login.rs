//! The store token with which the Port polls as one identity.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cloudtaser_protocol::SecretKey;
use cloudtaser_store::{LoginError, Token};
use tokio::sync::Mutex;

use crate::callers::Identity;
use crate::registry::StoreInUse;
use crate::revocation::discard_token;

/// A token keeps its rights when its workload is taken out of its role, so the Port does not use one for long.
const TOKEN_LIFETIME: Duration = Duration::from_secs(300);
/// An identity's first token is used for a random time from this up. So the logins after a Port's start do not recur together.
const SHORTEST_FIRST_LIFETIME: Duration = Duration::from_secs(60);
/// A token that is younger than this cannot have lapsed.
const NEW_TOKEN_AGE: Duration = Duration::from_secs(1);

pub struct PollLogin {
    pub identity: Identity,
    session: Mutex<Option<Session>>,
}

struct Session {
    store: Arc<StoreInUse>,
    token: Token,
    started: Instant,
    lifetime: Duration,
}

pub struct PollToken {
    pub token: Token,
    /// Whether it is only a moment old, so that a denial means what it says.
    pub is_new: bool,
}

impl PollLogin {
    pub fn new(identity: Identity) -> Self {
        Self {
            identity,
            session: Mutex::default(),
        }
    }

    /// Logs in, unless there is a token for this store that is young enough.
    pub async fn token(
        &self,
        store: &Arc<StoreInUse>,
        key: &SecretKey,
    ) -> Result<PollToken, LoginError> {
        let mut session = self.session.lock().await;
        let lifetime = match *session {
            Some(_) => TOKEN_LIFETIME,
            None => Duration::from_secs(fastrand::u64(
                SHORTEST_FIRST_LIFETIME.as_secs()..TOKEN_LIFETIME.as_secs(),
            )),
        };
        if let Some(outdated) = session.take_if(|session| !session.is_usable_at(store)) {
            outdated.end().await;
        }
        if let Some(session) = &*session {
            return Ok(PollToken {
                token: session.token.clone(),
                is_new: session.started.elapsed() < NEW_TOKEN_AGE,
            });
        }
        let token = self.identity.log_in(&store.client, key).await?;
        *session = Some(Session {
            store: store.clone(),
            token: token.clone(),
            started: Instant::now(),
            lifetime,
        });
        Ok(PollToken {
            token,
            is_new: true,
        })
    }

    /// Revokes this token, unless another poll has already replaced it.
    pub async fn discard(&self, token: &Token) {
        let mut session = self.session.lock().await;
        if let Some(denied) = session.take_if(|session| session.token.0 == token.0) {
            denied.end().await;
        }
    }

    pub async fn log_out(&self) {
        let mut session = self.session.lock().await;
        if let Some(unused) = session.take() {
            unused.end().await;
        }
    }
}

impl Session {
    /// The Port never shows one store's token to another.
    fn is_usable_at(&self, store: &Arc<StoreInUse>) -> bool {
        Arc::ptr_eq(&self.store, store) && self.started.elapsed() <= self.lifetime
    }

    async fn end(self) {
        discard_token(&self.store.client, &self.token).await;
    }
}
