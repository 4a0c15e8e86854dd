//! The buffers of one transfer's frames. Each comes back once it has been sent, so it is wiped once, when the transfer
//! ends. There are never more than the connection has queued.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Vec<Vec<u8>>>>);

struct Lent {
    buffer: Vec<u8>,
    home: Buffers,
}

impl Buffers {
    /// `write` must replace all that the buffer holds, which is an earlier frame.
    pub fn fill<E>(&self, write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<Bytes, E> {
        let mut buffer = self.0.lock().pop().unwrap_or_default();
        write(&mut buffer)?;
        Ok(Bytes::from_owner(Lent {
            buffer,
            home: self.clone(),
        }))
    }
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        self.home.0.lock().push(std::mem::take(&mut self.buffer));
    }
}
