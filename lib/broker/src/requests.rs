//! Decides the answer to a wrapper's request: a voucher and a pipe to a Port, the store of direct mode, or the reply to
//! a report.

use std::net::IpAddr;
use std::sync::Arc;

use cloudtaser_control::Protected;
use cloudtaser_kube_api::container_paths::paths_of_other_containers;
use cloudtaser_kube_api::pod::{controller_of, has_a_replacer, runs_to_completion};
use cloudtaser_protocol::image::with_digest;
use cloudtaser_protocol::limits::VOUCHER_LIFETIME;
use cloudtaser_protocol::wire::vouch_reply::Outcome;
use cloudtaser_protocol::wire::vouch_request::Asker;
use cloudtaser_protocol::wire::{
    DirectStore, ImageCommand, Protection, ReportReply, VolumeRequest, VouchRequest, Vouched,
    Voucher,
};
use cloudtaser_protocol::{Feature, PublicKey, Reason, Refusal, SecretKey, voucher};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use tokio::sync::watch;

use crate::images::ImageLookup;
use crate::limits::{Limits, RequestKind, RequestPermits};
use crate::node_services::NodeServices;
use crate::pipe::Pipe;
use crate::pod::{container_named, rotates_by_restart};
use crate::pod_check::{CheckedPod, PodChecker};
use crate::protection::PodProtector;
use crate::uplink::Uplink;
use crate::{exec, node_requests, reports, volumes};

pub struct RequestHandler {
    pub cluster_key: SecretKey,
    pub limits: Limits,
    pub pod_checker: PodChecker,
    pub pod_protector: PodProtector,
    pub node_services: Arc<NodeServices>,
    /// The uplink to the Ports, or why there is none.
    pub uplink: watch::Receiver<Result<Arc<Uplink>, Refusal>>,
    /// In direct mode, the broker tells a wrapper of this store in place of a Port.
    pub direct_store: Option<DirectStore>,
}

pub struct Answer {
    pub outcome: Outcome,
    pub pipe: Option<Pipe>,
}

impl Answer {
    pub fn without_pipe(outcome: Outcome) -> Self {
        Self {
            outcome,
            pipe: None,
        }
    }
}

impl RequestHandler {
    pub async fn answer(
        &self,
        mut request: VouchRequest,
        wrapper_key: PublicKey,
        from: IpAddr,
    ) -> Result<Answer, Refusal> {
        let (permits, address_permit) = self.limits.admit(&request, from)?;
        // The pod is checked first, so that an unauthenticated peer learns nothing about the uplink.
        let turn = self
            .limits
            .wait_for_review_turn(RequestKind::of(&request))
            .await?;
        let asker = self.pod_checker.check(&request, from, turn).await?;
        drop(address_permit);
        if let Some(volume) = &request.volume {
            return Box::pin(self.answer_volume_plugin(
                &asker,
                &request,
                volume,
                wrapper_key,
                permits,
            ))
            .await;
        }
        if request.pull.is_some() || request.announcement.is_some() {
            return Box::pin(self.answer_node(&asker, &request, wrapper_key, permits)).await;
        }
        let CheckedPod { pod, mut claims } = asker;
        tracing::debug!(
            namespace = claims.namespace,
            pod = claims.pod,
            container = claims.container,
            "checked a pod"
        );

        let api = &self.pod_checker.api;
        let is_exec = request.asker() == Asker::Exec;
        claims.exec = request.asker() != Asker::Container;
        let protected = if is_exec {
            if self.direct_store.is_some() {
                return Err(exec::refusal_in_direct_mode());
            }
            exec::check_allowed(api, &claims.namespace, &pod).await?;
            // An older Port would record it as the app's own delivery.
            request.features.push(Feature::Exec.name().into());
            // The agent does not protect it, so its voucher never says `enforced`.
            None
        } else {
            // This comes before the uplink, so that a pod that must wait for the uplink is protected while it waits.
            self.pod_protector
                .protect(&pod, &claims, wrapper_key, request.keeps_key)
                .await?
        };

        if let Some(report) = &request.report {
            // What happens to an exec says nothing about its pod.
            let reply = if is_exec {
                ReportReply::default()
            } else {
                reports::handle(api, &pod, &claims.container, report).await?
            };
            return Ok(Answer::without_pipe(Outcome::Heard(reply)));
        }

        let mut vouched = describe_pod(&pod, &claims.container)?;
        if is_exec {
            vouched.replaceable = false;
            vouched.runs_once = true;
        }
        vouched.address_unchecked = !self.pod_checker.check_address;
        vouched.has_features = true;
        if let Some(protected) = protected {
            add_agents_answer(protected, &mut claims, &mut vouched);
        } else {
            let lookup = ImageLookup {
                services: &self.node_services,
                cluster_key: &self.cluster_key,
                pod: &pod,
                container: container_named(&pod, &claims.container)?,
            };
            let image = Box::pin(lookup.run(request.starts && !is_exec)).await?;
            claims.image = with_digest(&claims.image, &image.digests);
            vouched.image_command = image.command;
        }

        if let Some(store) = &self.direct_store {
            vouched.store = Some(store.clone());
            vouched.workload = format!("{}/{}", claims.namespace, claims.service_account);
            return Ok(Answer::without_pipe(Outcome::Vouched(vouched)));
        }

        vouched.other_paths = paths_of_other_containers(&pod, &claims.container);
        self.open_pipe(&request, claims, vouched, wrapper_key, permits)
            .await
    }

