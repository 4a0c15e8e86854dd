//! The certificates of the webhook and of the agents' channel.
//!
//! Each is self-signed and its own trust anchor, so there is no CA key to guard or renew.
//! The caller passes the time in.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use cloudtaser_control::Pem;
use jiff::Timestamp;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose as Usage, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// For an API server whose clock is behind.
const BACKDATE: Duration = Duration::from_secs(3600);

/// Oldest first.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Certificates {
    format: u32,
    certificates: Vec<Certificate>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Certificate {
    pub pem: String,
    key_pem: String,
    #[serde(default)]
    name: String,
    issued_at: Timestamp,
    pub expires_at: Timestamp,
}

impl Certificates {
    /// Anything unusable counts as absent, and is issued afresh.
    pub fn parse(stored: &[u8]) -> Option<Self> {
        let parsed = serde_json::from_slice::<Self>(stored)
            .ok()
            .filter(|it| it.format == FORMAT)?;
        parsed
            .certificates
            .iter()
            .all(|it| it.server_config().is_ok())
            .then_some(parsed)
    }

    /// Drops what has expired, and adds a successor when the newest has had two thirds of its life.
    pub fn renew(
        &mut self,
        name: &str,
        usage: Usage,
        lifetime: Duration,
        now: Timestamp,
    ) -> Result<()> {
        self.format = FORMAT;
        self.certificates
            .retain(|it| it.expires_at > now && it.name == name);
        let due = |it: &Certificate| {
            let life = it
                .expires_at
                .duration_since(it.issued_at)
                .unsigned_abs()
                .min(lifetime);
            now.duration_since(it.issued_at).as_secs_f64() >= life.as_secs_f64() * 2.0 / 3.0
        };
        if self.certificates.last().is_none_or(due) {
            // Only the one being served is still needed. This matters after the lifetime was shortened.
            self.certificates
                .drain(..self.certificates.len().saturating_sub(1));
            self.certificates
                .push(Certificate::issue(name, usage, lifetime, now)?);
        }
        Ok(())
    }

    /// Until the first of them expires.
    pub fn time_left(&self, now: Timestamp) -> Duration {
        let left = self
            .certificates
            .iter()
            .map(|it| it.expires_at.duration_since(now))
            .min();
        left.and_then(|left| left.try_into().ok())
            .unwrap_or_default()
    }

    pub fn all(&self) -> &[Certificate] {
        &self.certificates
    }

    pub fn bundle(&self) -> String {
        self.certificates.iter().map(|it| it.pem.as_str()).collect()
    }

    /// A successor is only shown after a sixth of its life, which gives the other side that long to learn of it.
    pub fn presented_to(&self, other: &Self, now: Timestamp) -> Result<Pem> {
        let is_known = |it: &&Certificate| {
            now.duration_since(it.issued_at) >= it.expires_at.duration_since(it.issued_at) / 6
        };
        let shown = self
            .certificates
            .iter()
            .rfind(is_known)
            .or(self.certificates.first())
            .context("there is no certificate")?;
        Ok(Pem {
            certificate: shown.pem.clone(),
            key: shown.key_pem.clone().into(),
            ca: other.bundle(),
        })
    }
}

impl Certificate {
    fn issue(name: &str, usage: Usage, lifetime: Duration, now: Timestamp) -> Result<Self> {
        let (key, expires_at) = (KeyPair::generate()?, now.checked_add(lifetime)?);
        let mut parameters = CertificateParams::new([name.to_owned()])?;
        parameters
            .distinguished_name
            .push(DnType::CommonName, format!("cloudtaser {usage:?} {now:.0}"));
        parameters.extended_key_usages = vec![usage];
        parameters.not_before = SystemTime::from(now.checked_sub(BACKDATE)?).into();
        parameters.not_after = SystemTime::from(expires_at).into();
        Ok(Self {
            pem: parameters.self_signed(&key)?.pem(),
            name: name.into(),
            key_pem: key.serialize_pem(),
            issued_at: now,
            expires_at,
        })
    }

    pub fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let chain = vec![CertificateDer::from_pem_slice(self.pem.as_bytes())?];
        let config = ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ))
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(
            chain,
            PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())?,
        )?;
        Ok(Arc::new(config))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// The golden file has no key of its own.
    #[test]
    fn what_a_release_stored_opens_whole() {
        let issued = Certificate::issue(
            "s",
            Usage::ServerAuth,
            Duration::from_secs(90),
            Timestamp::now(),
        )
        .unwrap();
        let stored = include_str!("../../tests/golden/1/certificates.json").trim();
        let stored = stored.replace(r#""KEY""#, &format!("{:?}", issued.key_pem));
        let stored = stored.replace(r#""CERTIFICATE""#, &format!("{:?}", issued.pem));
        assert_eq!(
            serde_json::to_string(&Certificates::parse(stored.as_bytes()).unwrap()).unwrap(),
            stored
        );
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 32, ..Config::default() })]

        /// While rounds come within a sixth of the lifetime, the newest of one round is still valid and listed at the next.
        #[test]
        fn trust_always_overlaps(pauses in prop::collection::vec(1..15i64, 1..40)) {
            let (mut certificates, mut now, mut newest) = (Certificates::default(), 1_800_000_000, None);
            for pause in pauses {
                now += pause;
                certificates.renew("s", Usage::ServerAuth, Duration::from_secs(90), Timestamp::from_second(now).unwrap()).unwrap();
                prop_assert!(certificates.all().len() <= 2);
                prop_assert!(certificates.all().iter().all(|it| it.expires_at.as_second() > now));
                prop_assert!(newest.is_none_or(|pem: String| certificates.bundle().contains(&pem)));
                newest = certificates.all().last().map(|it| it.pem.clone());
            }
        }
    }
}
