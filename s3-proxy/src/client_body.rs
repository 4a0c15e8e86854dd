//! A client's body, which can still be read to its end after its operation has failed.
//!
//! Most clients only look for an answer once they have sent everything. If the connection closed before, they would
//! report that in place of the error, and send it all again.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Incoming};
use tokio::sync::Mutex;
use tokio::time::timeout;

use crate::s3::error::{Error, Result};
use crate::s3::stream::{FromPeer, Source};

const LONGEST_DISCARDING: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct ClientBody(Arc<Mutex<State>>);

struct State {
    peer: FromPeer,
    /// With `Expect: 100-continue`, a client sends nothing until the first read.
    is_being_sent: bool,
}

impl ClientBody {
    pub fn new(body: Incoming, waits_to_be_asked: bool) -> Self {
        let is_being_sent = !waits_to_be_asked || body.is_end_stream();
        let peer = FromPeer {
            body,
            fault: Error::incomplete_body,
        };
        Self(Arc::new(Mutex::new(State {
            peer,
            is_being_sent,
        })))
    }

    /// Returns whether the connection can take another request.
    pub async fn discard(self) -> bool {
        let discard = async {
            let mut state = self.0.lock().await;
            while state.is_being_sent && state.peer.next_piece().await?.is_some() {}
            Ok::<_, Error>(state.is_being_sent)
        };
        matches!(timeout(LONGEST_DISCARDING, discard).await, Ok(Ok(true)))
    }
}

impl Source for ClientBody {
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        let mut state = self.0.lock().await;
        state.is_being_sent = true;
        state.peer.next_piece().await
    }
}
