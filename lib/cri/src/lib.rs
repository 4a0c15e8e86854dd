//! Asks the container runtime about containers and images, over the CRI: gRPC on a Unix socket.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cloudtaser_protocol::text::root_cause;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::{Channel, Endpoint, Uri};
use tonic::{Code, Response, Status};

pub use self::cri::Container;
use self::cri::image_service_client::ImageServiceClient;
use self::cri::runtime_service_client::RuntimeServiceClient;

/// The messages and clients, generated from `proto/cri.proto`.
mod cri {
    tonic::include_proto!("runtime.v1");
}

/// For one call, from connecting to the end of the reply.
const DEADLINE: Duration = Duration::from_secs(8);
/// The kubelet has the same limit.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// A wrapper can ask before the runtime has noted that its container runs, so the runtime is asked again for this long.
const MAX_RUNTIME_LAG: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(20);

// The kubelet gives each container these labels.
pub const POD_UID_LABEL: &str = "io.kubernetes.pod.uid";
pub const POD_NAME_LABEL: &str = "io.kubernetes.pod.name";
pub const POD_NAMESPACE_LABEL: &str = "io.kubernetes.pod.namespace";
pub const CONTAINER_NAME_LABEL: &str = "io.kubernetes.container.name";

pub struct Runtime {
    socket: PathBuf,
}

/// A container's image, as the node pulled it.
pub struct Image {
    /// Each is `REPOSITORY@sha256:…`.
    pub digests: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub stop_signal: String,
}

impl Runtime {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// The runtime's name and version.
    pub async fn version(&self) -> Result<String> {
        let request = cri::VersionRequest {};
        let reply = self
            .call(|channel| async move { runtime_service(channel).version(request).await })
            .await?;
        Ok(format!("{} {}", reply.runtime_name, reply.runtime_version))
    }

    pub async fn wait_for_container(&self, pod_uid: &str, name: &str) -> Result<Container> {
        let deadline = Instant::now() + MAX_RUNTIME_LAG;
        let mut pause = FIRST_PAUSE;
        loop {
            if let Some(container) = self.running_container(pod_uid, name).await? {
                return Ok(container);
            }
            ensure!(
                Instant::now() < deadline,
                "the node's runtime does not run that container"
            );
            tracing::debug!(
                ?pause,
                "the runtime does not list the container as running yet"
            );
            sleep(pause).await;
            pause *= 2;
        }
    }

    /// The kubelet makes a pod's sandbox before it pulls the pod's images, and gives it the pod's annotations.
    pub async fn pod_annotation(&self, pod_uid: &str, key: &str) -> Result<Option<String>> {
        let mut sandboxes = self.sandboxes_of(pod_uid).await?.into_iter();
        Ok(sandboxes.find_map(|mut sandbox| sandbox.annotations.remove(key)))
    }

    /// A sandbox that has stopped has given its addresses back, so it has none here.
    pub async fn pod_addresses(&self, pod_uid: &str) -> Result<Vec<String>> {
        let mut sandboxes = self.sandboxes_of(pod_uid).await?.into_iter();
        let Some(ready) = sandboxes
            .find(|sandbox| sandbox.state == i32::from(cri::PodSandboxState::SandboxReady))
        else {
            return Ok(Vec::new());
        };
        let request = cri::PodSandboxStatusRequest {
            pod_sandbox_id: ready.id,
        };
        let reply = self
            .call(
                |channel| async move { runtime_service(channel).pod_sandbox_status(request).await },
            )
            .await?;
        let network = reply
            .status
            .and_then(|status| status.network)
            .unwrap_or_default();
        let others = network.additional_ips.into_iter().map(|other| other.ip);
        Ok(others.chain([network.ip]).collect())
    }

    async fn sandboxes_of(&self, pod_uid: &str) -> Result<Vec<cri::PodSandbox>> {
        let request = cri::ListPodSandboxRequest {
            filter: Some(cri::PodSandboxFilter {
                label_selector: BTreeMap::from([(POD_UID_LABEL.into(), pod_uid.into())]),
            }),
        };
        let reply = self
            .call(|channel| async move { runtime_service(channel).list_pod_sandbox(request).await })
            .await?;
        Ok(reply.items)
    }

