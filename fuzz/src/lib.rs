//! Each target gives its input to a group of parsers. None may panic, and what one accepts must keep its rules.
#![allow(clippy::unwrap_used)]

mod audit_file;
mod containers;
mod credentials;
mod grants_file;
mod kernel;
mod names;
mod pod;
mod references;
mod s3;
mod stand_ins;
mod store;
mod templates;
mod volumes;
mod wire;

/// Returns how many of its parsers accepted the input.
pub type Target = fn(&[u8]) -> usize;

/// Each has a folder of that name in `seeds/`.
pub const TARGETS: [(&str, Target); 14] = [
    ("audit-file", audit_file::run),
    ("containers", containers::run),
    ("credentials", credentials::run),
    ("grants-file", grants_file::run),
    ("kernel", kernel::run),
    ("names", names::run),
    ("pod", pod::run),
    ("references", references::run),
    ("s3", s3::run),
    ("stand-ins", stand_ins::run),
    ("store", store::run),
    ("templates", templates::run),
    ("volumes", volumes::run),
    ("wire", wire::run),
];

fn accepted<const N: usize>(outcomes: [bool; N]) -> usize {
    outcomes.into_iter().filter(|accepted| *accepted).count()
}

// A program is no library, so its parsers are compiled in here, under the names that they know each other by.
#[allow(dead_code)]
#[path = "../../operator/src/admission"]
mod admission {
    pub mod patch {
        pub mod resources;
    }
    #[allow(unused_imports)]
    pub mod plan {
        pub mod stand_ins;
    }
    pub mod pod {
        pub mod declared;
        pub mod layout;
        pub mod mesh;
        pub mod references;
    }
    pub mod request;
}
#[allow(dead_code)]
#[path = "../../wrapper/src/failure.rs"]
mod failure;
#[allow(dead_code)]
#[path = "../../operator/src/failure_events.rs"]
mod failure_events;
#[allow(dead_code)]
#[path = "../../volume-plugin/src/header.rs"]
mod header;
#[allow(dead_code)]
#[path = "../../node-service/src/kubelet.rs"]
mod kubelet;
#[allow(dead_code)]
#[path = "../../node-agent/src/layout.rs"]
mod layout;
#[allow(dead_code)]
#[path = "../../lib/link/src/tunnel/packets.rs"]
mod packets;
#[allow(dead_code)]
#[path = "../../portd/src/callers/pod_token.rs"]
mod pod_token;
#[path = "../../node-agent/src/record.rs"]
#[allow(dead_code)]
mod record;
#[path = "../../wrapper/src/score/region.rs"]
mod region;
#[path = "../../operator/src/image_registry"]
mod image_registry {
    pub mod challenge;
}
#[allow(dead_code)]
#[path = "../../wrapper/src/settings/mod.rs"]
mod settings;
#[path = "../../portd/src/signing_keys"]
mod signing_keys {
    pub mod key_set;
}
#[allow(dead_code)]
#[path = "../../cli/src/source"]
mod source {
    pub mod grant_terms;
    pub mod grants {
        pub mod file;
    }
}
#[path = "../../wrapper/src/stand_in_values.rs"]
mod stand_in_values;
#[path = "../../cli/src/target/migrate/store_reference.rs"]
mod store_reference;
#[allow(dead_code)]
#[path = "../../cli/src/target/migrate/template.rs"]
mod template;
#[allow(dead_code)]
#[path = "../../node-agent/src/vectors.rs"]
mod vectors;
