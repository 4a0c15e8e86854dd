//! The functions that bring something into a template.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloudtaser_protocol::call::Call;
use cloudtaser_protocol::launch::POD_FACTS;
use cloudtaser_protocol::{Invalid, SecretPath};
use gotmpl::Value;

use super::{Arguments, Outcome, text};
use crate::error::Fault;
use crate::{bytes, certificate};

pub const DOCUMENT_MEMBERS: [&str; 4] = ["Data", "LeaseID", "LeaseDuration", "Renewable"];

pub fn parse_path(text: &str) -> Result<SecretPath, Invalid> {
    if text.contains("?version=") {
        return Err(Invalid(
            "only the latest version of a secret is read. Take ?version off the path".into(),
        ));
    }
    let path: SecretPath = text.trim().trim_matches('/').parse()?;
    path.check_not_reserved()?;
    Ok(path)
}

/// Returns nothing for an empty one, which Vault Agent passes over.
pub fn parse_parameter(text: &str) -> Result<Option<(String, String)>, String> {
    if text.is_empty() {
        return Ok(None);
    }
    let Some((name, value)) = text.split_once('=') else {
        return Err(
            "a certificate's parameter has no '='. Write it like \"common_name=web.shop.svc\""
                .into(),
        );
    };
    Call::check_parameter(name.trim()).map_err(|error| error.to_string())?;
    Ok(Some((name.trim().into(), value.trim().into())))
}

pub fn check_pod_fact(name: &str) -> Result<(), String> {
    let names = POD_FACTS.map(|(name, _field)| name);
    if names.contains(&name) {
        Ok(())
    } else {
        Err(format!("only knows {}", names.join(", ")))
    }
}

pub fn secret(arguments: &Arguments<'_>) -> Outcome {
    if arguments.values.len() > 1 {
        let data = issued(arguments)?.clone();
        return Ok(Value::Map(Arc::new(BTreeMap::from([(
            "Data".into(),
            data,
        )]))));
    }
    let path = parse_path(arguments.text(0)?).map_err(refused)?;
    match arguments.run.inputs.documents.get(&path) {
        Some(document) => Ok(document.clone()),
        None => Err(Fault::PathAbsent(path)),
    }
}

pub fn pki_cert(arguments: &Arguments<'_>) -> Outcome {
    Ok(certificate::as_pems(issued(arguments)?))
}

pub fn env(arguments: &Arguments<'_>) -> Outcome {
    Ok(variable(arguments)?.unwrap_or_else(|| text("")))
}

pub fn env_or_default(arguments: &Arguments<'_>) -> Outcome {
    Ok(variable(arguments)?.unwrap_or(text(arguments.text(1)?)))
}

pub fn must_env(arguments: &Arguments<'_>) -> Outcome {
    let value = variable(arguments)?.filter(Value::is_truthy);
    value.ok_or_else(|| {
        Fault::because("was given a variable that is empty. Set it in the container's env")
    })
}

pub fn pod(arguments: &Arguments<'_>) -> Outcome {
    let name = arguments.text(0)?;
    check_pod_fact(name).map_err(Fault::Because)?;
    let fact = arguments.run.inputs.pod_facts.get(name);
    fact.map(text)
        .ok_or_else(|| Fault::because("only works in a pod that admission has injected"))
}

/// Calls with the same path and parameters share one certificate.
fn issued<'a>(arguments: &Arguments<'a>) -> Result<&'a Value, Fault> {
    let mut parameters = BTreeMap::new();
    for index in 1..arguments.values.len() {
        parameters.extend(parse_parameter(arguments.text(index)?).map_err(refused)?);
    }
    let path = parse_path(arguments.text(0)?).map_err(refused)?;
    let call = Call::new(path, parameters).map_err(refused)?;
    match arguments.run.inputs.certificates.get(&call) {
        Some(data) => Ok(data),
        None => Err(Fault::NeedsCertificate(call)),
    }
}

fn variable(arguments: &Arguments<'_>) -> Result<Option<Value>, Fault> {
    let value = arguments.run.inputs.variables.get(arguments.text(0)?);
    Ok(value.map(|value| text(bytes::to_text(value))))
}

/// The cause may quote a path or a parameter's name. The analysis has made sure that no secret is in those.
fn refused(cause: impl std::fmt::Display) -> Fault {
    Fault::because(format!("is refused: {cause}"))
}
