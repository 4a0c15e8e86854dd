//! Throwaway X.509, for the parts that need it: the store and the API server.

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

/// Both are PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new() -> Result<Self> {
        Ok(Self(CertifiedIssuer::self_signed(
            authority_for(&[])?,
            KeyPair::generate()?,
        )?))
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// For these DNS names and addresses.
    pub fn issue(&self, names: &[String]) -> Result<Identity> {
        let key = KeyPair::generate()?;
        let certificate = CertificateParams::new(names)?.signed_by(&key, &self.0)?;
        Ok(Identity {
            certificate: certificate.pem(),
            key: key.serialize_pem(),
        })
    }
}

/// A server certificate that is its own CA, as `openssl req -x509` makes it.
pub fn self_signed(names: &[String]) -> Result<Identity> {
    let key = KeyPair::generate()?;
    Ok(Identity {
        certificate: authority_for(names)?.self_signed(&key)?.pem(),
        key: key.serialize_pem(),
    })
}

fn authority_for(names: &[String]) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters
        .distinguished_name
        .push(DnType::CommonName, format!("rig {}", fastrand::u32(..)));
    Ok(parameters)
}
