//! `packaging/install.sh`, with its settings filled in.

use anyhow::{Context, Result, ensure};
use cloudtaser_protocol::PublicKey;

use crate::{Change, Part, Version};

const TEMPLATE: &str = include_str!("../../../packaging/install.sh");

pub struct Script<'a> {
    pub part: Part,
    /// Or a folder.
    pub url: &'a str,
    pub keys: &'a [PublicKey],
    pub version: Option<Version>,
    pub allow_downgrade: bool,
    pub change: &'a Change,
}

impl Script<'_> {
    /// As a release publishes it.
    pub fn plain(part: Part, url: &str, keys: &[PublicKey]) -> Result<String> {
        Script {
            part,
            url,
            keys,
            version: None,
            allow_downgrade: false,
            change: &Change::default(),
        }
        .render()
    }

    pub fn render(&self) -> Result<String> {
        let Self {
            part,
            url,
            keys,
            version,
            allow_downgrade,
            change,
        } = self;
        change.check_for(*part)?;
        // Quoted, it would be harmless to the shell, and still mislead the person who reviews the script.
        ensure!(
            !url.contains(char::is_control),
            "the release's URL has a control character"
        );
        let pems: String = keys
            .iter()
            .map(|key| key.to_pem())
            .collect::<Result<_, _>>()?;
        let flag = |set: bool| set.then(|| "yes".to_owned());
        let settings = [
            ("part", Some(part.word().to_owned())),
            ("url", Some((*url).to_owned())),
            (
                "keys",
                Some(
                    Vec::from_iter(pems.lines().filter(|line| !line.starts_with("-----")))
                        .join(" "),
                ),
            ),
            ("version", version.map(|it| it.to_string())),
            ("allow_downgrade", flag(*allow_downgrade)),
            ("remove", flag(change.remove)),
            ("purge", flag(change.purge)),
            ("tenant", change.tenant.as_ref().map(ToString::to_string)),
            ("port_key", change.port_key.map(|it| it.to_string())),
            ("address", change.address.as_ref().map(ToString::to_string)),
            ("listen", change.listen.map(|it| it.to_string())),
        ];
        let (mut given, mut unset) = (String::new(), Vec::new());
        for (name, value) in settings {
            match value {
                Some(value) => given += &format!("{name}={}\n", shlex::try_quote(&value)?),
                None => unset.push(format!("{name}=''")),
            }
        }
        let (start, rest) = TEMPLATE
            .split_once("# SETTINGS\n")
            .context("no settings in the template")?;
        let (_, end) = rest
            .split_once("# END\n")
            .context("no settings in the template")?;
        Ok(format!("{start}{given}{}\n{end}", unset.join(" ")))
    }
}
