//! A stand-in's `certificate`. It becomes three templates with the same call, which therefore share one certificate.

use std::net::IpAddr;

use cloudtaser_protocol::call::{Call, Operation};
use cloudtaser_protocol::stand_ins::TemplateText;
use cloudtaser_protocol::text::{character_name, clipped, is_invisible, trim};
use cloudtaser_protocol::{Invalid, SecretPath};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each key, and the member of `pkiCert` that it holds.
const KEYS: [(&str, &str); 3] = [
    ("ca.crt", "Root"),
    ("tls.crt", "FullChain"),
    ("tls.key", "Key"),
];
/// What a name may refer to, and the argument of the template function `pod` for it.
const REFERENCES: [(&str, &str); 4] = [
    ("$(POD_NAME)", "NAME"),
    ("$(POD_NAMESPACE)", "NAMESPACE"),
    ("$(POD_SERVICE_ACCOUNT)", "SERVICE_ACCOUNT"),
    (POD_IP, "IP"),
];
const POD_IP: &str = "$(POD_IP)";
const MIN_TTL_SECONDS: u64 = 10;

/// A certificate for each container, whose key is made in that container. It gives the keys tls.crt, tls.key and ca.crt.
/// A name may have $(POD_NAME), $(POD_NAMESPACE), $(POD_SERVICE_ACCOUNT) and $(POD_IP).
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CertificateSpec {
    /// A role of a PKI engine, such as pki/sign/web.
    pub path: String,
    /// The default is the first of dnsNames.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub common_name: Option<String>,
    /// Host names, beside the common name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_names: Vec<String>,
    /// Here $(POD_IP) stands for each of the pod's addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ip_addresses: Vec<String>,
    /// Such as a SPIFFE ID.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub uris: Vec<String>,
    /// How long it lasts, such as 24h. The default is the role's, which may also shorten it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<String>,
}

impl CertificateSpec {
    /// Returns the template of each key. An error starts with the name of the field that is wrong.
    pub fn templates(&self) -> Result<Vec<(&'static str, TemplateText)>, Invalid> {
        let mut call = format!(
            "pkiCert \"{}\"",
            self.checked_path().map_err(in_field("path"))?
        );
        for (name, text) in self.parameters()? {
            if !text.is_empty() {
                call += &format!(" (print \"{name}={text}\")");
            }
        }
        let template = |member| TemplateText {
            text: format!("{{{{ ({call}).{member} }}}}"),
            delimiters: None,
        };
        Ok(KEYS.map(|(key, member)| (key, template(member))).into())
    }

    fn checked_path(&self) -> Result<SecretPath, Invalid> {
        let path: SecretPath = trim(&self.path).parse()?;
        check_characters(path.as_str(), "*\"")?;
        match Call::check_path(&path)? {
            Operation::Sign => Ok(path),
            Operation::Issue => Err(Invalid(format!(
                "with issue, the store would make the key. Use {}, and grant that",
                path.as_str().replace("/issue/", "/sign/")
            ))),
        }
    }