    async fn answer_node(
        &self,
        asker: &CheckedPod,
        request: &VouchRequest,
        key: PublicKey,
        permits: RequestPermits,
    ) -> Result<Answer, Refusal> {
        let api = &self.pod_checker.api;
        let heard = Answer::without_pipe(Outcome::Heard(ReportReply::default()));
        node_requests::check_is_node_service(asker, &self.node_services.namespace)?;
        if let Some(announcement) = &request.announcement {
            node_requests::note_announcement(api, &asker.pod, key, announcement).await?;
        }
        let Some(pull) = &request.pull else {
            return Ok(heard);
        };
        let pulling = node_requests::check_pull(&self.pod_checker, &asker.pod, pull).await?;
        if let Some(report) = &request.report {
            reports::handle_pull(api, &pulling.pod, &pulling.containers, report).await?;
            return Ok(heard);
        }
        if self.direct_store.is_some() {
            return Err(Reason::StandInUnusable.refuse(
                "in direct mode no stand-in serves a pull",
                "Delete it, and use a pull secret.",
            ));
        }
        let source = node_requests::source_of(api, &pulling, pull).await?;
        if node_requests::is_for_another_registry(&source) {
            return Ok(heard);
        }
        let claims = Voucher {
            pull: Some(source),
            ..pulling.claims
        };
        let vouched = Vouched {
            has_features: true,
            ..Vouched::default()
        };
        self.open_pipe(request, claims, vouched, key, permits).await
    }

    async fn answer_volume_plugin(
        &self,
        asker: &CheckedPod,
        request: &VouchRequest,
        volume: &VolumeRequest,
        key: PublicKey,
        permits: RequestPermits,
    ) -> Result<Answer, Refusal> {
        node_requests::check_is_node_service(asker, &self.node_services.namespace)?;
        if self.direct_store.is_some() {
            return Err(Reason::ClaimUnusable.refuse(
                "in direct mode no shielded volume opens",
                "Link the cluster to a Port.",
            ));
        }
        let pod = node_requests::check_is_on_node(
            &self.pod_checker,
            &asker.pod,
            volume.pod_token.as_ref(),
        )
        .await?;
        let claims = volumes::add_claim(&self.pod_checker.api, pod, volume).await?;
        if volume.only_describes {
            return Ok(Answer::without_pipe(Outcome::Claim(
                claims.claim.unwrap_or_default(),
            )));
        }
        let vouched = Vouched {
            has_features: true,
            ..Vouched::default()
        };
        self.open_pipe(request, claims, vouched, key, permits).await
    }

