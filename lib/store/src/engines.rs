//! What a workload can do with a path, by the engine that is mounted there.

use cloudtaser_protocol::call::Operation;

use crate::error::ReadError;
use crate::mount::{Mount, MountKind};

/// The first segments below which an engine only takes writes.
const WRITE_ONLY: [(&str, &[&str]); 5] = [
    (
        "database",
        &["reload", "reset", "rotate-role", "rotate-root"],
    ),
    ("kubernetes", &["creds"]),
    ("ldap", &["rotate-role", "rotate-root"]),
    ("ssh", &["creds", "issue", "lookup", "sign", "verify"]),
    (
        "transit",
        &[
            "datakey", "decrypt", "encrypt", "hash", "hmac", "random", "rewrap", "sign", "verify",
        ],
    ),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PathKind {
    KeyValue,
    /// The store changes its password by itself, and reading it changes nothing.
    StaticRole,
    /// A read may mint credentials.
    Other,
    /// It takes a call, and cannot be read.
    Certificate(Operation),
    /// A read gives its settings. Through a Port, it also makes and unwraps data keys.
    TransitKey,
}

impl Mount {
    /// Refuses a path, or a pattern of paths, in this mount that could never give a workload anything.
    pub fn kind_of(&self, path: &str) -> Result<PathKind, ReadError> {
        self.check(path)?;
        let MountKind::Other(engine) = &self.kind else {
            return Ok(PathKind::KeyValue);
        };
        let mount = &self.path;
        let within = path.strip_prefix(mount).unwrap_or(path);
        if engine == "pki"
            && let Some(operation) = Operation::below_mount(within)
        {
            return Ok(PathKind::Certificate(operation));
        }
        let (first, rest) = within.split_once('/').unwrap_or((within, ""));
        let unusable = |cause: &str, next_step: String| {
            Err(ReadError::Unusable {
                cause: cause.into(),
                next_step,
            })
        };
        match (engine.as_str(), first) {
            ("pki", "cert") if !rest.contains("/raw") => Ok(PathKind::Other),
            ("pki", "issuer") if rest.ends_with("/json") || !rest.contains('/') => {
                Ok(PathKind::Other)
            }
            ("pki", _) => unusable(
                "of a PKI engine, a workload can only use a role and read certificates",
                format!("Use {mount}sign/ROLE for a certificate, or {mount}cert/ca for the CA's."),
            ),
            ("transit", "keys") if !rest.is_empty() && !rest.contains('/') => {
                Ok(PathKind::TransitKey)
            }
            ("database", "static-creds")
            | ("aws", "static-creds")
            | ("ldap" | "openldap", "static-cred") => Ok(PathKind::StaticRole),
            ("database", "roles" | "config") => unusable(
                "it holds settings, and no credentials",
                format!("Use {mount}creds/ROLE."),
            ),
            ("database", "static-roles") => unusable(
                "it holds settings, and no credentials",
                format!("Use {mount}static-creds/{rest}."),
            ),
            _ if is_write_only(engine, first) => unusable(
                "it only takes a write, which no workload can ask for",
                "Use a path that `bao read` can read.".into(),
            ),
            _ => Ok(PathKind::Other),
        }
    }
}

fn is_write_only(engine: &str, first_segment: &str) -> bool {
    WRITE_ONLY
        .iter()
        .any(|(name, segments)| *name == engine && segments.contains(&first_segment))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_engine_and_not_the_spelling_decides_what_a_path_is() {
        let other = |engine: &str| MountKind::Other(engine.into());
        for (kind, within, expected) in [
            (MountKind::Kv1, "sign/web", Some(PathKind::KeyValue)),
            (MountKind::Kv1, "static-creds/app", Some(PathKind::KeyValue)),
            (
                other("pki"),
                "sign/web",
                Some(PathKind::Certificate(Operation::Sign)),
            ),
            (other("pki"), "cert/ca", Some(PathKind::Other)),
            (other("pki"), "cert/ca/raw/pem", None),
            (other("pki"), "issuer/default/sign-verbatim", None),
            (other("pki"), "*", None),
            (other("ssh"), "sign/web", None),
            (
                other("database"),
                "static-creds/app",
                Some(PathKind::StaticRole),
            ),
            (other("database"), "static-roles/app", None),
            (other("database"), "*", Some(PathKind::Other)),
            (other("a-plugin"), "sign/web", Some(PathKind::Other)),
        ] {
            let mount = Mount {
                path: "team/m/".into(),
                kind,
            };
            assert_eq!(
                mount.kind_of(&format!("team/m/{within}")).ok(),
                expected,
                "{within}"
            );
        }
    }
}
