//! Logs in with Kubernetes auth, reads one path over the same connection, and becomes the app: four round trips.
//! It is built as the wrapper is, and does no more than it must. It does not even revoke its token.

use std::env::{args, var};
use std::error::Error;
use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use reqwest::{Certificate, Client, RequestBuilder, Url};
use serde_json::{Value, json};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let (store, authority) = (
        Url::parse(&var("STORE_URL")?)?,
        Certificate::from_pem(&fs::read(var("STORE_CA")?)?)?,
    );
    let client = Client::builder().tls_certs_only([authority]).no_proxy();
    let client = client
        .resolve(
            store.host_str().unwrap_or_default(),
            var("STORE_ADDRESS")?.parse()?,
        )
        .build()?;

    let login = json!({ "role": "bench", "jwt": fs::read_to_string(var("TOKEN_FILE")?)? });
    let token = text_at(
        client
            .post(store.join("/v1/auth/kubernetes/login")?)
            .json(&login),
        "/auth/client_token",
    )
    .await?;
    let read = client
        .get(store.join(&format!("/v1/{}", var("SECRET_PATH")?))?)
        .header("X-Vault-Token", token);
    let value = text_at(read, "/data/data/PW").await?;

    let mut app = args().skip(1);
    Err(Command::new(app.next().ok_or("no command is given")?)
        .args(app)
        .env("PW", value)
        .exec()
        .into())
}

async fn text_at(request: RequestBuilder, pointer: &str) -> Result<String, Box<dyn Error>> {
    let reply: Value = request.send().await?.error_for_status()?.json().await?;
    Ok(reply
        .pointer(pointer)
        .and_then(Value::as_str)
        .ok_or("the reply lacks a field")?
        .into())
}
