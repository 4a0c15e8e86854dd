//! The only writes that a workload can ask for: that a PKI role signs its key, or issues a key with a certificate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::text::clipped;
use crate::{Invalid, SecretPath, wire};

/// For all the parameters of one call. The request for an RSA key of 4,096 bits with a hundred names takes 6 KiB.
const MAX_PARAMETER_BYTES: usize = 32 * 1024;
/// The role checks each of these. `issuer_ref` is left out, since the path alone is to choose the issuer.
const PARAMETERS: [&str; 15] = [
    "alt_names",
    "common_name",
    CSR,
    "exclude_cn_from_sans",
    "format",
    "ip_sans",
    "key_bits",
    "key_type",
    "not_after",
    "other_sans",
    "private_key_format",
    "remove_roots_from_chain",
    "ttl",
    "uri_sans",
    "user_ids",
];
pub const CSR: &str = "csr";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The caller has the key.
    Sign,
    /// The store makes the key.
    Issue,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call {
    pub path: SecretPath,
    pub parameters: BTreeMap<String, String>,
}

impl Operation {
    /// For a path or a pattern below a PKI mount. `sign-verbatim` and the like are bound by no role, and are none.
    pub fn below_mount(path: &str) -> Option<Self> {
        match Vec::from_iter(path.split('/')).as_slice() {
            [operation, _role] | ["issuer", _, operation, _role] => Self::named(operation),
            _ => None,
        }
    }

    /// What a whole path would be, if its mount were a PKI engine. Only the store knows whether it is.
    pub fn suggested_by(path: &str) -> Option<Self> {
        match Vec::from_iter(path.split('/')).as_slice() {
            [_, .., operation, _role] => Self::named(operation),
            _ => None,
        }
    }

    fn named(segment: &str) -> Option<Self> {
        match segment {
            "sign" => Some(Self::Sign),
            "issue" => Some(Self::Issue),
            _ => None,
        }
    }
}

impl Call {
    pub fn new(path: SecretPath, parameters: BTreeMap<String, String>) -> Result<Self, Invalid> {
        Self::check_path(&path)?;
        let mut bytes = 0;
        for (name, value) in &parameters {
            Self::check_parameter(name)?;
            bytes += value.len();
        }
        if bytes > MAX_PARAMETER_BYTES {
            return Err(Invalid(format!(
                "the request for a certificate is over the limit of {} KiB. Ask for fewer names",
                MAX_PARAMETER_BYTES / 1024
            )));
        }
        Ok(Self { path, parameters })
    }

    pub fn check_path(path: &SecretPath) -> Result<Operation, Invalid> {
        path.check_not_reserved()?;
        Operation::suggested_by(path.as_str()).ok_or_else(|| {
            Invalid(format!(
                "{path} gives no certificate, and nothing else is ever written to. Use a path like pki/sign/ROLE"
            ))
        })
    }

    pub fn check_parameter(name: &str) -> Result<(), Invalid> {
        if PARAMETERS.contains(&name) {
            return Ok(());
        }
        Err(Invalid(format!(
            "{:?} is no parameter of a certificate. Use one of {}",
            clipped(name, 80),
            PARAMETERS.join(", ")
        )))
    }

    /// Whether the caller is to make a key, and add a request to sign it.
    pub fn needs_a_key(&self) -> bool {
        Operation::suggested_by(self.path.as_str()) == Some(Operation::Sign)
            && !self.parameters.contains_key(CSR)
    }

    pub fn from_wire(call: Option<&wire::Call>) -> Result<Self, Invalid> {
        let Some(call) = call else {
            return Err(Invalid("the request names no call".into()));
        };
        let mut parameters = BTreeMap::new();
        for wire::Parameter { name, value } in &call.parameters {
            Self::check_parameter(name)?;
            parameters.insert(name.clone(), value.clone());
        }
        Self::new(call.path.parse()?, parameters)
    }

    pub fn to_wire(&self) -> wire::Call {
        let parameter = |(name, value): (&String, &String)| wire::Parameter {
            name: name.clone(),
            value: value.clone(),
        };
        wire::Call {
            path: self.path.to_string(),
            parameters: self.parameters.iter().map(parameter).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_role_bounds_is_an_operation() {
        for (path, expected) in [
            ("sign/web", Some(Operation::Sign)),
            ("sign/*", Some(Operation::Sign)),
            ("issuer/next/issue/web", Some(Operation::Issue)),
            ("sign*", None),
            ("sign-verbatim/web", None),
            ("issuer/next/sign-verbatim/web", None),
            ("issuer/sign/sign-intermediate", None),
            ("root/sign-intermediate", None),
            ("roles/sign/web", None),
            ("+/web", None),
        ] {
            assert_eq!(Operation::below_mount(path), expected, "{path}");
        }
    }
}
