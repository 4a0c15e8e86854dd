//! What the node service, the parts that it talks to and the command that sets up a node agree on.

use std::time::Duration;

/// The name of the node service's DaemonSet, service account and ConfigMap.
pub const SERVICE: &str = "cloudtaser-node";
/// The audience of the tokens that a kubelet gets for its pods and hands to us. No wrapper is served on such a token.
pub const TOKEN_AUDIENCE: &str = "cloudtaser-node";
/// The TCP port on which the node service answers the broker.
pub const PORT: u16 = 7846;

/// On a pod, admission lists the stand-ins that it has taken out of `imagePullSecrets` in this annotation, and sets it as
/// a label. On a namespace, the operator lists all such stand-ins in it, for the API server's own check.
pub const PULL_STAND_INS: &str = "cloudtaser.io/pull-stand-ins";
pub const MAX_PULL_STAND_INS: usize = 8;

/// All that we keep on a node is in this folder. The names below are inside it.
pub const FOLDER: &str = "/var/lib/cloudtaser-node";
/// The node service puts the wrapper here, and the kubelet runs that as its credential provider.
pub const WRAPPER_FILE: &str = "wrapper";
pub const PROVIDER_SOCKET: &str = "provider.sock";
/// The kubelet reads each file in this folder.
pub const KUBELET_CONFIG_FOLDER: &str = "kubelet/config";
pub const KUBELET_CONFIG_FILE: &str = "50-cloudtaser.json";
/// The set-up script writes the announcement's `settings_hash` here.
pub const SETTINGS_HASH_FILE: &str = "kubelet/config-hash";

/// The wrapper's option that makes it the credential provider. The socket's path follows it.
pub const CREDENTIAL_PROVIDER: &str = "--credential-provider";
/// The node service has this long to say that a pod has a stand-in. So no other pod's pull ever waits for longer.
pub const FIRST_BYTE_TIMEOUT: Duration = Duration::from_secs(1);
/// It then has this long for the credentials. The kubelet would wait for a minute.
pub const PULL_TIMEOUT: Duration = Duration::from_secs(30);
/// Of the kubelet's request, and of the response.
pub const MAX_PROVIDER_MESSAGE_BYTES: u64 = 1 << 20;

/// The subject of the node service's tokens, from that of the operator's, which is in the same namespace.
pub fn service_subject(operator_subject: &str) -> String {
    let (namespace, _account) = operator_subject.rsplit_once(':').unwrap_or_default();
    format!("{namespace}:{SERVICE}")
}
