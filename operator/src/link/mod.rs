//! Keeps the broker's uplink in step with the `CloudTaserLink`'s binding, and the status in step with the uplink.

mod key_offer;
mod status;
mod store_health;

pub use status::in_words;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cloudtaser_broker::{Report, Uplink};
use cloudtaser_kube_api::link::{CloudTaserLink, LinkSpec, READY};
use cloudtaser_kube_api::{CallError, call};
use cloudtaser_protocol::introduction::Binding;
use cloudtaser_protocol::wire::{DirectStore, KeyOffer};
use cloudtaser_protocol::{Label, Reason, Refusal, SecretKey};
use futures::StreamExt;
use kube::api::PostParams;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::watch_object;
use kube::{Api, Client};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

const RETRY: Duration = Duration::from_secs(1);
/// Without leader election, the two replicas of a rolling update may disagree for a moment. This slows the argument.
const WRITE_PAUSE: Duration = Duration::from_millis(100);

pub struct LinkController {
    links: Api<CloudTaserLink>,
    name: Label,
    key: SecretKey,
    uplink: watch::Sender<Result<Arc<Uplink>, Refusal>>,
    /// How many Ports can deliver, or why none can.
    ready: watch::Sender<Result<usize, Refusal>>,
    /// The spec that the uplink was made from.
    applied: Option<LinkSpec>,
    /// The uplink's task. Replacing the set ends it.
    task: JoinSet<()>,
    offer: watch::Receiver<Option<KeyOffer>>,
    issuer: watch::Receiver<String>,
    /// Present in direct mode, where it is all that the link reports.
    store_health: Option<watch::Receiver<Result<(), Refusal>>>,
    _tasks: JoinSet<()>,
}

impl LinkController {
    pub fn new(api: Client, name: Label, key: SecretKey, direct: Option<DirectStore>) -> Self {
        let starting = Reason::ApiServerUnavailable.refuse(
            "the operator has not read its CloudTaserLink yet",
            "Read its log.",
        );
        let (offered, offer) = watch::channel(None);
        let (named_issuer, issuer) = watch::channel(String::new());
        let mut _tasks = JoinSet::new();
        let store_health = direct.map(|store| store_health::follow(store, &mut _tasks));
        if store_health.is_none() {
            _tasks.spawn(key_offer::keep(
                api.clone(),
                name.clone(),
                offered,
                named_issuer,
            ));
        }
        Self {
            _tasks,
            store_health,
            offer,
            issuer,
            links: Api::all(api),
            name,
            key,
            ready: watch::Sender::new(Err(starting.clone())),
            uplink: watch::Sender::new(Err(starting)),
            applied: None,
            task: JoinSet::new(),
        }
    }

    pub fn uplink(&self) -> watch::Receiver<Result<Arc<Uplink>, Refusal>> {
        self.uplink.subscribe()
    }

    pub fn readiness(&self) -> watch::Receiver<Result<usize, Refusal>> {
        self.ready.subscribe()
    }

