//! The annotations that ask for the S3 proxy.

use std::collections::BTreeMap;

use cloudtaser_protocol::{Invalid, SecretPath, s3};

use super::values;

pub const PREFIX: &str = "s3.cloudtaser.io/";
const REQUIRED: [&str; 3] = ["backend", "credentials", "key"];
const NAMES: &str = "access-key-variables, backend, backend-ca, clients, containers, credentials, domains, former-buckets, key, \
                     key-lifetime, metrics-port, port, region, tls, upload-prefix";

#[derive(Clone, Debug, Default)]
pub struct S3Annotations {
    /// What becomes the proxy's own settings, by the annotations' names.
    pub settings: BTreeMap<String, String>,
    /// Those that are pointed at the proxy. By default all are.
    pub containers: Option<Vec<String>>,
    /// In place of `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`.
    pub access_key_variables: Option<[String; 2]>,
}

impl S3Annotations {
    pub fn has(&self, name: &str) -> bool {
        self.settings.contains_key(name)
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> Result<(), Invalid> {
        match name {
            "access-key-variables" => return self.set_variables(value),
            "containers" => {
                self.containers = Some(
                    values::container_names(value)?
                        .into_iter()
                        .map(String::from)
                        .collect(),
                );
                return Ok(());
            }
            "backend" => drop(s3::parse_backend(value)?),
            "backend-ca" if value.contains("-----BEGIN CERTIFICATE-----") => {}
            "backend-ca" => return Err(Invalid("give the CA's certificate itself, as PEM".into())),
            "clients" | "credentials" | "tls" => drop(value.parse::<SecretPath>()?),
            "domains" | "former-buckets" => drop(s3::parse_names(value)?),
            "key" => drop(s3::parse_keys(value)?),
            "key-lifetime" => _ = s3::parse_key_lifetime(value)?,
            "metrics-port" | "port" if matches!(value.parse::<u16>(), Ok(1024..)) => {}
            "metrics-port" | "port" => {
                return Err(Invalid("write a number from 1024 to 65535".into()));
            }
            "region" => drop(s3::parse_name(value)?),
            "upload-prefix" => drop(s3::parse_upload_prefix(value)?),
            _ => return Err(Invalid(format!("it is unknown. Use one of {NAMES}"))),
        }
        self.settings.insert(name.into(), value.into());
        Ok(())
    }

    pub(super) fn check_is_complete(&self) -> Result<(), Invalid> {
        if let Some(missing) = REQUIRED.iter().find(|name| !self.has(name)) {
            return Err(Invalid(format!(
                "the S3 proxy also needs the annotation {PREFIX}{missing}"
            )));
        }
        if self.has("clients") != self.has("tls") {
            return Err(Invalid(format!(
                "an S3 proxy for other pods needs both {PREFIX}clients and {PREFIX}tls, and a sidecar neither"
            )));
        }
        Ok(())
    }

    fn set_variables(&mut self, value: &str) -> Result<(), Invalid> {
        let is_name = |name: &&str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        match Vec::from_iter(value.split(',').map(str::trim))[..] {
            [access_key, secret_key]
                if [access_key, secret_key].iter().all(is_name) && access_key != secret_key =>
            {
                self.access_key_variables = Some([access_key.into(), secret_key.into()]);
                Ok(())
            }
            _ => Err(Invalid(
                "name two variables, like S3_ACCESS_KEY,S3_SECRET_KEY".into(),
            )),
        }
    }
}