    /// Each value is the inside of a quoted text in a template.
    fn parameters(&self) -> Result<[(&'static str, String); 5], Invalid> {
        let named = self
            .common_name
            .as_deref()
            .filter(|name| !trim(name).is_empty());
        let dns_names = list(&self.dns_names, dns_name).map_err(in_field("dnsNames"))?;
        let common_name = named
            .or(self.dns_names.first().map(String::as_str))
            .unwrap_or_default();
        let parameters = [
            (
                "common_name",
                with_references(trim(common_name), "").map_err(in_field("commonName"))?,
            ),
            ("alt_names", dns_names),
            (
                "ip_sans",
                list(&self.ip_addresses, ip_address).map_err(in_field("ipAddresses"))?,
            ),
            (
                "uri_sans",
                list(&self.uris, |uri| with_references(uri, ", ")).map_err(in_field("uris"))?,
            ),
            (
                "ttl",
                seconds(trim(self.ttl.as_deref().unwrap_or_default())).map_err(in_field("ttl"))?,
            ),
        ];
        if parameters
            .iter()
            .all(|(name, text)| *name == "ttl" || text.is_empty())
        {
            return Err(Invalid(
                "commonName: it is missing. Give the certificate a name".into(),
            ));
        }
        Ok(parameters)
    }
}

fn list(
    entries: &[String],
    check: impl Fn(&str) -> Result<String, Invalid>,
) -> Result<String, Invalid> {
    let entries = entries
        .iter()
        .map(|entry| trim(entry))
        .filter(|entry| !entry.is_empty());
    Ok(entries.map(check).collect::<Result<Vec<_>, _>>()?.join(","))
}

fn dns_name(name: &str) -> Result<String, Invalid> {
    if name == POD_IP || name.parse::<IpAddr>().is_ok() {
        return Err(Invalid(format!(
            "{name} is an address. Move it to ipAddresses"
        )));
    }
    with_references(name, ", /:")
}

fn ip_address(text: &str) -> Result<String, Invalid> {
    if text == POD_IP {
        return Ok(pod_fact("IPS"));
    }
    match text.parse::<IpAddr>() {
        Ok(address) => Ok(address.to_string()),
        Err(_) => Err(Invalid(format!(
            "{:?} is no address. Write one like 10.0.0.1, or {POD_IP}",
            clipped(text, 80)
        ))),
    }
}

fn seconds(ttl: &str) -> Result<String, Invalid> {
    match humantime::parse_duration(ttl) {
        _ if ttl.is_empty() => Ok(String::new()),
        Ok(time) if time.as_secs() >= MIN_TTL_SECONDS => Ok(format!("{}s", time.as_secs())),
        _ => Err(Invalid(format!(
            "it is {:?}. Write a time of {MIN_TTL_SECONDS}s or more, such as 24h",
            clipped(ttl, 80)
        ))),
    }
}

/// `forbidden` has the characters that the name may not have, beside those that would end its quotes.
fn with_references(name: &str, forbidden: &str) -> Result<String, Invalid> {
    check_characters(name, forbidden)?;
    check_characters(name, "\"\\")?;
    let mut text = name.to_owned();
    for (reference, fact) in REFERENCES {
        text = text.replace(reference, &pod_fact(fact));
    }
    if text.contains('$') {
        let known = REFERENCES.map(|(reference, _)| reference).join(", ");
        return Err(Invalid(format!(
            "{:?} has an unknown reference. Use one of {known}",
            clipped(name, 80)
        )));
    }
    Ok(text)
}

/// It closes the quotes that it stands in, and opens them again.
fn pod_fact(name: &str) -> String {
    format!("\" (pod \"{name}\") \"")
}

fn check_characters(text: &str, forbidden: &str) -> Result<(), Invalid> {
    match text
        .chars()
        .find(|character| is_invisible(*character) || forbidden.contains(*character))
    {
        Some(found) => Err(Invalid(format!(
            "{:?} contains {}. Remove that, and give each name an entry of its own",
            clipped(text, 80),
            character_name(found)
        ))),
        None => Ok(()),
    }
}

fn in_field(field: &str) -> impl Fn(Invalid) -> Invalid {
    move |error| Invalid(format!("{field}: {error}"))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cloudtaser_template::{Inputs, RenderError, Template};
    use serde_json::{Value, json};

    use super::*;

    /// The parameters that the wrapper would send.
    fn parameters(mut spec: Value) -> Result<Value, String> {
        spec.as_object_mut()
            .unwrap()
            .entry("path")
            .or_insert("pki/sign/web".into());
        let spec: CertificateSpec = serde_json::from_value(spec).unwrap();
        let templates = spec.templates().map_err(|error| error.to_string())?;
        let mut inputs = Inputs::default();
        for (fact, value) in [
            ("NAME", "web-0"),
            ("NAMESPACE", "shop"),
            ("IPS", "10.0.0.7,fd00::7"),
        ] {
            inputs.pod_facts.insert(fact.into(), value.into());
        }
        match Template::parse(&templates[0].1)
            .unwrap()
            .render(&Arc::new(inputs))
        {
            Err(RenderError::NeedsCertificate(call)) => Ok(json!(call.parameters)),
            other => Err(format!("{other:?}")),
        }
    }

    #[test]
    fn names_stay_text_but_for_the_pods_own() {
        let spec = json!({
            "dnsNames": [" $(POD_NAME).web.$(POD_NAMESPACE) ", "", "{{web}}"],
            "ipAddresses": ["$(POD_IP)", "::1"],
            "ttl": "1d 2h",
        });
        let expected = json!({
            "common_name": "web-0.web.shop",
            "alt_names": "web-0.web.shop,{{web}}",
            "ip_sans": "10.0.0.7,fd00::7,::1",
            "ttl": "93600s",
        });
        assert_eq!(parameters(spec), Ok(expected));
    }

    #[test]
    fn a_mistake_is_refused_with_its_field() {
        for (spec, cause) in [
            (json!({}), "commonName: it is missing"),
            (json!({ "commonName": r#"a" (env "X") ""# }), "commonName: "),
            (
                json!({ "commonName": "${POD_NAME}" }),
                "Use one of $(POD_NAME)",
            ),
            (json!({ "dnsNames": ["a,b"] }), "dnsNames: "),
            (
                json!({ "dnsNames": ["10.0.0.1"] }),
                "Move it to ipAddresses",
            ),
            (json!({ "ipAddresses": ["web"] }), "is no address"),
            (json!({ "commonName": "a", "ttl": "24" }), "ttl: "),
            (
                json!({ "commonName": "a", "path": "pki/issue/web" }),
                "Use pki/sign/web",
            ),
            (
                json!({ "commonName": "a", "path": "pki/sign-verbatim/web" }),
                "gives no certificate",
            ),
        ] {
            let error = parameters(spec).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
