//! Why something was refused, as data. A program decides by these, and never by a refusal's sentences.

/// The part on the way from a client to the store that a fault lies with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Client,
    Dns,
    Broker,
    Relay,
    Port,
    Store,
}

/// The names appear on the wire, in audit records and in conditions. `golden/reasons.txt` pins them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    // The request itself.
    Malformed,
    TooLarge,

    // Who asks.
    PodTokenInvalid,
    PodGone,
    PodAddressMismatch,
    UnknownContainer,
    NotFirstProcess,
    AlreadyWatched,
    NotEnforced,
    ExecNotAllowed,
    OtherNode,
    VoucherInvalid,
    ClockSkew,
    UnknownCluster,
    ClusterSuspended,
    ClusterRevoked,
    IntroductionExpired,
    IntroductionUsed,
    IntroductionUnknown,

    // What is asked for.
    PathInvalid,
    NoGrant,
    PathDenied,
    PathMissing,
    PathDeleted,
    LeaseUnattended,
    LeasesOfTwoRoles,
    StoreNotAllowed,
    TicketDead,
    FieldMissing,
    FieldAmbiguous,
    FieldUnusable,
    CertificateRefused,
    StandInUnusable,
    KeyUnusable,
    ClaimUnusable,
    VolumeNotNew,
    VolumeUnreadable,
    VolumeKeyDestroyed,

    // A part on the way is set up wrongly.
    BrokerKeyMismatch,
    BindingInvalid,
    StoreUntrusted,
    StoreRejectsPort,
    StoreReplyInvalid,
    PortOutdated,

    // What the Port records of its own work.
    RevocationFailed,
    RevocationUnconfirmed,
    StoreRestored,

    // A part on the way is not there at the moment.
    Busy,
    ApiServerUnavailable,
    PodAddressPending,
    AgentNotReady,
    NotIntroduced,
    DnsUnavailable,
    BrokerUnreachable,
    RelayUnreachable,
    RelayKeyMismatch,
    NotAdmitted,
    PortUnreachable,
    PortKeyMismatch,
    StoreSealed,
    StoreUnavailable,
    StaleRead,
    SigningKeyUnknown,
    AuditUnavailable,
    BrokerOutdated,
    PortInCluster,
    NodeServiceNotReady,

    /// A name that this release does not know, from a later one.
    Other,
}

