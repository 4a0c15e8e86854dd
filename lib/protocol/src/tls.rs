//! The one TLS profile between our parts: TLS 1.3, Ed25519 raw public keys on both sides, X25519MLKEM768, and no
//! resumption. A client pins the server's key. A server takes any key and then decides what that key may do.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use crate::{PublicKey, SecretKey};

/// A protocol and its version, as named in ALPN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alpn {
    /// A Port or a broker dials a relay.
    Relay,
    /// A Port or a broker dials a relay through the TCP tunnel.
    Tunnel,
    /// A wrapper dials its broker.
    Broker,
    /// A broker talks to a Port, through a relay.
    Control,
    /// A wrapper talks to a Port, through its broker and a relay.
    Delivery,
    /// A broker dials a node service.
    Node,
}

impl Alpn {
    pub fn id(self) -> &'static [u8] {
        match self {
            Self::Relay => b"cloudtaser-relay/1",
            Self::Tunnel => b"cloudtaser-tunnel/1",
            Self::Broker => b"cloudtaser-broker/1",
            Self::Control => b"cloudtaser-control/1",
            Self::Delivery => b"cloudtaser-delivery/1",
            Self::Node => b"cloudtaser-node/1",
        }
    }
}

/// Keys identify servers, so the name is a placeholder. It is an address, since the handshake sends no name for one.
pub fn any_server_name() -> ServerName<'static> {
    IpAddr::from(Ipv4Addr::UNSPECIFIED).into()
}

pub fn client_config(
    key: &SecretKey,
    server: PublicKey,
    alpn: Alpn,
) -> Result<Arc<ClientConfig>, Error> {
    let own_key = AlwaysResolvesClientRawPublicKeys::new(certified_key(key)?);
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinnedServer(server)))
        .with_client_cert_resolver(Arc::new(own_key));
    config.alpn_protocols = vec![alpn.id().to_vec()];
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config))
}

pub fn server_config(key: &SecretKey, alpns: &[Alpn]) -> Result<Arc<ServerConfig>, Error> {
    let own_key = AlwaysResolvesServerRawPublicKeys::new(certified_key(key)?);
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_client_cert_verifier(Arc::new(AnyClientKey))
        .with_cert_resolver(Arc::new(own_key));
    config.alpn_protocols = alpns.iter().map(|alpn| alpn.id().to_vec()).collect();
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}

/// The key that the peer proved in a finished handshake.
pub fn peer_key(presented: Option<&[CertificateDer<'_>]>) -> Option<PublicKey> {
    PublicKey::from_spki(presented?.first()?)
}

const WRONG_KEY: Error =
    Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure);

/// Whether a handshake failed because the server does not hold the pinned key.
pub fn is_wrong_key(error: &std::io::Error) -> bool {
    let Some(inner) = error.get_ref() else {
        return false;
    };
    inner.downcast_ref::<Error>() == Some(&WRONG_KEY)
}

fn provider() -> Arc<CryptoProvider> {
    use aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
    Arc::new(CryptoProvider {
        // QUIC's first packets always use AES-128-GCM.
        cipher_suites: vec![TLS13_AES_256_GCM_SHA384, TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![aws_lc_rs::kx_group::X25519MLKEM768],
        ..aws_lc_rs::default_provider()
    })
}

/// With raw public keys, the key's SubjectPublicKeyInfo takes the place of a certificate.
fn certified_key(key: &SecretKey) -> Result<Arc<CertifiedKey>, Error> {
    let der = key
        .to_der()
        .map_err(|error| Error::General(error.to_string()))?;
    let signer = aws_lc_rs::sign::any_eddsa_type(&PrivatePkcs8KeyDer::from(der.expose()))?;
    Ok(Arc::new(CertifiedKey::new(
        vec![key.public().to_spki().into()],
        signer,
    )))
}

/// What the two verifiers have in common: the peer must sign the handshake with its raw Ed25519 key.
macro_rules! verify_raw_ed25519_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

/// Accepts only the server that has this key.
#[derive(Debug)]
struct PinnedServer(PublicKey);

impl ServerCertVerifier for PinnedServer {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if PublicKey::from_spki(key) != Some(self.0) {
            return Err(WRONG_KEY);
        }
        Ok(ServerCertVerified::assertion())
    }

    verify_raw_ed25519_signatures!();
}

/// Accepts any Ed25519 key. The server must then decide by [`peer_key`] what the client may do.
#[derive(Debug)]
struct AnyClientKey;

impl ClientCertVerifier for AnyClientKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        if PublicKey::from_spki(key).is_none() {
            return Err(CertificateError::BadEncoding.into());
        }
        Ok(ClientCertVerified::assertion())
    }

    verify_raw_ed25519_signatures!();
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, NamedGroup, ServerConnection};

    use super::*;

    fn handshake(
        client: Arc<ClientConfig>,
        server: Arc<ServerConfig>,
    ) -> Result<Connection, Error> {
        let mut from = Connection::from(ClientConnection::new(client, any_server_name())?);
        let mut to = Connection::from(ServerConnection::new(server)?);
        // Client, server, client: the server ends up in `from`.
        for _ in 0..3 {
            let mut flight = Vec::new();
            while from.write_tls(&mut flight).unwrap() > 0 {}
            let mut flight = flight.as_slice();
            while !flight.is_empty() {
                to.read_tls(&mut flight).unwrap();
                to.process_new_packets()?;
            }
            std::mem::swap(&mut from, &mut to);
        }
        Ok(from)
    }

    #[test]
    fn both_keys_are_proved_under_the_hybrid_group() {
        let client = SecretKey::generate();
        let server = SecretKey::generate();
        let connect = |pin, alpn| {
            handshake(
                client_config(&client, pin, alpn)?,
                server_config(&server, &[Alpn::Delivery]).unwrap(),
            )
        };
        let accepted = connect(server.public(), Alpn::Delivery).unwrap();
        assert!(!accepted.is_handshaking());
        assert_eq!(
            peer_key(accepted.peer_certificates()),
            Some(client.public())
        );
        assert_eq!(
            accepted.negotiated_key_exchange_group().unwrap().name(),
            NamedGroup::X25519MLKEM768
        );

        assert_eq!(
            connect(client.public(), Alpn::Delivery).unwrap_err(),
            WRONG_KEY
        );
        assert_eq!(
            connect(server.public(), Alpn::Broker).unwrap_err(),
            Error::NoApplicationProtocol
        );
    }

    #[test]
    fn showing_a_key_without_holding_it_fails() {
        let victim = SecretKey::generate();
        let thief = SecretKey::generate();
        let server = SecretKey::generate();
        let stolen = CertifiedKey::new(
            vec![victim.public().to_spki().into()],
            certified_key(&thief).unwrap().key.clone(),
        );
        let mut config = (*client_config(&thief, server.public(), Alpn::Relay).unwrap()).clone();
        config.client_auth_cert_resolver =
            Arc::new(AlwaysResolvesClientRawPublicKeys::new(Arc::new(stolen)));
        let refused = handshake(
            Arc::new(config),
            server_config(&server, &[Alpn::Relay]).unwrap(),
        )
        .unwrap_err();
        assert_eq!(refused, CertificateError::BadSignature.into());
    }
}
