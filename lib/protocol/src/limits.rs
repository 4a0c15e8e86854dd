//! The sizes and times that more than one part relies on. `docs/reference/protocol.md` lists them for users.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// The most paths in one request.
pub const MAX_PATHS: usize = 128;
pub const MAX_PATH_BYTES: usize = 512;
/// The most variables in one delivery, and so the most entries in an env-map.
pub const MAX_VARIABLES: usize = 4096;
pub const MAX_FILES: usize = 128;
/// The limit for a field's name, a variable's name and a file's path.
pub const MAX_NAME_BYTES: usize = 512;
/// The most parameters in one call.
pub const MAX_PARAMETERS: usize = 32;
/// For the JSON pointer to one part of a document.
pub const MAX_POINTER_BYTES: usize = 2 * KIB;
/// The limit for all names and values of one delivery together. Linux gives a whole environment 2 MiB by default.
pub const MAX_DELIVERY_BYTES: usize = 4 * MIB;

pub const MAX_REQUEST_FRAME: usize = MIB;
/// This has room for a full delivery, the few bytes that the encoding adds to each variable, and the tickets.
pub const MAX_REPLY_FRAME: usize = MAX_DELIVERY_BYTES + 64 * MAX_VARIABLES + 2 * KIB * MAX_PATHS;
/// The limit for every other message. The largest are a binding and the admissions of some 1,900 clusters.
pub const MAX_CONTROL_FRAME: usize = 128 * KIB;

pub const MAX_RELAYS: usize = 16;
pub const MAX_PORTS: usize = 16;
/// The limit for a cluster's token-signing keys. One RSA key takes under 1 KiB.
pub const MAX_SIGNING_KEYS_BYTES: usize = 64 * KIB;

/// How far the clocks of a cluster and a Port may differ.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);
/// A voucher is used the moment it is issued, so this only has to cover one slow request.
pub const VOUCHER_LIFETIME: Duration = Duration::from_secs(120);

// TCP keepalive between a wrapper and its broker. The kernel sends the probes, so an idle wrapper never wakes.
pub const KEEPALIVE_IDLE: Duration = Duration::from_secs(15);
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(5);
pub const KEEPALIVE_PROBES: u32 = 3;
