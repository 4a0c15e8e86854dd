//! Turns the options of `target install` into Helm's words and values.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cloudtaser_host::files;
use cloudtaser_protocol::text::{tidy_lines, trim};
use serde_json::{Value, json};

use super::{Arguments, Mode, chart};

impl Arguments {
    pub(super) fn helm_words(&self, release: &str, work: &Path) -> Result<Vec<OsString>> {
        let (chart, profile) = (work.join("cloudtaser"), work.join("profile.json"));
        chart::unpack(&chart)?;
        std::fs::write(&profile, self.profile()?.to_string())?;
        let words =
            ["upgrade", "--install", "--reset-then-reuse-values", release].map(OsString::from);
        let files = self
            .values
            .iter()
            .chain([&profile])
            .flat_map(|file| ["--values".into(), file.into()]);
        let single = self
            .set
            .iter()
            .flat_map(|value| ["--set".into(), value.into()]);
        Ok(words
            .into_iter()
            .chain([chart.into()])
            .chain(files)
            .chain(single)
            .collect())
    }

    /// The chart refuses half a profile, and names what is missing.
    fn profile(&self) -> Result<Value> {
        let mut values = Vec::new();
        if let Some(mode) = self.mode {
            values.push((
                "operator.secretBackend",
                json!(if mode == Mode::Port {
                    "inmemory"
                } else {
                    "vault"
                }),
            ));
            values.extend(
                [
                    "operator.enableReverseConnect",
                    "operator.broker.beacon.enabled",
                ]
                .map(|it| (it, json!(mode == Mode::Port))),
            );
        }
        if self.mode == Some(Mode::Port) {
            let texts = [
                "operator.secretstore.address",
                "operator.secretstore.caCert",
                "operator.vaultAddress",
                "networkPolicy.vaultCIDR",
            ];
            values.extend(texts.map(|name| (name, json!(""))));
            values.extend([
                ("operator.secretstore.allowedAddresses", json!([])),
                ("operator.vault.authPath", json!("auth/kubernetes")),
            ]);
        }
        let address = self.secretstore_address.as_deref().map(trim);
        values.extend(address.map(|address| ("operator.secretstore.address", json!(address))));
        values.extend(
            self.secretstore_cidr
                .as_ref()
                .map(|range| ("networkPolicy.vaultCIDR", json!(trim(range)))),
        );
        values.extend(
            self.auth_path
                .as_ref()
                .map(|mount| ("operator.vault.authPath", json!(format!("auth/{mount}")))),
        );
        if let Some(file) = &self.secretstore_ca_cert {
            let pem = tidy_lines(&files::read_text(file)?);
            ensure!(
                !pem.contains("PRIVATE KEY"),
                "{} holds a private key. Give the certificate alone",
                file.display()
            );
            values.push(("operator.secretstore.caCert", json!(*pem)));
        }
        let mut profile = json!({});
        for (name, value) in values {
            let place = name.split('.').try_fold(&mut profile, |it, key| {
                Some(it.as_object_mut()?.entry(key).or_insert(json!({})))
            });
            *place.context("two values overlap")? = value;
        }
        Ok(profile)
    }
}
