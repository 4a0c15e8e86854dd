//! Whom a grant is for: one service account, or those of a list or a pattern of namespaces.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::names::split_workload;
use crate::text::trim;
use crate::{Invalid, RoleName, Workload};

/// Written `NAMESPACE[,NAMESPACE…]/SERVICE_ACCOUNT`, where `*` stands for any text within a name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grantees {
    pub namespaces: BTreeSet<String>,
    pub service_account: String,
}

impl Grantees {
    /// The one workload that this names, if it has neither a list nor a wildcard.
    pub fn single_workload(&self) -> Option<Workload> {
        self.to_string().parse().ok()
    }

    /// One `NAMESPACE/SERVICE_ACCOUNT` for each namespace, as patterns for [`crate::wildmatch`].
    pub fn patterns(&self) -> Vec<String> {
        self.namespaces
            .iter()
            .map(|namespace| format!("{namespace}/{}", self.service_account))
            .collect()
    }

    /// The same grantees always get the same role, so a second grant adds to the first.
    pub fn default_role(&self) -> RoleName {
        match self.single_workload() {
            Some(workload) => workload.default_role(),
            None => RoleName::shared_for(&self.to_string()),
        }
    }
}

impl From<&Workload> for Grantees {
    fn from(workload: &Workload) -> Self {
        Self {
            namespaces: [workload.namespace().into()].into(),
            service_account: workload.service_account().into(),
        }
    }
}

impl FromStr for Grantees {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespaces, account) = split_workload(text)?;
        let namespaces: BTreeSet<_> = namespaces
            .split(',')
            .map(|name| trim(name).to_owned())
            .collect();
        for namespace in &namespaces {
            // A pattern is valid if it would be a valid name with a letter in place of each wildcard.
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
        let namespaces: Vec<_> = self.namespaces.iter().map(String::as_str).collect();
        write!(f, "{}/{}", namespaces.join(","), self.service_account)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wildmatch;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_wildcard_stays_within_its_name(text in "[ab*,-]{1,5}/[ab*]{1,2}", workload in "[ab]{1,2}/[ab]{1,2}") {
            if let (Ok(grantees), Some((namespace, account))) = (text.parse::<Grantees>(), workload.split_once('/')) {
                let by_name = grantees.namespaces.iter().any(|pattern| wildmatch(pattern, namespace))
                    && wildmatch(&grantees.service_account, account);
                prop_assert_eq!(grantees.patterns().iter().any(|pattern| wildmatch(pattern, &workload)), by_name);
                prop_assert_eq!(grantees.default_role().to_string().parse(), Ok(grantees.default_role()));
                prop_assert_eq!(grantees.to_string().parse(), Ok(grantees));
            }
        }
    }
}
