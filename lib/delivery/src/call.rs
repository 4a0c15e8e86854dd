//! Asks for a certificate with a workload's tokens. The store's role decides which names it may have.

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::wire::{CallReply, FetchRequest};
use cloudtaser_protocol::{Reason, Refusal, RoleName, SecretPath, Workload};
use cloudtaser_store::{Certificate, IssueError, Store, StoreError};
use tracing::debug;

use crate::advice::Advice;
use crate::login::Login;

pub struct CertificateRequest<'a> {
    pub store: &'a Store,
    pub call: &'a Call,
    pub wants_private_key: bool,
    pub workload: &'a Workload,
    /// These two are as for a [`crate::Reader`].
    pub remedy: &'a (dyn Fn(&[SecretPath]) -> String + Sync),
    pub refusal_for_error: fn(StoreError) -> Refusal,
}

pub struct Called {
    /// A certificate that the store has issued can still be withheld.
    pub reply: Result<CallReply, Refusal>,
    /// It is absent if the reply only demands another key.
    pub serial_number: Option<String>,
    pub shared_role: Option<RoleName>,
}

pub fn call_of(request: &FetchRequest) -> Result<Call, Refusal> {
    Call::from_wire(request.call.as_ref()).map_err(|error| Reason::PathInvalid.refuse(error, ""))
}

impl CertificateRequest<'_> {
    /// Asks with the first login that the store does not deny.
    pub async fn send(&self, logins: &[Login]) -> Result<Called, Refusal> {
        let path = &self.call.path;
        for login in logins.iter().filter(|login| login.paths.contains(path)) {
            match self.store.issue_certificate(&login.token, self.call).await {
                Ok(certificate) => {
                    return Ok(Called {
                        reply: self.reply_with(&certificate),
                        serial_number: Some(certificate.serial_number),
                        shared_role: login.shared_role.clone(),
                    });
                }
                Err(IssueError::NeedsAnotherKey(demand)) => {
                    debug!(%path, demand.algorithm, demand.least_bits, "the role signs another kind of key");
                    let reply = CallReply {
                        key_demand: Some(demand),
                        ..CallReply::default()
                    };
                    return Ok(Called {
                        reply: Ok(reply),
                        serial_number: None,
                        shared_role: None,
                    });
                }
                Err(IssueError::NotARole) => {
                    let message = format!(
                        "{path} is no role of a PKI engine, and nothing else is ever written to"
                    );
                    return Err(Reason::PathInvalid.refuse(message, Advice::UsePkiRole));
                }
                Err(IssueError::Store(StoreError::Denied)) => self.confirm_denial(login).await?,
                Err(IssueError::Store(error)) => return Err(self.refusal_for(error)),
            }
        }
        let message = format!("the store denied {path} to {}", self.workload);
        Err(Reason::PathDenied.refuse(message, (self.remedy)(std::slice::from_ref(path))))
    }

    fn reply_with(&self, certificate: &Certificate) -> Result<CallReply, Refusal> {
        if certificate.has_lease {
            let message = format!(
                "the role at {} has generate_lease, so the store would revoke each certificate with its login",
                self.call.path
            );
            return Err(Reason::CertificateRefused.refuse(message, Advice::TurnLeasesOff));
        }
        let data = if self.wants_private_key {
            certificate.data.clone()
        } else {
            certificate
                .data_without_private_key()
                .map_err(|error| self.refusal_for(error))?
        };
        Ok(CallReply {
            data: Some(data),
            seconds_left: certificate.seconds_left,
            ..CallReply::default()
        })
    }

    /// A standby also denies a token that it has not heard of yet. The wrapper then asks again.
    async fn confirm_denial(&self, login: &Login) -> Result<(), Refusal> {
        match self.store.knows_token(&login.token).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(self.refusal_for(StoreError::Unavailable(403))),
            Err(error) => Err(self.refusal_for(error)),
        }
    }

    fn refusal_for(&self, error: StoreError) -> Refusal {
        let path = &self.call.path;
        if matches!(error, StoreError::Rejected { .. }) {
            // It names the parameter that the role does not allow, and none of those is a secret.
            let cause = error.explanation().unwrap_or_default();
            let message = format!("the store gave no certificate at {path}: {cause}");
            return Reason::CertificateRefused.refuse(message, Advice::CompareWithRole);
        }
        let mut refusal = (self.refusal_for_error)(error);
        refusal.message = format!("cannot get a certificate at {path}: {}", refusal.message);
        refusal
    }
}
