//! The wrapper's use of the client: its settings go into each request, and its own advice goes into each error.

use std::sync::{Arc, OnceLock};

use cloudtaser_client::{
    Client, Config, ConfigFile, DirectTransport, Error, Fetch, LocalError, Outage, Session,
    WaitLimit,
};
use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::launch::{CLUSTER_KEY_FILE, Rotation, SETTING_PREFIX, TOKEN_FILE};
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::vouch_request::Asker;
use cloudtaser_protocol::wire::{CallReply, Delivery, Notice, Report, ReportReply};
use cloudtaser_protocol::{Feature, Refusal, Secret};
use tracing::debug;

use crate::settings::Settings;

/// Each method makes one attempt.
pub struct Remote {
    client: Client,
    settings: Arc<Settings>,
    /// The first delivery settles this. A Port of the first release reads a static role once, and so it then stays.
    follows_static_roles: OnceLock<bool>,
}

impl Remote {
    pub fn new(settings: Arc<Settings>, direct: Option<Arc<dyn DirectTransport>>) -> Self {
        let config = Config {
            broker: settings.broker.clone(),
            cluster_key_file: settings.cluster_key_file.clone(),
            token_file: settings.token_file.clone(),
            container: settings.container.clone(),
            asker: settings.asker,
            role: settings.role.clone(),
            store_address: settings.store_address.clone(),
        };
        Self {
            client: Client::new(config, direct),
            settings,
            follows_static_roles: OnceLock::new(),
        }
    }

    /// For a fetch. Before the first, it also asks for a Port that gives certificates, so that no lease is minted in vain.
    pub fn open(&self) -> Result<Session<'_>, Refusal> {
        let selection = &self.settings.selection;
        let is_first = self.follows_static_roles.get().is_none();
        let mut features = Vec::new();
        if is_first && self.settings.templates.has_certificates() {
            features.push(Feature::Certificates);
        }
        if !selection.wanted_documents().is_empty() {
            features.push(Feature::Templates);
        }
        if !selection.wanted_fields().is_empty() {
            features.push(Feature::StandIns);
        }
        if self.settings.asker == Asker::Exec {
            features.push(Feature::Exec);
        }
        features.extend(self.features_for_a_watch());
        let session = if is_first {
            self.client.open_to_start(&features)
        } else {
            self.client.open(&features)
        };
        session.map_err(with_advice)
    }

    pub fn fetch(
        &self,
        session: Session<'_>,
        purpose: Purpose,
        ticket: Option<Secret>,
        kept: Vec<String>,
    ) -> Result<Delivery, Refusal> {
        let selection = &self.settings.selection;
        if selection.is_empty() {
            debug!("the container's keys need no path of the store, so nothing is fetched");
            return Ok(Delivery::default());
        }
        let fetch = Fetch {
            purpose,
            selection,
            ticket,
            kept,
            watches: self.settings.rotation != Rotation::None,
            renews: !self.settings.exec_mode,
            follows_static_roles: self.follows_static_roles.get() != Some(&false),
        };
        let delivery = session.fetch(fetch).map_err(with_advice)?;
        self.follows_static_roles
            .get_or_init(|| delivery.has_static_roles);
        Ok(delivery)
    }

    pub fn call(&self, call: &Call) -> Result<CallReply, Refusal> {
        let wants_private_key = self.settings.templates.uses_private_keys_from(&call.path);
        let session = self.client.open(&[Feature::Certificates]);
        session
            .and_then(|session| session.call(call, wants_private_key))
            .map_err(with_advice)
    }

    /// Fails if these paths could not be read.
    pub fn check(&self, paths: &[String]) -> Result<(), Refusal> {
        self.client
            .open(&[])
            .and_then(|session| session.check(paths.to_vec()))
            .map_err(with_advice)
    }

    /// The wait needs no limit, since its thread ends with the process.
    pub fn wait(&self, purpose: Purpose, ticket: Secret) -> Result<Notice, Refusal> {
        let features = if purpose == Purpose::Watch {
            self.features_for_a_watch()
        } else {
            &[]
        };
        self.client
            .wait(purpose, ticket, features, &WaitLimit::NONE)
            .map_err(with_advice)
    }

    pub fn report(&self, report: Report) -> Result<ReportReply, Refusal> {
        self.client.report(report).map_err(with_advice)
    }

    /// Returns a fault while another thread waits for DNS.
    pub fn unanswered_lookup(&self) -> Option<Refusal> {
        self.client.unanswered_lookup().map(with_advice)
    }

    fn features_for_a_watch(&self) -> &'static [Feature] {
        match self.follows_static_roles.get() {
            Some(true) => &[Feature::StaticRoles],
            Some(false) | None => &[],
        }
    }
}

