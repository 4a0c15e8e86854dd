//! Putting a verified release into service, and going back if it does less than the one before.

use std::net::SocketAddr;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cloudtaser_host::report::Report;
use cloudtaser_host::stamp::Stamp;
use cloudtaser_host::{files, say, service};
use serde::Deserialize;

use crate::{Change, Installation, Part};

/// Enough to read the registry, and for every link to be dialled again.
const COME_UP_WITHIN: Duration = Duration::from_secs(45);
/// Catches a program that says that it is ready and then dies.
const STAY_UP_FOR: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(200);

/// The common part of a report is all that is compared, so any two versions can be.
#[derive(Deserialize)]
struct AnyDetails {}

impl Installation {
    /// `verified` holds the programs of the release that `stamp` describes.
    pub fn install(&self, verified: &Path, stamp: &Stamp, change: &Change) -> Result<()> {
        let (name, before) = (self.service.name, self.current());
        let was_serving = self.report().is_some_and(|report| report.serving);
        let settings_before = files::read_text(&self.settings_file()).ok();
        let release = self
            .stage(verified, stamp)
            .context("cannot copy the programs to /opt. Nothing was changed")?;
        let program = release.join("bin").join(name).display().to_string();

        let mut switched = false;
        let mut roll_out = || {
            self.provide_for_service()?;
            self.prepare_settings(&program, change)?;
            switched = true;
            self.switch_to(&release)?;
            // At another address, a relay is not reached until its Ports are told.
            let is_known = |listen: SocketAddr| {
                settings_before
                    .as_ref()
                    .is_some_and(|it| it.contains(&listen.to_string()))
            };
            self.wait_until_up(was_serving && change.listen.is_none_or(is_known))
        };
        let line = match roll_out() {
            Ok(line) => line,
            Err(fault) => {
                let log = if switched {
                    self.last_words()
                } else {
                    String::new()
                };
                let outcome = self.go_back(before.as_deref(), settings_before.as_deref(), switched);
                let outcome = outcome.and_then(|outcome| files::remove(&release).map(|()| outcome));
                let outcome =
                    outcome.unwrap_or_else(|error| format!("Going back failed too: {error:#}."));
                bail!(
                    "{name} {} did not come up: {fault:#}\n{log}{outcome}",
                    stamp.version
                );
            }
        };
        self.settle_on(&release)?;
        say!(
            "{name} {} is installed and running. Its status:\n  {line}",
            stamp.version
        );
        if let Some((tenant, key)) = change.tenant.as_ref().zip(change.port_key) {
            let added = self.run(
                &program,
                &[
                    "tenant",
                    "add",
                    tenant.as_str(),
                    &format!("--port-key={key}"),
                ],
            );
            say!(
                "{}",
                added
                    .context("the relay runs, but the tenant was not added")?
                    .trim_end()
            );
        }
        Ok(())
    }

    /// The new program must accept the settings before the running one is stopped.
    fn prepare_settings(&self, program: &str, change: &Change) -> Result<()> {
        if let Some(listen) = change.listen {
            self.run(program, &["configure", &format!("--listen={listen}")])?;
        }
        if let Some(address) = &change.address {
            self.run(program, &["configure", &format!("--address={address}")])?;
        }
        if self.part == Part::Relay || self.settings_file().exists() {
            self.run(program, &["validate"])?;
        }
        Ok(())
    }

    /// Returns the status line.
    fn wait_until_up(&self, must_serve: bool) -> Result<String> {
        let (started, process) = (Instant::now(), self.main_process()?);
        loop {
            ensure!(
                self.main_process()? == process,
                "it ended soon after its start"
            );
            match self.report().filter(|report| report.pid == process) {
                Some(it) if started.elapsed() > STAY_UP_FOR && (it.serving || !must_serve) => {
                    return Ok(it.line);
                }
                _ if started.elapsed() < COME_UP_WITHIN => sleep(POLL),
                Some(report) => bail!("secrets flowed before, and now: {}", report.line),
                None => bail!("it does not report its status"),
            }
        }
    }

    fn go_back(
        &self,
        before: Option<&Path>,
        settings: Option<&String>,
        switched: bool,
    ) -> Result<String> {
        match settings {
            Some(settings) if self.part == Part::Relay => {
                files::write_public(&self.settings_file(), settings)?
            }
            None if self.part == Part::Relay => files::remove(&self.settings_file())?,
            _ => {}
        }
        let Some(before) = before else {
            return self
                .remove_programs()
                .map(|()| "It was removed again, apart from its user and key.".into());
        };
        let version = files::read_text(&before.join("version"))?;
        if !switched {
            return Ok(format!("{} was left as it is.", *version));
        }
        self.switch_to(before)?;
        Ok(format!("Rolled back: {} is running again.", *version))
    }

    fn report(&self) -> Option<Report<AnyDetails>> {
        let file = self
            .service
            .status_file(Path::new(self.service.settings_folder));
        Report::read(&file).ok().flatten().filter(Report::is_fresh)
    }

    fn main_process(&self) -> Result<u32> {
        let shown = service::run(
            &[
                "systemctl",
                "show",
                "--value",
                "--property=MainPID",
                &self.service.unit(),
            ],
            "",
        )?;
        shown
            .trim()
            .parse()
            .ok()
            .filter(|pid| *pid != 0)
            .ok_or_else(|| anyhow!("it ended soon after its start"))
    }

    fn last_words(&self) -> String {
        let log = service::run(
            &[
                "journalctl",
                "--quiet",
                "--lines=8",
                "--output=cat",
                "-u",
                self.service.name,
            ],
            "",
        );
        log.map(|log| log.lines().map(|line| format!("  | {line}\n")).collect())
            .unwrap_or_default()
    }

    fn settings_file(&self) -> std::path::PathBuf {
        Path::new(self.service.settings_folder).join(format!("{}.toml", self.part.word()))
    }

    /// Runs the service's program on the service's own settings, whatever the caller's environment names.
    fn run(&self, program: &str, words: &[&str]) -> Result<String> {
        let settings = match self.part {
            Part::Port => format!("--config={}", self.settings_file().display()),
            Part::Relay => format!("--config-dir={}", self.service.settings_folder),
        };
        Ok(service::run(&[&[program, &settings], words].concat(), "")?.to_string())
    }
}
