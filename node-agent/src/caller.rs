//! Tells the operator's certificate from another agent's.

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use x509_parser::extensions::GeneralName;

/// Whether the operator would accept it from some agent. One CA may sign both kinds, and root on any node has its
/// agent's key. Without a `server_name`, the operator may still expect one that this agent's `own` certificate has.
pub fn could_be_an_agents(
    certificate: &CertificateDer<'_>,
    server_name: Option<&str>,
    own: &CertificateDer<'_>,
) -> bool {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
        return true;
    };
    if parsed
        .extended_key_usage()
        .is_ok_and(|usage| usage.is_some_and(|it| !it.value.server_auth))
    {
        return false;
    }
    let has_name = |name: &str| {
        let (Ok(name), Ok(parsed)) = (
            ServerName::try_from(name),
            ParsedCertificate::try_from(certificate),
        ) else {
            return false;
        };
        rustls::client::verify_server_name(&parsed, &name).is_ok()
    };
    match server_name {
        Some(name) => has_name(name),
        None => {
            any_name(certificate, |it| matches!(it, GeneralName::IPAddress(_)))
                || any_name(
                    own,
                    |it| matches!(it, GeneralName::DNSName(name) if has_name(name)),
                )
        }
    }
}

fn any_name(certificate: &CertificateDer<'_>, test: impl Fn(&GeneralName<'_>) -> bool) -> bool {
    let Ok((_, parsed)) = x509_parser::parse_x509_certificate(certificate) else {
        return false;
    };
    parsed
        .subject_alternative_name()
        .ok()
        .flatten()
        .is_some_and(|names| names.value.general_names.iter().any(test))
}

#[cfg(test)]
mod tests {
    use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};

    use super::*;

    #[test]
    fn a_certificate_that_could_serve_as_an_agents_is_told_from_the_operators() {
        let own = rcgen::generate_simple_self_signed(["agent.example".to_owned()])
            .unwrap()
            .cert;
        for (name, usages, server_name, expected) in [
            ("agent.example", vec![], None, true),
            (
                "agent.example",
                vec![ServerAuth, ClientAuth],
                Some("agent.example"),
                true,
            ),
            ("*.pool.example", vec![], Some("agent.pool.example"), true),
            ("192.0.2.7", vec![], None, true),
            ("192.0.2.7", vec![ClientAuth], None, false),
            (
                "operator.example",
                vec![ServerAuth, ClientAuth],
                Some("agent.example"),
                false,
            ),
            ("operator.example", vec![], None, false),
        ] {
            let mut parameters = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
            parameters.extended_key_usages = usages;
            let certificate = parameters
                .self_signed(&rcgen::KeyPair::generate().unwrap())
                .unwrap();
            assert_eq!(
                could_be_an_agents(certificate.der(), server_name, own.der()),
                expected,
                "{name}"
            );
        }
    }
}
