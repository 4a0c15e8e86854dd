//! Accepting streams on an admitted link.
//!
//! quinn holds 100 to 500 bytes for each stream that the peer may open, used or not. So a link starts with room for a
//! usual rollout, and gets more before it runs out.

use std::sync::Arc;

use quinn::{Connection, ConnectionError, RecvStream, SendStream};

/// With quinn's default of 100, a rollout of 200 pods would queue for whole round trips.
const FIRST_ROOM: u32 = 512;

pub struct Incoming {
    connection: Connection,
    room: u32,
    most: u32,
    open: Open,
}

/// Keep it for as long as the stream.
#[derive(Clone)]
pub struct Open(Arc<()>);

impl Incoming {
    /// The peer may have up to `most` streams open at once.
    pub fn new(connection: &Connection, most: u32) -> Self {
        let room = FIRST_ROOM.min(most);
        connection.set_max_concurrent_bi_streams(room.into());
        Self {
            connection: connection.clone(),
            room,
            most,
            open: Open(Arc::new(())),
        }
    }

    pub async fn accept(&mut self) -> Result<(SendStream, RecvStream, Open), ConnectionError> {
        let (send, receive) = self.connection.accept_bi().await?;
        if self.room < self.most && Arc::strong_count(&self.open.0) > self.room as usize / 2 {
            self.room = self.room.saturating_mul(4).min(self.most);
            self.connection
                .set_max_concurrent_bi_streams(self.room.into());
        }
        Ok((send, receive, self.open.clone()))
    }
}
