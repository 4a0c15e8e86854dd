//! Exec probes and hooks. The kubelet would start them outside the app's family and without its secrets, so each
//! moves into the wrapper's settings, and in its place the kubelet asks the wrapper to run it.

use cloudtaser_kube_api::expansion::escape;
use cloudtaser_protocol::launch::{POST_START, SEPARATOR};
use k8s_openapi::api::core::v1::{Container, ExecAction};

pub struct Declared<'a> {
    pub name: &'static str,
    /// Within the container.
    pub pointer: &'static str,
    words: &'a [String],
}

pub fn commands(container: &Container) -> impl Iterator<Item = Declared<'_>> {
    let hooks = container.lifecycle.as_ref();
    let all: [(_, _, Option<&Option<ExecAction>>); 5] = [
        (
            "STARTUP",
            "startupProbe",
            container.startup_probe.as_ref().map(|it| &it.exec),
        ),
        (
            "LIVENESS",
            "livenessProbe",
            container.liveness_probe.as_ref().map(|it| &it.exec),
        ),
        (
            "READINESS",
            "readinessProbe",
            container.readiness_probe.as_ref().map(|it| &it.exec),
        ),
        (
            POST_START,
            "lifecycle/postStart",
            hooks
                .and_then(|it| it.post_start.as_ref())
                .map(|it| &it.exec),
        ),
        (
            "PRE_STOP",
            "lifecycle/preStop",
            hooks.and_then(|it| it.pre_stop.as_ref()).map(|it| &it.exec),
        ),
    ];
    all.into_iter().filter_map(|(name, pointer, exec)| {
        Some(Declared {
            name,
            pointer,
            words: exec?
                .as_ref()?
                .command
                .as_deref()
                .filter(|words| !words.is_empty())?,
        })
    })
}

impl Declared<'_> {
    /// The words in which the kubelet expands `$(NAME)`: a probe's, and not a hook's.
    pub fn expanded_words(&self) -> &[String] {
        if self.pointer.ends_with("Probe") {
            self.words
        } else {
            &[]
        }
    }

    /// The kubelet expands every variable's value.
    pub fn setting(&self) -> String {
        let joined = self.words.join(&SEPARATOR.to_string());
        if self.expanded_words().is_empty() {
            escape(&joined)
        } else {
            joined
        }
    }
}