impl Reason {
    /// All but [`Self::Other`].
    pub const ALL: &[Self] = &[
        Self::Malformed,
        Self::TooLarge,
        Self::PodTokenInvalid,
        Self::PodGone,
        Self::PodAddressMismatch,
        Self::UnknownContainer,
        Self::NotFirstProcess,
        Self::AlreadyWatched,
        Self::NotEnforced,
        Self::ExecNotAllowed,
        Self::OtherNode,
        Self::VoucherInvalid,
        Self::ClockSkew,
        Self::UnknownCluster,
        Self::ClusterSuspended,
        Self::ClusterRevoked,
        Self::IntroductionExpired,
        Self::IntroductionUsed,
        Self::IntroductionUnknown,
        Self::PathInvalid,
        Self::NoGrant,
        Self::PathDenied,
        Self::PathMissing,
        Self::PathDeleted,
        Self::LeaseUnattended,
        Self::LeasesOfTwoRoles,
        Self::StoreNotAllowed,
        Self::TicketDead,
        Self::FieldMissing,
        Self::FieldAmbiguous,
        Self::FieldUnusable,
        Self::CertificateRefused,
        Self::StandInUnusable,
        Self::KeyUnusable,
        Self::ClaimUnusable,
        Self::VolumeNotNew,
        Self::VolumeUnreadable,
        Self::VolumeKeyDestroyed,
        Self::BrokerKeyMismatch,
        Self::BindingInvalid,
        Self::StoreUntrusted,
        Self::StoreRejectsPort,
        Self::StoreReplyInvalid,
        Self::PortOutdated,
        Self::RevocationFailed,
        Self::RevocationUnconfirmed,
        Self::StoreRestored,
        Self::Busy,
        Self::ApiServerUnavailable,
        Self::PodAddressPending,
        Self::AgentNotReady,
        Self::NotIntroduced,
        Self::DnsUnavailable,
        Self::BrokerUnreachable,
        Self::RelayUnreachable,
        Self::RelayKeyMismatch,
        Self::NotAdmitted,
        Self::PortUnreachable,
        Self::PortKeyMismatch,
        Self::StoreSealed,
        Self::StoreUnavailable,
        Self::StaleRead,
        Self::SigningKeyUnknown,
        Self::AuditUnavailable,
        Self::BrokerOutdated,
        Self::PortInCluster,
        Self::NodeServiceNotReady,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Malformed => "Malformed",
            Self::TooLarge => "TooLarge",
            Self::PodTokenInvalid => "PodTokenInvalid",
            Self::PodGone => "PodGone",
            Self::PodAddressMismatch => "PodAddressMismatch",
            Self::UnknownContainer => "UnknownContainer",
            Self::NotFirstProcess => "NotFirstProcess",
            Self::AlreadyWatched => "AlreadyWatched",
            Self::NotEnforced => "NotEnforced",
            Self::ExecNotAllowed => "ExecNotAllowed",
            Self::OtherNode => "OtherNode",
            Self::VoucherInvalid => "VoucherInvalid",
            Self::ClockSkew => "ClockSkew",
            Self::UnknownCluster => "UnknownCluster",
            Self::ClusterSuspended => "ClusterSuspended",
            Self::ClusterRevoked => "ClusterRevoked",
            Self::IntroductionExpired => "IntroductionExpired",
            Self::IntroductionUsed => "IntroductionUsed",
            Self::IntroductionUnknown => "IntroductionUnknown",
            Self::PathInvalid => "PathInvalid",
            Self::NoGrant => "NoGrant",
            Self::PathDenied => "PathDenied",
            Self::PathMissing => "PathMissing",
            Self::PathDeleted => "PathDeleted",
            Self::LeaseUnattended => "LeaseUnattended",
            Self::LeasesOfTwoRoles => "LeasesOfTwoRoles",
            Self::StoreNotAllowed => "StoreNotAllowed",
            Self::TicketDead => "TicketDead",
            Self::FieldMissing => "FieldMissing",
            Self::FieldAmbiguous => "FieldAmbiguous",
            Self::FieldUnusable => "FieldUnusable",
            Self::CertificateRefused => "CertificateRefused",
            Self::StandInUnusable => "StandInUnusable",
            Self::KeyUnusable => "KeyUnusable",
            Self::ClaimUnusable => "ClaimUnusable",
            Self::VolumeNotNew => "VolumeNotNew",
            Self::VolumeUnreadable => "VolumeUnreadable",
            Self::VolumeKeyDestroyed => "VolumeKeyDestroyed",
            Self::BrokerKeyMismatch => "BrokerKeyMismatch",
            Self::BindingInvalid => "BindingInvalid",
            Self::StoreUntrusted => "StoreUntrusted",
            Self::StoreRejectsPort => "StoreRejectsPort",
            Self::StoreReplyInvalid => "StoreReplyInvalid",
            Self::PortOutdated => "PortOutdated",
            Self::RevocationFailed => "RevocationFailed",
            Self::RevocationUnconfirmed => "RevocationUnconfirmed",
            Self::StoreRestored => "StoreRestored",
            Self::Busy => "Busy",
            Self::ApiServerUnavailable => "ApiServerUnavailable",
            Self::PodAddressPending => "PodAddressPending",
            Self::AgentNotReady => "AgentNotReady",
            Self::NotIntroduced => "NotIntroduced",
            Self::DnsUnavailable => "DnsUnavailable",
            Self::BrokerUnreachable => "BrokerUnreachable",
            Self::RelayUnreachable => "RelayUnreachable",
            Self::RelayKeyMismatch => "RelayKeyMismatch",
            Self::NotAdmitted => "NotAdmitted",
            Self::PortUnreachable => "PortUnreachable",
            Self::PortKeyMismatch => "PortKeyMismatch",
            Self::StoreSealed => "StoreSealed",
            Self::StoreUnavailable => "StoreUnavailable",
            Self::StaleRead => "StaleRead",
            Self::SigningKeyUnknown => "SigningKeyUnknown",
            Self::AuditUnavailable => "AuditUnavailable",
            Self::BrokerOutdated => "BrokerOutdated",
            Self::PortInCluster => "PortInCluster",
            Self::NodeServiceNotReady => "NodeServiceNotReady",
            Self::Other => "Other",
        }
    }

    pub fn from_name(name: &str) -> Self {
        let known = Self::ALL.iter().find(|reason| reason.name() == name);
        known.copied().unwrap_or(Self::Other)
    }

    /// Returns `None` for a reason that several parts give. The hop follows from the name, so no peer has to send it.
    pub fn hop(self) -> Option<Hop> {
        use Reason::*;
        match self {
            PathInvalid | FieldUnusable | LeaseUnattended | StandInUnusable => Some(Hop::Client),
            DnsUnavailable => Some(Hop::Dns),
            PodGone | PodAddressMismatch | UnknownContainer | NotFirstProcess
            | BrokerKeyMismatch | ApiServerUnavailable | PodAddressPending | AgentNotReady
            | BrokerUnreachable | NotIntroduced | BindingInvalid | BrokerOutdated
            | ExecNotAllowed | NodeServiceNotReady | ClaimUnusable => Some(Hop::Broker),
            RelayUnreachable | RelayKeyMismatch | NotAdmitted => Some(Hop::Relay),
            VoucherInvalid | ClockSkew | UnknownCluster | ClusterSuspended | ClusterRevoked
            | IntroductionExpired | IntroductionUsed | IntroductionUnknown | TicketDead
            | PortUnreachable | PortKeyMismatch | SigningKeyUnknown | AuditUnavailable
            | LeasesOfTwoRoles | PortOutdated | PortInCluster | VolumeNotNew | VolumeUnreadable
            | VolumeKeyDestroyed => Some(Hop::Port),
            NoGrant
            | PathDenied
            | PathMissing
            | PathDeleted
            | FieldMissing
            | FieldAmbiguous
            | StoreNotAllowed
            | StoreUntrusted
            | StoreRejectsPort
            | StoreReplyInvalid
            | RevocationFailed
            | RevocationUnconfirmed
            | StoreRestored
            | StoreSealed
            | StoreUnavailable
            | CertificateRefused
            | StaleRead
            | KeyUnusable => Some(Hop::Store),
            Malformed | TooLarge | PodTokenInvalid | AlreadyWatched | NotEnforced | Busy
            | Other | OtherNode => None,
        }
    }

    /// Whether the cause can go away with nobody changing this workload or its grant.
    pub(crate) fn may_pass(self) -> bool {
        use Reason::*;
        matches!(
            self,
            Busy | ApiServerUnavailable
                | NodeServiceNotReady
                | PodAddressPending
                | AgentNotReady
                | NotIntroduced
                | ClusterSuspended
                | PortInCluster
                | DnsUnavailable
                | BrokerUnreachable
                | RelayUnreachable
                | RelayKeyMismatch
                | NotAdmitted
                | PortUnreachable
                | PortKeyMismatch
                | StoreSealed
                | StoreUnavailable
                | StaleRead
                | SigningKeyUnknown
                | AuditUnavailable
                | BrokerOutdated
        )
    }
}
