//! Peers that speak the protocol but can send what the real programs never would.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use cloudtaser_link::{Link, LinkError, Stream};
use cloudtaser_net::framed;
use cloudtaser_protocol::frame::{self, FrameError};
use cloudtaser_protocol::introduction::Binding;
use cloudtaser_protocol::limits::MAX_REPLY_FRAME;
use cloudtaser_protocol::tls::{self, Alpn};
use cloudtaser_protocol::wire::{
    self, FetchReply, FetchRequest, VouchReply, VouchRequest, Vouched,
};
use cloudtaser_protocol::{PublicKey, Refusal, Relay, SecretKey};
use cloudtaser_rig::kubernetes::{CONTAINER, text_at};
use cloudtaser_rig::operator::Operator;
use cloudtaser_rig::store::Store;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};
use tokio_rustls::client::TlsStream;

use super::app::App;
use super::{Rig, cluster_key, kubernetes};

/// A wrapper that the broker has vouched for, with its pipe to the Port still unused.
pub struct Caller {
    pub key: SecretKey,
    pub request: FetchRequest,
    port: PublicKey,
    pipe: StreamOwned<ClientConnection, TcpStream>,
}

pub fn secure<S: Read + Write>(
    stream: S,
    key: &SecretKey,
    server: PublicKey,
    alpn: Alpn,
) -> StreamOwned<ClientConnection, S> {
    let config = tls::client_config(key, server, alpn).unwrap();
    StreamOwned::new(
        ClientConnection::new(config, tls::any_server_name()).unwrap(),
        stream,
    )
}

impl Caller {
    pub fn new(operator: &Operator, app: &App) -> Self {
        Self::try_new(operator, app).unwrap()
    }

    pub fn try_new(operator: &Operator, app: &App) -> Result<Self, Refusal> {
        Self::at(operator.broker, cluster_key(operator).public(), app)
    }

    pub fn at(broker: SocketAddr, cluster: PublicKey, app: &App) -> Result<Self, Refusal> {
        let request = VouchRequest {
            pod_token: Some(app.token.clone().into()),
            container: CONTAINER.into(),
            ..VouchRequest::default()
        };
        let mut caller = Self::asking(broker, cluster, request)?;
        caller.request.paths = vec![app.paths.clone()];
        Ok(caller)
    }

    pub fn asking(
        broker: SocketAddr,
        cluster: PublicKey,
        asked: VouchRequest,
    ) -> Result<Self, Refusal> {
        let (key, socket) = (SecretKey::generate(), TcpStream::connect(broker).unwrap());
        socket.set_nodelay(true).unwrap();
        let mut pipe = secure(socket, &key, cluster, Alpn::Broker);
        frame::write(&mut pipe, &asked).unwrap();
        let reply: VouchReply = frame::read(&mut pipe, MAX_REPLY_FRAME).unwrap();
        let Vouched {
            voucher, port_key, ..
        } = match reply.outcome.unwrap() {
            wire::vouch_reply::Outcome::Vouched(vouched) => vouched,
            wire::vouch_reply::Outcome::Refusal(refusal) => return Err(refusal),
            wire::vouch_reply::Outcome::Heard(_) | wire::vouch_reply::Outcome::Claim(_) => {
                return Err(cloudtaser_protocol::Reason::Other
                    .refuse("the broker has answered by itself", ""));
            }
        };
        let request = FetchRequest {
            voucher,
            pod_token: asked.pod_token,
            for_pod_token: asked.pull.and_then(|pull| pull.pod_token),
            ..FetchRequest::default()
        };
        Ok(Self {
            key,
            request,
            port: PublicKey::from_bytes(&port_key).unwrap(),
            pipe,
        })
    }

    pub fn fetch(self) -> Result<wire::Delivery, Refusal> {
        self.try_fetch().unwrap()
    }

    pub fn unlock(self) -> Result<wire::VolumeReply, Refusal> {
        let mut port = secure(self.pipe, &self.key, self.port, Alpn::Delivery);
        frame::write(&mut port, &self.request).unwrap();
        match frame::read::<FetchReply>(&mut port, MAX_REPLY_FRAME)
            .unwrap()
            .outcome
            .unwrap()
        {
            wire::fetch_reply::Outcome::VolumeReply(reply) => Ok(reply),
            wire::fetch_reply::Outcome::Refusal(refusal) => Err(refusal),
            other => panic!("{other:?}"),
        }
    }

    /// Nothing, if the pipe breaks.
    pub fn try_fetch(self) -> Option<Result<wire::Delivery, Refusal>> {
        self.fetch_and_stay().map(|(outcome, _)| outcome)
    }

