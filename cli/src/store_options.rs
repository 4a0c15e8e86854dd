//! The store's address, trust and token, taken from the same options and variables as `bao` takes them.

use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use cloudtaser_host::{files, note};
use cloudtaser_port_config::{ClientCertificate, PortConfig};
use cloudtaser_protocol::text::{trim, without_spaces};
use cloudtaser_store::{Proxy, Settings, Store, Token, clean_address, clean_namespace};
use tracing::debug;
use zeroize::Zeroizing;

use crate::secret_input;

const DEFAULT_ADDRESS: &str = "https://127.0.0.1:8200";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How long each request waits for the store's rate limit. A quota can count by the minute, and block a client for some
/// time after that.
const RATE_LIMIT_WAIT: Duration = Duration::from_secs(300);

#[derive(Default, clap::Args)]
pub struct StoreOptions {
    /// The store's URL [default: BAO_ADDR, VAULT_ADDR, the Port's store, or https://127.0.0.1:8200]
    #[arg(long, global = true, value_name = "URL")]
    secretstore_address: Option<String>,
    /// The store's CA certificate, as PEM [default: BAO_CACERT, VAULT_CACERT, the Port's, or the system's roots]
    #[arg(long, global = true, value_name = "FILE")]
    secretstore_ca_cert: Option<PathBuf>,
    /// The store namespace [default: BAO_NAMESPACE, VAULT_NAMESPACE, or the Port's]
    #[arg(long, global = true, value_name = "NAME")]
    secretstore_namespace: Option<String>,
    /// A file with an admin token, or - for standard input [default: BAO_TOKEN, VAULT_TOKEN, ~/.vault-token, or a prompt]
    #[arg(long, global = true, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

/// Makes a client that waits out the store's rate limit, and says so once.
pub fn connect(settings: &Settings) -> Result<Store> {
    static TOLD: Once = Once::new();
    let tell = || TOLD.call_once(|| note!("Waiting for the store's rate limit."));
    Ok(Store::new(settings)?.with_rate_limit_wait(RATE_LIMIT_WAIT, tell))
}

/// For a command that can do without the store. It never prompts, so the environment must have an address and a token.
pub fn connect_from_environment() -> Result<(Store, Token)> {
    ensure!(
        variable("ADDR").is_some() && variable("TOKEN").is_some(),
        "BAO_ADDR and BAO_TOKEN are not set"
    );
    let options = StoreOptions::default();
    let store = connect(&options.settings(None)?)?;
    Ok((store, options.admin_token()?))
}

impl StoreOptions {
    pub fn with_address(address: &str) -> Self {
        Self {
            secretstore_address: Some(address.to_owned()),
            ..Self::default()
        }
    }

    /// What the options and variables give, with the gaps filled from the Port's settings if those are for the same store.
    pub fn settings(&self, port: Option<&PortConfig>) -> Result<Settings> {
        warn_if_asked_to_skip_verification();
        let of_the_port = match port {
            Some(port) if self.are_for_store_of(port) => Some(port.store_settings()?),
            Some(_) => {
                debug!(
                    "another store than the Port's is given, so the Port's settings fill no gaps"
                );
                None
            }
            None => None,
        };
        let of_the_port = of_the_port.as_ref();
        let identity = match client_certificate()? {
            Some(client) => Some(client.read_pem(Path::new("."))?),
            None => None,
        };
        let address = self
            .address()
            .or_else(|| Some(of_the_port?.address.clone()));
        let namespace = self.namespace().or_else(|| of_the_port?.namespace.clone());
        Ok(Settings {
            address: clean_address(address.as_deref().unwrap_or(DEFAULT_ADDRESS))?,
            ca_pem: self.ca_pem()?.or_else(|| of_the_port?.ca_pem.clone()),
            namespace: namespace.as_deref().and_then(clean_namespace),
            tls_server_name: variable("TLS_SERVER_NAME")
                .or_else(|| of_the_port?.tls_server_name.clone()),
            client_identity_pem: identity.or_else(|| of_the_port?.client_identity_pem.clone()),
            proxy: match variable("PROXY_ADDR").or_else(|| variable("HTTP_PROXY")) {
                Some(url) => Proxy::Url(url),
                None => Proxy::FromEnvironment,
            },
            timeout: match variable("CLIENT_TIMEOUT") {
                Some(text) => parse_timeout(&text)?,
                None => DEFAULT_TIMEOUT,
            },
        })
    }

    /// Whether the address and the namespace, where they are given, are those of the Port's own store.
    pub fn are_for_store_of(&self, port: &PortConfig) -> bool {
        let ports_namespace = port.store.namespace.as_deref().and_then(clean_namespace);
        let same_address = self
            .address()
            .is_none_or(|given| clean_address(&given) == clean_address(&port.store.address));
        let same_namespace = self
            .namespace()
            .is_none_or(|given| clean_namespace(&given) == ports_namespace);
        same_address && same_namespace
    }

    pub fn names_an_address(&self) -> bool {
        self.address().is_some()
    }