/// Words an error for the pod's log. A peer's refusal has its advice already.
fn with_advice(error: Error) -> Refusal {
    let reason = error.reason();
    debug!(reason = reason.name(), hop = ?error.hop(), "a request failed");
    match error {
        Error::Refused { refusal, .. } => refusal,
        Error::Unavailable(outage) => reason.refuse(&outage, advice_for_outage(&outage)),
        Error::Local(error) => match &error {
            LocalError::UnusableFile { file, .. } => {
                let setting = match file {
                    ConfigFile::ClusterKey => CLUSTER_KEY_FILE,
                    ConfigFile::PodToken => TOKEN_FILE,
                };
                reason.refuse(error, format!("Check {SETTING_PREFIX}{setting}."))
            }
            LocalError::MessageTooLarge(_) => {
                reason.refuse(error, "Choose fewer fields with the env-map.")
            }
            LocalError::NoDirectTransport => reason.refuse(
                "the cluster is now in direct mode, and this wrapper needs a Port",
                "Make the pod again.",
            ),
            LocalError::StoreNotAllowed(_) | LocalError::Cancelled | LocalError::DeadlinePassed => {
                reason.refuse(error, "")
            }
        },
    }
}

fn advice_for_outage(outage: &Outage) -> String {
    match outage {
        Outage::DnsFailed { .. } | Outage::DnsSilent { .. } => {
            "Check that the pod uses the cluster's DNS, and that its network policies allow that.".into()
        }
        Outage::BrokerUnreachable { .. } => {
            "Check that the operator runs, and that this pod's network policy allows DNS and the broker.".into()
        }
        Outage::BrokerKeyMismatch { .. } => format!(
            "Compare {SETTING_PREFIX}CLUSTER_KEY_FILE with status.clusterKey in `kubectl get cloudtaserlinks -o yaml`."
        ),
        Outage::BrokerOutdated => "Finish the upgrade of the chart, or make the pod again.".into(),
        Outage::PortUnreachable(_) => {
            "See how the link stands: kubectl get cloudtaserlinks -o wide".into()
        }
        Outage::PortKeyMismatch => "Find out who controls the relay.".into(),
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[test]
    fn an_outage_is_retried_and_a_bad_file_names_its_setting() {
        let timeout = io::Error::from(io::ErrorKind::WouldBlock);
        let silent = with_advice(Outage::PortUnreachable(timeout.into()).into());
        assert!(silent.retry);
        assert_eq!(
            silent.one_line(),
            "the way to the Port broke: it went silent. See how the link stands: kubectl get cloudtaserlinks -o wide"
        );

        let bad_file = with_advice(Error::Local(LocalError::UnusableFile {
            file: ConfigFile::PodToken,
            path: "/token".into(),
            error: io::ErrorKind::FileTooLarge.into(),
        }));
        assert!(!bad_file.retry);
        assert_eq!(
            bad_file.one_line(),
            "cannot use /token: file too large. Check CLOUDTASER_WRAPPER_TOKEN_FILE."
        );
    }
}
