//! Gets the certificates that the container's templates ask for.

mod key;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cloudtaser_protocol::call::{CSR, Call};
use cloudtaser_protocol::wire::variable::Form;
use cloudtaser_protocol::wire::{CallReply, Variable};
use cloudtaser_protocol::{Reason, Refusal, Secret};
use serde_json::value::{RawValue, to_raw_value};
use tracing::debug;

use self::key::{Key, KeyKind};
use crate::remote::Remote;

/// A role can turn down the key's algorithm, and then its length.
const MAX_KEYS_OFFERED: usize = 3;

/// All that a renewal needs. It holds no secret.
#[derive(Clone)]
pub struct Issuance {
    pub call: Call,
    /// What the role took last time.
    key_kind: KeyKind,
    pub issued: Instant,
    pub lifetime: Duration,
}

impl Issuance {
    /// For a certificate that has not been asked for yet.
    pub fn new(call: Call) -> Self {
        Self {
            call,
            key_kind: KeyKind::FIRST_OFFER,
            issued: Instant::now(),
            lifetime: Duration::ZERO,
        }
    }

    /// Returns a new certificate with a new key, as a delivery holds it.
    pub fn issue(&mut self, remote: &Remote) -> Result<Variable, Refusal> {
        let data = if self.call.needs_a_key() {
            self.have_a_new_key_signed(remote)?
        } else {
            self.ask(remote, &self.call.clone())?
                .data
                .unwrap_or_default()
        };
        debug!(path = %self.call.path, lifetime = ?self.lifetime, "got a certificate");
        Ok(Variable {
            name: serde_json::to_string(&self.call).unwrap_or_default(),
            value: Some(data),
            form: Form::Certificate.into(),
            ..Variable::default()
        })
    }

    fn have_a_new_key_signed(&mut self, remote: &Remote) -> Result<Secret, Refusal> {
        for _ in 0..MAX_KEYS_OFFERED {
            let key = Key::generate(self.key_kind)?;
            let mut call = self.call.clone();
            call.parameters
                .insert(CSR.into(), key.signing_request(&call.parameters)?);
            let reply = self.ask(remote, &call)?;
            let Some(demand) = reply.key_demand else {
                return with_key(&reply.data.unwrap_or_default(), &key);
            };
            match self.key_kind.meeting(&demand) {
                Some(kind) => self.key_kind = kind,
                None => break,
            }
        }
        self.key_kind = KeyKind::FIRST_OFFER;
        Err(Reason::CertificateRefused.refuse(
            format!(
                "the role at {} signs none of the keys that the wrapper makes",
                self.call.path
            ),
            "Give it a key_type of ec, ed25519, or rsa with at most 4096 key_bits.",
        ))
    }

    fn ask(&mut self, remote: &Remote, call: &Call) -> Result<CallReply, Refusal> {
        let asked = Instant::now();
        let reply = remote.call(call)?;
        self.issued = asked;
        self.lifetime = Duration::from_secs(reply.seconds_left);
        Ok(reply)
    }
}

/// Returns nothing for a variable that is no certificate.
pub fn call_of(variable: &Variable) -> Option<Call> {
    if variable.form() != Form::Certificate {
        return None;
    }
    serde_json::from_str(&variable.name).ok()
}

/// Adds the key to the store's reply, where `issue` would have it. An error of serde can quote its input.
fn with_key(data: &Secret, key: &Key) -> Result<Secret, Refusal> {
    let unreadable =
        |_| Reason::StoreReplyInvalid.refuse("the reply with the certificate is unreadable", "");
    let pem = to_raw_value(&key.pem().expose_text()).map_err(unreadable)?;
    let algorithm = to_raw_value(key.algorithm()).map_err(unreadable)?;
    let mut fields: BTreeMap<&str, &RawValue> =
        serde_json::from_slice(data.expose()).map_err(unreadable)?;
    fields.insert("private_key", &pem);
    fields.insert("private_key_type", &algorithm);
    Ok(serde_json::to_vec(&fields).map_err(unreadable)?.into())
}
