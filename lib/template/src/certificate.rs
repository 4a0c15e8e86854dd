//! What `pkiCert` makes of the store's reply.

use std::collections::BTreeMap;
use std::sync::Arc;

use gotmpl::Value;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use webpki::EndEntityCert;

/// `Cert`, `Key`, `CA` and `CAChain` are Vault Agent's, which has them under `Data` too. `FullChain` and `Root` are ours.
pub fn as_pems(data: &Value) -> Value {
    let field = |name| {
        data.field(name)
            .and_then(Value::as_str)
            .map(with_line_break)
    };
    let certificate = field("certificate").unwrap_or_default();
    let issuer = field("issuing_ca").unwrap_or_default();
    let chain = match data.field("ca_chain") {
        Some(Value::List(chain)) if !chain.is_empty() => chain
            .iter()
            .filter_map(Value::as_str)
            .map(with_line_break)
            .collect(),
        _ => vec![issuer.clone()],
    };
    let mut full_chain = certificate.clone();
    full_chain.extend(
        chain
            .iter()
            .filter(|pem| !is_self_issued(pem))
            .map(String::as_str),
    );

    let text = |text: &String| Value::String(text.as_str().into());
    let mut pems = BTreeMap::from([
        ("Cert".into(), text(&certificate)),
        ("CA".into(), text(&issuer)),
        (
            "CAChain".into(),
            Value::List(chain.iter().map(text).collect()),
        ),
        ("FullChain".into(), text(&full_chain)),
        ("Root".into(), text(chain.last().unwrap_or(&issuer))),
    ]);
    if let Some(key) = field("private_key") {
        pems.insert("Key".into(), text(&key));
    }
    pems.insert("Data".into(), Value::Map(Arc::new(pems.clone())));
    Value::Map(Arc::new(pems))
}

fn with_line_break(pem: &str) -> String {
    format!("{}\n", pem.trim_end())
}

/// One that cannot be read counts as not, since one certificate too many in a chain does no harm.
fn is_self_issued(pem: &str) -> bool {
    let Ok(der) = CertificateDer::from_pem_slice(pem.as_bytes()) else {
        return false;
    };
    EndEntityCert::try_from(&der)
        .is_ok_and(|certificate| certificate.subject() == certificate.issuer())
}
