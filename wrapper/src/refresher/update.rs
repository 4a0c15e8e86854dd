//! Reads one kind of path again, or takes a new certificate, and hands the app what has changed. Callers run this under `run_and_wipe_stack`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cloudtaser_client::leases::RestartPlace;
use cloudtaser_protocol::text::clipped;
use cloudtaser_protocol::wire::Delivery;
use cloudtaser_protocol::wire::fetch_request::Purpose;
use cloudtaser_protocol::wire::report::Kind;
use cloudtaser_protocol::{Reason, Refusal, Secret};
use tracing::debug;

use super::changes::{self, Output, Refresh, Response};
use super::context::{Context, Held, app_has_ended};
use super::{pod_replacement, reports, revocation};
use crate::app::Environment;
use crate::failure::Failure;
use crate::orders::{AfterStop, AppChange, Order};
use crate::secrets::{LockedMessage, Origin, Place};
use crate::settings::Settings;
use crate::templates::{self, Unrendered};

/// How much of the list of changed names goes into the log and the Event.
const MAX_NAMES_BYTES: usize = 400;

pub enum Updated {
    Applied,
    LeftToAnotherPod,
}

pub fn read_and_apply(
    context: &Arc<Context>,
    read: Refresh,
    watch_ticket: Option<Secret>,
    restart_place: RestartPlace,
) -> Result<Updated, Refusal> {
    let kept = names_to_keep(context, read).map_err(Failure::into_refusal)?;
    let purpose = if read == Refresh::KeyValue {
        Purpose::Reread
    } else {
        Purpose::Replace
    };
    let session = context.remote.open()?;
    let fresh = context.remote.fetch(session, purpose, watch_ticket, kept)?;

    let new_lease_ticket = fresh.lease_ticket.clone();
    let outcome = apply(context, fresh, read, restart_place);
    if !matches!(outcome, Ok(Updated::Applied))
        && let Some(ticket) = new_lease_ticket
    {
        debug!("the new credentials go unused, so they are revoked");
        revocation::revoke(context, ticket);
    }
    outcome.map_err(Failure::into_refusal)
}

fn names_to_keep(context: &Context, read: Refresh) -> Result<Vec<String>, Failure> {
    let variables = context.open_delivery()?.variables.into_iter();
    let kept =
        variables.filter(|variable| Refresh::of(variable) != Some(read) && variable.is_annotated());
    Ok(kept.map(|variable| variable.name).collect())
}

/// Holds the lock to the end, so that another thread's newer order cannot reach the app before this one.
pub fn apply(
    context: &Arc<Context>,
    fresh: Delivery,
    read: Refresh,
    restart_place: RestartPlace,
) -> Result<Updated, Failure> {
    let mut guard = context.lock_held();
    let held = guard.as_mut().ok_or_else(app_has_ended)?;
    let old = held.delivery.open()?;
    let mut new = changes::merge(&old, fresh, read).map_err(as_unusable_field)?;
    render_again(&context.settings, &mut new, read)?;
    check_app_could_start(context, &new).map_err(as_unusable_field)?;

    let mut changed = changes::changed_outputs(&old.variables, &new.variables);
    let may_leave_to_another_pod =
        context.pod.is_replaceable && restart_place == RestartPlace::AnotherPodIfPossible;
    let settings = &context.settings;
    let mut impact = changes::impact_of(&changed, read, settings.rotation, &settings.stand_ins);
    // A restart would run a Job a second time, so its variables keep their certificate.
    if read == Refresh::Certificate
        && context.pod.runs_once
        && let Some(impact) = &mut impact
    {
        impact.has_variables = false;
    }
    let mut response = changes::choose_response(impact, read, may_leave_to_another_pod);
    debug!(
        ?read,
        changed = changed.len(),
        ?response,
        "paths were read again"
    );

    let mut updated = Updated::Applied;
    if response == Response::AskForAnotherPod {
        pod_replacement::ask(context, describe_change(&changed));
        if read != Refresh::KeyValue {
            return Ok(Updated::LeftToAnotherPod);
        }
        // The app keeps those values. The wait may be long, so the others, such as a certificate, still follow the store.
        updated = Updated::LeftToAnotherPod;
        new =
            changes::without_restarting_changes(&old, new, settings.rotation, &settings.stand_ins);
        changed = changes::changed_outputs(&old.variables, &new.variables);
        let impact = changes::impact_of(&changed, read, settings.rotation, &settings.stand_ins);
        response = changes::choose_response(impact, read, false);
    }

    // Whatever can fail comes first, so that a failure leaves the held values as they are.
    let new_held = LockedMessage::new(&new)?;
    let app_change = prepare_app_change(context, response, &new, &changed)?;
    held.delivery = new_held;
    if read == Refresh::KeyValue {
        let is_not_in_app = |output: &&Output| {
            response == Response::RestartApp
                || changes::stays_old_without_a_restart(output, &settings.stand_ins)
        };
        context
            .lock_not_in_app()
            .extend(changed.iter().filter(is_not_in_app).cloned());
    }
    if read == Refresh::NonKeyValue {
        retire_lease(context, held, old.lease_ticket.as_ref());
    }
    if response == Response::RestartApp {
        context.is_outdated.store(false, Relaxed);
    }
    announce(context, response, describe_change(&changed));
    if let Some(change) = app_change {
        context.orders.send(Order::Change(change));
    }
    Ok(updated)
}

