//! `$(NAME)` in a container's `env` and command. The kubelet expands these before any secret is there, so those that
//! may name one are handed on to the wrapper.

use std::collections::BTreeSet;

use cloudtaser_kube_api::expansion::Pieces;
use cloudtaser_protocol::launch::{self, SEPARATOR};
use cloudtaser_protocol::{Invalid, Selection};
use k8s_openapi::api::core::v1::Container;

use super::declared;

pub struct References {
    /// Each with the index of its variable in `env`. Placed just before it, the kubelet expands both alike.
    pub templates: Vec<(usize, String)>,
    /// The value of the setting of that name.
    pub argument_names: String,
}

impl References {
    pub fn find(container: &Container, selection: &Selection) -> Result<Self, Invalid> {
        // Without a map the secrets' names are not known yet, so any reference may be to one.
        let any = selection.env_map().is_empty();
        let mapped: BTreeSet<&str> = selection
            .env_map()
            .iter()
            .map(|mapping| mapping.name.as_str())
            .collect();
        let mut derived = BTreeSet::new();
        let mut templates = Vec::new();
        for (index, variable) in container.env.iter().flatten().enumerate() {
            let pieces = Pieces::of(variable.value.as_deref().unwrap_or_default());
            let may_hold_secret = pieces
                .names()
                .any(|name| any || mapped.contains(name) || derived.contains(name));
            let replaces_one = derived.remove(variable.name.as_str());
            if may_hold_secret {
                derived.insert(variable.name.as_str());
            }
            if may_hold_secret || replaces_one {
                templates.push((index, pieces.template(&variable.name)));
            }
        }
        let probes = Vec::from_iter(declared::commands(container));
        let words = container.command.iter().chain(&container.args).flatten();
        let words = words.chain(probes.iter().flat_map(|probe| probe.expanded_words()));
        let names: BTreeSet<&str> = words
            .flat_map(|word| Pieces::of(word).names().collect::<Vec<_>>())
            .collect();
        if let Some(name) = names
            .iter()
            .find(|name| !any && (mapped.contains(*name) || derived.contains(*name)))
        {
            return Err(launch::in_arguments(name));
        }
        let unknown = names.into_iter().filter(|_| any).collect::<Vec<_>>();
        Ok(Self {
            templates,
            argument_names: unknown.join(&SEPARATOR.to_string()),
        })
    }
}
