//! Finding the cluster as `kubectl` does.

use std::env;
use std::path::PathBuf;

use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};

#[derive(Debug, thiserror::Error)]
#[error("cannot use the kubeconfig: {0}. Check it with `kubectl version`")]
pub struct ConnectError(String);

fn fault(error: impl ToString) -> ConnectError {
    ConnectError(error.to_string())
}

pub async fn connect(
    file: Option<PathBuf>,
    context: Option<String>,
) -> Result<Client, ConnectError> {
    client_for(load(file, context).await?)
}

pub fn client_for(config: Config) -> Result<Client, ConnectError> {
    Client::try_from(config).map_err(fault)
}

/// Uses `file`, or those of `KUBECONFIG` that exist, or `~/.kube/config`, or else the pod's service account.
pub async fn load(file: Option<PathBuf>, context: Option<String>) -> Result<Config, ConnectError> {
    let listed = env::var_os("KUBECONFIG")
        .filter(|list| !list.is_empty())
        .map(|list| env::split_paths(&list).collect());
    let implied: Vec<_> = listed.unwrap_or_else(|| {
        env::home_dir()
            .iter()
            .map(|home| home.join(".kube/config"))
            .collect()
    });
    let files = file.map_or_else(
        || implied.into_iter().filter(|file| file.exists()).collect(),
        |file| vec![file],
    );
    if files.is_empty() {
        return Config::incluster().map_err(|_| fault("there is none"));
    }
    let mut merged = Kubeconfig::default();
    for file in files {
        let next = Kubeconfig::read_from(&file).map_err(|error| match error {
            KubeconfigError::ReadConfig(..) => fault(error),
            // The parser's own message quotes the lines around the mistake, tokens included.
            _ => fault(format!("{} is not valid", file.display())),
        })?;
        merged = merged.merge(next).map_err(fault)?;
    }
    let options = KubeConfigOptions {
        context,
        ..KubeConfigOptions::default()
    };
    Config::from_custom_kubeconfig(merged, &options)
        .await
        .map_err(fault)
}
