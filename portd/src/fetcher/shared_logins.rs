//! In a rollout, a workload's pods ask at once, and a login costs the store several times as much as a read. So the
//! fetches that arrive during one login of their identity share the next.
//!
//! No fetch uses a login that was sent before it asked. So it gets nothing that a login of its own would not, and
//! nothing older.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cloudtaser_store::{LoginError, Token};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::callers::Identity;

/// A login that takes longer may be stuck at one node of the store, so the others do not wait for it.
const LONGEST_WAIT_IN_LINE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct SharedLogins {
    /// A line lasts while fetches wait in it.
    lines: parking_lot::Mutex<BTreeMap<LineKey, Weak<Line>>>,
}

/// A reload can replace the store, and the Port never shows one store's token to another.
pub type StoreId = usize;
type LineKey = (StoreId, Identity);

#[derive(Default)]
struct Line {
    logins_sent: parking_lot::Mutex<u64>,
    /// It is locked during a login, and its waiters keep their order.
    last: Mutex<Option<LastLogin>>,
}

struct LastLogin {
    number: u64,
    /// The token belongs to the fetches, and the last of them revokes it.
    outcome: Result<Weak<Token>, LoginError>,
}

impl SharedLogins {
    pub async fn log_in(
        &self,
        store: StoreId,
        identity: &Identity,
        send: impl Future<Output = Result<Token, LoginError>>,
    ) -> Result<Arc<Token>, LoginError> {
        let line = self.line_of((store, identity.clone()));
        let sent_before = *line.logins_sent.lock();
        let Ok(mut last) = timeout(LONGEST_WAIT_IN_LINE, line.last.lock()).await else {
            return send.await.map(Arc::new);
        };
        if let Some(login) = &*last
            && login.number > sent_before
            && let Some(token) = login.outcome.clone()?.upgrade()
        {
            return Ok(token);
        }

        *line.logins_sent.lock() += 1;
        let number = *line.logins_sent.lock();
        let outcome = send.await.map(Arc::new);
        *last = Some(LastLogin {
            number,
            outcome: outcome.as_ref().map(Arc::downgrade).map_err(Clone::clone),
        });
        outcome
    }

    fn line_of(&self, key: LineKey) -> Arc<Line> {
        let mut lines = self.lines.lock();
        if let Some(line) = lines.get(&key).and_then(Weak::upgrade) {
            return line;
        }
        lines.retain(|_, line| line.strong_count() > 0);
        let line = Arc::default();
        lines.insert(key, Arc::downgrade(&line));
        line
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::*;

    const LOGIN_TIME: Duration = Duration::from_millis(10);

    /// A token is the millisecond at which its login was sent. The workload `shop/none` has no role.
    struct Scene {
        logins: SharedLogins,
        started: Instant,
    }

    impl Scene {
        fn new() -> Self {
            Self {
                logins: SharedLogins::default(),
                started: Instant::now(),
            }
        }

        async fn ask_at(&self, millisecond: u64, workload: &str) -> Result<Arc<Token>, LoginError> {
            sleep(Duration::from_millis(millisecond)).await;
            let send = async {
                let token = Token(self.started.elapsed().as_millis().to_string().into());
                sleep(LOGIN_TIME).await;
                (workload != "shop/none")
                    .then_some(token)
                    .ok_or(LoginError::NoRole)
            };
            self.logins
                .log_in(0, &Identity::example(workload), send)
                .await
        }
    }

    fn sent_at(outcome: &Result<Arc<Token>, LoginError>) -> &str {
        outcome.as_ref().unwrap().0.expose_text().unwrap()
    }

    #[tokio::test(start_paused = true)]
    async fn those_who_ask_during_a_login_share_the_next_and_no_other_workload_does() {
        let scene = Scene::new();
        let asks = [
            (0, "shop/a"),
            (1, "shop/a"),
            (9, "shop/a"),
            (5, "shop/b"),
            (11, "shop/a"),
            (50, "shop/a"),
        ];
        let tokens = join_all(asks.map(|(at, workload)| scene.ask_at(at, workload))).await;
        assert_eq!(
            Vec::from_iter(tokens.iter().map(sent_at)),
            ["0", "10", "10", "5", "20", "50"]
        );
        assert_eq!(scene.logins.lines.lock().len(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_login_that_is_stuck_holds_the_others_up_for_two_seconds() {
        let (scene, identity) = (Scene::new(), Identity::example("shop/a"));
        let token = tokio::select! {
            _ = scene.logins.log_in(0, &identity, std::future::pending()) => unreachable!(),
            token = scene.ask_at(1, "shop/a") => token,
        };
        assert_eq!(sent_at(&token), "2001");
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_shared_too() {
        let scene = Scene::new();
        let outcomes = join_all((0..9).map(|at| scene.ask_at(at, "shop/none"))).await;
        assert!(outcomes.iter().all(Result::is_err));
        assert_eq!(scene.started.elapsed(), 2 * LOGIN_TIME);
    }

    #[tokio::test(start_paused = true)]
    async fn the_next_in_line_logs_in_if_a_fetch_gives_up_or_is_done_with_its_token() {
        let scene = Scene::new();
        let gives_up = timeout(Duration::from_millis(5), scene.ask_at(0, "shop/a"));
        let is_done_at_once = async { drop(scene.ask_at(1, "shop/a").await) };
        let (_, (), last) = tokio::join!(gives_up, is_done_at_once, scene.ask_at(2, "shop/a"));
        assert_eq!(sent_at(&last), "15");
    }
}
