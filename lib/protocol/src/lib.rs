//! What CloudTaser's parts agree on: keys, names, introductions, vouchers, messages and TLS settings.
//!
//! Nothing here opens a socket or reads a clock. `docs/reference/protocol.md` gives the order of the messages.

pub mod call;
pub mod frame;
pub mod image;
pub mod introduction;
pub mod launch;
pub mod limits;
pub mod machine;
pub mod node;
pub mod s3;
pub mod score;
pub mod signals;
pub mod signing_keys;
pub mod stand_ins;
pub mod text;
pub mod ticket;
pub mod tls;
pub mod transit;
pub mod volume;
pub mod voucher;

mod direct_store;
mod env_map;
mod feature;
mod file_map;
#[cfg(test)]
mod golden;
mod grantees;
mod invalid;
mod keys;
mod names;
mod path;
mod reason;
mod refusal;
mod roster;
mod secret;
mod selection;
mod signed;
mod wanted_document;
mod wanted_field;
mod wildcard;

/// The messages, generated from `proto/cloudtaser.proto`.
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/cloudtaser.v1.rs"));
}

pub use env_map::Mapping;
pub use feature::Feature;
pub use file_map::FileMapping;
pub use grantees::Grantees;
pub use invalid::Invalid;
pub use keys::{PublicKey, SecretKey, random_bytes};
pub use names::{AuthPath, Label, RoleName, SHARED_ROLE_PREFIX, Workload};
pub use path::{PathPattern, REGISTRY_MOUNT, SecretPath, covers, includes, is_pattern};
pub use reason::{Hop, Reason};
pub use roster::{Relay, RelayAddress, Roster};
pub use secret::Secret;
pub use selection::Selection;
pub use wanted_document::{WantedDocument, pointer_to};
pub use wanted_field::WantedField;
pub use wildcard::wildmatch;
pub use wire::Refusal;

/// The audience that a pod token must carry.
pub const POD_TOKEN_AUDIENCE: &str = "cloudtaser";

/// Gives a type that has `FromStr` and `Display` the same form in JSON and TOML.
macro_rules! serde_as_text {
    ($($name:ty),+) => {$(
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let text = String::deserialize(deserializer)?;
                text.parse().map_err(serde::de::Error::custom)
            }
        }
    )+};
}
serde_as_text!(
    Grantees,
    Label,
    PathPattern,
    PublicKey,
    RelayAddress,
    RoleName,
    SecretPath
);

/// Property tests run from one seed, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
