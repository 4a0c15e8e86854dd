//! All that a template can see.

use std::collections::BTreeMap;

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::{Invalid, SecretPath};
use gotmpl::Value;

use crate::json::{self, Numbers};
use crate::limits::MAX_DEPTH;

/// It holds secrets, so it cannot be printed.
#[derive(Default)]
pub struct Inputs {
    pub(crate) documents: BTreeMap<SecretPath, Value>,
    /// The `data` of the store's reply to each call.
    pub(crate) certificates: BTreeMap<Call, Value>,
    pub(crate) numbers: Numbers,
    /// For `env`.
    pub variables: BTreeMap<String, Vec<u8>>,
    /// For `pod`, by the names in [`cloudtaser_protocol::launch::POD_FACTS`].
    pub pod_facts: BTreeMap<String, String>,
}

impl Inputs {
    pub fn add_document(&mut self, path: SecretPath, json: &[u8]) -> Result<(), Invalid> {
        let document = self.parse(&path, json)?;
        self.documents.insert(path, document);
        Ok(())
    }

    pub fn add_certificate(&mut self, call: Call, json: &[u8]) -> Result<(), Invalid> {
        let data = self.parse(&call.path, json)?;
        self.certificates.insert(call, data);
        Ok(())
    }

    fn parse(&mut self, path: &SecretPath, json: &[u8]) -> Result<Value, Invalid> {
        json::parse_reply(json, &mut self.numbers).map_err(|_| {
            Invalid(format!(
                "the secret at {path} is not JSON with at most {MAX_DEPTH} levels. Flatten it"
            ))
        })
    }
}