    /// Also those that have ended.
    pub async fn containers_of(&self, pod_uid: &str) -> Result<Vec<Container>> {
        let filter = cri::ContainerFilter {
            id: String::new(),
            label_selector: BTreeMap::from([(POD_UID_LABEL.into(), pod_uid.into())]),
        };
        self.list_containers(filter).await
    }

    async fn running_container(&self, pod_uid: &str, name: &str) -> Result<Option<Container>> {
        let filter = cri::ContainerFilter {
            id: String::new(),
            label_selector: BTreeMap::from([
                (POD_UID_LABEL.into(), pod_uid.into()),
                (CONTAINER_NAME_LABEL.into(), name.into()),
            ]),
        };
        let mut containers = self.list_containers(filter).await?.into_iter();
        Ok(containers.find(|container| container.state() == cri::ContainerState::ContainerRunning))
    }

    pub async fn container_by_id_prefix(&self, prefix: &str) -> Result<Option<Container>> {
        let filter = cri::ContainerFilter {
            id: prefix.into(),
            label_selector: BTreeMap::new(),
        };
        Ok(self.list_containers(filter).await?.pop())
    }

    /// The pid of the container's first process, as the node counts pids.
    pub async fn first_pid(&self, container: &Container) -> Result<i32> {
        let request = cri::ContainerStatusRequest {
            container_id: container.id.clone(),
            verbose: true,
        };
        let reply = self
            .call(|channel| async move { runtime_service(channel).container_status(request).await })
            .await?;
        let info: ContainerInfo = parse_info(&reply.info, "RuntimeService/ContainerStatus")?;
        Ok(info.pid)
    }

    /// The container's image, as this node pulled it.
    pub async fn image_of(&self, container: &Container) -> Result<Image> {
        let request = cri::ImageStatusRequest {
            image: Some(cri::ImageSpec {
                image: container.image_ref.clone(),
            }),
            verbose: true,
        };
        let reply = self
            .call(|channel| async move { image_service(channel).image_status(request).await })
            .await?;
        image_from(reply)
    }

    async fn list_containers(&self, filter: cri::ContainerFilter) -> Result<Vec<Container>> {
        let request = cri::ListContainersRequest {
            filter: Some(filter),
        };
        let reply = self
            .call(|channel| async move { runtime_service(channel).list_containers(request).await })
            .await?;
        Ok(reply.containers)
    }

    /// Each call has a connection of its own, so nothing is held that a restart of the runtime would break.
    async fn call<Reply, Call>(&self, send: impl FnOnce(Channel) -> Call) -> Result<Reply>
    where
        Call: Future<Output = Result<Response<Reply>, Status>>,
    {
        let connect_and_send = async {
            let channel = self.connect().await?;
            let response = send(channel).await.map_err(describe_failure)?;
            Ok(response.into_inner())
        };
        let reply: Result<Reply> = match timeout(DEADLINE, connect_and_send).await {
            Ok(reply) => reply,
            Err(elapsed) => Err(elapsed.into()),
        };
        reply.with_context(|| {
            format!(
                "cannot ask the container runtime at {}",
                self.socket.display()
            )
        })
    }

    async fn connect(&self) -> Result<Channel> {
        let endpoint = Endpoint::from_shared(format!("unix://{}", self.socket.display()))?
            // HTTP/2 needs a host's name in each request, and the runtime ignores it.
            .origin(Uri::from_static("http://runtime"));
        endpoint
            .connect()
            .await
            .map_err(|error| anyhow!(root_cause(&error)))
    }
}

fn runtime_service(channel: Channel) -> RuntimeServiceClient<Channel> {
    RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
}

fn image_service(channel: Channel) -> ImageServiceClient<Channel> {
    ImageServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)
}

/// tonic reports the runtime's errors and its own in one type. Only a broken connection's has a source.
fn describe_failure(status: Status) -> anyhow::Error {
    if let Some(cause) = status.source() {
        return anyhow!("it hung up: {}", root_cause(cause));
    }
    match status.code() {
        // This is tonic's code for a reply over the limit. None of our calls has a range that the runtime could mean.
        Code::OutOfRange => anyhow!("its reply is over {MAX_REPLY_BYTES} bytes"),
        _ => anyhow!("it answered {:?}", status.message()),
    }
}

