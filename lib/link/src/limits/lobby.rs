//! The peers that have not yet said who they are. When it is full, the source with the most guests loses its oldest,
//! so silent peers cannot keep a real one out.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

/// A guest is safe from its own source for this long, so that a burst of real ones does not undo its own work.
const GRACE: Duration = Duration::from_secs(2);

pub struct Lobby<K> {
    places: usize,
    guests: Mutex<Guests<K>>,
}

struct Guests<K> {
    /// By their number, so the oldest is first. Dropping a sender turns its guest out.
    by_source: BTreeMap<K, BTreeMap<u64, (Instant, oneshot::Sender<()>)>>,
    count: usize,
    next_number: u64,
}

pub struct Guest<K: Ord> {
    lobby: Arc<Lobby<K>>,
    source: K,
    number: u64,
    turned_out: oneshot::Receiver<()>,
}

/// One IPv6 host has a whole /64.
pub fn source_of(address: SocketAddr) -> IpAddr {
    match address.ip().to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

impl<K: Ord + Clone> Lobby<K> {
    pub fn new(places: usize) -> Arc<Self> {
        Arc::new(Self {
            places,
            guests: Guests {
                by_source: BTreeMap::new(),
                count: 0,
                next_number: 0,
            }
            .into(),
        })
    }

    pub fn waiting(&self) -> usize {
        self.guests.lock().count
    }

    pub fn enter(self: &Arc<Self>, source: K) -> Option<Guest<K>> {
        let mut guests = self.guests.lock();
        if guests.count >= self.places {
            let own = guests.by_source.get(&source).map_or(0, BTreeMap::len);
            let oldest = guests
                .by_source
                .iter()
                .filter_map(|(source, all)| Some((source, all.len(), all.first_key_value()?)));
            let (crowd, size, (number, (since, _))) =
                oldest.max_by_key(|(_, size, (number, _))| (*size, !**number))?;
            if size <= own + 1 && since.elapsed() < GRACE {
                return None;
            }
            let (crowd, number) = (crowd.clone(), *number);
            guests.remove(&crowd, number);
        }
        let (number, (keep, turned_out)) = (guests.next_number, oneshot::channel());
        guests
            .by_source
            .entry(source.clone())
            .or_default()
            .insert(number, (Instant::now(), keep));
        (guests.count, guests.next_number) = (guests.count + 1, number + 1);
        Some(Guest {
            lobby: self.clone(),
            source,
            number,
            turned_out,
        })
    }
}

impl<K: Ord> Guests<K> {
    fn remove(&mut self, source: &K, number: u64) {
        let Some(all) = self.by_source.get_mut(source) else {
            return;
        };
        self.count -= usize::from(all.remove(&number).is_some());
        if all.is_empty() {
            self.by_source.remove(source);
        }
    }
}

impl<K: Ord> Guest<K> {
    /// Nothing, if the time is up or the guest is turned out first.
    pub fn greet<T>(
        mut self,
        time: Duration,
        greeting: impl Future<Output = Option<T>>,
    ) -> impl Future<Output = Option<T>> {
        // In a box, so that a peer that stays for months does not keep the room for its greeting.
        let greeting = Box::pin(greeting);
        async move {
            tokio::select! {
                greeted = timeout(time, greeting) => greeted.ok()?,
                _ = &mut self.turned_out => None,
            }
        }
    }
}

impl<K: Ord> Drop for Guest<K> {
    fn drop(&mut self) {
        self.lobby.guests.lock().remove(&self.source, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_in(guest: &mut Guest<u8>) -> bool {
        guest.turned_out.try_recv() == Err(oneshot::error::TryRecvError::Empty)
    }

    #[tokio::test(start_paused = true)]
    async fn a_crowd_gives_way_to_others_at_once_and_to_its_own_after_a_while() {
        let lobby = Lobby::new(4);
        let mut crowd = [0; 4].map(|source| lobby.enter(source).unwrap());
        assert!(lobby.enter(0).is_none());
        let mut other = lobby.enter(1).unwrap();
        assert_eq!(crowd.each_mut().map(is_in), [false, true, true, true]);

        tokio::time::sleep(GRACE).await;
        let later = Vec::from_iter((0..100).filter_map(|_| lobby.enter(0)));
        assert_eq!(
            (later.len(), is_in(&mut other), lobby.waiting()),
            (3, true, 4)
        );
        drop((crowd, other, later));
        assert!(lobby.waiting() == 0 && lobby.guests.lock().by_source.is_empty());
    }
}
