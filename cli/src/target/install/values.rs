//! Turns the options of `target install` into the chart's values.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::AuthPath;
use cloudtaser_protocol::text::{tidy_lines, trim};
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Mode {
    Port,
    Direct,
}

#[derive(Default, clap::Args)]
pub struct ValueOptions {
    /// Whether secrets come through a Port, or pods read the store [default: as installed, or port]
    #[arg(long)]
    mode: Option<Mode>,
    /// For direct mode or --install-port: the store's URL, as pods reach it
    #[arg(long, value_name = "URL")]
    secretstore_address: Option<String>,
    /// For direct mode or --install-port: the store's private CA, as PEM
    #[arg(long, value_name = "FILE")]
    secretstore_ca_cert: Option<PathBuf>,
    /// For direct mode: where the store is, for the network policy [default: as installed, its IP, or anywhere]
    #[arg(long, value_name = "CIDR")]
    secretstore_cidr: Option<String>,
    /// For direct mode: the store's Kubernetes auth mount [default: kubernetes]
    #[arg(long, value_name = "PATH")]
    auth_path: Option<AuthPath>,
    /// A file of chart values. Those of an earlier install stay
    #[arg(long, short = 'f', value_name = "FILE")]
    pub values: Vec<PathBuf>,
    /// A chart value, as for Helm
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<String>,
}

impl ValueOptions {
    /// Takes the store's options away, as values of the Port's chart. The cluster that is served never learns them.
    pub fn take_store_for_the_port(&mut self) -> Result<Value> {
        ensure!(
            self.mode != Some(Mode::Direct),
            "direct mode has no Port. Leave out --install-port or --mode"
        );
        let mut values = json!({});
        if let Some(address) = self.secretstore_address.take() {
            set_value(
                &mut values,
                "store.address",
                json!(cloudtaser_store::clean_address(&address)?),
            )?;
        }
        if let Some(file) = self.secretstore_ca_cert.take() {
            set_value(&mut values, "store.caCert", read_ca(&file)?)?;
        }
        Ok(values)
    }

    /// The values that `--mode` and the options for direct mode stand for. Where they are not complete, the chart
    /// refuses them and names what is missing.
    pub fn profile(&self) -> Result<Value> {
        let mut profile = json!({});
        let mut set = |name: &str, value: Value| set_value(&mut profile, name, value);
        match self.mode {
            None => {}
            Some(Mode::Direct) => {
                set("operator.secretBackend", json!("vault"))?;
                set("operator.enableReverseConnect", json!(false))?;
                set("operator.broker.beacon.enabled", json!(false))?;
            }
            Some(Mode::Port) => {
                set("operator.secretBackend", json!("inmemory"))?;
                set("operator.enableReverseConnect", json!(true))?;
                set("operator.broker.beacon.enabled", json!(true))?;
                // Helm would otherwise keep these from an earlier install in direct mode.
                set("operator.secretstore.address", json!(""))?;
                set("operator.secretstore.caCert", json!(""))?;
                set("operator.vaultAddress", json!(""))?;
                set("networkPolicy.vaultCIDR", json!(""))?;
                set("operator.secretstore.allowedAddresses", json!([]))?;
                set("operator.vault.authPath", json!("auth/kubernetes"))?;
            }
        }
        if let Some(address) = &self.secretstore_address {
            set("operator.secretstore.address", json!(trim(address)))?;
        }
        if let Some(range) = &self.secretstore_cidr {
            set("networkPolicy.vaultCIDR", json!(trim(range)))?;
        }
        if let Some(mount) = &self.auth_path {
            set("operator.vault.authPath", json!(format!("auth/{mount}")))?;
        }
        if let Some(file) = &self.secretstore_ca_cert {
            set("operator.secretstore.caCert", read_ca(file)?)?;
        }
        Ok(profile)
    }

    /// Where the network policy should let the operator reach the store, if no value says so.
    pub fn default_store_range(&self) -> Option<String> {
        if self.mode != Some(Mode::Direct) {
            return None;
        }
        let range = match ip_address_in(self.secretstore_address.as_ref()?) {
            Some(IpAddr::V4(address)) => format!("{address}/32"),
            Some(IpAddr::V6(address)) => format!("{address}/128"),
            None => "0.0.0.0/0".into(),
        };
        Some(range)
    }
}

/// `name` has a dot between its levels, as for `helm --set`.
fn set_value(values: &mut Value, name: &str, value: Value) -> Result<()> {
    let mut place = values;
    for key in name.split('.') {
        let level = place.as_object_mut().context("two values overlap")?;
        place = level.entry(key).or_insert(json!({}));
    }
    *place = value;
    Ok(())
}

fn read_ca(file: &Path) -> Result<Value> {
    let pem = tidy_lines(&files::read_text(file)?);
    ensure!(
        !pem.contains("PRIVATE KEY"),
        "{} holds a private key. Give the certificate alone",
        file.display()
    );
    Ok(json!(*pem))
}

/// Returns `None` for a URL with a host name.
fn ip_address_in(url: &str) -> Option<IpAddr> {
    let url = url.parse::<reqwest::Url>().ok()?;
    url.host_str()?.trim_matches(['[', ']']).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(mode: Mode, address: Option<&str>) -> ValueOptions {
        ValueOptions {
            mode: Some(mode),
            secretstore_address: address.map(String::from),
            ..Default::default()
        }
    }

    #[test]
    fn the_default_range_is_the_stores_address_or_anywhere() {
        let range = |address| {
            options(Mode::Direct, Some(address))
                .default_store_range()
                .unwrap()
        };
        assert_eq!(range("https://192.0.2.1:8200"), "192.0.2.1/32");
        assert_eq!(range("https://[2001:db8::1]:8200"), "2001:db8::1/128");
        assert_eq!(range("https://bao.example.eu"), "0.0.0.0/0");
        assert_eq!(
            options(Mode::Port, Some("https://192.0.2.1")).default_store_range(),
            None
        );
    }

    #[test]
    fn port_mode_clears_what_direct_mode_sets_and_no_option_sets_nothing() {
        let address = |options: ValueOptions| {
            options.profile().unwrap()["operator"]["secretstore"]["address"].clone()
        };
        assert_eq!(
            address(options(Mode::Direct, Some(" https://bao.example.eu "))),
            "https://bao.example.eu"
        );
        assert_eq!(address(options(Mode::Port, None)), "");
        assert_eq!(ValueOptions::default().profile().unwrap(), json!({}));
    }
}
