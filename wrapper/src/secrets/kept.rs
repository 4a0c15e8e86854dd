//! A message at rest. It is decoded onto the heap for each use, where the allocator wipes it again.

use std::marker::PhantomData;

use cloudtaser_protocol::random_bytes;
use prost::Message;

use crate::Failure;
use crate::sys::{self, Pages};

/// Twice what a TLS handshake, the deepest call, takes.
const STACK_BYTES: usize = 64 << 10;

type Canary = [u8; 16];

/// The pages hold a canary, the message, and the canary again.
pub struct Kept<M> {
    pages: Pages,
    length: usize,
    canary: Canary,
    message: PhantomData<M>,
}

impl<M: Message + Default> Kept<M> {
    pub fn new(message: &M) -> Result<Self, Failure> {
        let (canary, length): (Canary, _) = (random_bytes(), message.encoded_len());
        let pages = Pages::new(length + 2 * canary.len());
        let mut pages =
            pages.map_err(|error| format!("there is no memory for the secrets: {error}"))?;
        let mut rest = pages.bytes_mut();
        std::io::Write::write_all(&mut rest, &canary)?;
        message.encode(&mut rest)?;
        std::io::Write::write_all(&mut rest, &canary)?;
        Ok(Self {
            pages,
            length,
            canary,
            message: PhantomData,
        })
    }

    pub fn open(&self) -> Result<M, Failure> {
        let body = self
            .body()
            .ok_or("the wrapper's secret memory was overwritten, so it is not used")?;
        Ok(M::decode(body)?)
    }

    pub fn is_intact(&self) -> bool {
        self.body().is_some()
    }

    pub fn pages(&self) -> &Pages {
        &self.pages
    }

    fn body(&self) -> Option<&[u8]> {
        let (body, after) = self
            .pages
            .bytes()
            .strip_prefix(&self.canary)?
            .split_at_checked(self.length)?;
        after.starts_with(&self.canary).then_some(body)
    }
}

/// Runs work that handles values, and then wipes the stack that it used and gives back its heap.
pub fn leave_no_trace<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn below<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = below(work);
    zeroize::zeroize_stack::<STACK_BYTES>();
    sys::release_heap();
    result
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::Secret;

    use super::*;

    #[test]
    fn a_write_over_either_end_is_noticed() {
        let secret = Secret::from(vec![7; 5000]);
        for place in [15, 16 + secret.encoded_len()] {
            let mut kept = Kept::new(&secret).unwrap();
            assert_eq!(kept.open().unwrap(), secret);
            kept.pages.bytes_mut()[place] ^= 1;
            assert!(!kept.is_intact() && kept.open().is_err());
        }
    }
}