/// Reads the KV paths, and returns the outputs in which the app differs from them. Nothing is applied.
pub fn outdated_outputs(context: &Context) -> Result<BTreeSet<Output>, Refusal> {
    let open_held = || context.open_delivery().map_err(Failure::into_refusal);
    let kept = names_to_keep(context, Refresh::KeyValue).map_err(Failure::into_refusal)?;
    let ticket = open_held()?.watch_ticket;
    let fresh = context
        .remote
        .fetch(context.remote.open()?, Purpose::Reread, ticket, kept)?;

    let held = open_held()?;
    let mut new = changes::merge(&held, fresh, Refresh::KeyValue).map_err(Failure::into_refusal)?;
    render_again(&context.settings, &mut new, Refresh::KeyValue)?;
    let mut outdated = changes::changed_outputs(&held.variables, &new.variables);
    outdated.extend(context.lock_not_in_app().iter().cloned());
    outdated.retain(|output| changes::is_used(output, &context.settings.stand_ins));
    Ok(outdated)
}

/// Only the templates that use what is new are rendered. Any other may be held back for this pod's replacement.
fn render_again(settings: &Settings, new: &mut Delivery, read: Refresh) -> Result<(), Refusal> {
    let mut due = BTreeSet::new();
    for key in settings.templates.all() {
        let needs = key.template.needs();
        let non_key_value = templates::documents_of(key, new)
            .filter(|document| document.is_dynamic)
            .count();
        let is_due = match read {
            Refresh::KeyValue => non_key_value < needs.reads.len(),
            Refresh::NonKeyValue => non_key_value > 0,
            Refresh::Certificate => !needs.issues.is_empty(),
        };
        if is_due {
            due.insert((&key.stand_in, &key.key));
        }
    }
    match templates::render(settings, new, |key| {
        due.contains(&(&key.stand_in, &key.key))
    }) {
        Ok(()) => Ok(()),
        Err(Unrendered::Refused(refusal)) => Err(refusal),
        Err(Unrendered::NeedsCertificate(call)) => Err(Reason::FieldUnusable.refuse(
            format!(
                "a template now asks {} for a certificate that it did not at the start",
                call.path
            ),
            "Restart the pod.",
        )),
    }
}

/// Whatever would stop the app from starting with these values shows now, while it still runs.
fn check_app_could_start(context: &Context, new: &Delivery) -> Result<(), Failure> {
    Environment::build(&context.settings, &context.app.program, new)?;
    if let Some(files) = context.lock_files().as_ref() {
        files.check(new)?;
    }
    Ok(())
}

/// Writes the changed files for an app that goes on running. A restart writes them itself, once the app has stopped.
fn prepare_app_change(
    context: &Context,
    response: Response,
    new: &Delivery,
    changed: &BTreeSet<Output>,
) -> Result<Option<AppChange<LockedMessage<Delivery>>>, Failure> {
    match response {
        Response::Nothing | Response::AskForAnotherPod => Ok(None),
        Response::RestartApp => {
            let values = LockedMessage::new(new)?;
            Ok(Some(AppChange::Stop(AfterStop::RestartWith(values))))
        }
        Response::WriteFiles => {
            write_changed_files(context, new, changed)?;
            Ok(None)
        }
        Response::WriteFilesAndSignal | Response::WriteFilesAndSignalWithOldVariables => {
            write_changed_files(context, new, changed)?;
            Ok(Some(AppChange::Signal))
        }
    }
}

fn write_changed_files(
    context: &Context,
    new: &Delivery,
    changed: &BTreeSet<Output>,
) -> Result<(), Failure> {
    let has_changed = |place: &Place<'_>| match &place.origin {
        Origin::Annotated(mappings) => {
            let mut files = mappings
                .iter()
                .map(|mapping| Output::File(mapping.file.clone()));
            files.any(|file| changed.contains(&file))
        }
        Origin::StandIn { mount, .. } => {
            let mut sources = mount.sources();
            sources.any(|source| changed.iter().any(|output| output.is_read_by(source)))
        }
    };
    match context.lock_files().as_ref() {
        Some(files) => files.write_changed(new, has_changed),
        None => Ok(()),
    }
}

/// The app may still be using the credentials that were just replaced, so only the ones before those are revoked.
fn retire_lease(context: &Arc<Context>, held: &mut Held, replaced_ticket: Option<&Secret>) {
    let unused_ticket = held.earlier_lease_ticket.take();
    if let Some(ticket) = replaced_ticket {
        match LockedMessage::new(ticket) {
            Ok(ticket) => held.earlier_lease_ticket = Some(ticket),
            Err(failure) => debug!(%failure, "a replaced lease is left to lapse by itself"),
        }
    }
    if let Some(ticket) = unused_ticket {
        context.spawn(move |context| {
            revocation::revoke(context, ticket.open()?);
            Ok(())
        });
    }
}

fn announce(context: &Arc<Context>, response: Response, change: String) {
    let (kind, message) = match response {
        Response::Nothing | Response::AskForAnotherPod => return,
        Response::RestartApp => (Kind::Rotated, format!("{change}, so the app is restarted")),
        Response::WriteFiles => (Kind::Rotated, change),
        Response::WriteFilesAndSignal => {
            (Kind::Rotated, format!("{change}, so the app is signalled"))
        }
        Response::WriteFilesAndSignalWithOldVariables => (
            Kind::NotRotated,
            format!(
                "{change}. The app is signalled, but its variables only change when it restarts"
            ),
        ),
    };
    reports::log_and_send_in_background(context, kind, message);
}

pub fn describe_change(changed: &BTreeSet<Output>) -> String {
    let names = Vec::from_iter(changed.iter().map(Output::name)).join(", ");
    format!(
        "there are new values for {}",
        clipped(&names, MAX_NAMES_BYTES)
    )
}

/// With this reason, the watch waits for the next change instead of reading the same values again.
fn as_unusable_field(failure: Failure) -> Refusal {
    let refusal = failure.into_refusal();
    Reason::FieldUnusable.refuse(refusal.message, refusal.next_step)
}
