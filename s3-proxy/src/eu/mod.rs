//! What the proxy gets from a Port.

pub mod data_keys;
mod key_cache;
pub mod secrets;

use cloudtaser_client::{Client, Config, Error};
use cloudtaser_protocol::Refusal;
use cloudtaser_protocol::wire::vouch_request::Asker;

use crate::settings::Settings;

pub fn client(settings: &Settings) -> Client {
    let config = Config {
        broker: settings.broker.clone(),
        cluster_key_file: settings.cluster_key_file.clone(),
        token_file: settings.token_file.clone(),
        container: settings.container.clone(),
        asker: Asker::Container,
        role: settings.role.clone(),
        store_address: String::new(),
    };
    Client::new(config, None)
}

fn as_refusal(error: Error) -> Refusal {
    match error {
        Error::Refused { refusal, .. } => refusal,
        error => error
            .reason()
            .refuse(error, "See: cloudtaser-cli target validate"),
    }
}
