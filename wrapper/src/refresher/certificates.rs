//! The thread that renews one certificate, when the client's `CertificateSchedule` says so or `target reissue` does.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use cloudtaser_client::certificates::CertificateSchedule;
use cloudtaser_client::leases::RestartPlace;
use cloudtaser_protocol::Refusal;
use cloudtaser_protocol::launch::{REISSUE_FILE, Rotation};
use cloudtaser_protocol::wire::Delivery;
use cloudtaser_protocol::wire::report::Kind;
use fastrand::Rng;
use tracing::debug;

use super::changes::{Output, Refresh, impact_of};
use super::context::{Context, app_has_ended};
use super::reports;
use super::update::{self, Updated};
use crate::certificates::Issuance;
use crate::failure::Failure;
use crate::log::log;
use crate::secrets::{LockedMessage, run_and_wipe_stack};
use crate::settings::Settings;

/// inotify would need no polling, but each user has only 128 instances on a node, which the apps need.
const REISSUE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Whether the app only gets some new certificate by a restart.
pub fn certificates_need_a_restart(settings: &Settings) -> bool {
    let keys = settings.templates.all().iter();
    let with_certificates = keys.filter(|key| !key.template.needs().issues.is_empty());
    let outputs = with_certificates.map(|key| Output::Rendered {
        stand_in: key.stand_in.clone(),
        key: key.key.clone(),
    });
    impact_of(
        &outputs.collect(),
        Refresh::Certificate,
        settings.rotation,
        &settings.stand_ins,
    )
    .is_some_and(|impact| impact.rotation == Rotation::Restart || impact.has_variables)
}

/// Returns once the app has ended.
pub fn run(context: &Arc<Context>, mut issuance: Issuance) -> Result<(), Failure> {
    let schedule_for = |issuance: &Issuance| {
        CertificateSchedule::new(issuance.issued, issuance.lifetime, Rng::new())
    };
    let mut schedule = schedule_for(&issuance);
    let mut reissue_order = read_reissue_order(context);
    let mut spare = None;
    let mut last_fault = None;
    let mut was_refused = false;
    loop {
        let cause = wait_until_due(context, &schedule, &mut reissue_order)?;
        if cause == Due::ByOrder || schedule_for(&issuance).due() <= Instant::now() {
            spare = None;
        }
        let place = schedule.restart_place();
        match run_and_wipe_stack(|| renew(context, &mut issuance, &mut spare, place)) {
            Ok(Updated::Applied) => schedule = schedule_for(&issuance),
            Ok(Updated::LeftToAnotherPod) => schedule.left_to_another_pod(Instant::now()),
            Err(fault) => {
                if last_fault
                    .as_ref()
                    .is_none_or(|last: &Refusal| last.reason != fault.reason)
                {
                    report(context, &fault, schedule.time_left(Instant::now()));
                }
                schedule.failed(&fault, Instant::now());
                was_refused |= !fault.retry;
                last_fault = Some(fault);
                continue;
            }
        }
        last_fault = None;
        if std::mem::take(&mut was_refused) {
            context.spawn(|context| {
                reports::send_readable(context);
                Ok(())
            });
        }
    }
}

#[derive(PartialEq)]
enum Due {
    ByOrder,
    BySchedule,
}

fn wait_until_due(
    context: &Context,
    schedule: &CertificateSchedule,
    reissue_order: &mut Option<Vec<u8>>,
) -> Result<Due, Failure> {
    loop {
        if context.lock_held().is_none() {
            return Err(app_has_ended());
        }
        if let Some(order) = read_reissue_order(context)
            && reissue_order.as_ref() != Some(&order)
        {
            log("a new certificate is asked for");
            *reissue_order = Some(order);
            return Ok(Due::ByOrder);
        }
        let time_left = schedule.due().saturating_duration_since(Instant::now());
        if time_left.is_zero() {
            return Ok(Due::BySchedule);
        }
        thread::sleep(time_left.min(REISSUE_CHECK_INTERVAL));
    }
}

/// The kubelet copies the pod's annotation there. Outside a pod there is no such file.
fn read_reissue_order(context: &Context) -> Option<Vec<u8>> {
    match std::fs::read(context.settings.token_file.with_file_name(REISSUE_FILE)) {
        Ok(order) => Some(order),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
        Err(error) => {
            debug!(%error, "cannot tell whether a new certificate is asked for");
            None
        }
    }
}

/// A certificate that was left to another pod stays in `spare`. If no such pod comes, the app gets that one, so an outage
/// during the wait does no harm.
fn renew(
    context: &Arc<Context>,
    issuance: &mut Issuance,
    spare: &mut Option<LockedMessage<Delivery>>,
    restart_place: RestartPlace,
) -> Result<Updated, Refusal> {
    let fresh = match spare.take() {
        Some(spare) => spare.open().map_err(Failure::into_refusal)?,
        None => Delivery {
            variables: vec![issuance.issue(&context.remote)?],
            ..Delivery::default()
        },
    };
    let locked = LockedMessage::new(&fresh).map_err(Failure::into_refusal)?;
    let updated = update::apply(context, fresh, Refresh::Certificate, restart_place)
        .map_err(Failure::into_refusal)?;
    if matches!(updated, Updated::LeftToAnotherPod) {
        *spare = Some(locked);
    }
    Ok(updated)
}

/// In the background, since the broker may be what is down, and the next attempt must not wait for it.
fn report(context: &Arc<Context>, fault: &Refusal, time_left: Duration) {
    if fault.retry {
        let time_left = humantime::format_duration(Duration::from_secs(time_left.as_secs()));
        let message = format!(
            "a certificate ends in {time_left}, and is not renewed yet, since {}",
            fault.one_line()
        );
        reports::log_and_send_in_background(context, Kind::NotRotated, message);
        return;
    }
    let refusal = fault.clone();
    context.spawn(move |context| {
        reports::send_unreadable(context, &refusal);
        Ok(())
    });
}
