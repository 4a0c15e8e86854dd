//! The data keys of one Transit key, and until when they may be used. It does no I/O, and reads no clock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::transit::version_of;
use tokio::sync::OnceCell;

const MAX_KEYS: usize = 4096;
/// A bucket gets a new data key this often. A reader has to unwrap each once.
const WRITING_PERIOD: Duration = Duration::from_secs(24 * 3600);

pub struct DataKey {
    pub key: Secret,
    pub wrapped: String,
}

/// Those who want the same key wait for one request to the Port.
pub type Slot = Arc<OnceCell<DataKey>>;

pub struct KeyCache {
    lifetime: Duration,
    /// When the last request began that the Port allowed.
    confirmed_at: Option<Instant>,
    pub latest_version: u32,
    /// By context, with the time of its first use.
    for_writing: HashMap<String, (Instant, Slot)>,
    /// By context and wrapped key.
    for_reading: HashMap<(String, String), Slot>,
}

impl KeyCache {
    pub fn new(lifetime: Duration) -> Self {
        Self {
            lifetime,
            confirmed_at: None,
            latest_version: 0,
            for_writing: HashMap::new(),
            for_reading: HashMap::new(),
        }
    }

    pub fn is_usable(&self, now: Instant) -> bool {
        self.confirmed_at
            .is_some_and(|confirmed| now < confirmed + self.lifetime)
    }

    pub fn wipe_if_expired(&mut self, now: Instant) {
        if self.confirmed_at.is_some() && !self.is_usable(now) {
            tracing::debug!("wiping data keys, since their grant was not confirmed in time");
            self.wipe();
        }
    }

    pub fn wipe(&mut self) {
        *self = Self::new(self.lifetime);
    }

    pub fn confirm(&mut self, asked_at: Instant, oldest_version: u32, latest_version: u32) {
        self.confirmed_at = self.confirmed_at.max(Some(asked_at));
        self.latest_version = latest_version;
        self.for_reading
            .retain(|(_, wrapped), _| version_of(wrapped) >= Some(oldest_version));
        self.for_writing.retain(|_, (since, slot)| {
            let is_outdated = slot
                .get()
                .is_some_and(|key| version_of(&key.wrapped) != Some(latest_version));
            !is_outdated && asked_at < *since + WRITING_PERIOD
        });
    }

    pub fn slot_for_writing(&mut self, context: &str, now: Instant) -> Slot {
        self.make_room(now);
        let (_, slot) = self
            .for_writing
            .entry(context.into())
            .or_insert_with(|| (now, Slot::default()));
        slot.clone()
    }

    pub fn slot_for_reading(&mut self, context: &str, wrapped: &str, now: Instant) -> Slot {
        self.make_room(now);
        self.for_reading
            .entry((context.into(), wrapped.into()))
            .or_default()
            .clone()
    }

    /// So what this proxy has written reads without the Port.
    pub fn note_for_reading(&mut self, context: &str, slot: &Slot) {
        if self.confirmed_at.is_some()
            && let Some(key) = slot.get()
        {
            self.for_reading
                .insert((context.into(), key.wrapped.clone()), slot.clone());
        }
    }

    fn make_room(&mut self, now: Instant) {
        self.wipe_if_expired(now);
        if self.for_reading.len() >= MAX_KEYS {
            self.for_reading.retain(|_, _| fastrand::bool());
        }
        if self.for_writing.len() >= MAX_KEYS {
            self.for_writing.retain(|_, _| fastrand::bool());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(300);
    const WRAPPED: &str = "vault:v1:x";

    fn filled(start: Instant) -> KeyCache {
        let mut cache = KeyCache::new(LIFETIME);
        let slot = cache.slot_for_writing("b", start);
        cache.confirm(start, 1, 1);
        assert!(
            slot.set(DataKey {
                key: Secret::default(),
                wrapped: WRAPPED.into()
            })
            .is_ok()
        );
        cache.note_for_reading("b", &slot);
        cache
    }

    fn has(cache: &mut KeyCache, now: Instant) -> (bool, bool) {
        (
            cache.slot_for_writing("b", now).initialized(),
            cache.slot_for_reading("b", WRAPPED, now).initialized(),
        )
    }

    #[test]
    fn keys_last_from_the_last_confirmation_and_no_longer() {
        let start = Instant::now();
        let mut cache = filled(start);
        cache.confirm(start + LIFETIME / 2, 1, 1);
        assert_eq!(has(&mut cache, start + LIFETIME), (true, true));
        assert!(cache.is_usable(start + LIFETIME));
        assert!(!cache.is_usable(start + LIFETIME * 3 / 2));
        assert_eq!(has(&mut cache, start + LIFETIME * 3 / 2), (false, false));
    }

    #[test]
    fn a_rotation_ends_writing_and_a_retired_version_ends_reading() {
        let start = Instant::now();
        for (oldest, latest, expected) in [(1, 2, (false, true)), (2, 2, (false, false))] {
            let mut cache = filled(start);
            cache.confirm(start, oldest, latest);
            assert_eq!(has(&mut cache, start), expected);
        }
    }
}
