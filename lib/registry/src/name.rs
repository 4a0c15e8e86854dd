//! The names of the records that a Port follows.

use std::fmt;

use cloudtaser_protocol::Label;

use crate::page::PageNumber;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordName {
    Roster,
    Withdrawals(PageNumber),
    /// No cluster's name has a dot, so these are no cluster's record.
    SharedGrants(Label, PageNumber),
    Cluster(Label),
}

impl RecordName {
    /// Whose record or shared grants it is.
    pub fn cluster(&self) -> Option<&Label> {
        match self {
            Self::Cluster(cluster) | Self::SharedGrants(cluster, _) => Some(cluster),
            Self::Roster | Self::Withdrawals(_) => None,
        }
    }

    /// Nothing for a record of another tool, or of a later release.
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once('/') {
            None if text == "roster" => Some(Self::Roster),
            Some(("withdrawals", page)) => Some(Self::Withdrawals(PageNumber::parse(page)?)),
            Some(("clusters", name)) => match name.split_once(".shared-") {
                Some((cluster, page)) => Some(Self::SharedGrants(
                    cluster.parse().ok()?,
                    PageNumber::parse(page)?,
                )),
                None => name.parse().ok().map(Self::Cluster),
            },
            _ => None,
        }
    }
}

impl fmt::Display for RecordName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roster => f.write_str("roster"),
            Self::Withdrawals(page) => write!(f, "withdrawals/{page}"),
            Self::SharedGrants(cluster, page) => write!(f, "clusters/{cluster}.shared-{page}"),
            Self::Cluster(cluster) => write!(f, "clusters/{cluster}"),
        }
    }
}
