//! What the proxy counts. No label has a bucket's or an object's name.

use std::sync::atomic::{AtomicU64, Ordering};

use cloudtaser_monitoring::{Counters, Scrape, labels};

use crate::eu::data_keys::DataKeys;
use crate::s3::error::{Error, NOT_AUTHENTIC};

#[derive(Default)]
pub struct Metrics {
    requests: Counters,
    encrypted: AtomicU64,
    decrypted: AtomicU64,
    refused_objects: AtomicU64,
}

impl Metrics {
    pub fn count_request(&self, operation: &str, status: u16) {
        self.requests
            .get_or_create(&labels([("operation", &operation), ("status", &status)]))
            .inc();
    }

    pub fn count_encrypted(&self, bytes: u64) {
        self.encrypted.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn count_decrypted(&self, bytes: u64) {
        self.decrypted.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Logs the faults that are not the client's own.
    pub fn note_error(&self, object: &str, error: &Error) {
        if error.code == NOT_AUTHENTIC {
            self.refused_objects.fetch_add(1, Ordering::Relaxed);
            tracing::warn!(?object, "{error}");
        } else if error.status.is_server_error() {
            tracing::warn!(?object, "{error}");
        } else {
            tracing::debug!(?object, code = ?error.code, "refused a request");
        }
    }

    pub fn measure(&self, keys: &DataKeys, scrape: &mut Scrape) {
        let count = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        scrape.add("requests", "Clients' requests", self.requests.clone());
        let bytes = [
            ("encrypted", &self.encrypted),
            ("decrypted", &self.decrypted),
        ];
        scrape.counter(
            "bytes",
            "Content that has passed",
            bytes.map(|(direction, bytes)| (labels([("direction", &direction)]), count(bytes))),
        );
        scrape.counter(
            "refused_objects",
            "Reads of an object that is altered, not encrypted or under an unusable key",
            [(labels([]), count(&self.refused_objects))],
        );
        let granted_keys = keys.granted_keys().iter();
        scrape.gauge(
            "key_usable",
            "Whether the Port has confirmed the grant lately",
            granted_keys.map(|key| (labels([("key", &key.path)]), key.is_usable())),
        );
    }
}
