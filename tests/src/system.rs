//! Everything together, with one cluster introduced.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use crate::eu::{EuHost, RelayHost};
use crate::kubernetes::Kubernetes;
use crate::operator::Operator;
use crate::process::Daemon;
use crate::store::Store;

pub struct System {
    pub cluster: String,
    pub operator: Operator,
    pub port: Daemon,
    pub relay: RelayHost,
    pub eu: EuHost,
    pub store: Store,
}

pub struct Plan<'a> {
    pub folder: &'a Path,
    /// The name to introduce the cluster under.
    pub cluster: &'a str,
    pub operator_namespace: &'a str,
    /// Further settings for `source bootstrap`.
    pub store_variables: &'a [(&'a str, &'a str)],
}

impl System {
    pub fn set_up(store: Store, kubernetes: &Arc<Kubernetes>, plan: &Plan<'_>) -> Result<Self> {
        let relay = RelayHost::start(&plan.folder.join("relay"))?;
        let eu = EuHost::bootstrap(&plan.folder.join("eu"), &store, plan.store_variables)?;
        eu.add_relay(&relay)?;
        let token = eu.introduce(plan.cluster)?;
        let port = eu.start_port()?;
        let operator = Operator::start(
            kubernetes,
            &plan.folder.join("operator"),
            plan.operator_namespace,
            &[],
        )?;
        kubernetes
            .shell
            .step(&operator.activate_command(), &token)?;
        Ok(Self {
            cluster: plan.cluster.into(),
            operator,
            port,
            relay,
            eu,
            store,
        })
    }
}