    /// Every replica keeps an uplink, and the leader writes the status. While the API server is away, the uplink
    /// stays as it is.
    pub async fn run(mut self, mut leading: watch::Receiver<bool>) {
        let mut updates =
            pin!(watch_object(self.links.clone(), self.name.as_str()).default_backoff());
        // Nothing until the first answer, then whether the object exists.
        let mut seen: Option<Option<CloudTaserLink>> = None;
        loop {
            if let Some(link) = seen.as_ref().filter(|_| self.store_health.is_none()) {
                self.apply(link.as_ref());
            }
            let uplink = self.uplink.borrow().clone();
            let mut report = uplink
                .as_ref()
                .map_or_else(status::without_uplink, |uplink| uplink.report());
            if let Some(health) = &mut self.store_health {
                report.ready = health
                    .borrow_and_update()
                    .clone()
                    .map(|()| status::NO_PORT_NEEDED);
            }
            let mut unsaved = false;
            if self.ready.send_replace(report.ready.clone()) != report.ready {
                tracing::info!("{}", in_words(&report.ready));
            }
            let leads = *leading.borrow_and_update();
            if let Some(link) = seen.as_mut().filter(|_| leads) {
                let saved = self.save(link, uplink.as_deref().ok(), &report).await;
                unsaved = saved.is_err();
                // A conflict only means that a newer object is on its way.
                if let Some(error) = saved.err().filter(|error| error.status != Some(409)) {
                    tracing::warn!("cannot write the CloudTaserLink {}: {error}", self.name);
                }
            }
            let uplink_changed = async {
                match (&uplink, &mut self.store_health) {
                    (Ok(uplink), _) => uplink.changed_from(&report).await,
                    (_, Some(health)) => _ = health.changed().await,
                    _ => std::future::pending().await,
                }
            };
            tokio::select! {
                Some(update) = updates.next() => match update {
                    Ok(link) => seen = Some(link),
                    Err(error) => tracing::warn!(
                        "cannot watch the CloudTaserLink {}. Are its definition and the operator's role installed? {}",
                        self.name,
                        cloudtaser_protocol::text::root_cause(&error)
                    ),
                },
                () = uplink_changed => {}
                Ok(()) = leading.changed() => {}
                Ok(()) = self.offer.changed() => {}
                () = sleep(RETRY), if unsaved => {}
            }
        }
    }

    fn apply(&mut self, link: Option<&CloudTaserLink>) {
        let spec = link.map(|link| link.spec.clone()).unwrap_or_default();
        if self.applied.as_ref() == Some(&spec) {
            return;
        }
        let uplink = self.read_binding(&spec).map(|binding| {
            let accepted = link.and_then(|link| link.status.as_ref()?.accepted.as_ref());
            let accepted = accepted
                .filter(|accepted| accepted.introduction == binding.introduction_key.to_string());
            Uplink::new(
                self.key.clone(),
                binding,
                accepted.and_then(|accepted| accepted.roster().ok()),
                self.offer.clone(),
            )
        });
        self.task = uplink.iter().map(|uplink| uplink.clone().run()).collect();
        _ = self.uplink.send_replace(uplink);
        self.applied = Some(spec);
    }

    fn read_binding(&self, spec: &LinkSpec) -> Result<Binding, Refusal> {
        let introduce =
            |words: &str| format!("On the EU host: cloudtaser-cli source introduce {words}");
        let text = spec.binding.as_deref();
        let text = text.ok_or_else(|| {
            Reason::NotIntroduced.refuse("this cluster is not introduced yet", introduce("NAME"))
        })?;
        let binding = Binding::from_text(text)
            .map_err(|error| Reason::BindingInvalid.refuse(error, introduce("NAME --replace")))?;
        if binding.identity.key != self.key.public() {
            let next_step = introduce(&format!("{} --replace", binding.cluster));
            return Err(Reason::BindingInvalid.refuse(
                "the binding is for another cluster key than this cluster's",
                next_step,
            ));
        }
        Ok(binding)
    }

    /// Makes the object if it is absent, and brings its status up to date.
    async fn save(
        &self,
        link: &mut Option<CloudTaserLink>,
        uplink: Option<&Uplink>,
        report: &Report,
    ) -> Result<(), CallError> {
        let (name, options) = (self.name.as_str(), PostParams::default());
        let Some(link) = link else {
            return call(
                self.links
                    .create(&options, &CloudTaserLink::new(name, LinkSpec::default())),
            )
            .await
            .map(drop);
        };
        let introduced_issuer = uplink.map(|uplink| uplink.binding().identity.issuer.as_str());
        let offered =
            self.offer.borrow().as_ref().map(|offer| {
                key_offer::fingerprint(offer, &self.issuer.borrow(), introduced_issuer)
            });
        let mut status = status::describe(
            link,
            self.key.public(),
            uplink,
            report,
            &offered.unwrap_or_default(),
        );
        status
            .conditions
            .retain(|condition| self.store_health.is_none() || condition.type_ == READY);
        let status = Some(status);
        if status != link.status {
            *link = call(self.links.replace_status(
                name,
                &options,
                &CloudTaserLink {
                    status,
                    ..link.clone()
                },
            ))
            .await?;
            sleep(WRITE_PAUSE).await;
        }
        Ok(())
    }
}