    pub fn fetch_and_stay(self) -> Option<(Result<wire::Delivery, Refusal>, impl Read)> {
        let mut port = secure(self.pipe, &self.key, self.port, Alpn::Delivery);
        frame::write(&mut port, &self.request).ok()?;
        let outcome = match frame::read::<FetchReply>(&mut port, MAX_REPLY_FRAME)
            .ok()?
            .outcome
            .unwrap()
        {
            wire::fetch_reply::Outcome::Delivery(delivery) => Ok(delivery),
            wire::fetch_reply::Outcome::Refusal(refusal) => Err(refusal),
            wire::fetch_reply::Outcome::Notice(_) => Ok(wire::Delivery::default()),
            wire::fetch_reply::Outcome::KeyReply(_)
            | wire::fetch_reply::Outcome::VolumeReply(_) => Ok(wire::Delivery::default()),
            wire::fetch_reply::Outcome::PullReply(reply) => Ok(wire::Delivery {
                variables: Vec::from_iter(reply.credentials.into_iter().map(|credential| {
                    wire::Variable {
                        name: credential.pattern,
                        value: credential.username,
                        ..wire::Variable::default()
                    }
                })),
                ..wire::Delivery::default()
            }),
            wire::fetch_reply::Outcome::CallReply(reply) => Ok(wire::Delivery {
                variables: vec![wire::Variable {
                    value: reply.data,
                    ..wire::Variable::default()
                }],
                ..wire::Delivery::default()
            }),
        };
        Some((outcome, port))
    }
}

/// The token with changed claims, signed with the API server's own key. The API server issues no token that lives
/// less than ten minutes.
pub fn resigned(token: &str, change: impl FnOnce(&mut Value)) -> String {
    let pem = std::fs::read_to_string(kubernetes().signing_key_file()).unwrap();
    resigned_by(&rcgen::KeyPair::from_pem(&pem).unwrap(), token, change)
}

pub fn resigned_by(key: &rcgen::KeyPair, token: &str, change: impl FnOnce(&mut Value)) -> String {
    let mut token = jsonwebtoken::dangerous::insecure_decode::<Value>(token).unwrap();
    change(&mut token.claims);
    let key = EncodingKey::from_rsa_pem(key.serialize_pem().as_bytes()).unwrap();
    jsonwebtoken::encode(&token.header, &token.claims, &key).unwrap()
}

pub fn workload_claims(cluster: &str, workload: &str) -> Value {
    let (namespace, account) = workload.split_once('/').unwrap();
    json!({
        "aud": "cloudtaser-workload",
        "sub": format!("{cluster}/{workload}"), "cluster": cluster, "namespace": namespace, "service_account": account,
    })
}

/// With a JWT that `key` signs. Returns the reply's `auth`.
pub fn log_in(store: &Store, key: &SecretKey, role: &str, mut claims: Value) -> Option<Value> {
    let now = jsonwebtoken::get_current_timestamp();
    claims["iss"] = "cloudtaser-port".into();
    claims["iat"] = now.into();
    claims["exp"] = (now + 60).into();
    let key = EncodingKey::from_ed_der(key.to_der().unwrap().expose());
    let jwt = jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &key).unwrap();
    let body = json!({ "role": role, "jwt": jwt }).to_string();
    let (status, reply) = store
        .request("", "POST", "auth/cloudtaser/login", body)
        .unwrap();
    assert!(matches!(status, 200 | 400 | 403), "{reply}");
    (status == 200).then(|| reply["auth"].clone())
}

impl Rig {
    /// Logs in to the store as the Port would, but without the Port's own checks. Returns the reply's `auth`.
    pub fn login(&self, role: &str, cluster: &str, workload: &str) -> Option<Value> {
        let claims = workload_claims(cluster, workload);
        log_in(&self.store, &self.port_key(), role, claims)
    }

    /// This rig's relay, as a roster lists it.
    pub fn listed_relay(&self) -> Relay {
        let address = self.relay.address.to_string().parse().unwrap();
        Relay {
            address,
            key: self.relay_key().public(),
            tenant: self.tenant().parse().unwrap(),
        }
    }
}

pub fn binding_of(operator: &Operator) -> Binding {
    Binding::from_text(&text_at(&operator.link().unwrap(), "/spec/binding").unwrap()).unwrap()
}

/// A second broker for a cluster.
pub struct Broker {
    pub link: Link,
    key: SecretKey,
    binding: Binding,
}

impl Broker {
    pub async fn dial(relay: &Relay, key: SecretKey, binding: Binding) -> Result<Self, LinkError> {
        let role = wire::hello::Role::Broker(wire::BrokerHello {
            binding: Some(binding.signed.clone()),
        });
        Ok(Self {
            link: Link::dial(relay, &key, role).await?,
            key,
            binding,
        })
    }

    /// Opens a control stream to the Port, and returns the Port's first message.
    pub async fn join(&self, port: PublicKey) -> Result<wire::JoinStatus, FrameError> {
        framed::read(&mut self.control_stream(port).await?, MAX_REPLY_FRAME).await
    }

    pub async fn control_stream(&self, port: PublicKey) -> Result<TlsStream<Stream>, FrameError> {
        let mut stream = self.stream(port, Alpn::Control).await?;
        framed::write(
            &mut stream,
            &wire::Join {
                binding: Some(self.binding.signed.clone()),
            },
        )
        .await?;
        Ok(stream)
    }

    /// To the Port, with only the handshake done.
    pub async fn stream(
        &self,
        port: PublicKey,
        alpn: Alpn,
    ) -> Result<TlsStream<Stream>, FrameError> {
        let (mut send, receive) = self.link.connection.open_bi().await.unwrap();
        framed::write(
            &mut send,
            &wire::Route {
                port_key: port.to_vec(),
            },
        )
        .await?;
        let connector =
            tokio_rustls::TlsConnector::from(tls::client_config(&self.key, port, alpn).unwrap());
        Ok(connector
            .connect(tls::any_server_name(), tokio::io::join(receive, send))
            .await?)
    }
}
