//! Renders the container's templates, and keeps what they give in the delivery, beside what they were given.

use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::launch::SETTING_PREFIX;
use cloudtaser_protocol::wire::variable::Form;
use cloudtaser_protocol::wire::{Delivery, Variable};
use cloudtaser_protocol::{Reason, Refusal};
use cloudtaser_template::{Inputs, KeyTemplate, RenderError};
use tracing::debug;

use crate::certificates;
use crate::settings::Settings;

pub enum Unrendered {
    /// Render again once the delivery has this certificate.
    NeedsCertificate(Call),
    Refused(Refusal),
}

/// Renders the keys that `is_due` picks. The others keep what they have. After an error the delivery is as it was.
pub fn render(
    settings: &Settings,
    delivery: &mut Delivery,
    is_due: impl Fn(&KeyTemplate) -> bool,
) -> Result<(), Unrendered> {
    let due = Vec::from_iter(settings.templates.all().iter().filter(|key| is_due(key)));
    if due.is_empty() {
        return Ok(());
    }
    let inputs = Arc::new(inputs_of(settings, delivery).map_err(Unrendered::Refused)?);
    let mut rendered = Vec::new();
    for key in &due {
        match key.template.render(&inputs) {
            Ok(value) => rendered.push(Variable {
                name: key.key.clone(),
                field_of: key.stand_in.clone(),
                value: Some(value),
                is_dynamic: documents_of(key, delivery).any(|document| document.is_dynamic),
                form: Form::Rendered.into(),
                is_file: false,
            }),
            Err(RenderError::PathAbsent(path)) if key.is_optional => {
                debug!(%path, key = key.key, "an optional key is left out, since its path has no secret");
            }
            Err(RenderError::PathAbsent(path)) => {
                return Err(refuse(key, format!("the Port sent nothing for {path}")));
            }
            Err(RenderError::Failed(mistake)) => return Err(refuse(key, mistake)),
            Err(RenderError::NeedsCertificate(call)) => {
                return Err(Unrendered::NeedsCertificate(call));
            }
        }
    }
    let is_replaced = |variable: &Variable| {
        variable.form() == Form::Rendered
            && due
                .iter()
                .any(|key| key.stand_in == variable.field_of && key.key == variable.name)
    };
    delivery.variables.retain(|variable| !is_replaced(variable));
    delivery.variables.extend(rendered);
    Ok(())
}

/// Those that the delivery has of the paths that the key reads.
pub fn documents_of<'a>(
    key: &'a KeyTemplate,
    delivery: &'a Delivery,
) -> impl Iterator<Item = &'a Variable> {
    let reads = &key.template.needs().reads;
    delivery.variables.iter().filter(|variable| {
        variable.form() == Form::Document && reads.keys().any(|path| path.as_str() == variable.name)
    })
}

fn inputs_of(settings: &Settings, delivery: &Delivery) -> Result<Inputs, Refusal> {
    let unusable = |error| Reason::FieldUnusable.refuse(error, "");
    let mut inputs = Inputs::default();
    inputs.pod_facts.clone_from(&settings.pod_facts);
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if !name.starts_with(SETTING_PREFIX) {
            inputs.variables.insert(name.into_owned(), value.into_vec());
        }
    }
    for variable in &delivery.variables {
        if variable.form() == Form::Document {
            let path = variable.name.parse().map_err(unusable)?;
            inputs
                .add_document(path, variable.expose())
                .map_err(unusable)?;
        } else if let Some(call) = certificates::call_of(variable) {
            inputs
                .add_certificate(call, variable.expose())
                .map_err(unusable)?;
        }
    }
    Ok(inputs)
}

/// With this reason, a watch waits for the next change.
fn refuse(key: &KeyTemplate, cause: impl std::fmt::Display) -> Unrendered {
    let message = format!(
        "the template of {} in the stand-in {}: {cause}",
        key.key, key.stand_in
    );
    Unrendered::Refused(Reason::FieldUnusable.refuse(message, ""))
}
