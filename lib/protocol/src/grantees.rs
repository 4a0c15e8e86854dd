//! Whom a grant is for: one service account, or those of a list or a pattern of namespaces.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::HEXLOWER;

use crate::text::{clipped, trim};
use crate::{Invalid, RoleName, Workload};

/// Starts the name of a role that Ports use without being asked. No default role does, since a namespace has no '_'.
pub const SHARED_ROLE_PREFIX: &str = "shared_";

/// Written `NAMESPACE[,NAMESPACE…]/SERVICE_ACCOUNT`, where `*` stands for any text within a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grantees {
    pub namespaces: BTreeSet<String>,
    pub service_account: String,
}

impl Grantees {
    pub fn only(&self) -> Option<Workload> {
        self.to_string().parse().ok()
    }

    /// Each is `NAMESPACE/SERVICE_ACCOUNT`, for [`wildmatch`].
    pub fn patterns(&self) -> Vec<String> {
        self.namespaces
            .iter()
            .map(|namespace| format!("{namespace}/{}", self.service_account))
            .collect()
    }

    /// The same grantees always get the same role, so a second grant adds to the first.
    pub fn default_role(&self) -> RoleName {
        match self.only() {
            Some(only) => only.default_role(),
            None => RoleName::shared_for(&self.to_string()),
        }
    }
}

impl RoleName {
    /// A role that Ports use without being asked. The same `purpose` always gives the same one.
    pub fn shared_for(purpose: &str) -> Self {
        let hash = HEXLOWER.encode(digest(&SHA256, purpose.as_bytes()).as_ref());
        Self(format!("{SHARED_ROLE_PREFIX}{hash:.16}"))
    }

    pub fn is_shared(&self) -> bool {
        self.0.starts_with(SHARED_ROLE_PREFIX)
    }
}

impl From<&Workload> for Grantees {
    fn from(only: &Workload) -> Self {
        Self {
            namespaces: [only.namespace().into()].into(),
            service_account: only.service_account().into(),
        }
    }
}

impl FromStr for Grantees {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespaces, account) = text.split_once('/').ok_or_else(|| {
            Invalid(format!(
                "{:?} is not NAMESPACE/SERVICE_ACCOUNT, such as shop/default",
                clipped(text, 80)
            ))
        })?;
        let namespaces = BTreeSet::from_iter(
            namespaces
                .split(',')
                .map(|namespace| trim(namespace).to_owned()),
        );
        for namespace in &namespaces {
            Workload::new(&namespace.replace('*', "x"), &account.replace('*', "x"))?;
        }
        Ok(Self {
            namespaces,
            service_account: account.into(),
        })
    }
}

impl fmt::Display for Grantees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}/{}",
            Vec::from_iter(self.namespaces.iter().map(String::as_str)).join(","),
            self.service_account
        )
    }
}

/// As the store matches a bound claim: `*` stands for any text.
pub fn wildmatch(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(start)
        .and_then(|text| text.strip_suffix(end));
    inner
        .and_then(|inner| {
            middle
                .split('*')
                .try_fold(inner, |left, part| Some(left.split_once(part)?.1))
        })
        .is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_wildcard_stays_within_its_name(text in "[ab*,-]{1,5}/[ab*]{1,2}", workload in "[ab]{1,2}/[ab]{1,2}") {
            if let (Ok(grantees), Some((namespace, account))) = (text.parse::<Grantees>(), workload.split_once('/')) {
                let by_name = grantees.namespaces.iter().any(|it| wildmatch(it, namespace))
                    && wildmatch(&grantees.service_account, account);
                prop_assert_eq!(grantees.patterns().iter().any(|it| wildmatch(it, &workload)), by_name);
                prop_assert_eq!(grantees.default_role().to_string().parse(), Ok(grantees.default_role()));
                prop_assert_eq!(grantees.to_string().parse(), Ok(grantees));
            }
        }
    }
}
