//! Verifying the store's certificate. No setting turns this off.

use std::error::Error;
use std::sync::Arc;

use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::tidy_lines;
use data_encoding::BASE64_MIME;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WebPkiServerVerifier, verify_server_name};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use crate::{Settings, StoreError};

pub(crate) fn client_config(settings: &Settings) -> Result<ClientConfig, StoreError> {
    // A private CA replaces the system's roots, as it does for `bao`.
    let trusted = match &settings.ca_pem {
        Some(pem) => certificates(pem, "the store's CA")?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let web_pki = WebPkiServerVerifier::builder_with_provider(Arc::new(roots), provider.clone())
        .build()
        .map_err(|_| {
            StoreError::Settings("no usable CA certificate was found. Give the store's CA".into())
        })?;
    let verifier = Arc::new(Verifier { web_pki, trusted });
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .map_err(|error| StoreError::Settings(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let Some(identity) = settings
        .client_identity_pem
        .as_ref()
        .and_then(Secret::expose_text)
    else {
        return Ok(builder.with_no_client_auth());
    };
    let key = PrivateKeyDer::from_pem_slice(tidy_lines(identity).as_bytes()).map_err(|_| {
        StoreError::Settings("the client key is not an unencrypted private key in PEM form".into())
    })?;
    builder
        .with_client_auth_cert(certificates(identity, "the client certificate")?, key)
        .map_err(|error| {
            StoreError::Settings(format!(
                "the client certificate and key are not usable: {error}"
            ))
        })
}

/// A certificate in the form that [`Settings`] and the store take.
pub fn certificate_as_pem(der: &[u8]) -> String {
    format!(
        "-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n",
        BASE64_MIME.encode(der)
    )
}

fn certificates(pem: &str, what: &str) -> Result<Vec<CertificateDer<'static>>, StoreError> {
    let found = CertificateDer::pem_slice_iter(tidy_lines(pem).as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok();
    found.filter(|found| !found.is_empty()).ok_or_else(|| {
        StoreError::Settings(format!(
            "{what} is not a certificate in PEM form (BEGIN CERTIFICATE)"
        ))
    })
}

/// What is wrong with the store's certificate, if that is why a request failed.
pub(crate) fn certificate_fault(error: &(dyn Error + 'static)) -> Option<String> {
    if let Some(rustls::Error::InvalidCertificate(fault)) = error.downcast_ref() {
        return Some(match fault {
            CertificateError::UnknownIssuer | CertificateError::BadSignature => {
                "no trusted CA has signed it".into()
            }
            fault if is_own_ca(fault) => "it is self-signed".into(),
            other => other.to_string(),
        });
    }
    // An io::Error's `source` skips the error that it wraps.
    match error
        .downcast_ref::<std::io::Error>()
        .and_then(|io| io.get_ref())
    {
        Some(wrapped) => certificate_fault(wrapped),
        None => certificate_fault(error.source()?),
    }
}

fn is_own_ca(fault: &CertificateError) -> bool {
    let CertificateError::Other(other) = fault else {
        return false;
    };
    matches!(
        other.0.downcast_ref(),
        Some(webpki::Error::CaUsedAsEndEntity)
    )
}

/// WebPKI, and one case that `bao` also accepts: the store serves the trusted certificate itself, as made by
/// `openssl req -x509`.
#[derive(Debug)]
struct Verifier {
    web_pki: Arc<WebPkiServerVerifier>,
    trusted: Vec<CertificateDer<'static>>,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self
            .web_pki
            .verify_server_cert(certificate, intermediates, name, ocsp, now)
        {
            // webpki has checked the dates by the time it gives this error.
            Err(rustls::Error::InvalidCertificate(fault))
                if is_own_ca(&fault) && self.trusted.contains(certificate) =>
            {
                verify_server_name(&ParsedCertificate::try_from(certificate)?, name)?;
                Ok(ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.web_pki
            .verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.web_pki
            .verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.web_pki.supported_verify_schemes()
    }
}
