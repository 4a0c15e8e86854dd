//! One side's certificate, key and trusted CAs, followed as they are renewed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::Secret;
use cloudtaser_protocol::text::tidy_lines;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

const FILES: [&str; 3] = ["tls.crt", "tls.key", "ca.crt"];

#[derive(Clone, PartialEq)]
pub struct Pem {
    pub certificate: String,
    pub key: Secret,
    pub ca: String,
}

impl Pem {
    /// By the names that they have as files and in a Secret.
    pub fn entries(&self) -> impl Iterator<Item = (&'static str, &[u8])> {
        FILES.into_iter().zip([
            self.certificate.as_bytes(),
            self.key.expose(),
            self.ca.as_bytes(),
        ])
    }

    /// A client certificate is checked if it is shown. Each route says whether it needs one.
    pub fn server_config(&self) -> Result<ServerConfig> {
        let provider = Arc::new(default_provider());
        let clients = WebPkiClientVerifier::builder_with_provider(self.roots()?, provider.clone())
            .allow_unauthenticated();
        let config =
            ServerConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
        let mut config = config
            .with_client_cert_verifier(clients.build()?)
            .with_single_cert(self.chain()?, self.private_key()?)?;
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    pub fn client_config(&self) -> Result<ClientConfig> {
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])?;
        Ok(config
            .with_root_certificates(self.roots()?)
            .with_client_auth_cert(self.chain()?, self.private_key()?)?)
    }

    fn read(folder: &Path) -> Result<Self> {
        let missing: Vec<_> = FILES
            .into_iter()
            .filter(|name| !folder.join(name).exists())
            .collect();
        ensure!(
            missing.is_empty(),
            "it lacks {}. Mutual TLS needs all of {}",
            missing.join(" and "),
            FILES.join(", ")
        );
        let [certificate, key, ca] =
            FILES.map(|name| files::read_text(&folder.join(name)).map(|text| tidy_lines(&text)));
        Ok(Self {
            certificate: certificate?.to_string(),
            key: key?.as_bytes().to_vec().into(),
            ca: ca?.to_string(),
        })
    }

    fn chain(&self) -> Result<Vec<CertificateDer<'static>>> {
        certificates(&self.certificate).context("tls.crt holds no certificate in PEM form")
    }

    fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(self.key.expose())
            .ok()
            .context("tls.key holds no private key in PEM form")
    }

    fn roots(&self) -> Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        for certificate in
            certificates(&self.ca).context("ca.crt holds no certificate in PEM form")?
        {
            roots.add(certificate).context("ca.crt")?;
        }
        Ok(roots.into())
    }
}

fn certificates(pem: &str) -> Option<Vec<CertificateDer<'static>>> {
    CertificateDer::pem_slice_iter(pem.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .ok()
        .filter(|all| !all.is_empty())
}

pub struct Credentials<Config> {
    folder: Option<PathBuf>,
    build: fn(&Pem) -> Result<Config>,
    in_use: Mutex<Option<(Pem, Arc<Config>)>>,
    /// The last one logged.
    fault: Mutex<String>,
}

impl<Config> Credentials<Config> {
    /// Fails unless all three files are there and fit together.
    pub fn from_folder(folder: &Path, build: fn(&Pem) -> Result<Config>) -> Result<Self> {
        let credentials = Self {
            folder: Some(folder.to_owned()),
            ..Self::to_be_set(build)
        };
        credentials.reread()?;
        Ok(credentials)
    }

    pub fn to_be_set(build: fn(&Pem) -> Result<Config>) -> Self {
        Self {
            folder: None,
            build,
            in_use: Mutex::default(),
            fault: Mutex::default(),
        }
    }

    pub fn set(&self, pem: Pem) -> Result<()> {
        let mut in_use = self.in_use.lock();
        if in_use.as_ref().is_none_or(|(known, _)| *known != pem) {
            *in_use = Some(((self.build)(&pem).map(Arc::new)).map(|config| (pem, config))?);
        }
        Ok(())
    }

    /// Files that are halfway through a renewal leave the last good set in use.
    pub fn current(&self) -> Result<Arc<Config>> {
        let fault = self
            .reread()
            .err()
            .map(|error| format!("{error:#}"))
            .unwrap_or_default();
        let before = std::mem::replace(&mut *self.fault.lock(), fault.clone());
        if !fault.is_empty() && fault != before {
            tracing::warn!("{fault}. The earlier certificates stay in use");
        }
        let in_use = self.in_use.lock();
        in_use
            .as_ref()
            .map(|(_, config)| config.clone())
            .context("the certificates are not issued yet")
    }

    pub fn certificate(&self) -> Option<CertificateDer<'static>> {
        self.in_use
            .lock()
            .as_ref()?
            .0
            .chain()
            .ok()?
            .into_iter()
            .next()
    }

    fn reread(&self) -> Result<()> {
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        Pem::read(folder)
            .and_then(|pem| self.set(pem))
            .with_context(|| format!("cannot use {}", folder.display()))
    }
}