    async fn open_pipe(
        &self,
        request: &VouchRequest,
        claims: Voucher,
        mut vouched: Vouched,
        wrapper_key: PublicKey,
        permits: RequestPermits,
    ) -> Result<Answer, Refusal> {
        let uplink = self.uplink.borrow().clone()?;
        let workload = format!("{}/{}", claims.namespace, claims.service_account);
        let usual_for = request.wants_usual_port.then_some(workload.as_str());
        let (route, port_stream) = uplink.open_stream(&request.features, usual_for).await?;
        let voucher = complete_voucher(claims, wrapper_key, &uplink, Timestamp::now());
        vouched.voucher = Some(voucher::sign(&voucher, &self.cluster_key));
        vouched.port_key = route.port.to_vec();
        let pipe = Pipe {
            uplink,
            route,
            port_stream,
            kind: RequestKind::of(request),
            _permits: permits,
        };
        Ok(Answer {
            outcome: Outcome::Vouched(vouched),
            pipe: Some(pipe),
        })
    }
}

/// Tells the wrapper what would happen to its pod if the app had to start again.
fn describe_pod(pod: &Pod, container_name: &str) -> Result<Vouched, Refusal> {
    let container = container_named(pod, container_name)?;
    let spec = pod.spec.as_ref();
    let runs_once = spec.is_some_and(runs_to_completion)
        && controller_of(&pod.metadata).is_some()
        && !rotates_by_restart(container);
    let grace_seconds = spec
        .and_then(|spec| spec.termination_grace_period_seconds)
        .unwrap_or(0);
    Ok(Vouched {
        replaceable: has_a_replacer(&pod.metadata) && !runs_once,
        runs_once,
        grace_seconds: u32::try_from(grace_seconds).unwrap_or(0),
        ..Vouched::default()
    })
}

/// The Port learns what the node's agent said from `claims`, and the wrapper learns it from `vouched`.
fn add_agents_answer(protected: Protected, claims: &mut Voucher, vouched: &mut Vouched) {
    claims.enforced = protected.enforced;
    claims.image = with_digest(&claims.image, &protected.image.digests);
    vouched.protection = Some(Protection {
        denies: protected.denies,
        enforced: protected.enforced,
        remembers_key: protected.remembers_key,
    });
    vouched.image_command = Some(ImageCommand {
        entrypoint: protected.image.entrypoint,
        cmd: protected.image.cmd,
        stop_signal: protected.image.stop_signal,
    });
}

fn complete_voucher(
    claims: Voucher,
    wrapper_key: PublicKey,
    uplink: &Uplink,
    now: Timestamp,
) -> Voucher {
    Voucher {
        wrapper_key: wrapper_key.to_vec(),
        cluster: uplink.cluster().to_string(),
        issued_at: now.as_second(),
        expires_at: (now + VOUCHER_LIFETIME).as_second(),
        ..claims
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::launch::{ROTATION, SETTING_PREFIX};
    use serde_json::{from_value, json};

    use super::*;

    fn describe(owner: Option<&str>, restart_policy: &str, rotation: &str) -> Vouched {
        let owners = owner.map(|kind| {
            [json!({ "apiVersion": "v1", "kind": kind, "name": "o", "uid": "o", "controller": true })]
        });
        let setting = json!({ "name": format!("{SETTING_PREFIX}{ROTATION}"), "value": rotation });
        let pod = json!({
            "metadata": { "ownerReferences": owners },
            "spec": { "restartPolicy": restart_policy, "containers": [{ "name": "app", "env": [setting] }] },
        });
        describe_pod(&from_value(pod).unwrap(), "app").unwrap()
    }

    #[test]
    fn a_pod_is_replaceable_only_if_its_controller_would_make_another() {
        assert!(describe(Some("ReplicaSet"), "Always", "").replaceable);
        assert!(!describe(None, "Always", "").replaceable);
        assert!(!describe(Some("Job"), "Never", "restart").replaceable);
    }

    #[test]
    fn a_controlled_pod_that_completes_runs_once_unless_it_asks_for_restarts() {
        let by_default = describe(Some("Workflow"), "Never", "");
        assert!(by_default.runs_once && !by_default.replaceable);
        let asking = describe(Some("Workflow"), "Never", "restart");
        assert!(!asking.runs_once && asking.replaceable);
        assert!(!describe(None, "Never", "").runs_once);
    }
}