#[derive(Deserialize)]
struct ContainerInfo {
    pid: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ImageInfo {
    image_spec: OciImage,
}

#[derive(Deserialize)]
struct OciImage {
    #[serde(default)]
    config: OciImageConfig,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct OciImageConfig {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    stop_signal: Option<String>,
}

fn image_from(reply: cri::ImageStatusResponse) -> Result<Image> {
    let info: ImageInfo = parse_info(&reply.info, "ImageService/ImageStatus")?;
    let config = info.image_spec.config;
    let mut entrypoint = config.entrypoint.unwrap_or_default();
    // An image clears an inherited ENTRYPOINT with one empty word.
    if entrypoint == [""] {
        entrypoint.clear();
    }
    Ok(Image {
        digests: reply.image.unwrap_or_default().repo_digests,
        entrypoint,
        cmd: config.cmd.unwrap_or_default(),
        stop_signal: config.stop_signal.unwrap_or_default(),
    })
}

/// The CRI leaves `info` to each runtime, and containerd and CRI-O agree on what is read here. It also holds the
/// container's environment, so neither an error nor the log may quote it.
fn parse_info<T: DeserializeOwned>(info: &BTreeMap<String, String>, method: &str) -> Result<T> {
    let lacks_details = || anyhow!("the container runtime's {method} lacks the details");
    let json = info.get("info").ok_or_else(lacks_details)?;
    serde_json::from_str(json).map_err(|error| {
        tracing::debug!(method, kind = ?error.classify(), "cannot parse the runtime's details");
        lacks_details()
    })
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    fn info(json: &str) -> BTreeMap<String, String> {
        BTreeMap::from([("info".into(), json.into())])
    }

    #[test]
    fn requests_have_the_field_numbers_of_the_cri() {
        let filter = cri::ContainerFilter {
            id: "i".into(),
            label_selector: BTreeMap::from([("k".into(), "v".into())]),
        };
        let list = cri::ListContainersRequest {
            filter: Some(filter),
        };
        assert_eq!(
            list.encode_to_vec(),
            b"\x0a\x0b\x0a\x01i\x22\x06\x0a\x01k\x12\x01v"
        );
        let container_status = cri::ContainerStatusRequest {
            container_id: "i".into(),
            verbose: true,
        };
        assert_eq!(container_status.encode_to_vec(), b"\x0a\x01i\x10\x01");
        let image_status = cri::ImageStatusRequest {
            image: Some(cri::ImageSpec { image: "i".into() }),
            verbose: true,
        };
        assert_eq!(image_status.encode_to_vec(), b"\x0a\x03\x0a\x01i\x10\x01");
    }

    #[test]
    fn a_container_has_the_field_numbers_of_the_cri() {
        let bytes = b"\x0a\x01i\x12\x01s\x2a\x01r\x30\x01\x38\x07\x42\x06\x0a\x01k\x12\x01v";
        let expected = Container {
            id: "i".into(),
            image_ref: "r".into(),
            state: cri::ContainerState::ContainerRunning.into(),
            created_at: 7,
            labels: BTreeMap::from([("k".into(), "v".into())]),
        };
        assert_eq!(Container::decode(&bytes[..]).unwrap(), expected);
    }

    #[test]
    fn one_empty_word_clears_an_entrypoint() {
        let entrypoint_in = |config: &str| {
            let info = info(&format!(r#"{{"imageSpec":{{"config":{config}}}}}"#));
            image_from(cri::ImageStatusResponse { image: None, info })
                .unwrap()
                .entrypoint
        };
        assert_eq!(entrypoint_in(r#"{"Entrypoint":["sh",""]}"#), ["sh", ""]);
        assert!(entrypoint_in(r#"{"Entrypoint":[""]}"#).is_empty());
        assert!(entrypoint_in(r#"{"Entrypoint":null}"#).is_empty());
    }

    #[test]
    fn an_error_does_not_quote_the_details() {
        let parsed = parse_info::<ContainerInfo>(&info(r#"{"pid":"hunter2"}"#), "Method");
        let error = format!("{:#}", parsed.err().unwrap());
        assert_eq!(error, "the container runtime's Method lacks the details");
    }

    #[test]
    fn each_kind_of_failure_has_its_own_words() {
        let words = |status| describe_failure(status).to_string();
        assert_eq!(
            words(Status::not_found("no\nsuch")),
            r#"it answered "no\nsuch""#
        );
        assert_eq!(
            words(Status::out_of_range("")),
            "its reply is over 16777216 bytes"
        );
        assert_eq!(
            words(Status::from_error("reset".into())),
            "it hung up: reset"
        );
    }
}
