//! What a Port can do that the first release could not. A Port ignores the parts of a request that it does not know, so
//! each announces its features, and the broker chooses one that has what a request needs.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Certificates,
    Exec,
    Pulls,
    Templates,
    StandIns,
    StaticRoles,
    TransitKeys,
    Volumes,
}

impl Feature {
    pub const ALL: [Self; 8] = [
        Self::Certificates,
        Self::Exec,
        Self::Pulls,
        Self::Templates,
        Self::StandIns,
        Self::StaticRoles,
        Self::TransitKeys,
        Self::Volumes,
    ];

    /// Both on the wire and in messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Certificates => "certificates",
            Self::Exec => "exec records",
            Self::Pulls => "image pulls",
            Self::Templates => "templates",
            Self::StandIns => "stand-ins",
            Self::StaticRoles => "static roles",
            Self::TransitKeys => "Transit keys",
            Self::Volumes => "shielded volumes",
        }
    }

    pub fn names(features: &[Self]) -> Vec<String> {
        features
            .iter()
            .map(|feature| feature.name().into())
            .collect()
    }
}
