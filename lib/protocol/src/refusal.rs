use std::fmt;
use std::time::Duration;

use crate::POD_TOKEN_AUDIENCE;
use crate::text::printable;
use crate::wire::Refusal;

/// Why something was refused. The names appear in audit records and conditions, so they never change.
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

    // A part on the way is set up wrongly.
    BrokerKeyMismatch,
    BindingInvalid,
    StoreUntrusted,
    StoreRejectsPort,
    StoreReplyInvalid,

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
}

impl Reason {
    /// Whether the cause can go away with nobody changing this workload or its grant.
    fn may_pass(self) -> bool {
        use Reason::*;
        matches!(
            self,
            Busy | ApiServerUnavailable
                | PodAddressPending
                | AgentNotReady
                | NotIntroduced
                | ClusterSuspended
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
        )
    }

    /// A refusal that says what failed, and what to do about it.
    pub fn refuse(self, message: impl fmt::Display, next_step: impl fmt::Display) -> Refusal {
        Refusal {
            reason: format!("{self:?}"),
            message: message.to_string(),
            next_step: next_step.to_string(),
            retry: self.may_pass(),
            ..Refusal::default()
        }
    }
}

impl Refusal {
    /// The answer past a limit.
    pub fn busy(message: impl fmt::Display, wait: Duration) -> Self {
        let retry_after_milliseconds = wait.as_millis().try_into().unwrap_or(u32::MAX);
        Self {
            retry_after_milliseconds,
            ..Reason::Busy.refuse(
                message,
                "If this lasts, see the limits in docs/production.md.",
            )
        }
    }

    /// `why` ends the sentence "the pod token …".
    pub fn bad_pod_token(why: &str) -> Self {
        let next_step = format!(
            "Mount a projected service account token with the audience {POD_TOKEN_AUDIENCE}."
        );
        Reason::PodTokenInvalid.refuse(format!("the pod token {why}"), next_step)
    }

    /// A peer cannot put a wrapper to sleep for long.
    pub fn retry_after(&self) -> Duration {
        Duration::from_millis(self.retry_after_milliseconds.into()).min(Duration::from_secs(30))
    }

    pub fn is(&self, reason: Reason) -> bool {
        self.reason == format!("{reason:?}")
    }

    /// Whether this is the final word on a binding, so that only a new introduction helps.
    pub fn ends_introduction(&self) -> bool {
        use Reason::*;
        [
            IntroductionExpired,
            IntroductionUsed,
            IntroductionUnknown,
            BindingInvalid,
            ClusterRevoked,
        ]
        .into_iter()
        .any(|it| self.is(it))
    }

    /// The cause and the next step on one line, for logs and conditions.
    pub fn one_line(&self) -> String {
        self.to_string().replacen("\n  ", " ", 1)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&self.message))?;
        if !self.request_id.is_empty() {
            write!(f, " (request {})", printable(&self.request_id))?;
        }
        f.write_str(".")?;
        if !self.next_step.is_empty() {
            write!(f, "\n  {}", printable(&self.next_step))?;
        }
        Ok(())
    }
}

impl std::error::Error for Refusal {}
