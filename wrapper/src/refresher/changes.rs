//! Works out what a new read changes, and what that means for the app. Nothing here does I/O.

use std::collections::BTreeSet;

use cloudtaser_protocol::launch::Rotation;
use cloudtaser_protocol::stand_ins::{Source, StandIns, Use};
use cloudtaser_protocol::wire::variable::Form;
use cloudtaser_protocol::wire::{Delivery, Variable};

use crate::failure::Failure;

/// What is fetched again. All else is kept.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refresh {
    /// With the static roles.
    KeyValue,
    /// Reading these paths mints new credentials.
    NonKeyValue,
    /// Only one of them.
    Certificate,
}

impl Refresh {
    /// Returns nothing for what a template gave.
    pub fn of(variable: &Variable) -> Option<Self> {
        match variable.form() {
            Form::Value | Form::Document if variable.is_dynamic => Some(Self::NonKeyValue),
            Form::Value | Form::Document => Some(Self::KeyValue),
            Form::Certificate => Some(Self::Certificate),
            Form::Rendered => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Output {
    Variable(String),
    File(String),
    /// What the container's stand-ins make variables and files of.
    Field {
        path: String,
        field: String,
    },
    /// What the template of a stand-in's key gave.
    Rendered {
        stand_in: String,
        key: String,
    },
    /// A document or a certificate. The app only sees what templates make of it.
    ForTemplates(String),
}

/// What changed values mean for the app.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Impact {
    pub rotation: Rotation,
    /// Some are in variables or in a `subPath`, which the app only gets when it starts.
    pub has_variables: bool,
}

impl Output {
    pub fn name(&self) -> &str {
        match self {
            Self::Variable(name)
            | Self::File(name)
            | Self::Field { field: name, .. }
            | Self::Rendered { key: name, .. }
            | Self::ForTemplates(name) => name,
        }
    }

    pub fn is_read_by(&self, source: &Source) -> bool {
        match self {
            Self::Field { path, field } => source.reads(path, field),
            Self::Rendered { stand_in, key } => {
                source.stand_in == *stand_in && source.entries.iter().any(|entry| entry.key == *key)
            }
            Self::Variable(_) | Self::File(_) | Self::ForTemplates(_) => false,
        }
    }

    pub fn of(variable: &Variable) -> Self {
        let name = variable.name.clone();
        let owner = variable.field_of.clone();
        match variable.form() {
            Form::Document | Form::Certificate => Self::ForTemplates(name),
            Form::Rendered => Self::Rendered {
                stand_in: owner,
                key: name,
            },
            Form::Value if !owner.is_empty() => Self::Field {
                path: owner,
                field: name,
            },
            Form::Value if variable.is_file => Self::File(name),
            Form::Value => Self::Variable(name),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Response {
    /// No value has changed, so only the tickets are new.
    Nothing,
    AskForAnotherPod,
    RestartApp,
    WriteFiles,
    WriteFilesAndSignal,
    /// Variables have changed too, which the app only gets when it restarts.
    WriteFilesAndSignalWithOldVariables,
}

/// Returns a whole set: the values and the ticket that were read, with the old ones of the other kinds.
pub fn merge(old: &Delivery, fresh: Delivery, read: Refresh) -> Result<Delivery, Failure> {
    let is_replaced = |variable: &Variable| {
        let is_another_certificate = read == Refresh::Certificate
            && fresh.variables.iter().all(|new| new.name != variable.name);
        Refresh::of(variable) == Some(read) && !is_another_certificate
    };
    let mut variables = Vec::from_iter(
        old.variables
            .iter()
            .filter(|variable| !is_replaced(variable))
            .cloned(),
    );
    variables.extend(fresh.variables);
    let mut outputs = BTreeSet::new();
    for variable in &variables {
        if !outputs.insert(Output::of(variable)) {
            return Err(Failure::with_next_step(
                format!("two paths now have a field for {}", variable.name),
                "Say which one in the env-map.",
            ));
        }
    }
    Ok(Delivery {
        variables,
        watch_ticket: if read == Refresh::KeyValue {
            fresh.watch_ticket
        } else {
            old.watch_ticket.clone()
        },
        lease_ticket: if read == Refresh::NonKeyValue {
            fresh.lease_ticket
        } else {
            old.lease_ticket.clone()
        },
        ..Delivery::default()
    })
}

/// Returns the outputs that are new, gone, or have another value.
pub fn changed_outputs(old: &[Variable], new: &[Variable]) -> BTreeSet<Output> {
    let old = outputs_with_values(old);
    let new = outputs_with_values(new);
    let changed = old.symmetric_difference(&new);
    changed.map(|(output, _)| output.clone()).collect()
}

fn outputs_with_values(variables: &[Variable]) -> BTreeSet<(Output, &[u8])> {
    variables
        .iter()
        .map(|variable| (Output::of(variable), variable.expose()))
        .filter(|(output, _)| !matches!(output, Output::ForTemplates(_)))
        .collect()
}

/// Returns nothing where the app is to notice nothing. `rotation` is for the annotations' secrets, and each stand-in has
/// its own.
pub fn impact_of(
    changed: &BTreeSet<Output>,
    read: Refresh,
    rotation: Rotation,
    stand_ins: &StandIns,
) -> Option<Impact> {
    let mut impacts = Vec::new();
    for output in changed {
        if matches!(output, Output::Variable(_) | Output::File(_)) {
            impacts.push(Impact {
                rotation,
                has_variables: matches!(output, Output::Variable(_)),
            });
        }
    }
    for Use {
        source,
        is_replaceable,
    } in stand_ins.uses()
    {
        // Its path is only watched because another stand-in's is.
        let is_ignored = source.rotation == Rotation::None && read == Refresh::KeyValue;
        if !is_ignored && changed.iter().any(|output| output.is_read_by(source)) {
            impacts.push(Impact {
                rotation: source.rotation,
                has_variables: !is_replaceable,
            });
        }
    }
    impacts.into_iter().reduce(|one, other| Impact {
        rotation: one.rotation.max(other.rotation),
        has_variables: one.has_variables || other.has_variables,
    })
}

/// Whether an app that keeps running keeps an old value of this output, although a newer one is held.
pub fn stays_old_without_a_restart(output: &Output, stand_ins: &StandIns) -> bool {
    let stays_old = |Use {
                         source,
                         is_replaceable,
                     }: &Use<'_>| {
        output.is_read_by(source) && (!is_replaceable || source.rotation == Rotation::None)
    };
    matches!(output, Output::Variable(_)) || stand_ins.uses().iter().any(stays_old)
}

/// A field may be delivered only because the others of its path are.
pub fn is_used(output: &Output, stand_ins: &StandIns) -> bool {
    matches!(output, Output::Variable(_) | Output::File(_))
        || stand_ins
            .uses()
            .iter()
            .any(|usage| output.is_read_by(usage.source))
}

/// Returns `new`, but with the old values wherever a change of a KV path needs a restart.
pub fn without_restarting_changes(
    old: &Delivery,
    mut new: Delivery,
    rotation: Rotation,
    stand_ins: &StandIns,
) -> Delivery {
    let needs_restart = |variable: &Variable| {
        let changed = BTreeSet::from([Output::of(variable)]);
        impact_of(&changed, Refresh::KeyValue, rotation, stand_ins)
            .is_some_and(|impact| impact.rotation == Rotation::Restart)
    };
    new.variables.retain(|variable| !needs_restart(variable));
    new.variables.extend(
        old.variables
            .iter()
            .filter(|variable| needs_restart(variable))
            .cloned(),
    );
    new
}

pub fn choose_response(
    impact: Option<Impact>,
    read: Refresh,
    may_leave_to_another_pod: bool,
) -> Response {
    let Some(Impact {
        rotation,
        has_variables,
    }) = impact
    else {
        return Response::Nothing;
    };
    // Whatever the setting, the app must not be left with credentials that are about to lapse.
    let has_credentials_in_variables = read != Refresh::KeyValue && has_variables;
    let needs_restart = rotation == Rotation::Restart || has_credentials_in_variables;

    if needs_restart && may_leave_to_another_pod {
        Response::AskForAnotherPod
    } else if needs_restart {
        Response::RestartApp
    } else if rotation == Rotation::None {
        Response::WriteFiles
    } else if has_variables {
        Response::WriteFilesAndSignalWithOldVariables
    } else {
        Response::WriteFilesAndSignal
    }
}

#[cfg(test)]
mod tests {
    use cloudtaser_protocol::Secret;
    use serde_json::json;

    use super::*;
    use crate::stand_in_values;
    use crate::stand_in_values::tests::{PATH, entry, source};

    fn secret(text: &str) -> Option<Secret> {
        Some(text.to_owned().into())
    }

    /// A name with a slash is a file's, and one that starts with `DB` is from a non-KV path.
    fn delivery(tickets: &str, values: &[(&str, &str)]) -> Delivery {
        let variable = |(name, value): &(&str, &str)| Variable {
            name: name.to_string(),
            value: secret(value),
            is_file: name.contains('/'),
            is_dynamic: name.starts_with("DB"),
            ..Variable::default()
        };
        Delivery {
            variables: values.iter().map(variable).collect(),
            watch_ticket: secret(tickets),
            lease_ticket: secret(tickets),
            ..Delivery::default()
        }
    }

    #[test]
    fn a_read_replaces_only_its_own_kind() {
        let old = delivery(
            "old",
            &[("A", "1"), ("GONE", "1"), ("/a", "1"), ("DB", "1")],
        );
        let fresh = delivery("new", &[("A", "1"), ("/a", "2")]);
        let new = merge(&old, fresh, Refresh::KeyValue).unwrap();
        assert_eq!(new.watch_ticket, secret("new"));
        assert_eq!(new.lease_ticket, secret("old"));
        assert_eq!(
            Vec::from_iter(changed_outputs(&old.variables, &new.variables)),
            [Output::Variable("GONE".into()), Output::File("/a".into())]
        );

        let new = merge(&old, delivery("new", &[("DB", "2")]), Refresh::NonKeyValue).unwrap();
        assert_eq!(new.watch_ticket, secret("old"));
        assert_eq!(new.lease_ticket, secret("new"));
        assert_eq!(
            Vec::from_iter(changed_outputs(&old.variables, &new.variables)),
            [Output::Variable("DB".into())]
        );
    }

    #[test]
    fn each_stand_in_has_its_own_rotation() {
        let reading = |field, rotation| {
            source(json!({ "entries": [entry(field, field)], "rotation": rotation }))
        };
        let mount =
            |part, source| json!({ "path": "/m", "part": part, "layers": [{ "standIn": source }] });
        let stand_ins = json!({
            "env": { "0": { "set": reading("password", "restart") }, "1": { "set": reading("seed", "none") } },
            "mounts": [mount("whole", reading("tls", "signal")), mount("file", reading("conf", "signal"))],
        });
        let stand_ins = StandIns::parse(&stand_ins.to_string()).unwrap();
        let response_to = |fields: &[&str], read| {
            let output = |field: &&str| Output::Field {
                path: PATH.into(),
                field: field.to_string(),
            };
            let impact = impact_of(
                &fields.iter().map(output).collect(),
                read,
                Rotation::Restart,
                &stand_ins,
            );
            choose_response(impact, read, false)
        };
        use Refresh::{KeyValue, NonKeyValue};
        assert_eq!(response_to(&["seed"], KeyValue), Response::Nothing);
        assert_eq!(
            response_to(&["seed", "tls"], KeyValue),
            Response::WriteFilesAndSignal
        );
        assert_eq!(
            response_to(&["conf"], KeyValue),
            Response::WriteFilesAndSignalWithOldVariables
        );
        assert_eq!(
            response_to(&["tls", "password"], KeyValue),
            Response::RestartApp
        );
        assert_eq!(response_to(&["seed"], NonKeyValue), Response::RestartApp);
        assert_eq!(response_to(&["conf"], NonKeyValue), Response::RestartApp);
    }

    #[test]
    fn a_pod_that_waits_for_its_replacement_gets_only_the_keys_that_need_no_restart() {
        let mount = |field, rotation| {
            let source = source(json!({ "entries": [entry(field, field)], "rotation": rotation }));
            json!({ "path": "/m", "part": "whole", "layers": [{ "standIn": source }] })
        };
        let mounts = [mount("password", "restart"), mount("tls", "signal")];
        let stand_ins = StandIns::parse(&json!({ "mounts": mounts }).to_string()).unwrap();
        let both = |value| stand_in_values::tests::delivery(&[("password", value), ("tls", value)]);
        let kept =
            without_restarting_changes(&both("old"), both("new"), Rotation::Restart, &stand_ins);
        let expected = stand_in_values::tests::delivery(&[("tls", "new"), ("password", "old")]);
        assert_eq!(kept.variables, expected.variables);
    }

    #[test]
    fn a_new_field_cannot_take_a_kept_name() {
        let old = delivery("old", &[("A", "1")]);
        let fresh = delivery("new", &[("A", "2")]);
        assert!(merge(&old, fresh, Refresh::NonKeyValue).is_err());
    }

    #[test]
    fn the_response_follows_the_setting_except_for_credentials_in_variables() {
        use Refresh::{KeyValue, NonKeyValue};
        let nothing = &BTreeSet::new();
        let file = &BTreeSet::from([Output::File("/a".into())]);
        let variable = &BTreeSet::from([Output::Variable("A".into())]);
        for (changed, read, rotation, expected) in [
            (nothing, KeyValue, Rotation::Restart, Response::Nothing),
            (file, KeyValue, Rotation::Restart, Response::RestartApp),
            (file, NonKeyValue, Rotation::None, Response::WriteFiles),
            (
                file,
                NonKeyValue,
                Rotation::Signal,
                Response::WriteFilesAndSignal,
            ),
            (
                variable,
                KeyValue,
                Rotation::Signal,
                Response::WriteFilesAndSignalWithOldVariables,
            ),
            (
                variable,
                NonKeyValue,
                Rotation::Signal,
                Response::RestartApp,
            ),
            (variable, NonKeyValue, Rotation::None, Response::RestartApp),
        ] {
            let impact = impact_of(changed, read, rotation, &StandIns::default());
            assert_eq!(choose_response(impact, read, false), expected);
            let where_replaceable = match expected {
                Response::RestartApp => Response::AskForAnotherPod,
                other => other,
            };
            assert_eq!(choose_response(impact, read, true), where_replaceable);
        }
    }
}
