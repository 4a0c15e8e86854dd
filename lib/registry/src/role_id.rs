//! Names one role among those of all clusters.

use std::fmt;
use std::str::FromStr;

use cloudtaser_protocol::{Invalid, Label, RoleName};

use crate::page::PageNumber;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoleId {
    pub cluster: Label,
    pub role: RoleName,
}

impl RoleId {
    pub fn new(cluster: &Label, role: &RoleName) -> Self {
        Self {
            cluster: cluster.clone(),
            role: role.clone(),
        }
    }

    /// The page that has the role's rows in each table. Work on many roles writes fewer records in this order.
    pub fn page(&self) -> PageNumber {
        PageNumber::of(&self.to_string())
    }
}

impl FromStr for RoleId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (cluster, role) = text.split_once('.').unwrap_or((text, ""));
        Ok(Self {
            cluster: cluster.parse()?,
            role: role.parse()?,
        })
    }
}

/// As the store names it.
impl fmt::Display for RoleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.cluster, self.role)
    }
}