    /// Whether an option is given. The variables do not count, since they are set for `bao` too.
    pub fn has_any_option(&self) -> bool {
        self.secretstore_address.is_some()
            || self.secretstore_ca_cert.is_some()
            || self.secretstore_namespace.is_some()
            || self.names_a_token()
    }

    pub fn names_a_token(&self) -> bool {
        self.token_file.is_some()
    }

    pub fn admin_token(&self) -> Result<Token> {
        let token = self.read_admin_token()?;
        let token = without_spaces(&token);
        ensure!(
            !token.is_empty(),
            "no token for the store is given. Run `bao login`, set BAO_TOKEN, or pass --token-file"
        );
        Ok(Token(token.as_bytes().to_vec().into()))
    }

    fn read_admin_token(&self) -> Result<Zeroizing<String>> {
        if let Some(file) = &self.token_file {
            debug!("the admin token comes from --token-file");
            return secret_input::from_file(file);
        }
        if let Some(token) = variable("TOKEN") {
            debug!("the admin token comes from the environment");
            return Ok(token.into());
        }
        if let Some(file) = file_of_bao_login()
            && file.exists()
        {
            debug!(file = %file.display(), "the admin token comes from an earlier login");
            return files::read_text(&file);
        }
        secret_input::ask("Admin token for the store: ", |_| true)
    }

    fn address(&self) -> Option<String> {
        match &self.secretstore_address {
            Some(address) => Some(trim(address).to_owned()),
            None => variable("ADDR"),
        }
    }

    fn namespace(&self) -> Option<String> {
        self.secretstore_namespace
            .clone()
            .or_else(|| variable("NAMESPACE"))
    }

    fn ca_pem(&self) -> Result<Option<String>> {
        let file = self
            .secretstore_ca_cert
            .clone()
            .or_else(|| variable("CACERT").map(PathBuf::from));
        if let Some(file) = file {
            return Ok(Some(files::read_text(&file)?.to_string()));
        }
        if let Some(pem) = variable("CACERT_BYTES") {
            return Ok(Some(pem));
        }
        match variable("CAPATH") {
            Some(folder) => Ok(Some(read_ca_folder(&folder)?)),
            None => Ok(None),
        }
    }
}

pub fn client_certificate() -> Result<Option<ClientCertificate>> {
    match (variable("CLIENT_CERT"), variable("CLIENT_KEY")) {
        (Some(certificate), Some(key)) => Ok(Some(ClientCertificate {
            certificate_file: std::path::absolute(certificate)?,
            key_file: std::path::absolute(key)?,
        })),
        (None, None) => Ok(None),
        _ => bail!("set both BAO_CLIENT_CERT and BAO_CLIENT_KEY, or neither"),
    }
}

/// `BAO_<name>` wins over `VAULT_<name>` even when it is empty, and an empty one counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = env::var(format!("BAO_{name}"))
        .or_else(|_| env::var(format!("VAULT_{name}")))
        .ok()?;
    match trim(&value) {
        "" => None,
        value => Some(value.to_owned()),
    }
}

fn warn_if_asked_to_skip_verification() {
    if let Some(value) = variable("SKIP_VERIFY")
        && !matches!(value.to_lowercase().as_str(), "0" | "f" | "false")
    {
        note!(
            "BAO_SKIP_VERIFY and VAULT_SKIP_VERIFY are not honoured: the store's certificate is always verified."
        );
    }
}

/// Where `bao login` saves its token.
fn file_of_bao_login() -> Option<PathBuf> {
    match variable("TOKEN_PATH") {
        Some(path) => Some(path.into()),
        None => Some(env::home_dir()?.join(".vault-token")),
    }
}

fn read_ca_folder(folder: &str) -> Result<String> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot read the CA folder {folder}"))?;
    let mut bundle = Vec::new();
    for entry in entries {
        let path = entry?.path();
        if path.is_file() {
            bundle.push(files::read_text(&path)?.to_string());
        }
    }
    bundle.sort();
    Ok(bundle.join("\n"))
}

fn parse_timeout(text: &str) -> Result<Duration> {
    let timeout = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => humantime::parse_duration(text)
            .with_context(|| format!("BAO_CLIENT_TIMEOUT is {text:?}. Write it like 30 or 30s"))?,
    };
    // Zero means "the default" to `bao`.
    if timeout.is_zero() {
        return Ok(DEFAULT_TIMEOUT);
    }
    Ok(timeout.min(MAX_TIMEOUT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_as_bao_reads_it() {
        assert_eq!(parse_timeout("30").unwrap(), Duration::from_secs(30));
        assert_eq!(parse_timeout("2m").unwrap(), Duration::from_secs(120));
        assert_eq!(parse_timeout("0").unwrap(), DEFAULT_TIMEOUT);
        assert_eq!(parse_timeout(&u64::MAX.to_string()).unwrap(), MAX_TIMEOUT);
        assert!(parse_timeout("soon").is_err());
    }
}
