//! Names that end up in store roles, policies, file names and shell commands, checked once on entry.

use std::fmt;
use std::str::FromStr;

use crate::Invalid;
use crate::text::clipped;

/// A lower-case DNS label: the name of a cluster, tenant or namespace.
///
/// The store's role names ignore case, and a dot in a cluster's name would reach another cluster's roles.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Label(String);

impl Label {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Label {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        checked(text, 63, "-").map(Self)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A role within one cluster. The store knows it as `<cluster>.<role>`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleName(pub(crate) String);

impl RoleName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for RoleName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        // Room for the longest default: a namespace, a dot and a service account.
        checked(text, 63 + 1 + 253, "-._").map(Self)
    }
}

impl fmt::Display for RoleName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A service account in a namespace, written `NAMESPACE/SERVICE_ACCOUNT`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Workload {
    namespace: Label,
    service_account: String,
}

impl Workload {
    pub fn new(namespace: &str, service_account: &str) -> Result<Self, Invalid> {
        Ok(Self {
            namespace: namespace.parse()?,
            service_account: checked(service_account, 253, "-.")?,
        })
    }

    pub fn namespace(&self) -> &str {
        self.namespace.as_str()
    }

    pub fn service_account(&self) -> &str {
        &self.service_account
    }

    /// No two workloads share one, since a namespace has no dot.
    pub fn default_role(&self) -> RoleName {
        RoleName(format!("{}.{}", self.namespace, self.service_account))
    }
}

impl FromStr for Workload {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespace, service_account) = text.split_once('/').ok_or_else(|| {
            Invalid(format!(
                "{:?} is not NAMESPACE/SERVICE_ACCOUNT, such as shop/default",
                clipped(text, 80)
            ))
        })?;
        Self::new(namespace, service_account)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.service_account)
    }
}

/// Where a store's Kubernetes auth method is mounted, such as `kubernetes/gke-prod`. It may be written with `auth/`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuthPath(String);

impl AuthPath {
    /// What printed commands call its cluster: the last segment.
    pub fn cluster(&self) -> String {
        format!(
            "{:.63}",
            self.0
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .replace(['.', '_'], "-")
        )
    }
}

impl FromStr for AuthPath {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let path = crate::text::trim(text).trim_matches('/');
        let path = path.strip_prefix("auth/").unwrap_or(path);
        path.split('/')
            .try_for_each(|segment| checked(segment, 128, "-._").map(drop))
            .map(|()| Self(path.into()))
    }
}

impl fmt::Display for AuthPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn checked(text: &str, max_bytes: usize, inner: &str) -> Result<String, Invalid> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let valid = text.len() <= max_bytes
        && text.starts_with(plain)
        && text.ends_with(plain)
        && !text.contains("..")
        && text.chars().all(|c| plain(c) || inner.contains(c));
    if valid {
        return Ok(text.to_owned());
    }
    Err(Invalid(format!(
        "{:?} is not a valid name: use up to {max_bytes} lower-case letters and digits, with {inner:?} only inside",
        clipped(text, 80)
    )))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_cluster_name_cannot_reach_another_clusters_roles() {
        assert!("prod-us".parse::<Label>().is_ok());
        for name in [
            "prod.us",
            "Prod",
            "",
            "-a",
            "a-",
            "a/b",
            "a b",
            &"a".repeat(64),
        ] {
            assert!(name.parse::<Label>().is_err(), "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn default_roles_are_valid_and_never_shared(a in "[ab.-]{1,3}/[ab.-]{1,3}", b in "[ab.-]{1,3}/[ab.-]{1,3}") {
            if let (Ok(a), Ok(b)) = (a.parse::<Workload>(), b.parse::<Workload>()) {
                prop_assert_eq!(a.default_role().to_string().parse(), Ok(a.default_role()));
                prop_assert_eq!(a == b, a.default_role() == b.default_role());
            }
        }
    }
}
