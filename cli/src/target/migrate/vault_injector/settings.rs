//! Reads the injector's annotations on one pod, as the injector does.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Container, PodSpec};

use crate::target::workloads::Workload;

const DOMAINS: [&str; 2] = ["vault.hashicorp.com/", "openbao.org/"];

pub struct Settings<'a>(Vec<Setting<'a>>);

pub struct Setting<'a> {
    pub key: &'a str,
    /// The key without its domain.
    pub name: &'a str,
    pub value: &'a str,
}

impl<'a> Settings<'a> {
    pub fn of(workload: &'a Workload) -> Self {
        let mut settings = Vec::new();
        for (key, value) in &workload.annotations {
            if let Some(name) = DOMAINS.iter().find_map(|domain| key.strip_prefix(domain)) {
                settings.push(Setting { key, name, value });
            }
        }
        Self(settings)
    }

    pub fn all(&self) -> &[Setting<'a>] {
        &self.0
    }

    /// A blank one counts as absent.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        let setting = self.0.iter().find(|setting| setting.name == name)?;
        Some(setting.value).filter(|value| !value.trim().is_empty())
    }

    pub fn is_true(&self, name: &str) -> bool {
        self.get(name).is_some_and(is_true)
    }

    /// The names by which the annotations refer to the files.
    pub fn secrets(&self) -> BTreeSet<&'a str> {
        let with_a_value = self
            .0
            .iter()
            .filter(|setting| !setting.value.trim().is_empty());
        let name_of = |setting: &Setting<'a>| {
            let name = setting.name;
            name.strip_prefix("agent-inject-secret-")
                .or(name.strip_prefix("agent-inject-template-"))
        };
        with_a_value.filter_map(name_of).collect()
    }

    pub fn of_secret(&self, name: &str, secret: &str) -> Option<&'a str> {
        self.get(&format!("{name}-{secret}"))
    }

    /// Where the injector mounts the file's volume.
    pub fn folder(&self, secret: &str) -> &'a str {
        let folder = self.of_secret_or_pod("secret-volume-path", secret);
        folder.unwrap_or("/vault/secrets").trim_end_matches('/')
    }

    /// The file's path in that volume. The injector puts an absolute one there too.
    pub fn file(&self, secret: &str) -> String {
        let keeps_case = self
            .of_secret_or_pod("preserve-secret-case", secret)
            .is_some_and(is_true);
        match self.of_secret("agent-inject-file", secret) {
            Some(file) => file.trim_start_matches('/').to_owned(),
            None if keeps_case => secret.to_owned(),
            None => secret.to_lowercase(),
        }
    }

    pub fn mode(&self, secret: &str) -> Result<i32> {
        let mode = self
            .of_secret("agent-inject-perms", secret)
            .unwrap_or("644");
        let mode = i32::from_str_radix(mode.trim(), 8)
            .ok()
            .filter(|mode| (0..=0o777).contains(mode));
        mode.with_context(|| format!("the mode of {secret} is not like 0640. Correct it"))
    }

    pub fn served_containers<'p>(&self, pod: &'p PodSpec) -> Vec<&'p Container> {
        let mut served = Vec::new();
        // Init containers only get the files where the injector's own comes first.
        if self.is_true("agent-init-first") {
            served.extend(pod.init_containers.iter().flatten());
        }
        let chosen = self.get("agent-inject-containers");
        for container in &pod.containers {
            if chosen.is_none_or(|names| names.split(',').any(|name| name.trim() == container.name))
            {
                served.push(container);
            }
        }
        served
    }

    fn of_secret_or_pod(&self, name: &str, secret: &str) -> Option<&'a str> {
        self.of_secret(name, secret).or(self.get(name))
    }
}

fn is_true(value: &str) -> bool {
    ["true", "t", "1"].contains(&value.to_lowercase().as_str())
}
